"""Finds what a user's model or loss holds besides its registered tensors."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import attrs
from torch import nn

_DEPTH = 4
_MAX_ITEMS = 256  # a longer container is data
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "drawbar"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def reachable(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each object once, with its path: through submodules, attributes, containers, partials and closures."""
    queue = deque((path, root, _DEPTH) for path, root in roots.items())
    seen: dict[int, Any] = {}
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, str | int | float | None):
            continue
        seen[id(value)] = value
        yield path, value
        if isinstance(value, nn.Module):
            queue.extend((f"{path}.{name}", child, _DEPTH) for name, child in value.named_children())
        if depth:
            queue.extend((f"{path}.{name}", member, depth - 1) for name, member in _members(value).items())


def attributes_of(value: Any) -> dict[str, Any]:
    """A copy of the plain attributes of a module or of a user's object; nothing for a library's other objects."""
    if isinstance(value, nn.Module):
        return {name: member for name, member in vars(value).items() if name not in _OF_EVERY_MODULE}
    if inspect.isclass(value) or (_is_of_a_library(type(value)) and not inspect.isfunction(value)):
        return {}
    fields = [field.name for field in attrs.fields(type(value))] if attrs.has(type(value)) else []
    return {name: getattr(value, name) for name in fields if hasattr(value, name)} | getattr(value, "__dict__", {})


def restore_attributes(value: Any, saved: Mapping[str, Any]) -> None:
    """`saved` is what `attributes_of` gave."""
    now = attributes_of(value)
    for name in now.keys() - saved.keys():
        object.__delattr__(value, name)
    for name, member in saved.items():
        if name not in now or now[name] is not member:
            object.__setattr__(value, name, member)


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict | list | tuple):
        return {} if len(value) > _MAX_ITEMS else value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if inspect.isfunction(value) and not _is_of_a_library(value):
        with suppress(ValueError):  # a variable of its closure has no value yet
            used = inspect.getclosurevars(value)
            return {**used.globals, **used.nonlocals, "defaults": value.__defaults__, **vars(value)}
    return attributes_of(value)


def _is_of_a_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES
