"""The state of a run's components, by config path. docs/hooks.md describes the three pairs of methods."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base.errors import ConfigError
from drawbar.base.naming import buffer_slots, name_of
from drawbar.components.spec import Component

_PAIRS = {
    "state_dict": "load_state_dict",
    "rank_state_dict": "load_rank_state_dicts",
    "named_weights": "load_named_weights",
}
_log = logging.getLogger("drawbar")

NamedWeights = dict[str, Mapping[str, Tensor]]


class ComponentStates:
    def __init__(self, components: Iterable[Component]) -> None:
        self._instances = {
            nested.path: nested.instance
            for component in components
            for nested in component.walk()
            # A module saves its submodules itself.
            if nested is component or not all(isinstance(each.instance, nn.Module) for each in (component, nested))
        }
        self._warned: set[str] = set()
        for path, instance in self._instances.items():
            for save, load in _PAIRS.items():
                if hasattr(instance, load) and not hasattr(instance, save):
                    raise ConfigError(f"has {load} but no {save}, so its state would be lost", path)
                if path.startswith("callbacks.") and hasattr(instance, save) and not hasattr(instance, load):
                    raise ConfigError(f"has {save} but no {load}, so its state would be lost", path)

    def state_dict(self) -> dict[str, Any]:
        return self._collect("state_dict")

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        has_callbacks = any(path.startswith("callbacks.") for path in self._instances)
        for path in saved.keys() - self._having("state_dict").keys():
            if saved[path]["state"] and path.startswith("callbacks.") and has_callbacks:
                _log.warning("The checkpoint has state of %s, which is gone or renamed. That state is dropped.", path)
        for instance, (state,) in self._matches("state_dict", [saved]):
            if isinstance(instance, nn.Module):
                _resize_buffers(instance, state)
            instance.load_state_dict(state)

    def rank_state_dict(self) -> dict[str, Any]:
        return self._collect("rank_state_dict")

    def load_rank_state_dicts(self, saved: Sequence[Mapping[str, Any]]) -> None:
        for instance, states in self._matches("rank_state_dict", saved):
            instance.load_rank_state_dicts(states)

    def named_weights(self) -> NamedWeights:
        weights: NamedWeights = {}
        for path, entry in self._collect("named_weights").items():
            if taken := weights.keys() & entry["state"].keys():
                raise ConfigError(f"offers weights named '{min(taken)}', as another component does", path)
            weights |= entry["state"]
        return weights

    def weight_owners(self) -> dict[str, Any]:
        return {path: entry | {"state": list(entry["state"])} for path, entry in self._collect("named_weights").items()}

    def match_weight_owners(self, owners: Mapping[str, Any]) -> list[tuple[Any, list[str]]]:
        """Each component that can take saved named weights, with their names."""
        return [(instance, names) for instance, (names,) in self._matches("named_weights", [owners])]

    def lost(self, *saved: Mapping[str, Any]) -> list[str]:
        """What would start anew, although `saved` has state that may be its own under a former name."""
        entries = {path: entry for each in saved for path, entry in each.items() if entry["state"]}
        stateful = {path: _class_name(each) for method in _PAIRS for path, each in self._having(method).items()}
        found = [
            f"{path} was saved by the class {entries[path]['use']} and is now {now}"
            for path, now in stateful.items()
            if path in entries and entries[path]["use"] != now
        ]
        gone = [path for path in entries if path.startswith("callbacks.") and path not in stateful]
        new = [path for path in stateful if path.startswith("callbacks.") and all(path not in each for each in saved)]
        if gone and new:
            found.append(f"{', '.join(gone)} has state and is gone, while {', '.join(new)} is new")
        return found

    def _having(self, method: str) -> dict[str, Any]:
        return {
            p: each for p, each in self._instances.items() if hasattr(each, method) and hasattr(each, _PAIRS[method])
        }

    def _collect(self, method: str) -> dict[str, Any]:
        having = self._having(method).items()
        return {path: {"use": _class_name(each), "state": getattr(each, method)()} for path, each in having}

    def _matches(self, method: str, saved: Sequence[Mapping[str, Any]]) -> list[tuple[Any, list[Any]]]:
        """State goes only to a component of the same class under the same path."""
        matches = []
        for path, instance in self._having(method).items():
            if not (entries := [each[path] for each in saved if path in each]):
                continue
            if (was := entries[0]["use"]) == (now := _class_name(instance)):
                matches.append((instance, [entry["state"] for entry in entries]))
            elif path not in self._warned:
                self._warned.add(path)
                _log.warning("%s was saved by the class %s and is now %s, so its state starts anew.", path, was, now)
        return matches


def without_changed(saved: Mapping[str, Any], changed: Sequence[str]) -> dict[str, Any]:
    """Saved component states, less those of components whose options are among the `changed` keys."""
    return {path: saved[path] for path in saved if not any(f"{key}.".startswith(f"{path}.") for key in changed)}


def _resize_buffers(module: nn.Module, state: Mapping[str, Any]) -> None:
    """torch refuses to load a buffer that was `None` or of another shape when the module was built."""
    for name, (owner, attribute) in buffer_slots(module).items():
        buffer, value = getattr(owner, attribute), state.get(name)
        if isinstance(value, Tensor) and (buffer is None or buffer.shape != value.shape):
            setattr(owner, attribute, torch.empty_like(value, device=(value if buffer is None else buffer).device))


def _class_name(instance: Any) -> str:
    """Without its module: it is the same from a config and from Python, and survives a move."""
    return name_of(instance).rpartition(":")[2].rpartition(".")[2]
