"""The search in which Optuna proposes values and prunes weak runs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import drawbar
from drawbar_tools.scores import Curve, Mode
from drawbar_tools.sweep.space import Range, Space, folder_name
from drawbar_tools.sweep.trials import Trial

_RECORD, _FORMAT = "sweep.json", 1
_UNPRUNED, _RANDOM = 3, 6  # the first trials


class OptunaSearch:
    """The study is in memory. A restart builds it again from the record of the trials and from their runs."""

    def __init__(
        self,
        space: Space,
        folder: drawbar.Location,
        count: int,
        metric: str,
        mode: Mode,
        value_of: Callable[[Curve], float],
    ) -> None:
        try:
            import optuna
        except ImportError:
            message = "needs Optuna: pip install optuna, which is the extra drawbar-tools[optuna]"
            raise drawbar.ConfigError(message, "--trials") from None
        self._space, self._folder, self._metric, self._value_of = space, folder, metric, value_of
        self._head = json.loads(json.dumps({"format": _FORMAT, "space": space.axes, "metric": metric, "mode": mode}))
        self._records = self._read()
        self.count = max(count, len(self._records))
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._states = optuna.trial.TrialState
        self._study = optuna.create_study(
            direction="minimize" if mode == "min" else "maximize",
            # With one seed for all starts, a restart would draw the first trials again.
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM, seed=len(self._records)),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED),
        )
        self._asked: dict[Trial, optuna.Trial] = {}
        self._reported: dict[Trial, int] = {}

    def trials(self) -> Iterator[Trial]:
        for number in range(self.count):
            if is_known := number < len(self._records):
                self._study.enqueue_trial(self._records[number]["params"])
            asked = self._study.ask()
            point = {key: _suggest(asked, key, axis) for key, axis in self._space.axes.items()}
            if not is_known:
                self._records.append({"params": asked.params, "pruned": False})
                self._write()
            run = drawbar.StoredRun((self._folder / f"{number:03d},{folder_name(point)}").url)
            trial = Trial(point, run, "pruned" if self._records[number]["pruned"] else "waiting")
            self._asked[trial] = asked
            yield trial

    def should_prune(self, trial: Trial) -> bool:
        self._report(trial)
        return bool(self._asked[trial].should_prune())

    def ended(self, trial: Trial) -> None:
        asked, value = self._asked[trial], self._value_of(self._report(trial))
        if trial.status == "finished" and math.isfinite(value):
            self._study.tell(asked, value)
        else:
            self._study.tell(asked, state=self._states.PRUNED if trial.status == "pruned" else self._states.FAIL)
        if trial.status == "pruned":
            self._records[asked.number]["pruned"] = True
            self._write()

    def _report(self, trial: Trial) -> Curve:
        for step, value in (curve := trial.curve(self._metric)).items():
            if step > self._reported.get(trial, 0):
                self._asked[trial].report(value, step)
                self._reported[trial] = step
        return curve

    def _read(self) -> list[dict[str, Any]]:
        if (content := (file := self._folder / _RECORD).read_if_present()) is None:
            return []
        try:
            stored = json.loads(content)
            records = [{"params": dict(each["params"]), "pruned": each["pruned"]} for each in stored.pop("trials")]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise drawbar.ConfigError(f"{file} is not the record of a sweep. Choose another folder.", "--dir") from None
        if differing := [key for key in self._head if stored.get(key) != self._head[key]]:
            message = f"{self._folder} holds a search with another {differing[0]}. Choose another folder."
            raise drawbar.ConfigError(message, "--dir")
        return records

    def _write(self) -> None:
        (self._folder / _RECORD).write(json.dumps(self._head | {"trials": self._records}, indent=1).encode())


def _suggest(asked: Any, key: str, axis: list[str] | Range) -> str:
    if not isinstance(axis, Range):
        return str(asked.suggest_categorical(key, axis))
    if axis.kind == "int":
        return str(asked.suggest_int(key, int(axis.low), int(axis.high)))
    value = asked.suggest_float(key, axis.low, axis.high, log=axis.kind == "log")
    # Few digits make a readable folder, but a narrow range needs more.
    digits = 3 + max(0, math.ceil(math.log10(max(-axis.low, axis.high) / (axis.high - axis.low)) - 0.1))
    return repr(min(max(float(f"{value:.{digits}g}"), axis.low), axis.high))
