"""Which samples a step trains on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from drawbar.base.errors import ConfigError, DrawbarError
from drawbar.base.naming import name_of
from drawbar.base.protocols import Mixer
from drawbar.data.order import Indices
from drawbar.data.source import BoundSource


class Cursor(NamedTuple):
    """The place in the data after `step` steps. It is all that a checkpoint needs of indexed sources."""

    step: int
    consumed: Mapping[str, int]
    carry: Any = None


class Samples(NamedTuple):
    """Samples in order: for each its source, its position in that source's run, and its index."""

    paths: str | list[str]
    """Config paths of sources: one for all samples, or one for each."""
    positions: Indices
    indices: Indices

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, slots: slice | Indices) -> Samples:
        paths = self.paths if isinstance(self.paths, str) else np.array(self.paths)[slots].tolist()
        return Samples(paths, self.positions[slots], self.indices[slots])

    def rows(self) -> list[tuple[str, int, int]]:
        paths = [self.paths] * len(self) if isinstance(self.paths, str) else self.paths
        return list(zip(paths, self.positions.tolist(), self.indices.tolist(), strict=True))


class Planner:
    def __init__(self, sources: Mapping[str, BoundSource], mixer: Mixer | None, batch_size: int) -> None:
        self.sources, self.mixer, self.batch_size = sources, mixer, batch_size
        self._first = next(iter(sources))
        self._collates = {name: name_of(source.collate) for name, source in sources.items()}

    def plan(self, cursor: Cursor) -> tuple[Samples, Cursor] | None:
        """The next step's samples and the cursor after it; `None` if the mixer has not decided yet."""
        if (chosen := self._choose(cursor)) is None:
            return None
        names, after = chosen
        if isinstance(names, str):
            return span(self.sources[names], cursor.consumed.get(names, 0), self.batch_size), after
        self._check_collate(names)
        by_slot = np.array(names)
        positions, indices = np.empty((2, self.batch_size), np.int64)
        for name in set(names):
            slots = np.flatnonzero(by_slot == name)
            positions[slots], indices[slots] = self.sources[name].span(cursor.consumed.get(name, 0), len(slots))
        return Samples([self.sources[name].path for name in names], positions, indices), after

    def advance(self, cursor: Cursor, step: int) -> Cursor | None:
        """The cursor after `step`, from an earlier one."""
        if self.mixer is None:
            return self._unmixed(cursor, step)
        if hasattr(self.mixer, "tally") and cursor.step < step:
            if (tallied := self.mixer.tally(range(cursor.step + 1, step + 1), self.batch_size, cursor.carry)) is None:
                return None
            return Cursor(step, _added(cursor.consumed, tallied[0]), tallied[1])
        while cursor.step < step:
            if (chosen := self._choose(cursor)) is None:
                return None
            cursor = chosen[1]
        return cursor

    def _unmixed(self, cursor: Cursor, step: int) -> Cursor:
        return Cursor(step, {self._first: cursor.consumed.get(self._first, 0) + (step - cursor.step) * self.batch_size})

    def _check_collate(self, names: Sequence[str]) -> None:
        """Otherwise whichever sample came first in a micro-batch would pick the function."""
        for name in dict.fromkeys(names):
            if self._collates[name] != self._collates[names[0]]:
                raise ConfigError(
                    f"differs from that of train_data.{names[0]}, but the mixer puts both in one batch. "
                    "Give them the same, or mix per step.",
                    f"train_data.{name}.collate",
                )

    def _choose(self, cursor: Cursor) -> tuple[str | Sequence[str], Cursor] | None:
        step = cursor.step + 1
        if self.mixer is None:
            return self._first, self._unmixed(cursor, step)
        if (choice := self.mixer.choose(step, self.batch_size, cursor.carry)) is None:
            return None
        names = choice.sources
        if not isinstance(names, str) and len(names) != self.batch_size:
            raise DrawbarError(f"the mixer chose {len(names)} sources for the {self.batch_size} samples of step {step}")
        counts = {names: self.batch_size} if isinstance(names, str) else Counter(names)
        for name in counts:
            if name not in self.sources:
                raise DrawbarError(f"the mixer chose '{name}' for step {step}, which is not in train_data")
        return names, Cursor(step, _added(cursor.consumed, counts), choice.carry)


def _added(consumed: Mapping[str, int], counts: Mapping[str, int]) -> dict[str, int]:
    return {**consumed, **{name: consumed.get(name, 0) + count for name, count in counts.items() if count}}


def span(source: BoundSource, start: int, count: int) -> Samples:
    return Samples(source.path, *source.span(start, count))
