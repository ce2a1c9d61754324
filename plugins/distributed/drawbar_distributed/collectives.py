"""The collectives that torch.distributed has no public, differentiable or version-independent form of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_BUCKET_BYTES = 64 * 2**20

# torch 2.13 renamed these two, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def uncompiled(function: F) -> F:
    return cast(F, torch.compiler.disable(function))


def broadcast_coalesced(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's, in few collectives."""
    if dist.get_world_size() > 1:  # as bytes, which every backend takes
        _coalesced(tensors, lambda flat: dist.broadcast(flat.as_strided(flat.shape, (1,)).view(torch.uint8), 0))


def all_reduce_coalesced(tensors: Iterable[Tensor], group: dist.ProcessGroup) -> None:
    _coalesced(tensors, lambda flat: dist.all_reduce(flat, group=group))


def _coalesced(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in _buckets(tensor.data for tensor in tensors if tensor.numel()):
        in_place = len(bucket) == 1 and bucket[0].is_contiguous()
        collective(flat := bucket[0].view(-1) if in_place else torch.cat([tensor.reshape(-1) for tensor in bucket]))
        if not in_place:
            for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(values.view(tensor.shape))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    buckets: dict[object, list[Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for tensor in tensors:
        key = tensor.device.type, tensor.dtype
        if key in buckets and sizes[key] + tensor.nbytes > _BUCKET_BYTES:
            yield buckets.pop(key)
            sizes[key] = 0
        buckets[key].append(tensor)
        sizes[key] += tensor.nbytes
    yield from buckets.values()


def all_gather_with_gradient(own: Tensor, group: dist.ProcessGroup | None, *deferred: Tensor) -> Tensor:
    """Every rank's tensor, stacked. Each rank's gets the sum of all ranks' gradients for it.

    The backward pass reaches the `deferred` tensors only after this collective. They get no gradient from it.
    """
    return cast(Tensor, _AllGather.apply(own, group, *deferred))  # type: ignore[no-untyped-call]


def anchor(*tensors: Tensor) -> Tensor:
    """A scalar whose backward pass reaches `tensors` and gives them no gradient."""
    return cast(Tensor, _Anchor.apply(*tensors))  # type: ignore[no-untyped-call]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup | None, *deferred: Tensor) -> Tensor:
        ctx.group, stacked = group, own.new_empty(dist.get_world_size(group), *own.shape)
        all_gather_single(stacked.flatten(0, 1), own.contiguous(), group)
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own = _ReduceScatter.apply(gradient, ctx.group)  # type: ignore[no-untyped-call]
        return own, *(None for _ in ctx.needs_input_grad[1:])


class _ReduceScatter(torch.autograd.Function):
    """A function of its own, so that a gradient penalty can differentiate through `_AllGather` twice."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group, own = group, stacked.new_empty(stacked.shape[1:])
        reduce_scatter_single(own, stacked.flatten(0, 1).contiguous(), group=group)
        return own

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_gather_with_gradient(gradient, ctx.group), None


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        return tuple(None for _ in ctx.needs_input_grad)
