"""From the `optimizer` and `schedule` keys to optimizers over named groups of parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

import attrs
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from drawbar.base.errors import ConfigError, abridge, suggest
from drawbar.base.naming import names_by_tensor, plain_name, sparse_parameters
from drawbar.base.protocols import Schedule
from drawbar.base.tree import leaves
from drawbar.components.spec import ComponentSpec, Resolver, option_parameters
from drawbar.config.strict import structure
from drawbar.optim.container import DEFAULT_GROUP, Optimizers
from drawbar.optim.optimizers import is_sharded, muon
from drawbar.optim.schedulers import SchedulerSpec

_BUDGET_OPTIONS = ("total_steps", "T_max", "num_training_steps")
_HEAD_NAMES = ("head", "classifier", "score")
_MOST_LAYERS_OF_A_HEAD = 4  # two, and the copy that peft trains
_TABLE_NAME = re.compile(r"embed[^.]*$|\.(lora_embedding_[AB]|trainable_tokens_delta)\.")  # the last two are peft's


@attrs.frozen
class _Group:
    name: str
    patterns: list[str]
    optimizer: ComponentSpec
    """The group's own optimizer, or the main one with the group's options on top."""
    shares_main: bool
    schedule: ComponentSpec | SchedulerSpec | None


class OptimizerSpec:
    """Checked when it is made, and built once the parameters exist."""

    def __init__(self, resolver: Resolver, optimizer: Any, schedule: Any, num_epochs: float | None = None) -> None:
        self._num_epochs = num_epochs
        entry = {} if optimizer is None else optimizer
        entry = {"use": entry} if isinstance(entry, str) or callable(entry) else entry
        groups = {}
        if isinstance(entry, dict):
            entry = dict(entry)
            groups = structure(entry.pop("groups", None) or {}, dict[str, dict[str, Any] | None], "optimizer.groups")
        self._main = resolver.resolve(entry, "optimizers", "optimizer", use="adamw", passed=1, reserved=["groups"])
        self._schedule = _resolve_schedule(resolver, schedule, "schedule")
        self._groups = [
            self._resolve_group(resolver, entry, name, group) for name, group in groups.items() if group is not None
        ]

    def specs(self, total_steps: int) -> Iterator[ComponentSpec]:
        yield self._main
        yield from (group.optimizer for group in self._groups)
        yield from self.schedules(total_steps)

    def schedules(self, total_steps: int) -> list[ComponentSpec]:
        specs = self._schedule_specs(total_steps).values()
        return [spec.component if isinstance(spec, SchedulerSpec) else spec for spec in specs]

    def schedulers(self) -> list[SchedulerSpec]:
        return [spec for spec in self._schedule_specs(1).values() if isinstance(spec, SchedulerSpec)]

    def settings(self) -> dict[str, Any]:
        """What the result depends on besides the options of `specs`, by config key."""
        settings: dict[str, Any] = {f"optimizer.groups.{group.name}.match": group.patterns for group in self._groups}
        for spec in self.schedulers():
            settings |= {f"{spec.component.path}.{key}": getattr(spec, key) for key in ("interval", "metric")}
        return settings

    def build(
        self, model: nn.Module, total_steps: int, build_schedule: Callable[[ComponentSpec], Schedule]
    ) -> Optimizers:
        schedules = {
            group: spec if isinstance(spec, SchedulerSpec) else build_schedule(spec)
            for group, spec in self._schedule_specs(total_steps).items()
        }

        def build(stored_with: Mapping[str, str]) -> list[Optimizer]:
            return [self._given(model)] if self._main.factory is None else self._build_optimizers(model, stored_with)

        return Optimizers(build, {DEFAULT_GROUP: None} | schedules, model)

    def _schedule_specs(self, total_steps: int) -> dict[str, ComponentSpec | SchedulerSpec]:
        """By the name of their group, and with the budget filled in."""
        specs: dict[str, ComponentSpec | SchedulerSpec] = {}
        for name, spec in {
            DEFAULT_GROUP: self._schedule,
            **{each.name: each.schedule for each in self._groups},
        }.items():
            if isinstance(spec, SchedulerSpec):
                budget = total_steps if spec.interval == "step" else math.ceil(self._num_epochs or 0) or None
                has_length = budget is None or "epochs" in spec.component.options
                component = spec.component.with_defaults(
                    **({} if has_length else dict.fromkeys(_BUDGET_OPTIONS, budget))
                )
                specs[name] = attrs.evolve(spec, component=component, budget=budget)
            elif spec is not None:
                specs[name] = spec.with_defaults(total_steps=total_steps)
        return specs

    def _resolve_group(self, resolver: Resolver, main: dict[str, Any], name: str, entry: dict[str, Any]) -> _Group:
        path, entry = f"optimizer.groups.{name}", dict(entry)
        if name == DEFAULT_GROUP:
            raise ConfigError("is the name of the parameters that no group takes. Choose another.", path)
        patterns = structure(entry.pop("match", name), str | list[str], f"{path}.match")
        schedule = _resolve_schedule(resolver, entry.pop("schedule", None), f"{path}.schedule")
        shares_main = "use" not in entry
        optimizer = resolver.resolve(
            main | entry if shares_main else entry,
            "optimizers",
            path,
            use="adamw",
            passed=1,
            reserved=["match", "schedule"],
        )
        return _Group(name, [patterns] if isinstance(patterns, str) else patterns, optimizer, shares_main, schedule)

    def _given(self, model: nn.Module) -> Optimizer:
        optimizer = self._main.build().instance
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(f"expected an optimizer or its name, got a {type(optimizer).__name__}", "optimizer")
        known = names_by_tensor(model)
        if any(parameter not in known for group in optimizer.param_groups for parameter in group["params"]):
            raise ConfigError("holds parameters that are not the model's. Give its class or name instead.", "optimizer")
        # Adagrad makes its state at once, before the model is moved. Loading casts it to each parameter's device.
        states = [(each, state) for each in known for _, state in leaves(optimizer.state.get(each))]
        if any(isinstance(state, Tensor) and state.dim() and state.device != each.device for each, state in states):
            optimizer.load_state_dict(optimizer.state_dict())
        return optimizer

    def _build_optimizers(self, model: nn.Module, stored_with: Mapping[str, str]) -> list[Optimizer]:
        left = {parameter: names for parameter, names in names_by_tensor(model).items() if parameter.requires_grad}
        if not left:
            raise ConfigError("has no trainable parameters", "model")
        sparse = sparse_parameters(model)
        for_adamw = {p for p in _embeddings_and_head(model) if p in left and stored_with.get(left[p][0]) != "Muon"}
        shared, optimizers = [], []
        for group in self._groups:
            members = _torch_group(group.name, _take_matches(group, left, model), sparse)
            if group.shares_main:
                options = group.optimizer.build_options()[0]
                shared.append(members | {key: options[key] for key in _own_keys(group.optimizer, self._main)})
                _call(group.optimizer, [dict(members)])  # torch checks the options of an optimizer, not of a group
            else:
                optimizers += _call(group.optimizer, [members])
        if left:
            shared.insert(0, _torch_group(DEFAULT_GROUP, list(left), sparse))
        if self._main.factory is muon:
            shared = [group | {"for_adamw": for_adamw} for group in shared]
        return (_call(self._main, shared) if shared else []) + optimizers


def _embeddings_and_head(model: nn.Module) -> list[Any]:
    """The matrices that Muon is not meant for, with any adapters on them. docs/training.md has the rule."""
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    # A number in a module's name marks a repeated block.
    outer = {name: each for name, each in model.named_modules() if not any(map(str.isdigit, name.split(".")))}
    layers: list[Any] = [each for name, each in outer.items() if name.endswith(_HEAD_NAMES) and _is_shallow(each)]
    for name, last in [each for each in model.named_modules() if isinstance(each[1], nn.Linear)][-1:]:
        if name in outer or name.endswith(_HEAD_NAMES) or any(last.out_features == len(each) for each in tables):
            layers.append(last)
    layers += [head() for each in model.modules() if (head := getattr(each, "get_output_embeddings", None))]
    named = [each for name, each in model.named_parameters() if _TABLE_NAME.search(name)]
    return tables + named + [each for layer in layers if isinstance(layer, nn.Module) for each in layer.parameters()]


def _is_shallow(module: nn.Module) -> bool:
    """A whole network may be called `classifier` or `score` too."""
    return sum(isinstance(each, nn.Linear) for each in module.modules()) <= _MOST_LAYERS_OF_A_HEAD


def _own_keys(group: ComponentSpec, main: ComponentSpec) -> list[str]:
    return [key for key, value in group.options.items() if key not in main.options or value != main.options[key]]


def _torch_group(name: str, parameters: list[Any], sparse: set[Any]) -> dict[str, Any]:
    return {"name": name, "params": parameters} | ({"sparse": True} if sparse.intersection(parameters) else {})


def _take_matches(group: _Group, left: dict[Any, list[str]], model: nn.Module) -> list[Any]:
    """Remove the group's parameters from `left`. The first group that matches a parameter has it."""
    for pattern in group.patterns or [""]:
        if not any(fnmatchcase(name, pattern) for names in left.values() for name in names):
            every = [plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)]
            if matched := [name for name in every if fnmatchcase(name, pattern)]:
                advice = f"Its matches are frozen or in an earlier group: {abridge(matched)}."
            else:
                advice = f"A pattern covers the whole name, as in '*.bias'. {suggest(pattern, every)}"
            raise ConfigError(f"'{pattern}' matches no parameter. {advice}", f"optimizer.groups.{group.name}.match")
    taken = [
        p
        for p, names in left.items()
        if any(fnmatchcase(name, pattern) for name in names for pattern in group.patterns)
    ]
    for parameter in taken:
        del left[parameter]
    return taken


def _call(spec: ComponentSpec, groups: list[dict[str, Any]]) -> list[Optimizer]:
    try:
        built = spec.build(groups).instance
    except ValueError as error:  # how optimizers report an option that is out of range
        raise ConfigError(str(error), spec.path) from None
    optimizers = built if isinstance(built, list) else [built]
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigError(f"'{spec.use}' gave a {type(built).__name__}, not an optimizer", spec.path)
    if is_sharded(groups) and isinstance(optimizers[0], LBFGS):
        from drawbar.optim import sharded  # importing torch's sharded tensors takes a second

        return [sharded.LBFGS(optimizers[0])]
    return optimizers


def _resolve_schedule(resolver: Resolver, entry: Any, path: str) -> ComponentSpec | SchedulerSpec | None:
    if entry is None:
        return None
    options = dict(entry) if isinstance(entry, dict) else {"use": entry}
    target = resolver.find(options.get("use"), "schedules", path)
    if not isinstance(target, LRScheduler) and "optimizer" not in option_parameters(target, "schedules")[0]:
        return resolver.resolve(entry, "schedules", path, provided=["total_steps"])
    interval = structure(options.pop("interval", "step"), Literal["step", "epoch"], f"{path}.interval")
    metric = structure(options.pop("metric", None), str | None, f"{path}.metric")
    if metric and interval == "epoch":
        advice = "The scheduler steps whenever its metric is logged: set training.eval_every_n_epochs."
        raise ConfigError(f"cannot be given together with `metric`. {advice}", f"{path}.interval")
    if isinstance(target, LRScheduler):
        if others := options.keys() - {"use"}:
            raise ConfigError("is no option, since the scheduler is already built", f"{path}.{min(others)}")
        return SchedulerSpec(ComponentSpec(path, None, target), interval, metric)
    provided = ["optimizer", *_BUDGET_OPTIONS]
    component = resolver.resolve(options, "schedules", path, provided=provided, reserved=["interval", "metric"])
    return SchedulerSpec(component, interval, metric)
