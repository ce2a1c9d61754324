"""Random generators that a source, `map` or `collate` holds itself. Unseeded, each worker would repeat the others."""

from __future__ import annotations

import functools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from drawbar.base import rng

_GLOBAL = (torch.default_generator, *(getattr(each, "__self__", None) for each in (random.seed, np.random.rand)))
_MAX_DEPTH = 6
_MAX_ITEMS = 64  # a longer container holds data, and not transforms


class Generators:
    """The global generators, and those that can be reached from `holders`."""

    def __init__(self, *holders: object) -> None:
        self._own = list(_find(holders))

    def seed(self, seed: int) -> None:
        rng.seed_host(seed)
        for number, generator in enumerate(self._own):
            rng.seed_generator(generator, rng.derive_seed(seed, number))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """The model or the loss may draw from one of them as well."""
        states = list(map(rng.get_state, self._own))
        try:
            yield
        finally:
            for generator, state in zip(self._own, states, strict=True):
                rng.set_state(generator, state)


def _find(holders: Iterable[object]) -> Iterator[Any]:
    seen, queue = {id(each): each for each in _GLOBAL}, deque((holder, 0) for holder in holders)
    while queue:
        value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | random.SystemRandom):
            continue
        seen[id(value)] = value
        if isinstance(value, rng.Generator):
            yield value
        elif depth < _MAX_DEPTH:
            queue.extend((each, depth + 1) for each in _referents(value))


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return () if len(value) > _MAX_ITEMS else value.values() if isinstance(value, dict) else value
    if isinstance(value, FunctionType):
        try:
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # a variable that is not yet assigned
            enclosed = []
        return [*enclosed, *map(value.__globals__.get, value.__code__.co_names)]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    methods = [vars(kind).get(name) for kind in type(value).__mro__ for name in ("__getitem__", "__call__")]
    return [*getattr(value, "__dict__", {}).values(), *(each for each in methods if isinstance(each, FunctionType))]
