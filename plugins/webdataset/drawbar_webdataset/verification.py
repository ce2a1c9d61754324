"""Reads shards from end to end, and reports their problems."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import drawbar
from drawbar_webdataset.decoding import Decoder, SampleError
from drawbar_webdataset.listing import Entry
from drawbar_webdataset.reading import Shard
from drawbar_webdataset.store import Store

_READ_TOGETHER = 4096


class Verifier:
    def __init__(self, store: Store, decoder: Decoder) -> None:
        self._store, self._decoder = store, decoder
        self.samples = 0
        self.layouts: Counter[tuple[str, ...]] = Counter()
        """How many samples have each set of fields."""
        self.examples: dict[tuple[str, ...], str] = {}

    def problems(self, entries: Mapping[str, Entry]) -> Iterator[str]:
        """Checks one shard of each modality. No stored index is trusted."""
        try:
            for entry in entries.values():
                file = self._store.file(entry)
                self._store.evict(file)
                self._store.index(entry._replace(index_folder=None), file)
            shard = Shard(entries, self._store, _READ_TOGETHER)
            for place in range(shard.samples):
                yield from self._sample_problems(shard, place)
        except drawbar.DataError as error:
            yield str(error)

    def _sample_problems(self, shard: Shard, place: int) -> Iterator[str]:
        raw = shard.read(place, None)
        key, layout = raw["__key__"], tuple(raw)[1:]
        self.samples += 1
        self.layouts[layout] += 1
        self.examples.setdefault(layout, f"{key} in {shard.tars[0].name}")
        try:
            self._decoder(raw)
        except SampleError as error:
            yield shard.describe(key, error)
