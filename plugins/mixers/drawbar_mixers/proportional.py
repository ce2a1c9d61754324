"""What the mixers that go by shares have in common."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Literal

import attrs
import numpy as np

import drawbar
from drawbar_mixers.allocation import Allocator, Integers
from drawbar_mixers.weights import Floats

_STEPS_AT_ONCE = 2**13


# Frozen, so that a run's signature holds the options of a mixer that was made in Python, too.
@attrs.frozen(kw_only=True, eq=False)
class Proportional(abc.ABC):
    per: Literal["step", "sample"] = "step"
    """Feed a whole step from one source, or mix inside a batch."""

    _names: list[str] = attrs.field(init=False, repr=False)
    _given: Floats = attrs.field(init=False, repr=False)
    _allocator: Allocator = attrs.field(init=False, repr=False)

    def bind(self, sizes: Mapping[str, int | None], seed: int) -> None:
        given = self._given_shares(sizes)
        # Sorted, so that the order in which a config lists its sources does not matter.
        object.__setattr__(self, "_names", sorted(sizes))
        object.__setattr__(self, "_given", given)
        object.__setattr__(self, "_allocator", Allocator(given.mean(axis=1)))

    def choose(self, step: int, size: int, carry: list[int] | None) -> drawbar.MixerChoice | None:
        if not self._is_decided(step):
            return None
        remainders = list(carry or self._allocator.start())
        slots = np.ones(size if self.per == "sample" else 1, np.int64)
        chosen = np.empty(len(slots), object)
        for source, rows, _ in self._allocator.allocate(slots, self._shares(np.array([step])), remainders):
            chosen[rows] = self._names[source]
        return drawbar.MixerChoice(chosen.tolist() if self.per == "sample" else chosen[0], remainders)

    def tally(self, steps: range, size: int, carry: list[int] | None) -> tuple[dict[str, int], list[int]] | None:
        if not self._is_decided(steps[-1]):
            return None
        remainders, counts = list(carry or self._allocator.start()), dict.fromkeys(self._names, 0)
        draws_per_step = size if self.per == "sample" else 1
        for first in steps[::_STEPS_AT_ONCE]:
            some = np.arange(first, min(first + _STEPS_AT_ONCE, steps.stop))
            for source, _, draws in self._allocator.allocate(
                np.full(len(some), draws_per_step), self._shares(some), remainders
            ):
                counts[self._names[source]] += int(draws.sum()) * size // draws_per_step
        return counts, remainders

    @abc.abstractmethod
    def _given_shares(self, sizes: Mapping[str, int | None]) -> Floats:
        """Check the options. Returns a row for each source by sorted name, and a column for each set of weights."""

    def _shares(self, steps: Integers) -> Floats:
        """A row for each source, with one column or one for each step."""
        return self._given

    def _is_decided(self, step: int) -> bool:
        return True

    def _record_shares(self, run: drawbar.Run) -> None:
        if run.rank:  # a step must count once in the window, also when the number of ranks changes inside it
            return
        for name, share in zip(self._names, self._shares(np.array([run.step]))[:, 0].tolist(), strict=True):
            run.record(f"train/source/{name}/share", share)
