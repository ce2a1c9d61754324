"""A run's optimizers and schedules, driven as one."""

from __future__ import annotations

import copy
import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from drawbar.base.copy_on_use import CopyOnUse
from drawbar.base.errors import ConfigError, DrawbarError, abridge, suggest
from drawbar.base.naming import names_by_tensor
from drawbar.base.protocols import Schedule
from drawbar.base.tree import leaves
from drawbar.optim import state as optimizer_state
from drawbar.optim.master_weights import MasterWeights
from drawbar.optim.optimizers import is_sharded
from drawbar.optim.rate import Rate, SchedulerRate
from drawbar.optim.schedulers import Scheduler, SchedulerSpec
from drawbar.optim.selection import GroupNames, Selection
from drawbar.optim.state import Read, parameters_of

DEFAULT_GROUP = "default"

_HOW_TO_UNFREEZE = "To train a part from a later step, put it in optimizer.groups with a schedule that starts at 0."
_OF_SHARDING = re.compile("DTensor|[Ss]harding (propagation|strategy)")
_log = logging.getLogger("drawbar")


class Optimizers:
    """Has an optimizer's `param_groups`, `state`, `step` and `zero_grad`, over all of a run's optimizers."""

    def __init__(
        self,
        build: Callable[[Mapping[str, str]], list[Optimizer]],
        schedules: Mapping[str, Schedule | SchedulerSpec | None],
        model: nn.Module,
    ) -> None:
        """`build` is given the name of the optimizer that has stored state for each parameter."""
        self._build, self._schedules = build, schedules
        self._names = {parameter: names[0] for parameter, names in names_by_tensor(model).items()}
        self._adopt(build({}))

    def _adopt(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        self.parameters: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        self._initial = [copy.deepcopy(_settings(group)) for group in self.param_groups]
        self.schedulers: dict[tuple[str, int], Scheduler] = {}
        """By config path and the number of their optimizer."""
        self._rates = [rate for number in range(len(optimizers)) for rate in self._build_rates(number)]
        left_out = self._names.keys() - set(self.parameters)
        self._frozen = [parameter for parameter in left_out if not parameter.requires_grad]
        if idle := sorted(self._names[parameter] for parameter in left_out if parameter.requires_grad):
            advice = "Add them to it, or freeze them with requires_grad_(False)."
            raise ConfigError(f"lacks the trainable parameters {abridge(idle)}. {advice}", "optimizer")
        self.masters = MasterWeights(optimizers)
        self.with_modes: list[Any] = [each for each in optimizers if _has_modes(each)]
        """Those that keep other weights for training than for evaluation, as schedule-free ones do."""
        # Only these are known to leave everything untouched when told of an overflow on the device.
        self.honour_found_inf = all(map(_is_fused_adam, optimizers))
        self._needing_closure = set(filter(_needs_closure, optimizers))
        # Only torch's own are known to keep nothing in their groups, which can thus be cut up.
        mixed = [each for each in optimizers if len(set(map(_mesh_of, parameters_of(each)))) > 1]
        self._on_several_meshes = {each for each in mixed if type(each).__module__.startswith("torch.optim.")}
        for group in (group for each in mixed if each not in self._on_several_meshes for group in each.param_groups):
            group.update({"foreach": False} if group.get("foreach") else {})
        self._selections: dict[tuple[str, ...] | None, Selection] = {}

    def _build_rates(self, number: int) -> Iterator[Rate]:
        optimizer = self.optimizers[number]
        groups = optimizer.param_groups
        schedules = [self._schedules.get(_name(group), self._schedules[DEFAULT_GROUP]) for group in groups]
        for slot, (group, schedule) in enumerate(zip(groups, schedules, strict=True)):
            if not isinstance(schedule, SchedulerSpec):
                yield Rate(group.get("lr"), schedule)
                continue
            slots = [other for other, each in enumerate(schedules) if each is schedule]
            if (key := (schedule.component.path, number)) not in self.schedulers:
                self.schedulers[key] = Scheduler(schedule, optimizer, [groups[each] for each in slots])
            yield SchedulerRate(group["lr"], partial(self.schedulers[key].values, slots.index(slot)))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}

    def advance_schedulers(self, steps_done: int, epochs_done: float | None) -> None:
        for scheduler in self.schedulers.values():
            scheduler.advance(steps_done, epochs_done)

    def set_rates(self, steps_done: int) -> None:
        for group, rate in self._groups_with_rates():
            rate.apply(group, steps_done)

    def reset_rates(self) -> None:
        """Undo the schedule, so that an optimizer that the user holds can serve another run."""
        for group, initial, rate in zip(self.param_groups, self._initial, self._rates, strict=False):
            group.update({key: initial[key] for key in rate.options() if key in initial})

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
        if not self.masters.of:
            return self._step(selection, found_inf, closure)

        def with_the_model() -> Any:
            assert closure is not None
            self.masters.write_model()
            loss = closure()
            self.masters.read_model()
            return loss

        for name in selection.names if selection else ():
            self.select(name)  # while the groups hold the model's parameters, since a closure may ask
        with self.masters.updating():
            return self._step(selection, found_inf, closure and with_the_model)

    def set_mode(self, training: bool) -> None:
        if self.with_modes:
            with self.masters.updating():
                for optimizer in self.with_modes:
                    optimizer.train() if training else optimizer.eval()

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Put the weights for evaluation in the model. Going there and back rounds, so copies are restored after."""
        if not self.with_modes:
            yield
            return
        self.set_mode(training=True)
        states = [leaf for _, leaf in leaves(list(self.state.values())) if isinstance(leaf, Tensor)]
        copies = CopyOnUse([*self.parameters, *self.masters.of.values(), *states])
        try:
            with copies:
                self.set_mode(training=False)
            yield
        finally:
            with copies:
                self.set_mode(training=True)
            copies.restore()

    def _step(self, selection: Selection | None, found_inf: Tensor | None, closure: Callable[[], Any] | None) -> None:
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
            optimizer.param_groups = _by_mesh(chosen) if optimizer in self._on_several_meshes else chosen
            try:
                optimizer.step() if closure is None else optimizer.step(closure)
            except RuntimeError as error:
                if closure is not None or not is_sharded(chosen) or not _OF_SHARDING.search(str(error)):
                    raise
                raise ConfigError(
                    f"{type(optimizer).__name__} uses an operation that torch lacks for sharded parameters. Choose "
                    "another, such as adamw, sgd or muon, or use the backend ddp without tensor_parallel.",
                    "optimizer",
                ) from error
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
        parameters: dict[str, Any] = {}
        extra, names = {}, self._names_in_order()
        with self.masters.in_optimizers():
            for number, optimizer in enumerate(self.optimizers):
                by_name, extra[f"{number}.{type(optimizer).__name__}"] = optimizer_state.unpack(
                    optimizer, names[number]
                )
                parameters |= by_name
        # The config sets the options. What changed since then is state: some optimizers keep estimates in the group.
        groups = [
            {
                key: value
                for key, value in (_settings(group) | {"lr": rate.base_in(group)}).items()
                if (isinstance(value, Tensor) or value != initial.get(key))
                and (key == "lr" or key not in rate.options())
            }
            for (group, rate), initial in zip(self._groups_with_rates(), self._initial, strict=True)
        ]
        shared = [{key: value for key, value in o.state.items() if isinstance(key, str)} for o in self.optimizers]
        optional = {
            "extra": {key: value for key, value in extra.items() if value},
            "schedulers": {f"{path} {number}": each.state_dict() for (path, number), each in self.schedulers.items()},
            "master_weights": {self._names[each]: master for each, master in self.masters.of.items()},
            # The checkpoint's model has the weights for evaluation.
            "training_weights": {self._names[p]: p for each in self.with_modes for p in parameters_of(each)},
        }
        required = {"parameters": parameters, "groups": groups, "shared": shared}
        return required | {key: value for key, value in optional.items() if value}

    def split_as_in(self, saved: Mapping[str, Any], wanted: Collection[str]) -> dict[str, str]:
        """Give parameters to the optimizers that `saved` has them in, where that is a choice. Returns their names."""
        kinds = {name: entry["optimizer"] for name, entry in saved["parameters"].items() if name in wanted}
        if self._of_another_kind(kinds):
            self._adopt(self._build(kinds))
        return kinds

    def load_state_dict(
        self, saved: Mapping[str, Any], read: Read, wanted: Collection[str], with_groups: bool = False
    ) -> list[str]:
        """Load the state of the `wanted` parameters and return their names; `with_groups`, also what groups gained."""
        kinds = self.split_as_in(saved, wanted)
        unfit, names = self._of_another_kind(kinds), self._names_in_order()
        loaded = [name for each in names for name in each if name in kinds and name not in unfit]
        weights = {self._names[each]: each for each in self.parameters if self._names[each] in wanted}
        if self.with_modes and not unfit and "training_weights" in saved:
            self.set_mode(training=True)
            _fill(weights, saved["training_weights"], read)
        masters = {name: self.masters.of[each] for name, each in weights.items() if each in self.masters.of}
        _fill(masters, saved.get("master_weights", {}), read)
        with self.masters.in_optimizers():
            for number, optimizer in enumerate(self.optimizers):
                states = {
                    slot: read(saved["parameters"][name]["state"], parameter)
                    for slot, (name, parameter) in enumerate(zip(names[number], parameters_of(optimizer), strict=True))
                    if kinds.get(name) == type(optimizer).__name__
                }
                extra = saved.get("extra", {}).get(f"{number}.{type(optimizer).__name__}", {})
                extra = read(extra, None) if weights.keys() >= set(names[number]) else {}
                optimizer_state.load(optimizer, states, extra, set(self.masters.of.values()))
        if unfit:
            _log.warning("These parameters had another optimizer, so their state starts anew: %s", abridge(unfit))
        elif with_groups and len(saved["groups"]) == len(self.param_groups):
            changes = zip(self._groups_with_rates(), read(saved["groups"], None), self._initial, strict=True)
            for (group, rate), changed, initial in changes:
                group.update(changed)
                rate.base_in(group)
                for key in changed.keys() - {"lr"}:  # an optimizer that the user holds may have had it from the start
                    initial.pop(key, None)
            for optimizer, shared in zip(self.optimizers, read(saved["shared"], None), strict=False):
                optimizer.state.update(shared)
        return loaded

    def load_schedulers(self, saved: Mapping[str, Any], read: Read) -> None:
        for (path, number), scheduler in self.schedulers.items():
            if state := saved.get("schedulers", {}).get(f"{path} {number}"):
                scheduler.load_state_dict(read(state, None))

    def _names_in_order(self) -> list[list[str]]:
        return [[self._names[parameter] for parameter in parameters_of(each)] for each in self.optimizers]

    def _of_another_kind(self, kinds: Mapping[str, str]) -> list[str]:
        pairs = zip(self.optimizers, self._names_in_order(), strict=True)
        return [n for optimizer, names in pairs for n in names if n in kinds and kinds[n] != type(optimizer).__name__]

    def _groups_with_rates(self) -> Iterator[tuple[dict[str, Any], Rate]]:
        if len(groups := self.param_groups) != len(self._rates):
            raise DrawbarError(f"the optimizer's groups were changed during the run. {_HOW_TO_UNFREEZE}")
        return zip(groups, self._rates, strict=True)


def _name(group: Mapping[str, Any]) -> str:
    return str(group.get("name", DEFAULT_GROUP))


def _is_fused_adam(optimizer: Optimizer) -> bool:
    exact = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)  # a subclass may step in its own way
    return exact and all(group["fused"] for group in optimizer.param_groups)


def _mesh_of(parameter: Tensor) -> object:
    return getattr(parameter, "device_mesh", None)


def _by_mesh(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Fused kernels refuse a mix of split and whole parameters."""
    return [
        group | {"params": [each for each in group["params"] if _mesh_of(each) == mesh]}
        for group in groups
        for mesh in dict.fromkeys(map(_mesh_of, group["params"]))
    ]


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _has_modes(optimizer: Optimizer) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def _fill(tensors: Mapping[str, Tensor], saved: Mapping[str, Any], read: Read) -> None:
    for name in filter(saved.__contains__, tensors):
        tensors[name].detach().copy_(read(saved[name], tensors[name]))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
