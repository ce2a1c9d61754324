"""Activation checkpointing: modules that keep no activations, and compute them again in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from drawbar_distributed.collectives import uncompiled
from drawbar_distributed.module_state import ModuleState, generators_of
from drawbar_distributed.modules import select

_Forward = Callable[..., Any]


def recompute_activations(model: nn.Module, patterns: str | Sequence[str], device: torch.device) -> None:
    """In place and without a wrapper module, so that names and attributes stay as they are."""
    for module in select(model, patterns, "backend.recompute").values():
        forward = module.forward
        if device.type == "cuda" and any(isinstance(each, nn.RNNBase) and each.dropout for each in module.modules()):
            forward = functools.partial(_with_cudnn_reseeded, forward, device)
        module.forward = functools.partial(_forward, module, forward, bool(generators_of(module)), device)


@uncompiled
def _with_cudnn_reseeded(forward: _Forward, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """cuDNN seeds its own dropout anew whenever torch's generator is set, as it is before a recomputation."""
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    return forward(*args, **kwargs)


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
    initial, is_recomputation = ModuleState(module), False
    inner = torch.compile(forward) if compiled else forward

    def run(*args: Any) -> Any:
        with initial.swapped_in() if is_recomputation else nullcontext():
            return inner(*args, **kwargs)

    output = _checkpoint(run, device, args)
    is_recomputation = True
    return output
