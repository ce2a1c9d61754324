"""The ranks that split a layer, and their differentiable collectives."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from drawbar_distributed.collectives import all_gather_with_gradient


class TensorGroup:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.group, self.rank, self.size = mesh, mesh.get_group(), mesh.get_local_rank(), mesh.size()
        self.in_backward = False
        """Whether this is the step's own backward pass, and not one that a loss or an update rule runs."""
        self.in_loss = False

    def __deepcopy__(self, memo: object) -> TensorGroup:
        """A copy of the model, such as a teacher, is split over the same ranks."""
        return self

    def sum(self, partial: Tensor) -> Tensor:
        return cast(Tensor, _Sum.apply(partial, self.group))  # type: ignore[no-untyped-call]

    def max(self, values: Tensor) -> Tensor:
        dist.all_reduce(values := values.detach().clone(), dist.ReduceOp.MAX, self.group)
        return values

    def gather(self, columns: Tensor) -> Tensor:
        return all_gather_with_gradient(columns.unsqueeze(0), self.group).squeeze(1).movedim(0, -2).flatten(-2)

    def own_columns(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.size, -1)[self.rank]

    def share(self, whole: Tensor) -> Tensor:
        """For what goes into a split layer, so that a gradient penalty gets its whole gradient on every rank."""
        return cast(Tensor, _Share.apply(whole, self)) if whole.requires_grad else whole  # type: ignore[no-untyped-call]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, partial.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The step can do with the sum that it takes of the parameters' gradients. Not in float64: transformers' norms
        # compute in float32, and would round each rank's share.
        if ctx.group.in_backward and gradient.dtype != torch.float64:
            return gradient, None
        return ctx.group.sum(gradient) / ctx.group.size, None
