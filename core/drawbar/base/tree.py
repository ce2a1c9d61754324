"""Batches are trees: dicts, lists, tuples and dataclasses of tensors and other values."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from drawbar.base.errors import DataError, join_key


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same shape and types, with `change` applied to all that is not a container."""
    if type(tree) is dict:
        return {key: map_leaves(change, child) for key, child in tree.items()}
    if isinstance(tree, Tensor) or (children := _children(tree)) is None:
        return change(tree)
    return _rebuild(tree, {key: map_leaves(change, child) for key, child in children.items()})


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    children = _children(tree)
    if children is None:
        yield path, tree
    else:
        for key, child in children.items():
            yield from leaves(child, join_key(path, key))


def copied(tree: Any) -> Any:
    """A deep copy. If a leaf has none, as an open file has not, a copy of the containers and tensors."""
    tensors = [leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]
    try:
        # On its own, a deep copy of a view would take all that it is a view of.
        return copy.deepcopy(tree, {id(tensor): tensor.clone() for tensor in tensors})
    except Exception:
        return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


def to_device(tree: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, tree)


def collate(samples: Sequence[Any], path: str = "") -> Any:
    """Stack tensors, arrays and numbers as torch does, and gather any other values into lists."""
    first = samples[0]
    if (children := _children(first)) is not None:
        rows = [_children(sample) or {} for sample in samples]
        if odd := next((row.keys() ^ children.keys() for row in rows if row.keys() != children.keys()), None):
            if isinstance(first, list | tuple):
                lengths = sorted(set(map(len, rows)))
                raise _uneven(path, f"their lengths differ, from {lengths[0]} to {lengths[-1]}")
            raise _uneven(path, f"only some of them have '{min(map(str, odd))}'")
        return _rebuild(first, {key: collate([row[key] for row in rows], join_key(path, key)) for key in children})
    is_numeric = isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
    if not is_numeric and not isinstance(first, Tensor | int | float):
        return list(samples)
    if type(first) is int and any(type(sample) is float for sample in samples):
        return torch.tensor(samples, dtype=torch.float64)
    try:
        return default_collate(list(samples))
    except (RuntimeError, TypeError) as error:
        forms = dict.fromkeys(str(list(s.shape)) if hasattr(s, "shape") else type(s).__name__ for s in samples)
        raise _uneven(path, f"they are {' and '.join(list(forms)[:3])}" if len(forms) > 1 else str(error)) from None


def _uneven(path: str, cause: str) -> DataError:
    what = f"the samples' field '{path}'" if path else "the samples"
    return DataError(f"cannot stack {what}: {cause}. Make them alike with `map`, or give the source a `collate`.")


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _rebuild(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)(*children.values()) if hasattr(tree, "_fields") else type(tree)(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    rebuilt = copy.copy(tree)
    for key, child in children.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt
