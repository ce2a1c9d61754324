"""What a run computes, as dotted keys and JSON values. A resume must match it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from drawbar.base.errors import join_key
from drawbar.base.naming import name_of, names_by_tensor
from drawbar.components.spec import ComponentSpec
from drawbar.config.origin import Origin
from drawbar.config.strict import named_parameters

_SECRET = re.compile(r"(?<![a-z])(key|token|secret|password|passwd|credentials?|auth)(?![a-z])", re.IGNORECASE)
_SPEED_ONLY = ("fused", "foreach", "capturable")
_ABSENT = "(not set)"
_log = logging.getLogger("drawbar")


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (v if v == _ABSENT else json.dumps(v, ensure_ascii=False) for v in (self.before, self.after))
        return f"{self.key}: {before} -> {after}"


class Signature:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self.values: dict[str, Any] = {}
        self.defaults: set[str] = set()
        """Keys that the config left out. One that a later version adds or removes is no change."""
        self._may_move: set[str] = set()

    def add(self, key: str, value: Any) -> None:
        if isinstance(value, ComponentSpec):
            self.add_component(value, key=key)
        elif isinstance(value, Mapping) and value:
            for name, item in value.items():
                self.add(join_key(key, name), item)
        elif isinstance(value, list | tuple) and any(isinstance(item, ComponentSpec | Mapping) for item in value):
            self.add(key, dict(enumerate(value)))
        else:
            self.values[key] = self._plain(value)

    def add_component(self, spec: ComponentSpec, leave_out: Collection[str] = (), key: str = "") -> None:
        key = key or spec.path
        self.values[key] = spec.use or name_of(spec.target)
        options = spec.options if spec.use else _settings_of(spec.target)
        given = set(self.values)
        for name, parameter in named_parameters(spec.parameters).items():
            if name not in options and name not in leave_out and parameter.default is not parameter.empty:
                self.add(join_key(key, name), parameter.default)
        self.defaults |= self.values.keys() - given
        for name, value in options.items():
            if name not in leave_out:
                self.add(join_key(key, name), value)

    def add_optimizer(self, spec: ComponentSpec) -> None:
        self.add_component(spec, leave_out=_SPEED_ONLY)

    def add_model(self, model: nn.Module) -> None:
        parameters = {names[0]: parameter for parameter, names in names_by_tensor(model).items()}
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        for key, chosen in (("model (parameters)", parameters), ("model (trainable)", trainable)):
            layout = _digest(str(sorted((name, list(parameter.shape)) for name, parameter in chosen.items())))
            self.values[key] = f"{sum(parameter.numel() for parameter in chosen.values()):,} in layout {layout}"

    def add_movable(self, spec: ComponentSpec, key: str) -> None:
        """A source whose paths may change, since its content is compared."""
        self.add_component(spec, key=key)
        self._may_move.update(join_key(key, name) for name, value in spec.options.items() if _is_location(value))

    def to_json(self) -> dict[str, Any]:
        return {"values": self.values, "defaults": sorted(self.defaults)}

    def changes_from(self, saved: Mapping[str, Any]) -> list[Change]:
        before, after = saved["values"], self.values
        optional = {key for key in [*saved["defaults"], *self.defaults] if key not in before or key not in after}
        changes = [Change(key, before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in after | before]
        changes = [change for change in changes if change.before != change.after and change.key not in optional]
        for moved in (change for change in changes if change.key in self._may_move):
            _log.warning("The data has moved (%s). It has no fingerprint, so only a few samples are compared.", moved)
        return [change for change in changes if change.key not in self._may_move]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return self._plain(value.value)
        if isinstance(value, np.generic | np.ndarray | Tensor):
            values = value.tolist()
            return self._plain(values) if math.prod(value.shape) <= 16 else f"values #{_digest(str(values))}"
        if isinstance(value, set | frozenset):
            return sorted(map(self._plain, value), key=str)
        if isinstance(value, str | os.PathLike):
            return self._portable_text(os.fspath(value))
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, Mapping):
            return {str(key): self._plain(item) for key, item in value.items()}
        if value is None or isinstance(value, int | float):
            return value if value is None or math.isfinite(value) else repr(value)
        return str(value) if type(value).__name__ == "dtype" else name_of(value)

    def _portable_text(self, text: str) -> str:
        """Neither a secret nor the config's folder is stored, and both may change."""
        if reference := self._origin.from_environment.get(text):
            return reference if _SECRET.search(reference) else f"{reference} #{_digest(text)}"
        for folder in self._origin.folders:
            if folder != folder.parent:
                text = text.replace(folder.as_posix(), "${config_dir}")
        return text


def fingerprint_of(source: Any) -> str | None:
    fingerprint = getattr(source, "fingerprint", None)
    fingerprint = fingerprint() if callable(fingerprint) else fingerprint
    return None if fingerprint is None else str(fingerprint)


def _settings_of(live: Any) -> dict[str, Any]:
    """What can be told of an object that no config describes. Anything that may change as it runs is left out."""
    if isinstance(live, functools.partial):
        return dict(live.keywords)
    if isinstance(live, Optimizer):
        groups = [{key: group[key] for key in live.defaults.keys() - _SPEED_ONLY} for group in live.param_groups]
        return groups[0] if len(groups) == 1 else {"groups": groups}
    if attrs.has(type(live)) and attrs.inspect(type(live)).is_frozen:
        return {field.name: getattr(live, field.name) for field in attrs.fields(type(live)) if field.init}
    if dataclasses.is_dataclass(live) and getattr(live, "__dataclass_params__").frozen:  # noqa: B009
        return {field.name: getattr(live, field.name) for field in dataclasses.fields(live) if field.init}
    return {}


def _is_location(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_location, value))
    return isinstance(value, os.PathLike) or (isinstance(value, str) and ("/" in value or os.path.exists(value)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:8]
