"""A module's buffers and generators, as they were before a forward."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class ModuleState:
    """A further forward must start from it, as spectral norm needs, and must not update it, as batch norm would."""

    def __init__(self, module: nn.Module) -> None:
        self._buffers = {
            (owner, name): buffer.clone()
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        }
        self._generators = {generator: generator.get_state() for generator in generators_of(module)}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        buffers = {(owner, name): getattr(owner, name) for owner, name in self._buffers}
        generators = {generator: generator.get_state() for generator in self._generators}
        _assign({key: buffer.clone() for key, buffer in self._buffers.items()}, self._generators)
        try:
            yield
        finally:
            _assign(buffers, generators)


def _assign(buffers: dict[tuple[nn.Module, str], Tensor], generators: dict[torch.Generator, Tensor]) -> None:
    for (owner, name), buffer in buffers.items():
        setattr(owner, name, buffer)
    for generator, state in generators.items():
        generator.set_state(state)


def generators_of(module: nn.Module) -> list[torch.Generator]:
    return [value for each in module.modules() for value in vars(each).values() if isinstance(value, torch.Generator)]
