"""Runs a class of `torch.optim.lr_scheduler` as a schedule.

A scheduler works on a copy of its groups' options, which is then applied to the real ones. So it can cover some groups
of an optimizer, and leaves no trace in an optimizer that the user holds.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler, ReduceLROnPlateau

from drawbar.base.errors import ConfigError, suggest
from drawbar.components.spec import ComponentSpec

_MAX_PROBED_STEPS = 10_000

Group = dict[str, Any]


@attrs.frozen(eq=False)
class SchedulerSpec:
    component: ComponentSpec
    interval: Literal["step", "epoch"]
    metric: str | None
    budget: int | None = None
    """In units of `interval`, if it is known."""

    def build(self, optimizer: Optimizer) -> LRScheduler:
        path, target = self.component.path, self.component.target
        if isinstance(target, LRScheduler):
            return copy.deepcopy(target, {id(target.optimizer): optimizer})
        try:
            built = self.component.with_defaults(nested=True, optimizer=optimizer).build().instance
        except (ValueError, KeyError, TypeError) as error:  # how schedulers report a wrong or missing option
            raise ConfigError(str(error), path) from None
        if not isinstance(built, LRScheduler):
            raise ConfigError(f"takes an optimizer, and gave a {type(built).__name__}, not a torch scheduler", path)
        return built


class Scheduler:
    """One scheduler, over some groups of one optimizer."""

    def __init__(self, spec: SchedulerSpec, optimizer: Optimizer, groups: Sequence[Group]) -> None:
        self._spec, self._defaults, self._done = spec, optimizer.defaults, 0
        self._options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        self._copy, self._scheduler = self._build()
        self._initial = copy.deepcopy(self._scheduler.state_dict())
        self._check(optimizer)

    def advance(self, steps_done: int, epochs_done: float | None) -> None:
        """One without stored state catches up, as if it had been there from the start."""
        due = 0 if self._spec.metric else steps_done if self._spec.interval == "step" else int(epochs_done or 0)
        while self._done < due:
            try:
                self._scheduler.step()
            except ValueError as error:
                raise ConfigError(f"failed after step {steps_done:,}: {error}", self._spec.component.path) from None
            self._done += 1

    def observe(self, kind: str, row: Mapping[str, float]) -> None:
        if (metric := self._spec.metric) and metric.startswith(f"{kind}/"):
            if metric not in row:
                message = f"'{metric}' is not logged. {suggest(metric, row)}"
                raise ConfigError(message, f"{self._spec.component.path}.metric")
            assert isinstance(self._scheduler, ReduceLROnPlateau)
            self._scheduler.step(row[metric])

    def values(self, slot: int) -> Group:
        """The options that the scheduler sets, for one of its groups."""
        group = self._copy.param_groups[slot]
        cycled = ("betas", "momentum") if "max_momentum" in group else ()
        return {key: group[key] for key in ("lr", *cycled) if key in group}

    def factors(self) -> Callable[[int], float]:
        """From a number of its own steps to the factor on the rate, for a probe. It is NaN far into a long run."""
        rates: list[float] = []

        def factor(step: int) -> float:
            if not rates and not self._spec.metric:
                optimizer, scheduler = self._build()
                for done in range(min(self._spec.budget or 1, _MAX_PROBED_STEPS)):
                    if done:
                        scheduler.step()
                    rates.append(float(optimizer.param_groups[0]["lr"] / (self._options[0]["lr"] or 1)))
            return rates[step] if step < len(rates) else math.nan

        return factor

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self._done,
            "values": [self.values(slot) for slot in range(len(self._options))],
            "state": _changes(self._scheduler.state_dict(), self._initial),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["values"]) == len(self._options):
            self._done = state["done"]
            self._scheduler.load_state_dict(_with_changes(copy.deepcopy(self._initial), state["state"]))
            for group, values in zip(self._copy.param_groups, state["values"], strict=True):
                group.update(values)

    def _build(self) -> tuple[Optimizer, LRScheduler]:
        optimizer = _OptionsOnly(self._options, self._defaults)
        return optimizer, self._spec.build(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        spec, path, name = self._spec, self._spec.component.path, type(self._scheduler).__name__
        if getattr(spec.component.target, "optimizer", optimizer) is not optimizer:
            raise ConfigError("belongs to another optimizer. Give that one as `optimizer`, or give the class.", path)
        if isinstance(self._scheduler, ReduceLROnPlateau) != bool(spec.metric):
            problem = (
                "is only for ReduceLROnPlateau" if spec.metric else f"is required for {name}, as in eval/main/loss"
            )
            raise ConfigError(problem, f"{path}.metric")
        if (length := getattr(self._scheduler, "total_steps", math.inf)) < (spec.budget or 0):
            raise ConfigError(f"{name} ends after {length:,} {spec.interval}s, and the run has {spec.budget:,}", path)


class _OptionsOnly(Optimizer):
    def __init__(self, groups: Sequence[Group], defaults: Group) -> None:
        super().__init__([{"params": [], "lr": 0.0} for _ in groups], dict(defaults))
        # A scheduler warns unless one was built on its optimizer, and that has been stepped since.
        ConstantLR(self)
        self.step()
        self.param_groups = [copy.deepcopy(group) | {"params": []} for group in groups]

    def step(self, closure: Any = None) -> Any:
        pass


def _changes(now: Any, initial: Any) -> dict[str, Any]:
    """What differs from the state as it was built. The rest comes from the config, and may hold functions."""
    if type(now) is dict and type(initial) is dict:
        return {"parts": {key: each for key in now if (each := _changes(now[key], initial.get(key)))}}
    if type(now) is list and type(initial) is list and len(now) == len(initial):
        return _changes(dict(enumerate(now)), dict(enumerate(initial)))
    return {} if callable(now) or (type(now) is type(initial) and repr(now) == repr(initial)) else {"value": now}


def _with_changes(initial: Any, changes: Mapping[str, Any]) -> Any:
    for key, each in changes.get("parts", {}).items():
        initial[key] = _with_changes(initial[key] if isinstance(initial, list) else initial.get(key), each)
    return changes.get("value", initial)
