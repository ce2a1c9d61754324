"""Weights that follow the evaluations."""

from __future__ import annotations

import bisect
import logging
import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from attrs.validators import ge, gt, le, lt

import drawbar
from drawbar_mixers.allocation import Integers
from drawbar_mixers.proportional import Proportional
from drawbar_mixers.weights import Floats, check_known, shares_of

_STATE_FORMAT = 1
_SMALLEST_SCORE = 1e-30  # 0 has no negative power
_log = logging.getLogger("drawbar.mixers")


@attrs.define
class _History:
    """All evaluations are kept, so that `drawbar samples` can answer for any earlier step."""

    steps_done: int = 0
    evaluated_at: list[int] = attrs.Factory(list)
    scores: list[dict[str, float]] = attrs.Factory(list)

    def record(self, step: int, source: str, score: float) -> None:
        if step not in self.evaluated_at[-1:]:
            self.evaluated_at.append(step)
            self.scores.append(dict(self.scores[-1]) if self.scores else {})
        self.scores[-1][source] = score


@attrs.frozen(kw_only=True, eq=False)
class Adaptive(Proportional):
    """Serves each source in proportion to its entry in `weights` times its latest `metric` ** `power`.

    `sets` maps each source that adapts to the validation set that scores it; by default, every source has one of its
    own name. No source falls below `floor` times its starting share. An evaluation takes effect `lag` steps later,
    and the data is read at most that far ahead.
    """

    weights: dict[str, float | None] | None = None
    sets: dict[str, str | None] | None = None
    metric: str = "loss"
    power: float = attrs.field(default=1.0, validator=[gt(-math.inf), lt(math.inf)])
    floor: float = attrs.field(default=0.1, validator=[ge(0), le(1)])
    lag: int = attrs.field(default=16, validator=ge(1))

    _history: _History = attrs.field(init=False, factory=_History, repr=False)

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if not run.resumed:
            object.__setattr__(self, "_history", _History())
        self._history.steps_done = run.step
        given = run.config.validation_data
        named = isinstance(given, Mapping) and "use" not in given
        offered = [name for name, entry in (given if named else {"main": given}).items() if entry is not None]
        for source, name in self._sets().items():
            if name not in offered:
                message = f"there is no validation set '{name}' to score this source. {drawbar.suggest(name, offered)}"
                raise drawbar.ConfigError(message, f"sets.{source}")

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self._history.steps_done = run.step
        self._record_shares(run)

    @drawbar.hookimpl
    def on_eval(self, run: drawbar.Run, name: str, metrics: Mapping[str, float]) -> None:
        # A run's closing evaluation must not count: with a raised budget, it would differ from an unbroken run.
        if run.mode != "train" or not run.is_eval_step:
            return
        for source in (source for source, scored_by in self._sets().items() if scored_by == name):
            if (score := self._score(name, metrics)) is not None:
                self._history.record(run.step, source, score)

    def state_dict(self) -> dict[str, Any]:
        return {"format": _STATE_FORMAT, "history": attrs.asdict(self._history)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] != _STATE_FORMAT:
            raise drawbar.CheckpointError(f"the mixer's state has format {state['format']}. Upgrade drawbar-mixers.")
        object.__setattr__(self, "_history", _History(**state["history"]))

    def _sets(self) -> dict[str, str]:
        if self.sets is None:
            return {name: name for name, share in zip(self._names, self._given[:, 0], strict=True) if share}
        return {source: name for source, name in self.sets.items() if name is not None}

    def _score(self, name: str, metrics: Mapping[str, float]) -> float | None:
        if self.metric not in metrics:
            advice = drawbar.suggest(self.metric, metrics)
            raise drawbar.ConfigError(f"the validation set '{name}' gives no '{self.metric}'. {advice}", "metric")
        score = metrics[self.metric]
        if "incomplete" in metrics or not math.isfinite(score):
            _log.warning("mixer: eval/%s/%s is incomplete or not finite, so it is ignored.", name, self.metric)
            return None
        if score < 0:
            raise drawbar.ConfigError(f"eval/{name}/{self.metric} is {score:g}, but must not be negative", "metric")
        return score

    def _given_shares(self, sizes: Mapping[str, int | None]) -> Floats:
        if self.sets is not None:
            check_known(self._sets(), sizes, "sets")
            if len(self._sets()) < 2:
                raise drawbar.ConfigError("must name two sources or more, to move weight between them", "sets")
        return shares_of(dict.fromkeys(sizes, 1.0) if self.weights is None else self.weights, sizes, "weights")[:, None]

    def _is_decided(self, step: int) -> bool:
        # The latest step may still be evaluated.
        return step <= self._history.steps_done + self.lag

    def _shares(self, steps: Integers) -> Floats:
        history, horizons = self._history, steps - self.lag
        first, last = (bisect.bisect_left(history.evaluated_at, horizon) for horizon in horizons[[0, -1]])
        shares = [self._reweighted(history.scores[known - 1] if known else {}) for known in range(first, last + 1)]
        return np.stack(shares, axis=1)[:, np.searchsorted(history.evaluated_at[first:last], horizons)]

    def _reweighted(self, scores: Mapping[str, float]) -> Floats:
        """The sources that have a score divide their starting shares anew. The others keep theirs."""
        shares = self._given[:, 0].copy()
        if scored := [place for place, name in enumerate(self._names) if name in scores and shares[place]]:
            logs = self.power * np.log([max(scores[self._names[place]], _SMALLEST_SCORE) for place in scored])
            start = shares[scored]
            moved = start * np.exp(logs - logs.max())
            shares[scored] = self.floor * start + (1 - self.floor) * moved * (start.sum() / moved.sum())
        return shares
