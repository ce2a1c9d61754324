"""The random generators that the model, the losses and frozen modules hold themselves."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from drawbar.base import rng
from drawbar.base.naming import plain_name
from drawbar.base.reachable import reachable
from drawbar.base.rng import Generator

Snapshot = tuple[rng.Snapshot, list[tuple[Generator, Any]]]


class Generators:
    """`snapshot`, `restore`, `preserved` and `seeded` are those of `rng`, and cover the global generators too."""

    def __init__(self, roots: Mapping[str, Any], device: torch.device) -> None:
        self._roots, self._device = roots, device
        self.find()

    def find(self) -> None:
        """A module may make its generator in its first forward pass."""
        self._own: dict[str, Generator] = {
            plain_name(path): value
            for path, value in reachable(self._roots)
            if isinstance(value, Generator) and not isinstance(value, random.SystemRandom)
        }

    def snapshot(self) -> Snapshot:
        return rng.snapshot(self._device), [(each, rng.get_state(each)) for each in self._own.values()]

    def restore(self, snapshot: Snapshot) -> None:
        rng.restore(snapshot[0])
        for generator, state in snapshot[1]:
            rng.set_state(generator, state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self.restore(snapshot)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with self.preserved():
            self.seed(seed)
            yield

    def seed(self, seed: int) -> None:
        for path, generator in self._own.items():
            rng.seed_generator(generator, rng.derive_seed(seed, path))
        rng.seed_all(seed, self._device)

    def rank_state_dict(self) -> dict[str, Any]:
        self.find()
        return {path: {"kind": _kind(each), "state": rng.get_state(each)} for path, each in self._own.items()}

    def load_rank_state_dicts(self, states: list[Mapping[str, Any]]) -> None:
        self.find()
        for path, saved in states[0].items() if states else ():
            generator = self._own.get(path) or self._create(path, saved["kind"])
            if generator is not None and _kind(generator) == saved["kind"]:
                rng.set_state(generator, saved["state"])

    def _create(self, path: str, kind: str) -> Generator | None:
        """For an attribute of a module that is still `None`."""
        prefix, _, name = path.rpartition(".")
        owner = next((value for each, value in reachable(self._roots) if plain_name(each) == prefix), None)
        if not isinstance(owner, nn.Module) or vars(owner).get(name) or kind not in ("cpu", self._device.type):
            return None
        self._own[path] = vars(owner)[name] = torch.Generator("cpu" if kind == "cpu" else self._device)
        return self._own[path]


def _kind(generator: Generator) -> str:
    """A state fits only a generator of the same kind."""
    if isinstance(generator, torch.Generator):
        return generator.device.type
    return type(getattr(generator, "bit_generator", generator)).__name__
