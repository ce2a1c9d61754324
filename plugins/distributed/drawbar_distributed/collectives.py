"""The collectives that torch.distributed has no public, differentiable or version-independent form of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 64 * 2**20

# torch 2.13 renamed these two, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def broadcast_coalesced(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's, in few collectives."""
    for bucket in _buckets(tensor.data for tensor in tensors if tensor.numel()):
        in_place = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0].view(-1) if in_place else torch.cat([tensor.reshape(-1) for tensor in bucket])
        dist.broadcast(flat.as_strided(flat.shape, (1,)).view(torch.uint8), 0)  # as bytes, which every backend takes
        if not in_place and dist.get_rank() != 0:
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


def all_gather_with_gradient(own: Tensor, *deferred: Tensor) -> Tensor:
    """Every rank's tensor, stacked. Each rank's gets the sum of all ranks' gradients for it.

    The backward pass reaches the `deferred` tensors only after this collective. They get no gradient from it.
    """
    return cast(Tensor, _AllGather.apply(own, *deferred))  # type: ignore[no-untyped-call]


def anchor(*tensors: Tensor) -> Tensor:
    """A scalar whose backward pass reaches `tensors` and gives them no gradient."""
    return cast(Tensor, _Anchor.apply(*tensors))  # type: ignore[no-untyped-call]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, *deferred: Tensor) -> Tensor:
        world_size = dist.get_world_size()
        stacked = own.new_empty(world_size, *own.shape)
        all_gather_single(stacked.flatten(0, 1), own.contiguous())
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own = _ReduceScatter.apply(gradient)  # type: ignore[no-untyped-call]
        return own, *(None for _ in ctx.needs_input_grad[1:])


class _ReduceScatter(torch.autograd.Function):
    """A function of its own, so that a gradient penalty can differentiate through `_AllGather` twice."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor) -> Tensor:
        own = stacked.new_empty(stacked.shape[1:])
        reduce_scatter_single(own, stacked.flatten(0, 1).contiguous())
        return own

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_gather_with_gradient(gradient)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        return tuple(None for _ in ctx.needs_input_grad)
