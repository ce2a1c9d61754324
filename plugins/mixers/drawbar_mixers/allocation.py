"""Allocates draws to sources by their shares, evenly and deterministically.

The sources are the leaves of a binary tree. Each split passes its draws left or right the way Bresenham draws a line,
so over any interval it is off by less than one draw. A source inherits the error of each split above it, scaled by its
own part of the branch. In Huffman's tree the branches grow at least as fast as the Fibonacci numbers, which keeps the
sum below 1 + 1 + 1/2 + 1/3 + 1/5 + ... = 3.36 draws, however many sources there are.

Stored runs depend on this arithmetic. Changing it changes which samples a resumed run trains on.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from drawbar_mixers.weights import Floats

Integers = NDArray[np.int64]

_ONE = 2**40  # whole numbers add up the same in any grouping, so many steps can be allocated at once


class Allocator:
    """Nodes are numbered: first the sources, then the splits, with the root last."""

    def __init__(self, typical_shares: Floats) -> None:
        self._sources = len(typical_shares)
        self._splits: list[tuple[int, int]] = []
        heap = sorted((share, node) for node, share in enumerate(typical_shares.tolist()))
        while len(heap) > 1:
            (left_share, left), (right_share, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (left_share + right_share, self._sources + len(self._splits)))
            self._splits.append((left, right))

    def start(self) -> list[int]:
        """Each split's remainder for its left child, as a fraction of one draw."""
        return [_ONE // 2] * len(self._splits)

    def allocate(
        self, draws: Integers, shares: Floats, remainders: list[int]
    ) -> Iterator[tuple[int, Integers, Integers]]:
        """Allocate rows of `draws` in turn, and update `remainders`.

        `shares` is [sources, 1] or [sources, rows].
        Yields each source that got any, with the rows in which it did and its draws in them.
        """
        branches = list(shares)
        for left, right in self._splits:
            branches.append(branches[left] + branches[right])
        waiting = [(len(branches) - 1, np.arange(len(draws)), draws)]
        while waiting:
            node, rows, draws = waiting.pop()
            if (split := node - self._sources) < 0:
                yield node, rows, draws
                continue
            left, right = self._splits[split]
            columns = rows if shares.shape[1] > 1 else 0
            to_left = np.rint(branches[left][columns] / branches[node][columns] * _ONE).astype(np.int64)
            whole, parts = np.divmod(draws * to_left, _ONE)
            totals = remainders[split] + parts.cumsum()
            remainders[split] = int(totals[-1]) % _ONE
            left_draws = whole + (totals % _ONE < parts)
            for child, allocated in ((left, left_draws), (right, draws - left_draws)):
                if len(served := allocated.nonzero()[0]):
                    waiting.append((child, rows[served], allocated[served]))
