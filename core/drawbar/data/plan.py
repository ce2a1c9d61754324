"""Which samples a step trains on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from drawbar.base.errors import ConfigError, DrawbarError
from drawbar.base.naming import name_of
from drawbar.base.protocols import Mixer
from drawbar.config.steps import BatchSizes
from drawbar.data.order import Indices
from drawbar.data.sampler import Place
from drawbar.data.source import BoundSource


class Cursor(NamedTuple):
    """The place in the data after `step` steps. It is all that a checkpoint needs of indexed sources."""

    step: int
    consumed: Mapping[str, int]
    carry: Any = None
    steps: Mapping[str, int] = {}
    """The whole steps that a mixer gave each source."""
    places: Mapping[str, Place] = {}
    """Of the sources that have a sampler."""

    def to_state(self) -> dict[str, Any]:
        places = {name: list(place) for name, place in self.places.items()}
        return self._asdict() | {"steps": dict(self.steps), "places": places}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Cursor:
        places = {name: Place(*place) for name, place in state.get("places", {}).items()}
        return cls(state["step"], state["consumed"], state["carry"], state.get("steps", {}), places)


class Samples(NamedTuple):
    """Samples in order: for each its source, its position in that source's run, and its index."""

    paths: str | list[str]
    """Config paths of sources: one for all samples, or one for each."""
    positions: Indices
    indices: Indices
    skips: bool = False
    """Whether the sources' `skipped_keys` apply. They do to training steps, and not to probes."""

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, slots: slice | Indices) -> Samples:
        paths = self.paths if isinstance(self.paths, str) else np.array(self.paths)[slots].tolist()
        return Samples(paths, self.positions[slots], self.indices[slots], self.skips)

    def rows(self) -> list[tuple[str, int, int]]:
        paths = [self.paths] * len(self) if isinstance(self.paths, str) else self.paths
        return list(zip(paths, self.positions.tolist(), self.indices.tolist(), strict=True))


class Planner:
    def __init__(
        self, sources: Mapping[str, BoundSource], mixer: Mixer | None, batch_size: int | Mapping[int, int]
    ) -> None:
        self.sources, self.mixer, self.batch_sizes = sources, mixer, BatchSizes(batch_size)
        self._skips = any(source.skipped_keys for source in sources.values())
        self._first = next(iter(sources))
        self._collates = {name: name_of(source.collate) for name, source in sources.items()}
        self.epoch_source = self._first if len(sources) == 1 and sources[self._first].length else None
        """The source whose epochs are the run's. A run has epochs only with a single source that has a length."""
        if any(map(self._sets_own_size, sources.values())) and not self.draws_whole_steps():
            self._check_mixable(list(sources))

    def plan(self, cursor: Cursor) -> tuple[Samples, Cursor] | None:
        """The next step's samples and the cursor after it; `None` if the mixer has not decided yet."""
        if (choice := self._choose(cursor)) is None:
            return None
        (names, carry), size = choice, self.batch_sizes.at(cursor.step)
        consumed, places = dict(cursor.consumed), dict(cursor.places)
        if isinstance(names, str):
            source = self.sources[names]
            samples = Samples(
                source.path, *self._take(source, source.items_per_step(size), consumed, places), self._skips
            )
            steps = cursor.steps if self.mixer is None else _added(cursor.steps, {names: 1})
            return samples, Cursor(cursor.step + 1, consumed, carry, steps, places)
        self._check_mixable(names)
        by_slot = np.array(names)
        positions, indices = np.empty((2, size), np.int64)
        for name in dict.fromkeys(names):
            slots = np.flatnonzero(by_slot == name)
            positions[slots], indices[slots] = self._take(self.sources[name], len(slots), consumed, places)
        samples = Samples([self.sources[name].path for name in names], positions, indices, self._skips)
        return samples, Cursor(cursor.step + 1, consumed, carry, cursor.steps, places)

    def advance(self, cursor: Cursor, step: int) -> Cursor | None:
        """The cursor after `step`, from an earlier one. It has no counts of `steps`, which only a run's log needs."""
        for steps, size in self.batch_sizes.stages(range(cursor.step + 1, step + 1)):
            if (tallied := self._tally(steps, size, cursor.carry)) is None:
                return None
            counts, carry = tallied
            consumed, places = dict(cursor.consumed), dict(cursor.places)
            for name, count in counts.items():
                source = self.sources[name]
                skipped = count * source.items_per_step(size) // size
                if source.sampler is not None:
                    skipped, places[name] = source.sampler.skip(place_of(source, cursor.consumed, places), skipped)
                consumed[name] = consumed.get(name, 0) + skipped
            cursor = Cursor(steps[-1], consumed, carry, places=places)
        return cursor

    def step_reaching(self, cursor: Cursor, epochs: float) -> int:
        """The step in which the only source has gone through that many epochs."""
        source = self.sources[self._first]
        if source.sampler is None:
            left = epochs * (source.length or 0) - cursor.consumed.get(source.name, 0)
        else:
            left = source.sampler.items_until(place_of(source, cursor.consumed, cursor.places), epochs)
        sizes = BatchSizes(source.items_per_step(1)) if self._sets_own_size(source) else self.batch_sizes
        return max(sizes.step_reaching(cursor.step, left), 1)

    def epochs_done(self, cursor: Cursor, name: str) -> float:
        """Of a source that has a length."""
        source = self.sources[name]
        if source.sampler is None:
            return cursor.consumed.get(name, 0) / (source.length or 1)
        epoch, offset, items = place_of(source, cursor.consumed, cursor.places)
        return epoch + offset / items

    def draws_whole_steps(self) -> bool:
        choice = self._choose(Cursor(0, {}))
        return choice is None or isinstance(choice[0], str)

    def steps_for(self, samples: Mapping[str, int]) -> dict[str, int]:
        """The steps of the default size that a mixer gave each source, if it draws whole ones."""
        if self.mixer is None or not self.draws_whole_steps():
            return {}
        return {name: count // self.batch_sizes.at(0) for name, count in samples.items()}

    def _take(
        self, source: BoundSource, items: int, consumed: dict[str, int], places: dict[str, Place]
    ) -> tuple[Indices, Indices]:
        """The next positions and indices of a source. Moves `consumed` and `places` past them."""
        start = consumed.get(source.name, 0)
        if source.sampler is None:
            positions, indices = source.span(start, items)
        else:
            indices, places[source.name] = source.sampler.take(place_of(source, consumed, places), items)
            positions = np.arange(start, start + len(indices), dtype=np.int64)
        consumed[source.name] = start + len(indices)
        return positions, indices

    def _tally(self, steps: range, size: int, carry: Any) -> tuple[dict[str, int], Any] | None:
        """Each source's samples in `steps` if all of them had that `size`, and the last carry."""
        if self.mixer is None:
            return {self._first: len(steps) * size}, None
        if hasattr(self.mixer, "tally"):
            tallied = self.mixer.tally(steps, size, carry)
            return None if tallied is None else (_added({}, tallied[0]), tallied[1])
        counts: Counter[str] = Counter()
        for number in steps:
            if (choice := self._choose(Cursor(number - 1, {}, carry))) is None:
                return None
            names, carry = choice
            counts.update({names: size} if isinstance(names, str) else names)
        return counts, carry

    def _sets_own_size(self, source: BoundSource) -> bool:
        return source.has_batch_sampler or any(source.batch_size not in (None, n) for n in self.batch_sizes.sizes)

    def _check_mixable(self, names: Sequence[str]) -> None:
        distinct = dict.fromkeys(names)
        for source in filter(self._sets_own_size, map(self.sources.__getitem__, distinct)):
            raise ConfigError(
                f"sets the size of whole steps, but the mixer {name_of(self.mixer)} mixes sources within a step. "
                "Remove it, or mix per step.",
                f"{source.path}.{'sampler' if source.has_batch_sampler else 'global_batch_size'}",
            )
        for name in distinct:  # otherwise whichever sample came first in a micro-batch would pick the function
            if self._collates[name] != self._collates[names[0]]:
                raise ConfigError(
                    f"differs from that of train_data.{names[0]}, but the mixer puts both in one batch. "
                    "Give them the same, or mix per step.",
                    f"train_data.{name}.collate",
                )

    def _choose(self, cursor: Cursor) -> tuple[str | Sequence[str], Any] | None:
        """The next step's source, or one for each of its samples, and the mixer's carry."""
        if self.mixer is None:
            return self._first, None
        step, size = cursor.step + 1, self.batch_sizes.at(cursor.step)
        if (choice := self.mixer.choose(step, size, cursor.carry)) is None:
            return None
        names = choice.sources
        if not isinstance(names, str) and len(names) != size:
            raise DrawbarError(f"the mixer chose {len(names)} sources for the {size} samples of step {step}")
        for name in [names] if isinstance(names, str) else dict.fromkeys(names):
            if name not in self.sources:
                raise DrawbarError(f"the mixer chose '{name}' for step {step}, which is not in train_data")
        return names, choice.carry


def _added(totals: Mapping[str, int], counts: Mapping[str, int]) -> dict[str, int]:
    return {**totals, **{name: totals.get(name, 0) + count for name, count in counts.items() if count}}


def place_of(source: BoundSource, consumed: Mapping[str, int], places: Mapping[str, Place]) -> Place:
    """A sampler that is added to a run starts the epoch that the source was in."""
    return places.get(source.name) or Place(consumed.get(source.name, 0) // (source.length or 1))


def span(source: BoundSource, start: int, count: int) -> Samples:
    return Samples(source.path, *source.span(start, count))
