"""Finds the tensors in a module's arguments and results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import Tensor


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    else:
        for child in _children(tree):
            yield from tensors_in(child)


def _children(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple | set):
        return list(tree)
    if isinstance(tree, Mapping):
        return list(tree.values())
    if dataclasses.is_dataclass(type(tree)):
        return [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    if attrs.has(type(tree)):
        return [getattr(tree, field.name, None) for field in attrs.fields(type(tree))]
    return []
