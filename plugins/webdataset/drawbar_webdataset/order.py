"""A shuffle that reads few shards, and few places in them, at a time.

Each epoch lines the shards up in a new order, with the blocks of each shard shuffled, and the samples of each block.
That line is closed to a ring and cut into lanes of equal length, and the epoch takes one sample from each in turn.

Stored runs depend on every constant here. Changing one changes which samples a resumed run trains on.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import drawbar

Indices = NDArray[np.int64]
_Words = NDArray[np.uint64]

_MIN_BLOCK, _MAX_BLOCK = 16, 256
_MIN_BLOCKS = 128  # two ranks may both fetch the block where their lanes meet, so it must be a small share


class LaneOrder:
    def __init__(self, counts: Indices, lanes: int) -> None:
        self._counts = counts
        self.starts = np.cumsum(counts) - counts
        """The index of each shard's first sample."""
        self.total = int(counts.sum())
        self.block = min(max(self.total // _MIN_BLOCKS, _MIN_BLOCK), _MAX_BLOCK)
        self.lanes = max(min(lanes, self.total), 1)
        # In bit-reversed order, any few lanes in a row are spread over the whole line, and so over all ranks.
        self.lane_places = np.argsort(np.argsort([f"{lane:032b}"[::-1] for lane in range(self.lanes)]))
        lengths = np.empty(self.lanes, np.int64)
        lengths[self.lane_places] = (self.total - np.arange(self.lanes) + self.lanes - 1) // self.lanes
        # Every other lane runs backwards. Neighbours then need the block or shard that they share at the same time.
        self._directions = np.where(self.lane_places % 2, -1, 1)
        ends = np.cumsum(lengths)[self.lane_places]
        self._lane_starts = np.where(self._directions < 0, ends - 1, ends - lengths[self.lane_places])
        self._line: tuple[int, Indices, Indices] | None = None

    def shuffled(self, offsets: Indices, seed: int, epoch: int) -> Indices:
        key = drawbar.derive_seed(seed, "shards", epoch)
        row, lane = np.divmod(np.asarray(offsets, np.int64), self.lanes)
        # With the cuts anywhere on the ring, each sample is as likely at one place of the epoch as at any other.
        first_cut = drawbar.derive_seed(seed, "cut", epoch) % max(self.total, 1)
        along = (first_cut + self._lane_starts[lane] + row * self._directions[lane]) % self.total
        shard_order, starts = self._shard_order(key)
        slot = np.searchsorted(starts, along, side="right") - 1
        shard = shard_order[slot]
        full_blocks, rest = np.divmod(self._counts[shard], self.block)
        # Only full blocks can swap places. Starting at any of them keeps the short one from always coming last.
        skipped = (_mix_bits(shard.astype(np.uint64) ^ np.uint64(key)) >> np.uint64(1)).astype(np.int64)
        place = (along - starts[slot] + skipped % (full_blocks + 1) * self.block) % self._counts[shard]
        block, within = np.divmod(place, self.block)
        is_full = block < full_blocks
        block[is_full] = _shuffle_groups(block[is_full], shard[is_full], full_blocks[is_full], key + 1)
        first = self.starts[shard] + block * self.block
        return np.asarray(first + _shuffle_groups(within, first, np.where(is_full, self.block, rest), key + 2))

    def _shard_order(self, key: int) -> tuple[Indices, Indices]:
        if self._line is None or self._line[0] != key:
            shards = drawbar.permute(np.arange(len(self._counts)), len(self._counts), key)
            self._line = key, shards, np.cumsum(self._counts[shards]) - self._counts[shards]
        return self._line[1:]


def _shuffle_groups(places: Indices, groups: Indices, sizes: Indices, key: int) -> Indices:
    """Where each place lands in the permutation of its group. `drawbar.permute` would take a call for each size."""
    names, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    sizes = sizes[first]
    starts = np.cumsum(sizes) - sizes
    owner = np.repeat(np.arange(len(names)), sizes)
    within = np.arange(len(owner)) - starts[owner]
    sort_keys = _mix_bits(_mix_bits(names.astype(np.uint64) ^ np.uint64(key))[owner] + within.astype(np.uint64))
    drawn = np.argsort(owner << 32 | (sort_keys >> np.uint64(32)).astype(np.int64), kind="stable")
    return np.asarray(within[drawn[starts[group_of] + places]])


def _mix_bits(words: _Words) -> _Words:
    """MurmurHash3's finalizer. NumPy's generators may change between its versions."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words = (words ^ (words >> np.uint64(33))) * np.uint64(factor)
    return words ^ (words >> np.uint64(33))
