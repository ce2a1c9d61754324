"""Applies a schedule to a parameter group."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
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

    def options(self) -> Collection[str]:
        """Those of the group's that this sets."""
        return ("lr",)

    def apply(self, group: dict[str, Any], steps_done: int) -> None:
        if self._schedule is not None:
            base, given = self.base_in(group), self._schedule(steps_done)
            factor = given.item() if hasattr(given, "item") and not getattr(given, "ndim", 0) else given  # a scalar
            if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
                raise ConfigError(f"gave {factor!r} at step {steps_done}, not a factor of 0 or more", "schedule")
            group["lr"], self._factor = base * factor, factor
            self._last = group["lr"]


class SchedulerRate(Rate):
    """Follows a torch scheduler, which may set the momentum too."""

    def __init__(self, base: Any, values: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(base, None)
        self._initial, self._values = base, values

    def options(self) -> Collection[str]:
        return self._values().keys()

    def apply(self, group: dict[str, Any], steps_done: int) -> None:
        base, values = self.base_in(group), self._values()
        self._factor = values["lr"] / self._initial if self._initial else 0.0
        group.update(values, lr=values["lr"] if base == self._initial else base * self._factor)
        self._last = group["lr"]
