"""How far a run has come, and what its hooks have asked for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
from torch import Tensor

from drawbar.base.artifacts import Artifact
from drawbar.base.loss import Number

INCOMPLETE = "incomplete"
"""The metric that marks the row of an evaluation that timed out."""

_SAVED = ("rows", "latest", "logged_rows", "cut_short_of", "finished")


class StepOutcome(NamedTuple):
    """The latest step over all ranks. On an accelerator these are tensors, and reading one waits for the device."""

    loss: Number
    weight: Number
    grad_norm: Number
    """Before clipping."""
    skipped: Tensor | bool


class Timings(NamedTuple):
    """Seconds on this rank's clock."""

    step: float = 0.0
    """The latest step, from asking for its data to the end of its update."""
    data_wait: float = 0.0
    """The part of that spent waiting for data."""
    elapsed: float = 0.0
    """Since the run began, over all of its restarts."""


@attrs.define(eq=False)
class Progress:
    """The loop writes this while it trains. A resume and an evaluation job also set parts of it."""

    step: int = 0
    epochs: float | None = None
    """How many are done; `None` if the run has no epochs."""
    ended_epochs: range = range(0)
    """Those that ended in the current step, counted from 1."""
    resumed: bool = False
    finished: bool = False
    cut_short_of: int | None = None
    """The budget under which a hook ended the run early."""
    outcome: StepOutcome | None = None
    timings: Timings = attrs.Factory(Timings)
    rows: dict[str, dict[str, float]] = attrs.Factory(dict)
    """What was logged at the current step, under "train" and "eval/NAME"."""
    latest: dict[str, float] = attrs.Factory(dict)
    logged_rows: int = 0

    def has_spent(self, budget: int) -> bool:
        return self.step >= budget or self.cut_short_of == budget

    def set_epochs(self, done: float | None) -> None:
        self.epochs, self.ended_epochs = done, range(int(self.epochs or 0) + 1, int(done or 0) + 1)

    def is_at_interval(self, steps: int | None, epochs: int | None) -> bool:
        if steps and self.step % steps == 0:
            return True
        return epochs is not None and any(epoch % epochs == 0 for epoch in self.ended_epochs)

    def add_row(self, kind: str, row: Mapping[str, float]) -> None:
        self.rows[kind] = dict(row)
        self.latest = {**{k: v for k, v in self.latest.items() if not k.startswith(f"{kind}/")}, **row}
        self.logged_rows += 1

    def metrics(self) -> dict[str, float]:
        """Those of the current step, without evaluations that timed out."""
        complete = [row for kind, row in self.rows.items() if f"{kind}/{INCOMPLETE}" not in row]
        return {name: value for row in complete for name, value in row.items()}

    def state_dict(self) -> dict[str, Any]:
        ended = [self.ended_epochs.start, self.ended_epochs.stop]
        return {name: getattr(self, name) for name in _SAVED} | {"ended_epochs": ended}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in ("step", *_SAVED):
            setattr(self, name, state[name])
        self.ended_epochs = range(*state.get("ended_epochs", [0]))
        self.resumed, self.timings = True, Timings(elapsed=state["elapsed"])


@attrs.define(eq=False)
class Requests:
    """Hooks add to this through `Run`. The loop takes each request out when it acts on it."""

    stop: bool = False
    finish: bool = False
    checkpoint: bool = False
    skip: bool = False
    artifacts: list[Artifact] = attrs.Factory(list)
