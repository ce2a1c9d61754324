"""Reads the bytes of samples from one shard, or from one shard of each modality."""

from __future__ import annotations

import functools
import os
import resource
from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np

import drawbar
from drawbar_webdataset.cache import entry_name
from drawbar_webdataset.decoding import SampleError
from drawbar_webdataset.index import Index
from drawbar_webdataset.listing import Entry
from drawbar_webdataset.shard_file import ShardFile
from drawbar_webdataset.store import REINDEX, Store
from drawbar_webdataset.tar import CHECKED_BYTES, DIGESTED_WHOLE
from drawbar_webdataset.urls import printable, reading_errors

_FETCH_BYTES = 4 << 20
_MAX_GAP = 4096  # headers and padding; anything wider is another sample's, and not worth fetching
_PLANS_KEPT = 256


class Tar:
    """One open tar. What is not a plain local file is read from the cache, in ranges or as a whole copy."""

    _open_files = 0

    def __init__(self, entry: Entry, file: ShardFile, index: Index, store: Store, block: int, prefix: str) -> None:
        self._descriptor: int | None = None
        self.name, self._entry, self._file, self.index, self._store = file.name, entry, file, index, store
        self.fields = [prefix + field for field in index.summary.fields]
        # A memoryview gives Python's own integers, several times faster than an array.
        self._first, self._field, self._offset, self._size, self._check = (column.data for column in index[3:])
        self._path = None if index.summary.compressed else file.path
        self._cache_name, self._range_prefix = store.cache_name(file), store.range_prefix(file)
        self._has_ranges = not index.summary.compressed and file.stat.size is not None
        self._block = block
        self._fetched_together = max(
            min(_FETCH_BYTES * index.summary.samples // max(index.summary.length, 1), block), 1
        )
        self._plans: dict[range, dict[int, tuple[str, int, int]]] = {}
        if self._path and Tar._open_files < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3:
            with reading_errors(self._file.url):
                self._descriptor = os.open(self._path, os.O_RDONLY)
            Tar._open_files += 1

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)
            type(self)._open_files -= 1

    def read(self, place: int, sample: dict[str, Any], wanted: frozenset[str] | None, run: range | None) -> None:
        """Add the fields at `place` to `sample`. `run` are the places that are being read in a row, if any are."""
        descriptor = self._descriptor
        for member in range(self._first[place], self._first[place + 1]):
            field = self.fields[self._field[member]]
            if wanted is not None and field not in wanted:
                continue
            size = self._size[member]
            if descriptor is None:
                content = self._read_without_descriptor(place, member, run)
            else:
                content = os.pread(descriptor, size, self._offset[member])
            if len(content) != size or crc32(content[:CHECKED_BYTES]) != self._check[member]:
                raise self._changed(sample["__key__"], place, member, run)
            sample[field] = content

    def is_cached(self, place: int, run: range | None) -> bool:
        if self._path or self._store.data.has(self._cache_name):
            return True
        part = self._plan(place, run).get(self._first[place])
        return part is not None and self._store.data.has(part[0])

    def _read_without_descriptor(self, place: int, member: int, run: range | None) -> bytes:
        start, descriptor = 0, None if self._path else self._store.data.open(self._cache_name)
        if self._path:
            with reading_errors(self._file.url):
                descriptor = os.open(self._path, os.O_RDONLY)
        elif descriptor is None and (part := self._plan(place, run).get(member)):
            name, start, end = part
            descriptor = self._store.fetch(self._file, name, lambda write: write(self._file.read(start, end)))
        elif descriptor is None:
            descriptor = self._store.copy(self._file)
        try:
            return os.pread(descriptor, self._size[member], self._offset[member] - start)
        finally:
            os.close(descriptor)

    def _plan(self, place: int, run: range | None) -> dict[int, tuple[str, int, int]]:
        """For the members fetched along with `place`: a cache entry and its range. Empty if all the tar is needed."""
        if not self._has_ranges or self._file.ignores_ranges:
            return {}
        # Unshuffled ranks alternate within a block, so each fetches just its own run.
        first = place - place % self._block
        around = run or range(first, min(first + self._block, self.index.summary.samples))
        first = place - (place - around.start) % self._fetched_together
        places = range(first, min(first + self._fetched_together, around.stop))
        if (plan := self._plans.get(places)) is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans = {}
            plan = self._plans[places] = self._ranges(places)
        return plan

    def _ranges(self, places: range) -> dict[int, tuple[str, int, int]]:
        members = np.arange(self._first[places.start], self._first[places.stop])
        members = members[np.argsort(self.index.offset[members])]
        starts = self.index.offset[members]
        ends = starts + self.index.size[members]
        groups = np.split(np.arange(len(members)), np.flatnonzero(starts[1:] - ends[:-1] > _MAX_GAP) + 1)
        if (
            len(groups) > max(len(self.fields), len(places) // 4)
            and self.index.summary.length <= self._store.limit // 2
        ):
            return {}  # so scattered that it would take about a request a sample
        plan: dict[int, tuple[str, int, int]] = {}
        for group in groups:
            start, end = int(starts[group[0]]), int(ends[group[-1]])
            plan |= dict.fromkeys(members[group].tolist(), (entry_name(self._range_prefix, start, end), start, end))
        return plan

    def _changed(self, key: str, place: int, member: int, run: range | None) -> drawbar.DataError:
        self._store.evict(self._file)
        if not self._path and (part := self._plan(place, run).get(member)):
            self._store.data.remove(part[0])
        advice = REINDEX if self._entry.index_folder else "The next start indexes it again."
        problem = f"was changed or truncated since it was indexed, at sample {printable(key)}"
        return drawbar.DataError(f"{self.name} {problem}. {advice}")


class Shard:
    """The tars of all modalities at one place of the list, joined by key."""

    def __init__(self, entries: Mapping[str, Entry], store: Store, block: int) -> None:
        files = {name: store.file(entry) for name, entry in entries.items()}
        indexes = joined({name: (entry.name, store.index(entry, files[name])) for name, entry in entries.items()})
        self.tars = [
            Tar(entry, files[name], indexes[name], store, block, f"{name}." if name else "")
            for name, entry in entries.items()
        ]
        leading = next(iter(indexes.values()))
        self.samples = leading.summary.samples
        self._key_bytes, self._key_start = leading.key_bytes.tobytes(), leading.key_start.data

    @property
    def content_size(self) -> int:
        """The bytes in all members, without headers and padding."""
        return sum(int(tar.index.size.sum()) for tar in self.tars)

    def samples_with_large_members(self) -> list[int]:
        """The places of the samples that the digest covers only in part."""
        largest = [np.maximum.reduceat(tar.index.size, tar.index.first_member[:-1]) for tar in self.tars]
        return np.flatnonzero(np.max(largest, axis=0) > DIGESTED_WHOLE).tolist()

    def key(self, place: int) -> str:
        return self._key_bytes[self._key_start[place] : self._key_start[place + 1]].decode("utf-8", "backslashreplace")

    def read(self, place: int, wanted: frozenset[str] | None, run: range | None = None) -> dict[str, Any]:
        sample = {"__key__": self.key(place)}
        for tar in self.tars:
            tar.read(place, sample, wanted, run)
        return sample

    def describe(self, key: str, error: SampleError) -> str:
        shards = {field: tar.name for tar in self.tars for field in tar.fields}
        if error.field in shards:
            return printable(f"{shards[error.field]}: sample {key} {error}")
        names = " and ".join(tar.name for tar in self.tars)
        return printable(f"{names}: sample {key} {error} {drawbar.suggest(error.field, shards)}")


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives each freed batch back to the system, and getting the pages again takes longer than reading into them.

    Once it has seen a block of this size freed, it keeps twice as much. The block is never touched, so it is free.
    """
    bytes(30 << 20)


def joined(indexes: Mapping[str, tuple[str, Index]]) -> dict[str, Index]:
    """Each modality's index, given with its shard's name, in the order of the first."""
    (first_name, (first_shard, first)), *others = indexes.items()
    result = {first_name: first}
    keys = first.keys() if others else []
    for name, (shard, index) in others:
        places = {key: place for place, key in enumerate(index.keys())}
        sides = (first_shard, shard, set(keys) - places.keys()), (shard, first_shard, places.keys() - keys)
        for has, lacks, missing in sides:
            if missing:
                samples = printable(min(missing)) + (f" and {len(missing) - 1:,} more" if len(missing) > 1 else "")
                raise drawbar.DataError(f"parallel shards differ: {lacks} lacks sample {samples} of {has}")
        result[name] = index.in_order_of(first, np.array([places[key] for key in keys], np.int64))
    return result
