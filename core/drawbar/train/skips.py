"""Counts skipped steps, and stops a run that only skips."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from torch import Tensor

from drawbar.base.errors import DrawbarError
from drawbar.train.accumulator import to_floats

MAX_IN_A_ROW = 10

_MAX_PENDING = 1000
_MAX_WARNINGS = 10
_log = logging.getLogger("drawbar")


class SkipCounter:
    """A flag that is still on the device waits for `flush`, so there the stop lags by up to a logging interval."""

    def __init__(self, stop_at_first: bool) -> None:
        self.count = self._in_a_row = 0
        self._stop_at_first = stop_at_first
        self._pending: list[tuple[int, Tensor | bool, Tensor | bool]] = []

    def add(self, step: int, skipped: Tensor | bool, excused: Tensor | bool) -> None:
        if isinstance(skipped, bool) and not self._pending:
            self._count(step, skipped, skipped and bool(excused))
            return
        self._pending.append((step, skipped, excused))
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        flags = iter(to_floats([flag for _, *pair in pending for flag in pair]))
        for step, _, _ in pending:
            self._count(step, bool(next(flags)), bool(next(flags)))

    def state_dict(self) -> dict[str, int]:
        self.flush()
        return {"count": self.count, "in_a_row": self._in_a_row}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.count, self._in_a_row = state["count"], state["in_a_row"]

    def _count(self, step: int, skipped: bool, excused: bool) -> None:
        if not skipped:
            self._in_a_row = 0
            return
        self.count += 1
        if excused:
            return
        self._in_a_row += 1
        problem = f"step {step} has a loss, gradient or buffer that is not finite"
        advice = f"The weights are untouched. To see its data: drawbar samples CONFIG --step {step}"
        if self._stop_at_first:
            raise DrawbarError(f"{problem}, and training.on_nonfinite is 'stop'. {advice}")
        if self._in_a_row >= MAX_IN_A_ROW:
            raise DrawbarError(f"{problem}, which makes {MAX_IN_A_ROW} in a row. {advice}")
        if self.count <= _MAX_WARNINGS:
            _log.warning("Skipped: %s. train/skipped_steps counts all skips.", problem)
