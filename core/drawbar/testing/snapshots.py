"""Trees as flat values that can be kept, sent to another process and compared."""

from __future__ import annotations

import hashlib
import math
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from drawbar.base.errors import join_key
from drawbar.base.tree import leaves

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MISSING = "missing"
_MAX_ITEMS = 200
_MAX_SHOWN = 4


class Observation(NamedTuple):
    step: int
    kind: str
    name: str

    def __str__(self) -> str:
        return f"at step {self.step}, the {self.kind} '{self.name}'"


Observations = dict[Observation, Any]


def flat(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf by its dotted path, as a value that later changes to the tree do not reach."""
    return {name: _frozen(leaf) for outer, held in leaves(tree, path) for name, leaf in leaves(_opened(held), outer)}


def digest(value: Any) -> str:
    plain = sorted((name, leaf.tolist() if isinstance(leaf, Tensor) else leaf) for name, leaf in flat(value).items())
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:8]


def generators() -> dict[str, str]:
    """Where the three global generators stand."""
    states = {"torch": torch.get_rng_state().numpy().tobytes(), "numpy": _numpy_state(), "random": _python_state()}
    return {name: hashlib.sha256(state).hexdigest()[:8] for name, state in states.items()}


def attributes(component: Any, path: str) -> dict[str, Any]:
    """The numbers, tensors and generators that it holds, also inside containers and objects of its own package."""
    return dict(_held(component, path, _package_of(component), set()))


def differences(
    first: Mapping[Any, Any], second: Mapping[Any, Any], tolerance: float = 0.0
) -> list[tuple[Any, Any, Any]]:
    pairs = ((key, first.get(key, _MISSING), second.get(key, _MISSING)) for key in {**first, **second})
    return [(key, one, other) for key, one, other in pairs if not _same(one, other, tolerance)]


def described(found: list[tuple[Any, Any, Any]], first: str, second: str) -> str:
    """`first` and `second` say where the two sides come from."""
    lines = []
    for key, one, other in found[:_MAX_SHOWN]:
        what = key if isinstance(key, Observation) else f"'{key}'" if key else "the value"
        one, other = _largest_difference(one, other)
        lines.append(f"{what} is {one!r:.60} {first}, but {other!r:.60} {second}")
    if len(found) > _MAX_SHOWN:
        lines.append(f"and {len(found) - _MAX_SHOWN:,} more")
    return "\n".join(lines)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern covers a whole name, or some of its dotted parts."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _opened(leaf: Any) -> Any:
    """Without a repr of its own, an object would equal every other of its type."""
    kind: Any = type(leaf)
    is_opaque = kind.__repr__ is object.__repr__ and not hasattr(leaf, "tobytes")
    return (is_opaque and getattr(leaf, "__dict__", None)) or leaf


def _frozen(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return torch.from_numpy(np.array(leaf)) if leaf.dtype.kind in "biufc" else repr(leaf.tolist())
    if isinstance(leaf, Tensor):
        local = getattr(leaf, "to_local", lambda: leaf)().detach()
        return None if local.is_meta else (local.to_dense() if local.is_sparse else local).to("cpu", copy=True)
    if isinstance(leaf, bytes | int | float | str | None):
        return leaf
    if hasattr(leaf, "tobytes"):
        return leaf.tobytes()
    return _ADDRESS.sub("", repr(sorted(leaf, key=repr) if isinstance(leaf, Set) else leaf))


def _held(value: Any, path: str, package: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | np.number | np.ndarray | Tensor):
        if not isinstance(value, bool | nn.Parameter):  # flags such as "has warned" rightly start anew
            yield path, _frozen(value)
    elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator | torch.Generator):
        yield path, digest(_state_of(value))
    elif id(value) not in seen:
        members: Mapping[Any, Any] = {}
        if isinstance(value, dict | list | tuple | deque):
            members = value if isinstance(value, dict) else dict(enumerate(value))
            yield f"{path}.length", len(value)
        elif isinstance(value, nn.Module):
            own = vars(value).keys() - vars(nn.Module()).keys()
            members = {name: vars(value)[name] for name in sorted(own)} | dict(value.named_children())
        elif _package_of(value) == package and not isinstance(value, type):
            slots = [field.name for field in attrs.fields(type(value))] if attrs.has(type(value)) else []
            members = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        for name, member in list(members.items())[:_MAX_ITEMS]:
            if isinstance(name, str | int):
                yield from _held(member, join_key(path, name), package, seen | {id(value)})


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return repr(generator.getstate()) if isinstance(generator, random.Random) else generator.get_state()


def _package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _numpy_state() -> bytes:
    state: Any = np.random.get_state()
    return bytes(state[1].tobytes() + repr(state[2:]).encode())


def _python_state() -> bytes:
    _, words, spare_gaussian = random.getstate()
    return repr((hash(words), spare_gaussian)).encode()


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        within = tolerance if one.is_floating_point() else 0.0
        return torch.allclose(one, other, within, within / 10, equal_nan=True)
    if isinstance(one, float) and isinstance(other, float):
        undefined = math.isnan(one) and math.isnan(other)
        return undefined or math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 10)
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and bool(one == other)


def _largest_difference(one: Any, other: Any) -> tuple[Any, Any]:
    """Of two tensors, the elements that differ most, or else their types and shapes."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and (one.shape, one.dtype) == (other.shape, other.dtype):
        place = (one.to(torch.complex128) - other.to(torch.complex128)).abs().argmax()
        return one.flatten()[place].item(), other.flatten()[place].item()
    forms = [f"{each.dtype}{list(each.shape)}" if isinstance(each, Tensor) else each for each in (one, other)]
    return forms[0], forms[1]
