"""Takes a language model's output layer out of its forward pass, so that it can run on a few tokens at a time."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from drawbar_hf.models import base_of, in_mode, is_fully_sharded

_SMALL, _HUGE = 2.0**-30, 2.0**30

_transforms: WeakKeyDictionary[nn.Module, tuple[float, float | None] | None] = WeakKeyDictionary()


class Head(NamedTuple):
    """The logits are `cap * tanh(scale * layer(hidden) / cap)`. Without a layer, `hidden` are the logits already."""

    layer: nn.Module | None = None
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden if self.layer is None else self.transform(self.layer(hidden))

    def transform(self, raw: Tensor) -> Tensor:
        if self.cap is not None:
            return self.cap * torch.tanh(raw * (self.scale / self.cap))
        return raw if self.scale == 1 else raw * self.scale

    @contextmanager
    def bypassed(self) -> Iterator[list[Tensor]]:
        """Inside, the layer gets no tokens. The list gains what it would have got."""
        taken: list[Tensor] = []

        def take(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            taken.append(args[0])
            return args[0][:0]

        assert self.layer is not None
        with self.layer.register_forward_pre_hook(take, prepend=True):
            yield taken


def head_of(model: Any, device: torch.device) -> Head:
    """It has no layer if the model does more to its logits than scale and cap them."""
    base = base_of(model)
    if not selects_tokens(base) or (layer := base.get_output_embeddings()) is None or is_fully_sharded(layer):
        return Head()
    if base not in _transforms:
        _transforms[base] = None
        with suppress(RuntimeError, IndexError, ValueError), in_mode(base, training=False):  # it expected other logits
            _transforms[base] = _measure_transform(base, layer, device)
    transform = _transforms[base]
    return Head() if transform is None else Head(layer, *transform)


def selects_tokens(model: Any) -> bool:
    """Whether a mask can spare the model the logits of prompts and padding. Older code takes only a count."""
    kind: Any = type(model)
    return _selects_tokens(kind)


@functools.cache
def _selects_tokens(kind: Any) -> bool:
    forward = inspect.unwrap(kind.forward)
    return "logits_to_keep" in inspect.signature(forward).parameters and "slice_logits_to_keep" in forward.__globals__


def _measure_transform(base: Any, layer: nn.Module, device: torch.device) -> tuple[float, float | None] | None:
    """Each architecture has its own names for scale and cap. So the layer's output is replaced by known values."""
    if [*base.parameters(recurse=False), *base.buffers(recurse=False)]:  # a bias or a scale that may change
        return None
    given: list[Tensor] = []

    def replace(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        values = torch.linspace(-200, 200, output.shape[-1], dtype=dtype, device=device).repeat(len(output), 1)
        values[:, 0], values[:, 1] = _SMALL, _HUGE
        given.append(values)
        return values.clone()

    tokens = torch.arange(11, 15, device=device).view(2, 2) % base.config.get_text_config().vocab_size
    with layer.register_forward_hook(replace):
        # Not `base(...)`, since hooks on the model expect the user's batches.
        logits = base.forward(input_ids=tokens, use_cache=False, logits_to_keep=torch.ones_like(tokens).bool()).logits
    if len(given) != 1 or logits.shape != given[0].shape:
        return None
    scale, limit = float(logits[0, 0]) / _SMALL, float(logits[0, 1])
    head = Head(layer, scale, None if math.isclose(limit, scale * _HUGE, rel_tol=1e-3) else limit)
    fits = scale > 0 and torch.allclose(head.transform(given[0]).to(logits.dtype), logits, rtol=1e-5, atol=0)
    return (head.scale, head.cap) if fits else None
