"""Names the samples of steps that went wrong."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import attrs
from torch import Tensor

import drawbar
from drawbar_callbacks.common import fetch, log, require_positive
from drawbar_callbacks.outliers import check_window, is_outlier

_COLUMNS = ["step", "reason", "loss", "usual_loss", "grad_norm", "source", "rank", "key"]
_MAX_STEPS_PER_REPORT = 20


class _Step(NamedTuple):
    step: int
    source: str | None
    keys: Callable[[], list[str | int]]
    """Looking keys up takes time, and most steps need none."""
    outcome: Sequence[Tensor | float]


@attrs.define(kw_only=True, eq=False, slots=False)
class SpikeReport:
    """Publishes the sample keys of each skipped step and each loss spike, as a table at the next logging step.

    A spike is more than `threshold` robust standard deviations above the median of the last `window` losses of the
    same source.
    """

    threshold: float = 8.0
    window: int = 100

    def __attrs_post_init__(self) -> None:
        require_positive(self, "threshold")
        check_window(self.window)
        self._pending: list[_Step] = []
        self._losses: dict[str | None, deque[float]] = {}
        self._found: list[dict[str, Any]] = []
        self._rank = self._spikes = 0
        self._open_step: int | None = None

    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        self._rank, self._open_step = run.rank, run.step + 1

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self._open_step = None
        if (outcome := run.outcome) is None:
            return
        values = outcome.loss, outcome.weight, outcome.grad_norm, outcome.skipped
        if any(isinstance(value, Tensor) for value in values):  # reading them now would wait for the device
            self._pending.append(_Step(run.step, run.source, run.sample_keys.copy, values))
        else:
            self._pending.append(_Step(run.step, run.source, lambda: run.sample_keys, values))
            self._check_pending()

    @drawbar.hookimpl
    def on_before_metrics(self, run: drawbar.Run) -> None:
        found = [each for state in run.gather_data(self.rank_state_dict()) for each in state["found"]]
        self._found = []
        if run.rank == 0:
            run.record("spike_report/spikes", self._spikes)
            _publish(run, found)

    @drawbar.hookimpl
    def on_train_end(self, run: drawbar.Run, error: BaseException | None) -> None:
        if isinstance(error, Exception) and run.rank == 0:  # the others may be gone, and their keys with them
            self._check_pending()
            if self._open_step:
                step = _Step(self._open_step, run.source, run.sample_keys.copy, ())
                self._found.append(self._entry(step, "failed"))
            _publish(run, self._found)

    @drawbar.hookimpl
    def on_job_end(self) -> None:
        self._pending, self._losses, self._found, self._spikes, self._open_step = [], {}, [], 0, None

    def state_dict(self) -> dict[str, Any]:
        self._check_pending()
        return {"spikes": self._spikes, "losses": [[source, list(losses)] for source, losses in self._losses.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._spikes = state["spikes"]
        self._losses = {source: deque(losses, self.window) for source, losses in state["losses"]}

    def rank_state_dict(self) -> dict[str, Any]:
        self._check_pending()
        return {"found": self._found}

    def load_rank_state_dicts(self, states: Iterable[Mapping[str, Any]]) -> None:
        self._found = [each for state in states for each in state["found"]]

    def _check_pending(self) -> None:
        steps, self._pending = self._pending, []
        values = iter(fetch([value for step in steps for value in step.outcome]))
        for step in steps:
            loss, weight, norm, skipped = (next(values) for _ in step.outcome)
            losses = self._losses.setdefault(step.source, deque(maxlen=self.window))
            usual = median(losses) if losses else None
            spikes = not skipped and weight != 0 and is_outlier(loss, losses, self.threshold)
            self._spikes += spikes
            if (skipped or spikes) and len(self._found) < _MAX_STEPS_PER_REPORT:
                facts = {"loss": loss, "usual_loss": usual, "grad_norm": norm}
                self._found.append(self._entry(step, "skipped" if skipped else "spike") | facts)
            if weight and not skipped:
                losses.append(loss)  # spikes too: a loss that stays high becomes the usual one

    def _entry(self, step: _Step, reason: str) -> dict[str, Any]:
        return {"step": step.step, "reason": reason, "source": step.source, "rank": self._rank, "keys": step.keys()}


def _publish(run: drawbar.Run, found: list[dict[str, Any]]) -> None:
    found = sorted(found, key=lambda each: (each["step"], each["rank"]))
    if rows := [[*map(each.get, _COLUMNS[:-1]), key] for each in found for key in each["keys"]]:
        run.publish(drawbar.Table("spike_report", _COLUMNS, rows))
    if spikes := dict.fromkeys(str(each["step"]) for each in found if each["reason"] == "spike"):
        log.warning("The loss spiked at step %s. The table spike_report names the samples.", ", ".join(spikes))
