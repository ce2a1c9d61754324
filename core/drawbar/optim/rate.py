"""Applies a schedule to a parameter group."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from drawbar.base.errors import ConfigError
from drawbar.base.protocols import Schedule


class Rate:
    """A group's learning rate: its base times the schedule's factor. A hook that sets the rate moves the base."""

    def __init__(self, base: Any, schedule: Schedule | None) -> None:
        self._base, self._last, self._factor, self._schedule = base, base, 1.0, schedule

    def base_in(self, group: Mapping[str, Any]) -> Any:
        rate: Any = group.get("lr")
        if rate is not self._last and rate != self._last and self._factor:
            self._base, self._last = rate / self._factor, rate
        return self._base

    def apply(self, group: dict[str, Any], steps_done: int) -> None:
        if self._schedule is not None:
            base, given = self.base_in(group), self._schedule(steps_done)
            factor = given.item() if hasattr(given, "item") and not getattr(given, "ndim", 0) else given  # a scalar
            if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
                raise ConfigError(f"gave {factor!r} at step {steps_done}, not a factor of 0 or more", "schedule")
            group["lr"], self._factor = base * factor, factor
            self._last = group["lr"]
