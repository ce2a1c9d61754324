"""How a global batch is divided among ranks and micro-batches."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from drawbar.data.order import Indices
from drawbar.data.plan import Samples
from drawbar.data.source import BoundSource

_log = logging.getLogger("drawbar.data")


class Splitter:
    """Cuts a global batch down to this rank's micro-batches. Every rank gets as many, though some may be empty."""

    def __init__(self, sources: Mapping[str, BoundSource], data_rank: int, data_size: int, accumulation: int) -> None:
        self._data_rank, self._data_size, self._accumulation = data_rank, data_size, accumulation
        self._by_lane = {
            path: (source.length or 1, _rank_of_lanes(source, data_size))
            for path, source in sources.items()
            if (source.lanes or 0) >= data_size
        }
        for path, source in sources.items():
            if source.lanes and path not in self._by_lane and data_rank == 0:
                _log.warning(
                    "%s has %d lanes for %d ranks, so ranks will fetch the same data.", path, source.lanes, data_size
                )

    def split(self, samples: Samples, accumulate: bool = True) -> list[Samples]:
        own = samples if self._data_size == 1 else self._own(samples)
        if self._accumulation == 1 or not accumulate:
            return [own]
        count = min(self._accumulation, -(-len(samples) // self._data_size))
        edges = [-(-len(own) * part // count) for part in range(count + 1)]
        return [own.select(slice(edges[part], edges[part + 1])) for part in range(count)]

    def shares(self, samples: Samples) -> list[range] | None:
        """The numbers of each rank's micro-batches, if the config alone decides them."""
        return None

    def nearby(self, samples: Samples, at_least: int) -> Samples:
        """This rank's own, if those of others would mean fetching their shards. Otherwise all."""
        own = self._own(samples) if self._by_lane else samples
        return own if len(own) >= at_least else samples

    def _own(self, samples: Samples) -> Samples:
        return samples.select(np.flatnonzero(self._owners(samples) == self._data_rank))

    def of_other_ranks(self, samples: Samples) -> Samples:
        return samples.select(np.flatnonzero(self._owners(samples) != self._data_rank))

    def _owners(self, samples: Samples) -> Indices:
        owners = np.arange(len(samples), dtype=np.int64) * self._data_size // len(samples)
        for path, (length, rank_of_lane) in self._by_lane.items():
            lanes = samples.positions % length % len(rank_of_lane)
            owners = np.where(np.asarray(samples.paths) == path, rank_of_lane[lanes], owners)
        return owners


class FixedSplitter(Splitter):
    """Cuts every step into micro-batches of `size`, whatever the number of ranks. Each rank takes a run of them."""

    def __init__(self, sources: Mapping[str, BoundSource], data_rank: int, data_size: int, size: int) -> None:
        super().__init__(sources, data_rank, data_size, accumulation=1)
        self._size, self._with_lanes = size, [source for source in sources.values() if source.lanes]

    def split(self, samples: Samples, accumulate: bool = True) -> list[Samples]:
        if not accumulate:
            return [samples.select(slice(0 if self._data_rank else None))]
        samples, size, shares = self._in_lane_order(samples), self._size, self.shares(samples)
        own = [samples.select(slice(number * size, (number + 1) * size)) for number in shares[self._data_rank]]
        return own + [samples.select(slice(0))] * (max(map(len, shares)) - len(own))

    def shares(self, samples: Samples) -> list[range]:
        count = -(-len(samples) // self._size)
        edges = [-(-count * rank // self._data_size) for rank in range(self._data_size + 1)]
        return list(map(range, edges, edges[1:]))

    def of_other_ranks(self, samples: Samples) -> Samples:
        return samples  # only a rank that has none of its own asks

    def _own(self, samples: Samples) -> Samples:
        share = self.shares(samples)[self._data_rank]
        return self._in_lane_order(samples).select(slice(share.start * self._size, share.stop * self._size))

    def _in_lane_order(self, samples: Samples) -> Samples:
        """So that a rank keeps reading the same few lanes, and with them the same shards."""
        if not self._with_lanes:
            return samples
        places = np.arange(len(samples)) / len(samples)
        for source in self._with_lanes:
            assert source.lanes is not None
            place_of_lane = np.asarray(getattr(source.dataset, "lane_places", range(source.lanes))) / source.lanes
            lanes = samples.positions % (source.length or 1) % source.lanes
            places = np.where(np.asarray(samples.paths) == source.path, place_of_lane[lanes], places)
        return samples.select(np.argsort(places, kind="stable"))


def _rank_of_lanes(source: BoundSource, data_size: int) -> Indices:
    if (places := getattr(source.dataset, "lane_places", None)) is None:
        return np.arange(source.lanes or 1, dtype=np.int64) % data_size
    return np.asarray(places, np.int64) * data_size // len(places)
