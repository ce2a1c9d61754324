"""The `webdataset` source."""

from __future__ import annotations

import hashlib
import json
import logging
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

import drawbar
from drawbar_webdataset.cache import parse_size
from drawbar_webdataset.checksum import checksum_of
from drawbar_webdataset.decoding import Decoder, SampleError, Undecodable
from drawbar_webdataset.listing import Entry, Lister
from drawbar_webdataset.order import Indices, LaneOrder
from drawbar_webdataset.reading import Shard, keep_freed_memory
from drawbar_webdataset.store import DEFAULT_CACHE_SIZE, DEFAULT_RETRY_IN_S, Store, thread_map
from drawbar_webdataset.urls import SHARD_SUFFIX, is_local, is_plain_file

_HEAD_BYTES = 16 << 10
_MAX_LANES = 1_000_000
_DROP_RATE_WINDOW = 10_000
_log = logging.getLogger("drawbar.webdataset")


class WebDataset:
    """Tar shards as the webdataset library writes them, read at any sample.

    `shards` is a brace pattern, a glob, a folder, a wids index or a wdinfo.json on any URL; a list of those; or a
    mapping from the names of modalities to those, for parallel shards.

    Args:
        decode: True gives images as float tensors, and false leaves bytes. Also an image format of the library, such
            as `torchl`, or a mapping from fields to those or to functions.
        fields: Those to read, or a mapping from new names to them. `jpg;png` takes the first that is there.
        on_error: `skip` drops the samples that cannot be decoded.
        max_skipped: The largest fraction of samples that may be dropped.
        lanes: How many places the shuffle reads from at a time.
        allow_pickle: Fields that may be unpickled.
        allow_pipe: Whether a manifest may name `pipe:` commands.
        cache_dir: By default drawbar/webdataset in the user's cache folder.
        cache_size: The limit on remote and decompressed data in the cache.
        retry_in_s: How long a failed request or command is retried.
    """

    draws_random = False

    def __init__(
        self,
        shards: str | Path | Sequence[str | Path] | Mapping[str, str | Path | Sequence[str | Path]],
        *,
        decode: bool | str | Mapping[str, bool | str | Callable[[bytes], Any]] = True,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.01,
        lanes: int = 64,
        allow_pickle: Sequence[str] = (),
        allow_pipe: bool = False,
        cache_dir: Path | str | None = None,
        cache_size: int | str = DEFAULT_CACHE_SIZE,
        retry_in_s: float = DEFAULT_RETRY_IN_S,
    ) -> None:
        if not 0 <= max_skipped <= 1:
            raise drawbar.ConfigError(f"must be a fraction from 0 to 1, got {max_skipped}", "max_skipped")
        if not 1 <= lanes <= _MAX_LANES:
            raise drawbar.ConfigError(f"must be at least 1 and at most {_MAX_LANES:,}, got {lanes}", "lanes")
        if on_error not in ("raise", "skip"):
            raise drawbar.ConfigError(f"must be 'raise' or 'skip', got {on_error!r}", "on_error")
        try:
            self._store = Store(cache_dir, parse_size(cache_size), retry_in_s)
        except ValueError as error:
            raise drawbar.ConfigError(str(error), "cache_size") from None
        self._decoder = Decoder(decode, fields, allow_pickle)
        self._max_skipped = max_skipped if on_error == "skip" else None
        self._modalities = self._counted(Lister(retry_in_s, allow_pipe), shards)
        leading = next(iter(self._modalities.values()))
        if len(self._modalities) == 1:
            _check_duplicates(leading)
        self._order = LaneOrder(np.array([entry.samples for entry in leading], np.int64), lanes)
        self._is_local = all(is_plain_file(entry.url) for entries in self._modalities.values() for entry in entries)
        # Files that are read in place gain nothing from staying with one rank, and ranks get even shares without.
        self.lanes = None if self._is_local else self._order.lanes
        self.lane_places = self._order.lane_places
        self._open: dict[int, Shard] = {}
        self._process = os.getpid()
        self._check_counts()
        if self._decoder.choices_need_checking and len(self):
            (first,), _ = self._locate([0])
            self._decoder.check_choices(field for tar in first.tars for field in tar.fields)
        keep_freed_memory()

    def __len__(self) -> int:
        return self._order.total

    def __getitem__(self, index: int) -> dict[str, Any] | None:
        index = operator.index(index)
        return self.__getitems__([index + len(self) if index < 0 else index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any] | None]:
        shards, places = self._locate(indices)
        wanted = self._decoder.wanted
        if self._is_local:
            samples: list[Any] = [shard.read(place, wanted) for shard, place in zip(shards, places, strict=True)]
        else:
            samples = self._fetch(shards, places, in_a_row=len(indices) > 1 and bool(np.all(np.diff(indices) == 1)))
        if self._decoder.changes_nothing:
            return samples
        return [self._decode(sample, shard) for sample, shard in zip(samples, shards, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def sample_key(self, index: int) -> str:
        (shard,), (place,) = self._locate([index])
        return shard.key(place)

    def shuffled(self, offsets: Indices, seed: int, epoch: int) -> Indices:
        return self._order.shuffled(offsets, seed, epoch)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self._decoder.settings(), self._order.lanes]).encode())
        for name, entries in self._modalities.items():
            digest.update(json.dumps([name, [(e.samples, e.digest or e.md5 or e.size) for e in entries]]).encode())
            # Another tool's manifest may give nothing but counts, and looking into every shard would take too long.
            unknown = [entry for entry in entries if entry.samples and not entry.digest and not entry.md5]
            for entry in unknown[:1] + unknown[1:][-1:]:
                digest.update(self._store.file(entry).head(_HEAD_BYTES))
        return digest.hexdigest()[:16]

    def checksum(self) -> str | None:
        """Covers the middle of large members, which `fingerprint` leaves out.

        `None` for remote shards in another tool's manifest: they would have to be fetched whole to be indexed.
        """
        entries = [entry for entries in self._modalities.values() for entry in entries]
        if not all(entry.digest or is_local(entry.url) for entry in entries):
            return None
        counts = [entry.samples or 0 for entry in next(iter(self._modalities.values()))]
        return checksum_of(counts, self._open_verified_shard, self._decoder.wanted)

    def check_drops(self, dropped: int, read: int) -> None:
        # Rounded up, so that a bad sample early in the run does not count as a large fraction.
        window = min(len(self), _DROP_RATE_WINDOW)
        if self._max_skipped is not None and dropped > round(self._max_skipped * -(-read // window) * window, 6):
            raise drawbar.DataError(
                f"{dropped:,} of {read:,} samples could not be decoded, which is more than max_skipped "
                f"({self._max_skipped:g}) allows. `drawbar shards verify` lists them."
            )

    def _counted(self, lister: Lister, shards: Any) -> dict[str, list[Entry]]:
        modalities = lister.modalities(shards)
        if not (uncounted := [entry for entries in modalities.values() for entry in entries if entry.samples is None]):
            return modalities
        found = self._store.index_all(uncounted)
        lister.compare_totals({url: summary.samples for url, summary in found.items()})
        return {
            name: [
                entry._replace(samples=summary.samples, digest=summary.digest, indexed_at_start=True)
                if (summary := found.get(entry.url))
                else entry
                for entry in entries
            ]
            for name, entries in modalities.items()
        }

    def _check_counts(self) -> None:
        if len(self._modalities) > 1:
            for number, row in enumerate(zip(*self._modalities.values(), strict=True)):
                if len({entry.samples for entry in row}) > 1:
                    self._open_shard(number)  # raises, naming the keys that differ

    def _locate(self, indices: Sequence[int]) -> tuple[list[Shard], list[int]]:
        if len(indices) and not 0 <= min(indices) <= max(indices) < len(self):
            raise IndexError(f"there are only {len(self):,} samples")
        given = np.asarray(indices, np.int64)
        found = self._order.starts.searchsorted(given, side="right") - 1
        numbers, places = found.tolist(), (given - self._order.starts[found]).tolist()
        if self._process != os.getpid():
            self._open, self._process = {}, os.getpid()
        closed = []
        for number in dict.fromkeys(numbers):
            if number in self._open:
                self._open[number] = self._open.pop(number)  # least recently used first
            else:
                closed.append(number)
        opened = map(self._open_shard, closed) if self._is_local else thread_map(self._open_shard, closed)
        self._open.update(zip(closed, opened, strict=True))
        located = [self._open[number] for number in numbers]
        while len(self._open) > 2 * self._order.lanes:
            del self._open[next(iter(self._open))]
        return located, places

    def _open_shard(self, number: int) -> Shard:
        entries = {name: entries[number] for name, entries in self._modalities.items()}
        return Shard(entries, self._store, self._order.block)

    def _open_verified_shard(self, number: int) -> Shard:
        """A local shard may have been edited under its manifest, so its index comes from the shard itself."""
        row = {name: entries[number] for name, entries in self._modalities.items()}
        row = {name: e._replace(index_folder=None) if is_local(e.url) else e for name, e in row.items()}
        return Shard(row, self._store, self._order.block)

    def _fetch(self, shards: list[Shard], places: list[int], in_a_row: bool) -> list[dict[str, Any]]:
        """Read the samples, fetching those that are not cached in parallel."""
        runs: dict[Shard, range] = {}
        for shard, place in zip(shards, places, strict=True) if in_a_row else ():
            runs[shard] = range(runs[shard].start if shard in runs else place, place + 1)

        def read(slot: int) -> dict[str, Any]:
            return shards[slot].read(places[slot], self._decoder.wanted, runs.get(shards[slot]))

        uncached = [
            slot
            for slot, (shard, place) in enumerate(zip(shards, places, strict=True))
            if not all(tar.is_cached(place, runs.get(shard)) for tar in shard.tars)
        ]
        # Cached samples go first, before new downloads evict them.
        samples = {slot: read(slot) for slot in sorted(set(range(len(shards))) - set(uncached))}
        samples.update(zip(uncached, thread_map(read, uncached), strict=True))
        return [samples[slot] for slot in range(len(shards))]

    def _decode(self, raw: dict[str, Any], shard: Shard) -> dict[str, Any] | None:
        key = raw["__key__"]
        try:
            return self._decoder(raw)
        except SampleError as error:
            problem = shard.describe(key, error)
            if not isinstance(error, Undecodable):
                raise drawbar.DataError(problem) from None
            if self._max_skipped is None:
                raise drawbar.DataError(f"{problem} To drop such samples, set on_error: skip.") from None
            _log.warning("%s It is skipped.", problem)
            return None


def _check_duplicates(entries: Sequence[Entry]) -> None:
    """A shard that is there both plain and compressed is a mistake. Other duplicates may be meant, to oversample."""
    seen: dict[str, Entry] = {}
    repeated = []
    for entry in entries:
        if not entry.samples or not entry.digest or (first := seen.setdefault(entry.digest, entry)) is entry:
            continue
        repeated.append(problem := f"{first.name} and {entry.name} hold the same samples")
        if first.url != entry.url and SHARD_SUFFIX.sub("", first.url) == SHARD_SUFFIX.sub("", entry.url):
            raise drawbar.DataError(f"{problem}. Remove one, or name the shards with a glob such as *.tar.")
    if repeated:
        _log.warning("%s. Both are used.", repeated[0])
