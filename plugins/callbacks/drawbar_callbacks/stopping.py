"""Rules for ending a run before its budget is spent."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sized
from typing import Any, Literal

import attrs

import drawbar
from drawbar_callbacks.common import log, require_positive


@attrs.define(kw_only=True, eq=False, slots=False)
class EarlyStop:
    """Finishes the run once `metric` was logged `patience` times in a row without beating its best by `min_delta`.

    `metric` is a name in metrics.jsonl, such as eval/dev/loss.
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    patience: int = 3
    min_delta: float = 0.0

    def __attrs_post_init__(self) -> None:
        require_positive(self, "patience")
        if not 0 <= self.min_delta < math.inf:
            raise drawbar.ConfigError(f"must be 0 or more, got {self.min_delta}", "min_delta")
        if self.mode not in ("min", "max"):
            raise drawbar.ConfigError(f"must be 'min' or 'max', got {self.mode!r}", "mode")
        self._reset()

    def _reset(self) -> None:
        self._best: float | None = None
        self._best_step = self._waited = 0
        self._data: list[Any] | None = None
        """What identifies the validation set that `_best` was measured on."""
        self._logged: set[str] = set()
        self._evaluated = self._checked = False

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if self.metric.startswith("eval/") and not run.config.validation_data:
            raise drawbar.ConfigError("is a metric of a validation set, but there is no validation_data", "metric")
        before, self._data = self._data, _validation_set_of(self.metric, run)
        if before not in (None, self._data):
            self._best, self._waited = None, 0
            if run.rank == 0:
                log.warning("The validation set of %s has changed, so early_stop starts over.", self.metric)

    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        """Looks for a misspelt name here, as all of the last step's rows are logged by now."""
        of_validation = self.metric.startswith("eval/")
        if self._checked or not (self._evaluated if of_validation else "train/loss" in self._logged):
            return
        self._checked = True
        if self.metric not in self._logged and self._best is None:
            advice = drawbar.suggest(self.metric, self._logged)
            if of_validation:
                raise drawbar.ConfigError(f"'{self.metric}' is not logged. {advice}", "metric")
            if run.rank == 0:  # it may yet come from a callback with a longer interval
                log.warning("early_stop monitors '%s', which was not logged so far. %s", self.metric, advice)

    @drawbar.hookimpl
    def on_metrics(self, run: drawbar.Run, step: int, metrics: Mapping[str, float]) -> None:
        if run.mode != "train":
            return
        self._logged.update(metrics)
        self._evaluated |= any(name.startswith("eval/") for name in metrics)
        timed_out = any(name.startswith("eval/") and name.endswith("/incomplete") for name in metrics)
        # A last row that is off the schedule must not count: with a raised budget, an unbroken run would not have it.
        is_log_step = step % run.config.training.train_log_every_n == 0
        scheduled = run.is_eval_step if self.metric.startswith("eval/") else is_log_step
        if self.metric not in metrics or timed_out or (step == run.total_steps and not scheduled):
            return
        if self._improves(value := metrics[self.metric]):
            self._best, self._best_step, self._waited = value, step, 0
            return
        self._waited += 1
        if self._waited >= self.patience and step != run.total_steps:
            best = "never finite" if self._best is None else f"best at step {self._best_step:,}, with {self._best:.4g}"
            log.info("Stopping early: %s was %s.", self.metric, best)
            self._waited = 0  # a run that is given a new budget has all of its patience again
            run.request_stop(finish=True)

    @drawbar.hookimpl
    def on_train_end(self) -> None:
        self._reset()

    def state_dict(self) -> dict[str, Any]:
        progress = {"best": self._best, "step": self._best_step, "waited": self._waited}
        return {"of": [self.metric, self.mode], "data": self._data, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["of"] == [self.metric, self.mode]:
            self._best, self._best_step, self._waited = state["best"], state["step"], state["waited"]
            self._data = state.get("data")

    def _improves(self, value: float) -> bool:
        if self._best is None or not math.isfinite(value):
            return math.isfinite(value)
        return (self._best - value if self.mode == "min" else value - self._best) > self.min_delta


def _validation_set_of(metric: str, run: drawbar.Run) -> list[Any]:
    """Its length and its fingerprint, as far as it has them, and how much of it is read."""
    for key, source in run.sources.items():
        section, _, name = key.partition(".")
        if section == "validation_data" and metric.startswith(f"eval/{name or 'main'}/"):
            fingerprint = getattr(source, "fingerprint", None)
            fingerprint = fingerprint() if callable(fingerprint) else fingerprint
            length = len(source) if isinstance(source, Sized) else None
            return [length, str(fingerprint), run.config.training.num_eval_steps]
    return []


@attrs.define(kw_only=True, eq=False, slots=False)
class TimeLimit:
    """Saves and exits after `limit_in_s` seconds of this job. The same command then resumes from there.

    With `over_restarts`, the limit is on the training time of all of the run's jobs, and reaching it finishes the run.
    """

    only_observes = True

    limit_in_s: float
    over_restarts: bool = False

    def __attrs_post_init__(self) -> None:
        require_positive(self, "limit_in_s")
        self._began: float | None = time.monotonic()  # building and restoring the model use up the job's time too

    @drawbar.hookimpl
    def on_train_start(self) -> None:
        if self._began is None:
            self._began = time.monotonic()

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        spent = run.timings.elapsed if self.over_restarts else time.monotonic() - (self._began or 0)
        if run.rank == 0 and spent >= self.limit_in_s and run.step != run.total_steps:
            log.info("The time limit of %g s is reached.", self.limit_in_s)
            run.request_stop(finish=self.over_restarts)

    @drawbar.hookimpl
    def on_train_end(self) -> None:
        self._began = None
