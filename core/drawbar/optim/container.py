"""A run's optimizers and schedules, driven as one."""

from __future__ import annotations

import copy
import inspect
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from drawbar.base.errors import ConfigError, DrawbarError, abridge, suggest
from drawbar.base.naming import names_by_tensor
from drawbar.base.protocols import Schedule

DEFAULT_GROUP = "default"

_HOW_TO_UNFREEZE = "To train a part from a later step, put it in optimizer.groups with a schedule that starts at 0."
_log = logging.getLogger("drawbar")

GroupNames = str | Sequence[str] | None


class Selection(NamedTuple):
    """Some of the named groups, their parameters, and all other parameters."""

    names: tuple[str, ...]
    parameters: list[Tensor]
    others: list[Tensor]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Freeze the other parameters and hide their gradients for a while."""
        saved = [(each, each.grad, each.requires_grad) for each in self.others]
        for parameter in self.others:
            parameter.requires_grad_(False).grad = None
        try:
            yield
        finally:
            for parameter, gradient, requires_grad in saved:
                parameter.requires_grad_(requires_grad).grad = gradient


class _Rate:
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
            base, factor = self.base_in(group), self._schedule(steps_done)
            if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
                raise ConfigError(f"gave {factor!r} at step {steps_done}, not a factor of 0 or more", "schedule")
            group["lr"], self._factor = base * factor, factor
            self._last = group["lr"]


class Optimizers:
    """Has an optimizer's `param_groups`, `state`, `step` and `zero_grad`, over all of a run's optimizers."""

    def __init__(self, optimizers: list[Optimizer], schedules: Mapping[str, Schedule | None], model: nn.Module) -> None:
        self.optimizers = optimizers
        self.parameters: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        self._names = {parameter: names[0] for parameter, names in names_by_tensor(model).items()}
        self._initial = [copy.deepcopy(_settings(group)) for group in self.param_groups]
        self._rates = [
            _Rate(group.get("lr"), schedules.get(_name(group), schedules[DEFAULT_GROUP])) for group in self.param_groups
        ]
        left_out = self._names.keys() - set(self.parameters)
        self._frozen = [parameter for parameter in left_out if not parameter.requires_grad]
        if idle := sorted(self._names[parameter] for parameter in left_out if parameter.requires_grad):
            _log.warning("These trainable parameters are not in the optimizer, and will not change: %s", abridge(idle))
        # Only these are known to leave everything untouched when told of an overflow on the device.
        self.honour_found_inf = all(map(_is_fused_adam, optimizers))
        self._needing_closure = set(filter(_needs_closure, optimizers))
        self._selections: dict[tuple[str, ...] | None, Selection] = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}

    def set_rates(self, steps_done: int) -> None:
        for group, rate in self._groups_with_rates():
            rate.apply(group, steps_done)

    def reset_rates(self) -> None:
        """Undo the schedule, so that an optimizer that the user holds can serve another run."""
        for group, initial in zip(self.param_groups, self._initial, strict=False):
            if "lr" in initial:
                group["lr"] = initial["lr"]

    def refuse_unfrozen(self) -> None:
        if late := [self._names[parameter] for parameter in self._frozen if parameter.requires_grad]:
            raise DrawbarError(f"{abridge(late)} became trainable after the optimizer was built. {_HOW_TO_UNFREEZE}")

    def rates(self) -> dict[str, float]:
        """`lr` is the first group's, and `lr/NAME` a named group's."""
        rates: dict[str, float] = {}
        for number, group in enumerate(self.param_groups):
            if group.get("lr") is not None:
                rates.setdefault("lr", float(group["lr"]))
                if (name := group.get("name", number or DEFAULT_GROUP)) != DEFAULT_GROUP:
                    rates.setdefault(f"lr/{name}", float(group["lr"]))
        return rates

    def select(self, groups: GroupNames = None) -> Selection:
        key = None if groups is None else (groups,) if isinstance(groups, str) else tuple(groups)
        if key not in self._selections:
            known = dict.fromkeys(map(_name, self.param_groups))
            for name in key or ():
                if name not in known:
                    message = f"names the group '{name}', which is not in optimizer.groups. {suggest(name, known)}"
                    raise ConfigError(message, "update")
            if key == ():
                raise ConfigError("names an empty list of groups", "update")
            names = tuple(dict.fromkeys(key or known))
            chosen = [p for group in self.param_groups if _name(group) in names for p in group["params"]]
            others = [p for group in self.param_groups if _name(group) not in names for p in group["params"]]
            self._selections[key] = Selection(names, chosen, others)
        return self._selections[key]

    def step(
        self,
        selection: Selection | None = None,
        found_inf: Tensor | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> None:
        """Step the selected groups, by default all. `found_inf` makes fused Adam skip without the host reading it."""
        for optimizer in self.optimizers:
            groups = chosen = optimizer.param_groups
            if selection and selection.others:  # some optimizers count steps in a group, gradient or not
                chosen = [group for group in groups if _name(group) in selection.names]
            if not chosen:
                continue
            if closure is None and optimizer in self._needing_closure:
                advice = "Use an update rule that calls step.apply(closure=...), as `update: closure` does."
                raise ConfigError(
                    f"{type(optimizer).__name__} runs the loss several times a step. {advice}", "optimizer"
                )
            if found_inf is not None:
                vars(optimizer).update(found_inf=found_inf, grad_scale=None)
            optimizer.param_groups = chosen
            try:
                optimizer.step() if closure is None else optimizer.step(closure)
            finally:
                optimizer.param_groups = groups
                vars(optimizer).pop("found_inf", None)

    @contextmanager
    def undone_on_error(self, selection: Selection) -> Iterator[None]:
        """An optimizer that takes a closure has moved the weights by the time that a later evaluation fails."""
        weights, states = [each.detach().clone() for each in selection.parameters], self.state
        saved = {each: copy.deepcopy(states[each]) for each in selection.parameters if each in states}
        try:
            yield
        except BaseException:
            for parameter, values in zip(selection.parameters, weights, strict=True):
                parameter.detach().copy_(values)
            for optimizer in self.optimizers:
                for parameter in optimizer.state.keys() & set(selection.parameters):
                    optimizer.state[parameter] = saved.get(parameter, {})
            raise

    def zero_grad(self) -> None:
        for parameter in self._names:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """By parameter name, so that it fits whatever grouping and sharding the next run has."""
        parameters = {
            self._names[parameter]: {"optimizer": type(optimizer).__name__, "state": dict(state)}
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            if isinstance(parameter, Tensor) and state
        }
        # The config sets the options. What changed since then is state: some optimizers keep estimates in the group.
        groups = [
            {
                key: value
                for key, value in (_settings(group) | {"lr": rate.base_in(group)}).items()
                if isinstance(value, Tensor) or value != initial.get(key)
            }
            for (group, rate), initial in zip(self._groups_with_rates(), self._initial, strict=True)
        ]
        shared = [{key: value for key, value in o.state.items() if isinstance(key, str)} for o in self.optimizers]
        return {"parameters": parameters, "groups": groups, "shared": shared}

    def load_state_dict(
        self,
        saved: Mapping[str, Any],
        read: Callable[[Any, Tensor | None], Any],
        wanted: Collection[str],
        with_groups: bool = False,
    ) -> list[str]:
        """Load the state of the `wanted` parameters and return their names; `with_groups`, also what groups gained.

        `read(tree, parameter)` fetches a tree's tensors, laying out like `parameter` those that have its shape.
        """
        loaded, unfit = [], []
        for optimizer in self.optimizers:
            packed = optimizer.state_dict()
            for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                name = self._names[parameter]
                if name in saved["parameters"] and name in wanted:
                    if saved["parameters"][name]["optimizer"] == type(optimizer).__name__:
                        packed["state"][number] = read(saved["parameters"][name]["state"], parameter)
                        loaded.append(name)
                    else:
                        unfit.append(name)
            optimizer.load_state_dict(packed)
            _undo_casts(optimizer, packed["state"])
        if unfit:
            _log.warning("These parameters had another optimizer, so their state starts anew: %s", abridge(unfit))
        elif with_groups and len(saved["groups"]) == len(self.param_groups):
            for (group, rate), changed in zip(self._groups_with_rates(), read(saved["groups"], None), strict=True):
                group.update(changed)
                rate.base_in(group)
            for optimizer, shared in zip(self.optimizers, read(saved["shared"], None), strict=False):
                optimizer.state.update(shared)
        return loaded

    def _groups_with_rates(self) -> Iterator[tuple[dict[str, Any], _Rate]]:
        if len(groups := self.param_groups) != len(self._rates):
            raise DrawbarError(f"the optimizer's groups were changed during the run. {_HOW_TO_UNFREEZE}")
        return zip(groups, self._rates, strict=True)


def _name(group: Mapping[str, Any]) -> str:
    return str(group.get("name", DEFAULT_GROUP))


def _is_fused_adam(optimizer: Optimizer) -> bool:
    exact = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)  # a subclass may step in its own way
    return exact and all(group["fused"] for group in optimizer.param_groups)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _undo_casts(optimizer: Optimizer, given: Mapping[int, Mapping[str, Any]]) -> None:
    """torch loads all state in the parameter's type, which would round float32 moments of bfloat16 weights."""
    for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        for key, value in given.get(number, {}).items():
            loaded = optimizer.state[parameter][key]
            if key != "step" and isinstance(value, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
