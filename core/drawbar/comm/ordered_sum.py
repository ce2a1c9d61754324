"""A sum over a step's micro-batches that has the same bits on any number of ranks.

Terms are added along one binary tree over their numbers. A rank adds up the subtrees that it holds whole as its terms
arrive, so it keeps a number of partial sums that is logarithmic in its terms. The ranks then finish the tree together,
each for a slice of the elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drawbar.comm.mesh import Mesh

T = TypeVar("T", Tensor, int)


class OrderedSum:
    """Of flat tensors of one size. `shares` are the numbers of each rank's terms, which it adds in order."""

    def __init__(self, mesh: Mesh, shares: Sequence[range]) -> None:
        self._mesh, self._shares = mesh, shares
        self._own = _Subtrees[Tensor](shares[mesh.data_rank].start)

    def add(self, term: Tensor) -> None:
        """`term` is overwritten."""
        self._own.add(term, 1)

    def total(self, like: Tensor) -> Tensor:
        """All ranks call this. `like` gives the size and type, since a rank may have had no term."""
        mesh, size = self._mesh, len(like)
        if mesh.data_size == 1:
            return self._own.total()
        widths = [_widths(share) for share in self._shares]
        piece = -(-size // mesh.data_size)
        sent = like.new_zeros(mesh.data_size, len(self._own.sums), piece)
        for slot in reversed(range(len(self._own.sums))):
            for rank, values in enumerate(self._own.sums.pop().split(piece)):
                sent[rank, slot, : len(values)] = values
        received = mesh.all_to_all(sent, [len(each) for each in widths])
        del sent
        tree = _Subtrees[Tensor](0)
        for term, width in zip(received, (width for each in widths for width in each), strict=True):
            tree.add(term, width)
        return torch.cat(mesh.backend.all_gather(tree.total()))[:size]


class _Subtrees(Generic[T]):
    """The sums of the whole subtrees among consecutive terms from number `start` on."""

    def __init__(self, start: int) -> None:
        self._end = start
        self.sums: list[T] = []
        self.widths: list[int] = []

    def add(self, value: T, width: int) -> None:
        self._end += width
        while self.widths and self.widths[-1] == width and self._end % (2 * width) == 0:
            value += self.sums.pop()
            width += self.widths.pop()
        self.sums.append(value)
        self.widths.append(width)

    def total(self) -> T:
        value = self.sums.pop()
        while self.sums:
            value += self.sums.pop()
        return value


def _widths(share: range) -> list[int]:
    subtrees = _Subtrees[int](share.start)
    for _ in share:
        subtrees.add(0, 1)
    return subtrees.widths
