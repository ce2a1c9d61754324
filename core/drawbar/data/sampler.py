"""A torch sampler or batch sampler as a source's order. Each epoch is drawn whole, from the seed and its number."""

from __future__ import annotations

import array
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from drawbar.base import rng
from drawbar.base.errors import ConfigError
from drawbar.data.order import Indices
from drawbar.data.sampler_copies import attributes_of, reseeded_copy, with_nested

_RANKS = ("rank", "global_rank", "process_index")
_RANK_COUNTS = ("num_replicas", "world_size", "num_processes")
# A sampler is taken to be endless beyond all of: its length, this many passes over the dataset, and this many indices.
_MAX_PASSES, _MAX_INDICES = 100, 2_000_000
_EPOCHS_COMPARED = 32


class Place(NamedTuple):
    """A position in a sampler's order. Its items are what the sampler yields: indices, or batches."""

    epoch: int = 0
    offset: int = 0
    items: int = 1
    """Of the whole epoch, if `offset` is not 0."""


class Epoch(NamedTuple):
    indices: Indices
    edges: Indices | None
    """Where each batch begins, and where the last ends. `None` if the sampler yields single indices."""

    @property
    def items(self) -> int:
        return len(self.indices) if self.edges is None else len(self.edges) - 1

    def samples_before(self, offset: int) -> int:
        return offset if self.edges is None else int(self.edges[offset])

    def digest(self) -> str:
        parts = [each.astype("<i8").tobytes() for each in self if each is not None]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


class SamplerOrder:
    def __init__(self, sampler: Any, length: int, seed: int, path: str) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
            found = type(sampler).__name__
            raise ConfigError(f"expected an object whose __iter__ starts a new epoch each time, got a {found}", path)
        parts = list(with_nested(sampler))
        for part in parts:
            refuse_splitting_by_rank(attributes_of(part), path)
        self._sampler, self._length, self._seed, self._path = sampler, length, seed, path
        self._stated_items = _stated_length(reseeded_copy(sampler, seed), seed)
        self.first = self._draw_first()
        self.batched = self.first.edges is not None
        self._latest = 0, self.first
        # How many epochs in a row must have one size before the later ones are taken to have it too.
        self._epochs_compared = math.inf if self._stated_items is None else _EPOCHS_COMPARED
        if self._stated_items == self.first.items and not any(hasattr(part, "set_epoch") for part in parts):
            self._epochs_compared = 2

    def epoch(self, number: int) -> Epoch:
        if number != self._latest[0]:
            if number.bit_count() == 1:  # rare enough to cost nothing
                self._check_unchanged()
            self._latest = number, self._draw(self._copy(number), number)
        return self._latest[1]

    def take(self, place: Place, items: int) -> tuple[Indices, Place]:
        """The samples of the next `items`, which may run into later epochs, and the place after them."""
        number, offset, pieces = place.epoch, place.offset, []
        while items:
            epoch = self.epoch(number)
            start = min(offset, epoch.items)  # an accepted change may have shortened the epoch
            end = min(start + items, epoch.items)
            pieces.append(epoch.indices[epoch.samples_before(start) : epoch.samples_before(end)])
            items -= end - start
            number, offset = (number + 1, 0) if end == epoch.items else (number, end)
        return np.concatenate(pieces), Place(number, offset, epoch.items)

    def skip(self, place: Place, items: int) -> tuple[int, Place]:
        """As `take`, but it only counts the samples."""
        first = self.epoch(place.epoch)
        start = min(place.offset, first.items)
        number, passed, samples = self._whole_epochs(place.epoch, math.inf, start + items)
        last, offset = self.epoch(number), start + items - passed
        return samples + last.samples_before(offset) - first.samples_before(start), Place(number, offset, last.items)

    def items_until(self, place: Place, epochs: float) -> float:
        """From `place` to the point at which `epochs` are done; 0 if that is behind it."""
        if epochs <= place.epoch:
            return 0
        number, items, _ = self._whole_epochs(place.epoch, int(epochs), math.inf)
        rest = (epochs - number) * self.epoch(number).items if epochs > number else 0
        return max(items + rest - place.offset, 0)

    def _whole_epochs(self, number: int, stop: float, max_items: float) -> tuple[int, int, int]:
        """Pass over epochs from `number`, within both limits. Returns the next, and the items and samples passed."""
        items = samples = 0
        sizes: list[tuple[int, int]] = []
        while number < stop and (epoch := self.epoch(number)).items <= max_items - items:
            sizes.append((epoch.items, len(epoch.indices)))
            count = 1
            if len(sizes) == self._epochs_compared and len(set(sizes)) == 1:
                jump = int(min(stop - number, (max_items - items) / epoch.items))
                last = self.epoch(number + jump - 1)
                count = jump if (last.items, len(last.indices)) == sizes[0] else 1
            number, items, samples = number + count, items + count * epoch.items, samples + count * len(epoch.indices)
        return number, items, samples

    def _copy(self, number: int) -> Any:
        return reseeded_copy(self._sampler, rng.derive_seed(self._seed, "sampler's generators", number))

    def _check_unchanged(self) -> None:
        if self._draw(self._copy(0), 0).digest() != self.first.digest():
            message = "was changed during the run, which a resume could not repeat. Change its order in set_epoch()."
            raise ConfigError(message, self._path)

    def _draw_first(self) -> Epoch:
        """Twice, the second time with any counter as the first time left it."""
        used, again = self._copy(0), self._copy(0)
        pairs = list(zip(with_nested(used), with_nested(again), strict=True))
        first = self._draw(used, 0)
        for one, other in pairs:
            for name, value in attributes_of(one).items():
                if isinstance(value, int | float):
                    object.__setattr__(other, name, value)
        if self._draw(again, 0).digest() != first.digest():
            raise ConfigError(
                "gives another order when the same epoch is drawn again, so ranks and resumes would disagree. Draw "
                "from the global generators or from one that is its attribute, and take the epoch from set_epoch().",
                self._path,
            )
        return first

    def _draw(self, sampler: Any, number: int) -> Epoch:
        indices, edges = array.array("q"), [0]
        limit = max(_MAX_PASSES * self._length, _MAX_INDICES)
        with rng.seeded(rng.derive_seed(self._seed, "sampler", number)):
            for part in with_nested(sampler):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(number)
            for count, item in enumerate(sampler):
                if type(item) is int:
                    indices.append(item)
                else:
                    self._add(item, indices, edges)
                if len(indices) > limit and count > (self._stated_items or 0):
                    raise ConfigError(f"has not ended after {limit:,} indices. Let it end with each epoch.", self._path)
        epoch = Epoch(np.array(indices, np.int64), np.array(edges, np.int64) if len(edges) > 1 else None)
        if not len(indices):
            raise ConfigError(f"gives no samples in epoch {number}", self._path)
        if len(outside := epoch.indices[(epoch.indices < 0) | (epoch.indices >= self._length)]):
            raise ConfigError(f"gives the index {outside[0]}, but the source has {self._length:,} samples", self._path)
        if epoch.edges is not None and edges[-1] != len(indices):
            raise ConfigError("gives both batches and single indices", self._path)
        return epoch

    def _add(self, item: Any, indices: array.array[int], edges: list[int]) -> None:
        value = item.tolist() if hasattr(item, "tolist") else item
        try:
            if not isinstance(value, Iterable):
                indices.append(value)
                return
            indices.extend(iter(value))
        except (TypeError, OverflowError):
            raise ConfigError(f"must give indices or lists of them, got {item!r:.60}", self._path) from None
        if len(indices) > edges[-1]:  # an empty batch is no step
            edges.append(len(indices))


def refuse_splitting_by_rank(settings: Mapping[str, Any], path: str) -> None:
    """`settings` are a sampler's attributes or arguments. A number of ranks without a rank may only size its groups."""
    if any(name in settings for name in _RANKS) and any(settings.get(name, 1) != 1 for name in _RANK_COUNTS):
        raise ConfigError(
            "splits the samples by rank. Drawbar does that itself, so most of them would be left out. "
            "Give a sampler of the whole dataset, or none for a plain shuffle.",
            path,
        )


def _stated_length(sampler: Any, seed: int) -> int | None:
    try:
        with rng.seeded(seed):
            return len(sampler) if isinstance(sampler, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):  # as from a BatchSampler of one that has no length
        return None
