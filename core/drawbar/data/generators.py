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

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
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
            own = rng.derive_seed(seed, number)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own & 0xFFFFFFFF)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """The model or the loss may draw from one of them as well."""
        accessors = list(map(_accessors, self._own))
        states = [get() for get, _ in accessors]
        try:
            yield
        finally:
            for (_, put), state in zip(accessors, states, strict=True):
                put(state)


def _accessors(generator: Any) -> tuple[Any, Any]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _find(holders: Iterable[object]) -> Iterator[Any]:
    seen, queue = {id(each): each for each in _GLOBAL}, deque((holder, 0) for holder in holders)
    while queue:
        value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | random.SystemRandom):
            continue
        seen[id(value)] = value
        if isinstance(value, _KINDS):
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
