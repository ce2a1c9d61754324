"""A backup of all that users' code can reach and change, so that it can be run without leaving a trace."""

from __future__ import annotations

import functools
import inspect
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drawbar.base import rng
from drawbar.base.naming import plain_name
from drawbar.base.protocols import TensorShard

_MAX_DEPTH = 6
_MAX_ENTRIES = 2_000  # a larger container holds data, and no settings
_MAX_OBJECTS = 200_000
_MAX_BYTES, _BIG = 64 * 2**20, 2**20
_PLUMBING = {*sys.stdlib_module_names, "torch", "drawbar"}
_CONTAINERS = (dict, list, set, deque)


class ObjectState:
    """Follows the attributes, containers, closures and globals of `roots`, but not the insides of libraries.

    Tensors are copied up to 64 MiB, the smallest first. Of a model that is larger, the big trainable ones are not,
    unless `all_trainable` is set.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        shard_of: Callable[[Tensor], TensorShard | None] = lambda _: None,
        all_trainable: bool = False,
    ) -> None:
        self._shard_of = shard_of
        self._holders: dict[str, tuple[Any, dict[Any, Any]]] = {}
        self._generators: list[tuple[Any, Any]] = []
        self._tensors: dict[str, Tensor] = {}
        self._collect(roots)
        self._copies: dict[str, Tensor] = {}
        sizes = {path: tensor.numel() * tensor.element_size() for path, tensor in self._tensors.items()}
        room, largest_trainable = _MAX_BYTES, _BIG if sum(sizes.values()) > _MAX_BYTES else _MAX_BYTES
        for path, tensor in sorted(self._tensors.items(), key=lambda item: item[1].numel()):
            if tensor.requires_grad and sizes[path] > largest_trainable and not all_trainable:
                continue
            room -= sizes[path]
            if (room >= 0 or (all_trainable and tensor.requires_grad)) and (local := self._local(tensor)) is not None:
                self._copies[path] = local.clone()

    def restore(self) -> set[str]:
        """Undo all changes, and return their paths."""
        changed = set()
        for path, (holder, entries) in self._holders.items():
            if not _same(now := _entries(holder), entries):
                keys = [key for key in now | entries if now.get(key, self) is not entries.get(key, self)]
                changed |= (
                    {path}
                    if isinstance(holder, _CONTAINERS)
                    else {child for child, _ in _children(path, dict.fromkeys(keys))}
                )
                _put_back(holder, entries, keys)
        for path, copy in self._copies.items():
            if (local := self._local(self._tensors[path])) is None:
                continue
            if (local.shape, local.dtype, local.device) != (copy.shape, copy.dtype, copy.device):
                self._tensors[path].data = copy.clone()
            elif not torch.equal(local, copy):
                changed.add(path)
                with suppress(RuntimeError):  # an expanded tensor with a NaN in it
                    local.copy_(copy)
        for generator, state in self._generators:
            rng.set_state(generator, state)
        return changed

    def seed_generators(self) -> None:
        for generator, _ in self._generators:
            rng.seed_generator(generator, 0)

    def values(self, leave_out: Collection[int] = ()) -> dict[str, Any]:
        """By path: each number, each object's class, and for anything else a value that follows it.

        `leave_out` has the ids of tensors.
        """
        values: dict[str, Any] = {}
        for path, (holder, entries) in self._holders.items():
            values[path] = (len(entries),) if isinstance(holder, _CONTAINERS) else type(holder)
            for child, value in _children(path, entries):
                kind = type(value), value.__name__ if inspect.isroutine(value) else None
                values.setdefault(child, value if isinstance(value, int | float | str) else kind)
        for path, tensor in self._tensors.items():
            if id(tensor) not in leave_out and (local := self._local(tensor)) is not None and local.is_contiguous():
                values[path] = (str(local.view(-1)[:: max(local.numel() // 16, 1)].tolist()),)
        return values

    def set_numbers(self, numbers: Mapping[str, Any]) -> set[str]:
        """Set what `values` gave under these paths, until `restore`. Returns the paths that were found."""
        found = set()
        for path, number in numbers.items():
            owner, _, name = path.rpartition(".")
            holder, entries = self._holders.get(owner, (None, {}))
            keys = [key for key in entries if isinstance(key, str | int) and str(key) == name]
            if keys or (hasattr(holder, "__dict__") and not isinstance(holder, _Globals) and name[:2] != "__"):
                key = keys[0] if keys else name
                _put_back(holder, _entries(holder) | {key: number}, [key])
                found.add(path)
        return found

    def _local(self, tensor: Tensor) -> Tensor | None:
        """`None` for a parameter that was gathered once: its memory is freed, and reading it would crash."""
        local = shard.local if (shard := self._shard_of(tensor)) else tensor.detach()
        is_freed = type(local) is Tensor and local.numel() and not local.untyped_storage().size()
        return None if is_freed else local

    def _collect(self, roots: Mapping[str, object]) -> None:
        seen: dict[int, object] = {}
        waiting = deque((path, root, 0) for path, root in roots.items())
        while waiting and len(seen) < _MAX_OBJECTS:
            path, value, depth = waiting.popleft()
            if isinstance(value, int | float | str | bytes | None) or id(value) in seen or depth > _MAX_DEPTH:
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor):
                if is_plain(value) or self._shard_of(value):
                    self._tensors[path] = value
            elif type(value) is np.ndarray and value.flags.writeable:
                with suppress(TypeError, ValueError):  # of a type or with strides that torch lacks
                    self._tensors[path] = torch.from_numpy(value)
            elif isinstance(value, rng.Generator) and not isinstance(value, random.SystemRandom):
                self._generators.append((value, rng.get_state(value)))
            elif isinstance(value, types.FunctionType | types.MethodType | functools.partial | tuple):
                waiting.extend((f"{path}.{name}", part, depth + 1) for name, part in _parts_of(value))
            elif depth == 0 or _is_followed(value):
                self._holders[path] = value, (entries := _entries(value))
                if isinstance(value, nn.Module):  # however deep, and under the same path in any wrapper
                    children = value.named_children()
                    waiting.extendleft((plain_name(f"{path}.{name}"), each, 0) for name, each in children)
                if callable(value) and not isinstance(value, type):
                    code = inspect.getattr_static(value, "forward" if isinstance(value, nn.Module) else "__call__", 0)
                    waiting.append((f"{path}.()", code, depth + 1))
                waiting.extend((child, each, depth + 1) for child, each in _children(path, entries))


class _Globals:
    """Those that one function names."""

    def __init__(self, function: types.FunctionType) -> None:
        self.namespace, self.names = function.__globals__, function.__code__.co_names


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds just its elements, unlike that of a sparse or quantized one."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not is_special


def _children(path: str, entries: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Hooks of `state_dict` are left out: FSDP adds its own in the first forward pass, and they must stay."""
    for number, (key, value) in enumerate(entries.items() if len(entries) <= _MAX_ENTRIES else ()):
        if not isinstance(key, str | int):
            yield f"{path}.#{number}", value
        elif not ("state_dict" in str(key) and str(key).endswith("hooks")):
            yield f"{path}.{key}", value


def _parts_of(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, tuple):
        yield from enumerate(value[:_MAX_ENTRIES])
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield from {"self": value.__self__, "func": value.__func__}.items()
    else:
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if not _is_library(value.__module__):
            yield from {"globals": _Globals(value), "defaults": value.__defaults__}.items()


def _is_followed(value: object) -> bool:
    if isinstance(value, _CONTAINERS):
        return len(value) <= _MAX_OBJECTS
    if isinstance(value, nn.Module | types.CellType | types.SimpleNamespace | _Globals):
        return True
    module = type(value).__module__
    is_component = callable(value) or hasattr(type(value), "state_dict")
    is_plumbing = module.partition(".")[0] in _PLUMBING
    return not isinstance(value, type) and not is_plumbing and (is_component or not _is_library(module))


@functools.cache
def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package.partition("_")[0] == "drawbar" or "-packages" in file


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | set | deque):
        return dict(enumerate(holder))
    if isinstance(holder, _Globals):
        return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
    entries = dict(getattr(holder, "__dict__", {}))
    for name in ("cell_contents",) if isinstance(holder, types.CellType) else slots_of(type(holder)):
        with suppress(AttributeError, ValueError):  # not set yet
            entries[name] = object.__getattribute__(holder, name)
    return entries


def slots_of(kind: type) -> list[str]:
    owners = [owner for owner in kind.__mro__ if "__slots__" in vars(owner)]
    return [name for owner in owners for name, each in vars(owner).items() if inspect.ismemberdescriptor(each)]


def _same(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> bool:
    return now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values()))


def _put_back(holder: Any, entries: dict[Any, Any], keys: list[Any]) -> None:
    if isinstance(holder, list | set | deque):
        holder.clear()
        holder.update(entries.values()) if isinstance(holder, set) else holder.extend(entries.values())
        return
    namespace = holder.namespace if isinstance(holder, _Globals) else getattr(holder, "__dict__", {})
    for key in keys:
        if isinstance(holder, types.CellType) or key in slots_of(type(holder)):
            object.__setattr__(holder, key, entries[key]) if key in entries else object.__delattr__(holder, key)
        elif key in entries:
            (holder if isinstance(holder, dict) else namespace)[key] = entries[key]
        else:
            del (holder if isinstance(holder, dict) else namespace)[key]
