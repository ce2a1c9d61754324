"""What a run computes, as dotted keys and JSON values. A resume must match it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import json
import math
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from drawbar.base.errors import join_key
from drawbar.base.naming import name_of, names_by_tensor
from drawbar.components import stored_values
from drawbar.components.spec import ComponentSpec
from drawbar.components.stored_values import short_hash
from drawbar.config.origin import Origin
from drawbar.config.strict import named_parameters

_SPEED_ONLY = ("fused", "foreach", "capturable")
ABSENT = "(not set)"


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (v if v == ABSENT else json.dumps(v, ensure_ascii=False) for v in (self.before, self.after))
        return f"{self.key}: {before} -> {after}"


class Signature:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._values: dict[str, Any] = {}
        self.defaults: set[str] = set()
        """Keys that the config left out. One that a later version adds or removes is no change."""
        self.checksums: dict[str, str | Mapping[str, str]] = {}
        """Each is compared only if the stored signature has it too, and a mapping only in the entries both have."""
        self.locations: dict[str, list[str]] = {}
        """The options of sources that are paths or URLs."""
        self.evidence: dict[str, str] = {}
        """For some keys, a checksum of what they name. While it stays the same, the key's value may change."""
        self._may_move: set[str] = set()
        self._names: set[str] = set()

    @property
    def values(self) -> dict[str, Any]:
        """To compare between ranks. These may hold text from the environment, so store `to_json` instead."""
        return {key: stored_values.comparable(key, value, self._origin) for key, value in self._values.items()}

    def add(self, key: str, value: Any) -> None:
        if isinstance(value, ComponentSpec):
            self.add_component(value, key=key)
        elif isinstance(value, Mapping) and value:
            for name, item in value.items():
                self.add(join_key(key, name), item)
        elif isinstance(value, list | tuple) and any(isinstance(item, ComponentSpec | Mapping) for item in value):
            self.add(key, dict(enumerate(value)))
        else:
            self._values[key] = _plain(value)
            if callable(value):
                self._names.add(key)

    def add_component(self, spec: ComponentSpec, leave_out: Collection[str] = (), key: str = "") -> None:
        key = key or spec.path
        self._values[key] = spec.use or name_of(spec.target)
        self._names.add(key)
        options = spec.options if spec.use else _settings_of(spec.target)
        given = set(self._values)
        for name, parameter in named_parameters(spec.parameters).items():
            if name not in options and name not in leave_out and parameter.default is not parameter.empty:
                self.add(join_key(key, name), parameter.default)
        self.defaults |= self._values.keys() - given
        for name, value in options.items():
            if name not in leave_out:
                self.add(join_key(key, name), value)

    def add_optimizer(self, spec: ComponentSpec) -> None:
        self.add_component(spec, leave_out=_SPEED_ONLY)

    def add_model(self, model: nn.Module) -> None:
        parameters = {names[0]: parameter for parameter, names in names_by_tensor(model).items()}
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        for key, chosen in (("model (parameters)", parameters), ("model (trainable)", trainable)):
            layout = short_hash(str(sorted((name, list(parameter.shape)) for name, parameter in chosen.items())))
            self._values[key] = f"{sum(parameter.numel() for parameter in chosen.values()):,} in layout {layout}"

    def add_movable(self, spec: ComponentSpec, key: str) -> None:
        """A source, whose options may be paths."""
        self.add_component(spec, key=key)
        for name, value in spec.options.items():
            if _is_location(value):
                self.locations[join_key(key, name)] = list(
                    map(os.fspath, value if isinstance(value, list) else [value])
                )

    def allow_move(self, key: str) -> None:
        """Let a source's name and paths change, since its samples are compared."""
        self._may_move |= {key, *(each for each in self.locations if each.startswith(f"{key}."))}

    def add_code(self, spec: ComponentSpec) -> None:
        """Let a component be renamed or moved as long as its code stays the same."""
        if code := code_checksum(spec.target):
            self.evidence[spec.path] = code

    def to_json(self) -> dict[str, Any]:
        values = {key: stored_values.stored(key, value, self._origin) for key, value in self._values.items()}
        return {
            "values": values,
            "defaults": sorted(self.defaults),
            "checksums": self.checksums,
            "evidence": self.evidence,
        }

    def identity(self) -> dict[str, Any]:
        """Values that are the same in every process and release, to be hashed together."""
        return {key: stored_values.in_release_1(key, value, self._origin) for key, value in self._values.items()}

    def changes_from(self, saved: Mapping[str, Any]) -> list[Change]:
        before, after, origin = saved["values"], self._values, self._origin
        free = {key for key in [*saved["defaults"], *self.defaults] if key not in before or key not in after}
        free |= {key for key, checksum in saved.get("evidence", {}).items() if self.evidence.get(key) == checksum}
        free |= self._may_move if "evidence" in saved else self._may_move | self.locations.keys()
        changes = [
            Change(
                key,
                stored_values.for_message(key, before[key], origin) if key in before else ABSENT,
                stored_values.stored(key, after[key], origin) if key in after else ABSENT,
            )
            for key in after | before
            if key not in free
            and not stored_values.matches(key, before.get(key, ABSENT), after.get(key, ABSENT), origin)
        ]
        for key, checksum in saved.get("checksums", {}).items():
            if key in self.checksums and key not in (change.key for change in changes):
                changes += _checksum_changes(key, checksum, self.checksums[key])
        return changes

    def is_renaming(self, change: Change) -> bool:
        """Whether this only gives code another name, or a file another folder. A probe then tells if it matters."""
        if not all(isinstance(each, str) and each != ABSENT for each in (change.before, change.after)):
            return False
        if change.key in self._names:
            return ":" in change.before or ":" in change.after  # two names from the registry are two components
        now = str(self._values.get(change.key))
        same_name = "${oc.env:" in change.before or os.path.basename(now) == os.path.basename(change.before)
        return same_name and "/" in now and os.path.exists(now) and not os.path.exists(change.before)


def code_checksum(target: Any) -> str | None:
    """Of the bytecode of a function, or of the methods of a class. Its own name and its lines do not count."""

    def parts(code: Any) -> Any:
        return (code.co_code, code.co_names, list(map(parts, code.co_consts))) if inspect.iscode(code) else code

    owner = target if inspect.isclass(target) else type(target)
    functions = [target] if inspect.isfunction(target) else filter(inspect.isfunction, vars(owner).values())
    codes = [parts(function.__code__) for function in functions]
    return short_hash(ascii(codes)) if codes else None


def _checksum_changes(key: str, before: Any, after: Any) -> list[Change]:
    if isinstance(before, str) or isinstance(after, str):
        return [Change(key, before, after)] if before != after else []
    shared = [name for name in before if name in after]
    if not shared and before and after and sorted(before.values()) != sorted(after.values()):
        return [Change(key, *(short_hash(str(sorted(each.values()))) for each in (before, after)))]
    differing = [name for name in shared if before[name] != after[name]]
    return [Change(key, f"{name} #{before[name]}", f"{name} #{after[name]}") for name in differing[:1]]


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, np.generic | np.ndarray | Tensor):
        values = value.tolist()
        return _plain(values) if math.prod(value.shape) <= 16 else f"values #{short_hash(str(values))}"
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value if value is None or math.isfinite(value) else repr(value)
    return str(value) if type(value).__name__ == "dtype" else name_of(value)


def fingerprint_of(source: Any, member: str = "fingerprint") -> str | None:
    """A source's `fingerprint` or `checksum`, either of which may be a method."""
    fingerprint = getattr(source, member, None)
    fingerprint = fingerprint() if callable(fingerprint) else fingerprint
    return None if fingerprint is None else str(fingerprint)


def _settings_of(live: Any) -> dict[str, Any]:
    """What can be told of an object that no config describes. Anything that may change as it runs is left out."""
    if isinstance(live, functools.partial):
        return dict(live.keywords)
    if isinstance(live, Optimizer):
        groups = [{key: group[key] for key in live.defaults.keys() - _SPEED_ONLY} for group in live.param_groups]
        return groups[0] if len(groups) == 1 else {"groups": groups}
    if isinstance(live, LRScheduler):  # a run steps only a copy of it
        return {key: value for key, value in live.state_dict().items() if not key.startswith("_")}
    if attrs.has(type(live)) and attrs.inspect(type(live)).is_frozen:
        return {field.name: getattr(live, field.name) for field in attrs.fields(type(live)) if field.init}
    if dataclasses.is_dataclass(live) and getattr(live, "__dataclass_params__").frozen:  # noqa: B009
        return {field.name: getattr(live, field.name) for field in dataclasses.fields(live) if field.init}
    return {}


def _is_location(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_location, value))
    return isinstance(value, os.PathLike) or (isinstance(value, str) and ("/" in value or os.path.exists(value)))
