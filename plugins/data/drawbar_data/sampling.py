"""What the samplers share: each sample's value, such as its class or length, and an epoch's generator."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import drawbar

Key = str | int | Callable[[Any], Any] | Collection[Any]
"""A field of the samples, a function of a sample, or a value for each sample."""

_READ_AT_ONCE = 64
_MANY = 100_000
_log = logging.getLogger("drawbar.data")


def values_of(dataset: Any, key: Key, option: str) -> Iterator[Any]:
    """As the source gives them, before `map`. `None` for a sample that the source drops."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise drawbar.ConfigError("needs a source with __len__ and __getitem__, not an iterable")
    if isinstance(key, str) and _is_column(getattr(dataset, key, None), len(dataset)):
        key = getattr(dataset, key)
    if isinstance(key, str | int):
        return _read(dataset, lambda sample: _field(sample, key, option))
    if callable(key):
        return _read(dataset, key)
    if len(key) != len(dataset):
        raise drawbar.ConfigError(f"has {len(key):,} values, but the source has {len(dataset):,} samples", option)
    return iter(key.tolist() if isinstance(key, np.ndarray | Tensor) and key.ndim == 1 else key)


def as_scalar(value: Any) -> str | float | None:
    """`None` unless `value` is text or a single number."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.item() if np.prod(value.shape) == 1 else None
    return value if isinstance(value, str | int | float) else None


def grouped(names: Iterator[Any]) -> dict[Any, NDArray[np.int64]]:
    """The indices of the samples under each name, in the order in which the names first come. `None` is left out."""
    groups: dict[Any, list[int]] = {}
    for index, name in enumerate(names):
        if name is not None:
            groups.setdefault(name, []).append(index)
    if not groups:
        raise drawbar.ConfigError("no sample has a value", "key")
    return {name: np.array(indices, np.int64) for name, indices in groups.items()}


def epoch_generator() -> np.random.Generator:
    """Seeded from torch's global generator, as torch's own samplers are."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def _is_column(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple | np.ndarray | Tensor) and len(value) == length


def _field(sample: Any, field: drawbar.Field, option: str) -> Any:
    try:
        value = drawbar.get_field(sample, field)
    except drawbar.DataError as error:
        raise drawbar.ConfigError(f"in a sample before `map`, {error}", option) from None
    if value is None:
        raise drawbar.ConfigError(f"the field '{field}' of a sample is empty", option)
    return value


def _read(dataset: Any, function: Callable[[Any], Any]) -> Iterator[Any]:
    if len(dataset) >= _MANY:
        _log.info("The sampler reads all %s samples once. To skip this, give it their values.", f"{len(dataset):,}")
    dataset = copy.copy(dataset)  # a source may open files when first read, and forked workers must not share those
    for start in range(0, len(dataset), _READ_AT_ONCE):
        indices = list(range(start, min(start + _READ_AT_ONCE, len(dataset))))
        samples = dataset.__getitems__(indices) if hasattr(dataset, "__getitems__") else [dataset[i] for i in indices]
        yield from (None if sample is None else function(sample) for sample in samples)
