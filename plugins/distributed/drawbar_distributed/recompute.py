"""Activation checkpointing: modules that keep no activations, and compute them again in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drawbar_distributed.collectives import uncompiled
from drawbar_distributed.modules import select

_Forward = Callable[..., Any]


def recompute_activations(model: nn.Module, patterns: str | Sequence[str], device: torch.device) -> None:
    """In place and without a wrapper module, so that names and attributes stay as they are."""
    for module in select(model, patterns, "backend.recompute").values():
        module.forward = functools.partial(_forward, module, module.forward, bool(_generators_of(module)), device)


def _forward(
    module: nn.Module, forward: _Forward, has_generators: bool, device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if has_generators or next(module.buffers(), None) is not None:
        return _checkpoint_with_state(module, forward, torch.compiler.is_compiling(), device, args, kwargs)
    return _checkpoint(functools.partial(forward, **kwargs), device, args)


def _checkpoint(forward: _Forward, device: torch.device, args: tuple[Any, ...]) -> Any:
    """torch replays the RNG and autocast only of devices that hold a positional argument, so one is added."""
    return checkpoint(lambda _, *rest: forward(*rest), torch.empty(0, device=device), *args, use_reentrant=False)


@uncompiled
def _checkpoint_with_state(
    module: nn.Module, forward: _Forward, compiled: bool, device: torch.device, args: Any, kwargs: Any
) -> Any:
    """The compiler cannot trace the swapping of state, so it gets only the module's own forward."""
    initial, is_recomputation = _State(module), False
    inner = torch.compile(forward) if compiled else forward

    def run(*args: Any) -> Any:
        with initial.swapped_in() if is_recomputation else nullcontext():
            return inner(*args, **kwargs)

    output = _checkpoint(run, device, args)
    is_recomputation = True
    return output


class _State:
    """A module's buffers and generators, as they were before a forward.

    Recomputation must start from them, as spectral norm needs, and must not update them again, as batch norm would.
    """

    def __init__(self, module: nn.Module) -> None:
        self._buffers = {
            (owner, name): buffer.clone()
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        }
        self._generators = {generator: generator.get_state() for generator in _generators_of(module)}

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


def _generators_of(module: nn.Module) -> list[torch.Generator]:
    return [value for each in module.modules() for value in vars(each).values() if isinstance(value, torch.Generator)]
