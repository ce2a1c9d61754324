"""A fresh copy of a sampler for each epoch, so that drawing one epoch leaves no trace in the next."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator, MappingView, Set
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from drawbar.base.object_state import slots_of
from drawbar.base.rng import derive_seed

_LARGEST_TYPED_SEED = 2**64  # an unseeded NumPy generator takes 128 bits from the system


def attributes_of(sampler: Any) -> dict[str, Any]:
    slots = slots_of(type(sampler))
    return getattr(sampler, "__dict__", {}) | {name: getattr(sampler, name) for name in slots if hasattr(sampler, name)}


def with_nested(sampler: Any) -> Iterator[Any]:
    """The samplers that `sampler` wraps, as a `BatchSampler` does, and then itself."""
    for value in attributes_of(sampler).values():
        for each in value if isinstance(value, list | tuple) and value and _is_sampler(value[0]) else [value]:
            if _is_sampler(each):
                yield from with_nested(each)
    yield sampler


def reseeded_copy(sampler: Any, seed: int) -> Any:
    """It has its own generators, and its own lists and arrays to shuffle in place. Datasets are shared."""
    fresh = copy.copy(sampler)
    for name, value in attributes_of(sampler).items():
        object.__setattr__(fresh, name, _copied(value, derive_seed(seed, name)))
    return fresh


def _is_sampler(value: Any) -> bool:
    is_other = hasattr(value, "__getitem__") or isinstance(value, Iterator | Set | MappingView)
    return isinstance(value, Sampler) or (isinstance(value, Iterable) and not is_other)


def _copied(value: Any, seed: int) -> Any:
    """The seed that the user gave a generator goes into the new one's."""
    match value:
        case torch.Generator() if value is not torch.default_generator:
            return torch.Generator(value.device).manual_seed(derive_seed(seed, value.initial_seed()))
        case np.random.Generator():
            given = getattr(value.bit_generator.seed_seq, "entropy", None)
            is_unseeded = isinstance(given, int) and given >= _LARGEST_TYPED_SEED
            return np.random.default_rng(derive_seed(seed, "" if is_unseeded else str(given)))
        case np.random.RandomState():
            return np.random.RandomState(derive_seed(seed, str(copy.deepcopy(value).random())) % 2**32)
        case random.Random() if not isinstance(value, random.SystemRandom):
            return random.Random(derive_seed(seed, str(copy.copy(value).random())))
        case np.ndarray() if value.ndim == 1:
            return value.copy()
        case list() if value and (isinstance(value[0], list | np.ndarray) or _is_sampler(value[0])):
            return [_copied(each, seed + number) for number, each in enumerate(value)]
        case list():
            return copy.copy(value)
        case dict():
            fresh = copy.copy(value)
            for number, (key, each) in enumerate(value.items()):
                fresh[key] = _copied(each, seed + number)
            return fresh
    return reseeded_copy(value, seed) if _is_sampler(value) else value
