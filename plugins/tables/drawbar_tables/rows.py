"""Rows by index: from memory, or from the few row groups that are cached at a time."""

from __future__ import annotations

import hashlib
import logging
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

import drawbar
from drawbar_tables.blocks import Block, Indices, Taken, digest, join, merged, take
from drawbar_tables.decoding import Decoder
from drawbar_tables.files import CHECKED_WHOLE, store_checksum
from drawbar_tables.listing import in_threads
from drawbar_tables.parquet import RowGroup
from drawbar_tables.parts import Part

_MOST_LANES = 64
_FEW_LANES = 4
_CHECKED_ROW_GROUPS = 5000  # each takes requests of its own
_SAMPLED_ROW_GROUPS = 16
_MEMORY_SLACK = 50e6

_log = logging.getLogger("drawbar.tables")


class Rows:
    """Some fields of all parts, read at the start."""

    lanes: int | None = None

    def __init__(self, parts: Sequence[Part], decoder: Decoder, names: Sequence[str], memory: float) -> None:
        self._names, self._decoder = sorted(names), decoder
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self._memory = memory
        blocks, held = [], 0
        for part in parts:
            blocks.append(decoder.decode(part, names))
            held += _arrow_size(blocks[-1])
            self._check_memory(held, part)
        if len(blocks) > 1 and (whole := merged(blocks)):
            blocks, self._starts = [whole], self._starts[[0, -1]]
        self._blocks = OrderedDict(enumerate(blocks))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> dict[str, Taken]:
        if len(self._starts) == 2:
            return {name: take(values, indices) for name, values in self._block(0).items()}
        owners = np.searchsorted(self._starts, indices, "right") - 1
        # Cached blocks come first, so that no load evicts a block that this batch has yet to use.
        order = np.lexsort((owners, ~np.isin(owners, list(self._blocks))))
        pieces = []
        for slots in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            number = int(owners[slots[0]])
            rows = indices[slots] - self._starts[number]
            pieces.append({name: take(values, rows) for name, values in self._block(number).items()})
        back = np.argsort(order)
        return {name: join([piece[name] for piece in pieces], back) for name in pieces[0]}

    def text(self, name: str, index: int) -> str:
        """One value of a field of text, without the cost of a batch."""
        number = int(self._starts.searchsorted(index, "right")) - 1
        values: pa.Array = self._block(number)[name]
        return values[index - int(self._starts[number])].as_py() or ""

    def shuffled(self, offsets: Indices, seed: int, epoch: int) -> Indices:
        return drawbar.permute(offsets, len(self), seed, epoch)

    def fingerprint(self) -> str:
        return self._digest(list(self._blocks.values()))

    def checksum(self) -> str | None:
        return None  # the fingerprint covers all values

    def _block(self, number: int) -> Block:
        return self._blocks[number]

    def _check_memory(self, held: int, part: Part) -> None:
        if not isinstance(part, RowGroup) or held < 2 * self._memory + _MEMORY_SLACK:
            return
        if held > 8 * part.size() and part.may_expand(self._names):
            raise drawbar.ConfigError(
                f"{part.file} decodes to far more than its footer says: over {held / 1e6:,.0f} MB so far. Raise this "
                "limit, or write the file with dictionary-encoded strings.",
                "memory_in_mb",
            )

    def _digest(self, blocks: Sequence[Block], *more: object) -> str:
        facts = [(name, self._decoder.types[name], digest(blocks, name)) for name in self._names]
        return hashlib.sha256(ascii([*facts, *more]).encode()).hexdigest()[:16]


class RowGroups(Rows):
    """Reads a row group when it is first needed.

    An epoch puts the row groups in a new order and cuts that sequence into lanes of equal length. Offsets take turns
    among the lanes, so a batch draws on one row group of each, and a row group is used up before the lane's next.
    Stored runs depend on this order.
    """

    lanes: int

    def __init__(self, groups: Sequence[RowGroup], decoder: Decoder, names: Sequence[str], memory: float) -> None:
        super().__init__([], decoder, names, memory)
        if whole := [group.file for group in groups if not group.has_ranges]:
            message = f"the server of {whole[0]} does not serve byte ranges, so the table must fit in memory"
            raise drawbar.ConfigError(f"{message}. Raise this limit, or download the file.", "memory_in_mb")
        self._groups, self._read_names = groups, names
        self._starts = np.cumsum([0, *(group.rows for group in groups)])
        self._largest = max(group.size() for group in groups)
        # A lane has two row groups while it passes from one to the next. A power of two divides evenly among ranks.
        fitting = int(np.clip(memory // (2 * self._largest), 1, _MOST_LANES))
        self.lanes = 1 << fitting.bit_length() - 1
        self._should_warn = self.lanes < min(_FEW_LANES, len(groups))

    def take(self, indices: Indices) -> dict[str, Taken]:
        if len(indices) > 2 and (np.diff(indices) == 1).all():  # a pass in order does not come back
            for number in [number for number in self._blocks if self._starts[number + 1] <= indices[0]]:
                del self._blocks[number]
        return super().take(indices)

    def shuffled(self, offsets: Indices, seed: int, epoch: int) -> Indices:
        self._warn_of_few_lanes()
        count, sizes = len(self._groups), np.diff(self._starts)
        sequence = drawbar.permute(np.arange(count), count, drawbar.derive_seed(seed, "row groups"), epoch)
        starts = np.cumsum([0, *sizes[sequence]])
        turns, lanes = np.divmod(offsets, self.lanes)
        shortest, longer = divmod(len(self), self.lanes)
        places = lanes * shortest + np.minimum(lanes, longer) + turns
        slots = np.searchsorted(starts, places, "right") - 1
        indices: Indices = np.empty_like(places)
        for slot in np.unique(slots):
            group, chosen = int(sequence[slot]), slots == slot
            rows = drawbar.permute(
                places[chosen] - starts[slot], int(sizes[group]), drawbar.derive_seed(seed, group), epoch
            )
            indices[chosen] = self._starts[group] + rows
        return indices

    def fingerprint(self) -> str:
        """Reading all values would take an epoch. This takes the footers, and the values of three row groups."""
        last = len(self._groups) - 1
        sampled = [self._groups[number] for number in sorted({0, last // 2, last})]
        values = [self._digest([self._decoder.decode(group, self._names)]) for group in sampled]
        return self._digest([], values, self.lanes, [group.summary(self._names) for group in self._groups])

    def checksum(self) -> str:
        """Of all stored bytes of the fields; for large data, of some row groups and the store's checksums."""
        groups, digest = self._groups, hashlib.sha256()
        if len(groups) > _CHECKED_ROW_GROUPS or sum(group.stored_size(self._names) for group in groups) > CHECKED_WHOLE:
            files = dict.fromkeys(group.file for group in groups)
            digest.update(ascii([store_checksum(file.info) for file in files]).encode())
            groups = groups[:: -(-len(groups) // _SAMPLED_ROW_GROUPS)]
        digest.update(b"".join(in_threads(lambda group: group.checksum(self._names), groups, str(groups[0].file), 4)))
        return digest.hexdigest()[:16]

    def _block(self, number: int) -> Block:
        if number not in self._blocks:
            if len(self._blocks) >= 2 * self.lanes:
                self._blocks.popitem(last=False)
            self._blocks[number] = self._decoder.decode(self._groups[number], self._read_names)
            self._check_memory(sum(map(_arrow_size, self._blocks.values())), self._groups[number])
        self._blocks.move_to_end(number)
        return self._blocks[number]

    def _warn_of_few_lanes(self) -> None:
        if self._should_warn:
            self._should_warn = False
            _log.warning(
                "%s: with row groups of up to %.3g MB, a batch mixes the rows of only %d. Unless the rows are stored "
                "in random order, raise `memory_in_mb` or write smaller row groups.",
                *(self._groups[0].file, self._largest / 1e6, self.lanes),
            )


def _arrow_size(block: Block) -> int:
    return sum(values.nbytes for values in block.values() if isinstance(values, pa.Array))
