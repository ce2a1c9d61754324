"""A `collate` may put a batch's rows in another order than its samples, as by sorting them by length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drawbar.base import tree
from drawbar.data.sample_content import digest

_ROW_DIMENSIONS = 2  # batches of sequences may have time first


def varied(samples: list[Any]) -> list[Any]:
    """The first sample goes to the end, twice. The padding stays the same, and no sort or reversal goes along."""
    return [*samples[1:], samples[0], samples[0]]


def is_reordered(batch: Any, of_varied: Any, size: int) -> bool:
    """`of_varied` was collated from `varied(samples)`. Rows that are in the order of the samples vary with them."""
    others, reordered = dict(_columns(of_varied, size + 1)), False
    for name, column in _columns(batch, size):
        if name in others:
            rows, moved = list(map(digest, column)), list(map(digest, others[name]))
            if len(set(rows)) > 1 and set(rows) == set(moved):
                if moved == varied(rows):
                    return False
                reordered = True
    return reordered


def order_by_keys(batch: Any, keys: Sequence[Any]) -> list[int] | None:
    """For each row, which sample it is, if the batch has the samples' `__key__`."""
    found = batch.get("__key__") if isinstance(batch, Mapping) else None
    found = found.tolist() if isinstance(found, Tensor | np.ndarray) else found
    return order_of(found, keys, str) if isinstance(found, list | tuple) else None


def order_of(after: Sequence[Any], before: Sequence[Any], identify: Callable[[Any], Any]) -> list[int] | None:
    """Where each item of `after` was in `before`; `None` unless they hold the same items."""
    places = defaultdict(list)
    for place, item in enumerate(before):
        places[identify(item)].append(place)
    order = [places[name].pop(0) for name in map(identify, after) if places[name]]
    return order if len(order) == len(before) == len(after) else None


def _columns(batch: Any, size: int, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Whatever in the batch may have a row for each sample."""
    if isinstance(batch, np.ndarray) or (isinstance(batch, Tensor) and batch.layout == torch.strided):
        shape = () if getattr(batch, "is_nested", False) else batch.shape
        for dim in range(min(len(shape), _ROW_DIMENSIONS)):
            if shape[dim] == size:
                yield (*path, dim), batch.swapaxes(0, dim)
    elif (children := tree.children_of(batch)) is not None:
        if isinstance(batch, list | tuple) and len(batch) == size:
            yield path, batch
        for key, child in children.items():
            yield from _columns(child, size, (*path, key))
