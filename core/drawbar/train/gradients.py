"""Scaling gradients and taking their norm, whether they are dense, sparse or sharded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from drawbar.base.loss import Number
from drawbar.base.protocols import Backend
from drawbar.train.scalars import StepScalars


class Gradients:
    def __init__(self, parameters: Sequence[Tensor], backend: Backend, scalars: StepScalars) -> None:
        self._backend, self._scalars = backend, scalars
        self.sharded = any(map(backend.shard_of, parameters))
        doubles = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
        # On the CPU, a plain number would be converted anew for each gradient. This tensor is set through its array.
        self._factor_array = np.ones((), np.float64 if doubles else np.float32)
        self._factor = torch.from_numpy(self._factor_array)

    def all_reduce(
        self, parameters: list[Tensor], unused: set[Tensor] | None, rows: Mapping[int, list[Number]], order: int | None
    ) -> list[Number]:
        """Sum the micro-batches' loss, weight and faults, as `StepScalars.sum_over_batch` does.

        The same collective finds the parameters unused on every rank, whose grad is cleared. `unused` are this rank's,
        or `None` if its loss was a constant.
        """
        count = len(parameters)
        if unused is None:
            marked = list(range(count + 1))  # the last slot means "no backward pass at all"
        else:
            marked = [slot for slot, parameter in enumerate(parameters) if parameter in unused] if unused else []
        sums, everywhere = self._scalars.sum_over_batch(rows, 3, order, count + 1, marked)
        if count in everywhere:  # a loss that returned a constant 0 must take the same step as a computed 0
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        else:
            for slot in everywhere:
                parameters[slot].grad = None
        return sums

    def scale(self, parameters: Iterable[Tensor], factor: Number) -> None:
        local = gradients_of(parameters)
        if self.sharded:
            local = [shard.local if (shard := self._backend.shard_of(each)) else each for each in local]
        if not isinstance(factor, Tensor):
            self._factor_array[()], factor = factor, self._factor
        elif factor.dtype != self._factor.dtype:
            factor = factor.to(self._factor.dtype)
        if local:
            torch._foreach_mul_(local, factor)  # one kernel on a GPU; torch has no public name for it

    def exceed(self, parameters: Iterable[Tensor], limit: float) -> Number:
        """1 if an element of this rank's gradients reaches `limit`, and 0 otherwise."""
        local = [shard.local if (shard := self._backend.shard_of(each)) else each for each in gradients_of(parameters)]
        largest = torch.nn.utils.get_total_norm([each for each in local if each.numel()], math.inf)
        return self._scalars.value(largest >= limit)

    def clip(self, parameters: Iterable[Tensor], norm: Number, max_norm: float) -> None:
        if isinstance(factor := max_norm / (norm + 1e-6), Tensor):
            self.scale(parameters, factor.clamp(max=1.0))
        elif factor < 1:
            self.scale(parameters, factor)

    def norm(self, tensors: list[Tensor]) -> Number:
        """The L2 norm of `tensors` together. Sharded ones take a collective."""
        if not self.sharded:
            return self._scalars.norm(tensors)
        shards = [self._backend.shard_of(tensor) for tensor in tensors]
        whole = self._scalars.norm([tensor for tensor, shard in zip(tensors, shards, strict=True) if shard is None])
        local = self._scalars.norm([shard.local for shard in shards if shard and shard.saves])
        return (whole**2 + self._scalars.sum_over_shards(local**2)) ** 0.5


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients that `parameters` have. Of a sparse one, its coalesced values."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        found.append(gradient)
    return found
