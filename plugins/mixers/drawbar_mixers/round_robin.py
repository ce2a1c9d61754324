"""Sources in turn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs
import numpy as np

import drawbar
from drawbar_mixers.weights import checked

Carry = dict[str, Any]


@attrs.frozen(kw_only=True, eq=False)
class RoundRobin:
    """Serves the sources in the order of `train_data`, each for as many turns in a row as `ratios` says, by default 1.

    A turn is a step, or with `per: sample` a sample.
    """

    ratios: dict[str, int | None] | None = None
    per: Literal["step", "sample"] = "step"

    _turns: dict[str, int] = attrs.field(init=False, repr=False)

    def bind(self, sizes: Mapping[str, int | None], seed: int) -> None:
        ratios = dict.fromkeys(sizes, 1) if self.ratios is None else checked(self.ratios, sizes, "ratios")
        object.__setattr__(self, "_turns", {name: ratios[name] for name in sizes})

    def choose(self, step: int, size: int, carry: Carry | None) -> drawbar.MixerChoice:
        count = size if self.per == "sample" else 1
        order, first, after = self._take(count, carry)
        ends = np.cumsum([self._turns[name] for name in order])
        places = np.searchsorted(ends, np.arange(first, first + count) % ends[-1], side="right")
        names = [order[place] for place in places.tolist()]
        return drawbar.MixerChoice(names if self.per == "sample" else names[0], after)

    def tally(self, steps: range, size: int, carry: Carry | None) -> tuple[dict[str, int], Carry]:
        turns_per_step = size if self.per == "sample" else 1
        order, first, after = self._take(len(steps) * turns_per_step, carry)
        before, until = self._served(order, first), self._served(order, after["turn"])
        return {name: (until[name] - before[name]) * size // turns_per_step for name in order}, after

    def _take(self, count: int, carry: Carry | None) -> tuple[list[str], int, Carry]:
        """The order is carried, since a resume does not notice that a config's keys were rearranged."""
        order, first = (carry["order"], carry["turn"]) if carry else (list(self._turns), 0)
        return order, first, {"order": order, "turn": first + count}

    def _served(self, order: list[str], turns: int) -> dict[str, int]:
        rounds, rest = divmod(turns, sum(self._turns.values()))
        served = {}
        for name in order:
            served[name] = rounds * self._turns[name] + min(rest, self._turns[name])
            rest = max(rest - self._turns[name], 0)
        return served
