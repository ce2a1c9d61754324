"""The cross-entropy of each target, a chunk of tokens at a time, so that a batch's logits never exist together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from drawbar_hf.auxiliary import widened, z_loss
from drawbar_hf.head import Head

# The logits of a chunk. On the CPU, malloc reuses blocks below 32 MiB, and maps larger ones anew each time.
_CHUNK_ON_CPU, _CHUNK_ON_ACCELERATOR = 8_000_000, 2**27
_FEWEST_TOKENS = 128  # with fewer, the time goes into reading the weights


class Scores(NamedTuple):
    losses: Tensor
    """For each target, or their sum."""
    correct: Tensor
    """For each target, whether it was the most likely token."""


def score(head: Head, hidden: Tensor, targets: Tensor, *, summed: bool, z_coefficient: float = 0.0) -> Scores:
    """`hidden` has a row for each of the `targets`. The z-loss is added to the cross-entropy."""
    size = chunk_size(head, hidden)
    trained = [each for each in head.layer.parameters() if each.requires_grad] if head.layer else []
    needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or trained)
    is_split = hasattr(getattr(head.layer, "weight", None), "device_mesh")  # then the backend takes the cross-entropy
    if len(hidden) <= size:
        losses, correct = _score(head, hidden, targets, z_coefficient)
    elif needs_gradient and (summed or not trained) and not is_split:
        return Scores(*_WithGradient.apply(head, targets, z_coefficient, summed, hidden, *trained))  # type: ignore[no-untyped-call]
    else:  # the backward pass computes the logits again, once it knows each token's factor
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        parts = [checkpoint(_score, head, *chunk, z_coefficient, use_reentrant=False) for chunk in chunks]
        losses, correct = map(torch.cat, zip(*parts, strict=True))
    return Scores(losses.sum() if summed else losses, correct)


def chunk_size(head: Head, hidden: Tensor) -> int:
    weight = getattr(head.layer, "weight", None)
    if not isinstance(weight, Tensor):
        return len(hidden)
    return max((_CHUNK_ON_CPU if hidden.is_cpu else _CHUNK_ON_ACCELERATOR) // len(weight), _FEWEST_TOKENS)


def _score(head: Head, hidden: Tensor, targets: Tensor, z_coefficient: float) -> tuple[Tensor, Tensor]:
    logits = widened(hidden) if head.layer is None else head.transform(widened(head.layer(hidden)))
    losses = cross_entropy(logits, targets, reduction="none")
    return losses + z_coefficient * z_loss(logits) if z_coefficient else losses, logits.detach().argmax(-1) == targets


class _WithGradient(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand. The backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, targets: Tensor, z_coefficient: float, summed: bool, hidden: Tensor, *trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert head.layer is not None
        losses, correct, of_hidden, of_trained = [], [], torch.empty_like(hidden), list[Tensor]()
        names = [name for name, each in head.layer.named_parameters() if each.requires_grad]
        own_weights = [each.detach().requires_grad_() for each in trained]  # which have no gradient hooks
        for rows in _slices(len(hidden), chunk_size(head, hidden)):
            with torch.enable_grad():
                chunk = hidden[rows].detach().requires_grad_()
                raw = torch.func.functional_call(head.layer, dict(zip(names, own_weights, strict=True)), chunk)
            # A linear layer's backward pass does not read its output, which can thus turn into its gradient.
            values = widened(raw.detach()) if type(head.layer) is nn.Linear else widened(raw.detach()).clone()
            own = _score_in_place(head, values, targets[rows], z_coefficient)
            losses.append(own.losses)
            correct.append(own.correct)
            of_hidden[rows], *parts = torch.autograd.grad(
                raw, [chunk, *own_weights], values.to(raw.dtype), materialize_grads=True
            )
            of_trained = [*map(Tensor.add_, of_trained, parts)] if of_trained else [*map(widened, parts)]
            del raw, values, parts  # so that the next chunk gets their memory
        ctx.save_for_backward(of_hidden, *of_trained)
        return torch.cat(losses).sum() if summed else torch.cat(losses), torch.cat(correct)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factors: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, *of_trained = ctx.saved_tensors
        return None, None, None, None, of_hidden * factors.view(-1, 1), *(each * factors for each in of_trained)


def _score_in_place(head: Head, values: Tensor, targets: Tensor, z_coefficient: float) -> Scores:
    """Overwrites the layer's output `values` with the gradient of the losses."""
    slope: Tensor | float = head.scale
    if head.cap is not None:
        slope = values.mul_(head.scale / head.cap).tanh_().square().mul_(-head.scale).add_(head.scale)
        values.mul_(head.cap)
    elif head.scale != 1:
        values.mul_(head.scale)
    places = targets.unsqueeze(1)
    of_target, (largest, likeliest) = values.gather(1, places), values.max(1, keepdim=True)
    sums = values.sub_(largest).exp_().sum(1, keepdim=True)
    normalizer = sums.log() + largest
    values.mul_((1 + 2 * z_coefficient * normalizer) / sums).scatter_add_(1, places, torch.full_like(sums, -1))
    if head.cap is not None or head.scale != 1:
        values.mul_(slope)
    losses = (largest - of_target) + sums.log() + z_coefficient * normalizer.square()
    return Scores(losses.squeeze(1), (likeliest == places).squeeze(1))


def _slices(count: int, most: int) -> Iterator[slice]:
    """Of even sizes, since a short last one would read all weights for a few tokens."""
    parts = -(-count // most)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))
