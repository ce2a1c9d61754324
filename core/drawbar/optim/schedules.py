"""The built-in schedules. Each gives the factor on the learning rate from the number of steps done."""

from __future__ import annotations

import math
from typing import Literal

import attrs
import numpy as np
from attrs.validators import deep_mapping, ge, gt

from drawbar.base.errors import ConfigError


@attrs.frozen(kw_only=True)
class _Warmed:
    warmup_steps: int = attrs.field(default=0, validator=ge(0))
    """Steps of a linear rise to the full rate."""

    def __call__(self, step: int) -> float:
        # The first step already moves the weights, and the last one of the warm-up has the full rate.
        return (step + 1) / self.warmup_steps * self._factor(step) if step < self.warmup_steps else self._factor(step)

    def _factor(self, step: int) -> float:
        return 1.0


@attrs.frozen(kw_only=True)
class Constant(_Warmed):
    """The full rate, after a linear warm-up over `warmup_steps`."""


@attrs.frozen(kw_only=True)
class Piecewise(_Warmed):
    """`points` maps a number of steps done to the factor from there on; it is 1 before the first.

    With `interpolate`, the factor moves in a straight line from point to point.
    """

    points: dict[int, float] = attrs.field(validator=deep_mapping(ge(0), ge(0)))
    interpolate: bool = False

    def _factor(self, step: int) -> float:
        starts, factors = zip(*sorted(({0: 1.0} | self.points).items()), strict=True)
        if self.interpolate:
            return float(np.interp(step, starts, factors))
        return float(factors[sum(start <= step for start in starts) - 1])


@attrs.frozen(kw_only=True)
class _Decaying(_Warmed):
    total_steps: int = attrs.field(validator=gt(0))
    final_factor: float = attrs.field(default=0.0, validator=ge(0))

    def __attrs_post_init__(self) -> None:
        if self.warmup_steps > self.total_steps:
            raise ConfigError(f"is longer than the schedule's {self.total_steps} steps", "warmup_steps")

    def _decay(self, step: int, start: int, shape: str) -> float:
        done = min(max(step - start, 0) / max(self.total_steps - start, 1), 1.0)
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "sqrt": 1 - math.sqrt(done)}[shape]
        return self.final_factor + (1 - self.final_factor) * left


@attrs.frozen(kw_only=True)
class Linear(_Decaying):
    """Warm-up, then a straight line down to `final_factor` at `total_steps`, by default the run's budget."""

    def _factor(self, step: int) -> float:
        return self._decay(step, self.warmup_steps, "linear")


@attrs.frozen(kw_only=True)
class Cosine(_Decaying):
    """Warm-up, then half a cosine down to `final_factor` at `total_steps`, by default the run's budget."""

    def _factor(self, step: int) -> float:
        return self._decay(step, self.warmup_steps, "cosine")


@attrs.frozen(kw_only=True)
class WarmupStableDecay(_Decaying):
    """Warm-up, the full rate, then a decay to `final_factor` over the last `decay_steps` of `total_steps`.

    By default the decay takes the last tenth, and `total_steps` is the run's budget.
    """

    decay_steps: int | None = attrs.field(default=None, validator=attrs.validators.optional(gt(0)))
    shape: Literal["linear", "cosine", "sqrt"] = "linear"
    """The curve of the decay."""

    def __attrs_post_init__(self) -> None:
        if self.warmup_steps + self._decay_steps() > self.total_steps:
            raise ConfigError(f"warm-up and decay together are longer than the schedule's {self.total_steps} steps")

    def _decay_steps(self) -> int:
        return self.decay_steps or max(self.total_steps // 10, 1)

    def _factor(self, step: int) -> float:
        return self._decay(step, self.total_steps - self._decay_steps(), self.shape)
