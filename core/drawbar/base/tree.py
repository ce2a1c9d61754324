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
from drawbar.base.numbers import fits_float32, stack_exactly

_MISSING_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class FieldList(list[Any]):
    """A collated list: each item holds one field of all samples, and is not a sample."""


class FieldTuple(tuple[Any, ...]):
    """A collated tuple, likewise."""


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same shape and types, with `change` applied to all that is not a container."""
    if type(tree) is dict:
        return {key: map_leaves(change, child) for key, child in tree.items()}
    if isinstance(tree, Tensor) or (children := children_of(tree)) is None:
        return change(tree)
    return rebuild(tree, {key: map_leaves(change, child) for key, child in children.items()})


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    children = children_of(tree)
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
            if device.type == "mps" and leaf.dtype in _MISSING_ON_MPS:
                if not fits_float32(torch.view_as_real(leaf) if leaf.is_complex() else leaf):
                    return leaf  # timestamps, say, which are of use only with all their digits
                leaf = leaf.to(_MISSING_ON_MPS[leaf.dtype])
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, tree)


def collate(
    samples: Sequence[Any], path: str = "", mark_fields: bool = False, gather: Callable[[list[Any]], Any] = list
) -> Any:
    """Stack tensors, arrays and numbers as torch does, and `gather` any other values into lists.

    A list without numbers, such as a sample's tags, is one value. With `mark_fields`, lists and tuples that were
    collated item by item get types of their own.
    """
    first = samples[0]
    if (children := children_of(first)) is None:
        return _stack(samples, path) if _is_numeric(first) else gather(list(samples))
    if path and isinstance(first, list) and not any(_is_numeric(leaf) for each in samples for _, leaf in leaves(each)):
        return gather(list(samples))
    rows = [children_of(sample) or {} for sample in samples]
    if odd := next((row.keys() ^ children.keys() for row in rows if row.keys() != children.keys()), None):
        if isinstance(first, list | tuple):
            lengths = sorted(set(map(len, rows)))
            raise _uneven(path, f"their lengths differ, from {lengths[0]} to {lengths[-1]}")
        raise _uneven(path, f"only some of them have '{min(map(str, odd))}'")
    fields = {key: collate([row[key] for row in rows], join_key(path, key), mark_fields, gather) for key in children}
    if mark_fields and type(first) in (list, tuple):
        return (FieldList if type(first) is list else FieldTuple)(fields.values())
    return rebuild(first, fields)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, Tensor | int | float)


def _stack(samples: Sequence[Any], path: str) -> Any:
    kinds = {sample.dtype if hasattr(sample, "dtype") else type(sample) for sample in samples}
    try:
        stacked = default_collate(list(samples))
        if len(kinds) == 1:
            return stacked
        return stack_exactly(samples, torch.float64 if float in kinds and int in kinds else stacked.dtype)
    except (RuntimeError, TypeError, ValueError, OverflowError) as error:
        forms = dict.fromkeys(str(list(s.shape)) if hasattr(s, "shape") else type(s).__name__ for s in samples)
        is_uneven = len(forms) > 1 and not isinstance(error, ValueError)
        raise _uneven(path, f"they are {' and '.join(list(forms)[:3])}" if is_uneven else str(error)) from None


def _uneven(path: str, cause: str) -> DataError:
    what = f"the samples' field '{path}'" if path else "the samples"
    return DataError(f"cannot stack {what}: {cause}. Make them alike with `map`, or give the source a `collate`.")


def children_of(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def rebuild(tree: Any, children: dict[Any, Any]) -> Any:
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
