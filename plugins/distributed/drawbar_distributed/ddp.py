"""Every rank holds the whole model."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import drawbar
from drawbar_distributed.base import AsModule, Distributed
from drawbar_distributed.collectives import all_reduce_coalesced
from drawbar_distributed.gradient_tracker import GradientTracker
from drawbar_distributed.recompute import recompute_activations


@attrs.define(kw_only=True, eq=False, slots=False)
class DDP(Distributed):
    """Every rank holds the whole model, and gradients are averaged once a step, during the last backward pass.

    `recompute` names modules, by class or by a pattern such as `blocks.*`, that recompute their activations in the
    backward pass. `timeout_in_s` is how long a rank waits for the others in one collective.
    """

    def wrap(self, objective: nn.Module, model: nn.Module) -> nn.Module:
        self._splitter.prepare(model)
        if self._splitter.is_active:
            self._splitter.place([*model.parameters(), *model.buffers()])
        else:
            model.to(self.device)
            self.broadcast([*model.parameters(), *model.buffers()])
        recompute_activations(model, self.recompute, self.device)
        self._trainable: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._frozen = {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self._sparse = {module.weight for module in model.modules() if getattr(module, "sparse", None) is True}
        self._gradients, self._syncs = GradientTracker(), True
        self._parallel: DistributedDataParallel | None = None
        self._objective = objective
        if self._splitter.is_active:
            if not self._sparse.isdisjoint(self._trainable):
                raise drawbar.ConfigError(
                    "cannot be used with an embedding that has sparse=True", "backend.tensor_parallel"
                )
            for parameter in self._trainable:
                self._gradients.track(parameter, parameter)
        return AsModule(functools.partial(self._splitter.forward, self._forward))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._syncs = False
        try:
            with nullcontext() if self._splitter.is_active else self._get_parallel().no_sync():
                yield
        finally:
            self._syncs = True

    def backward(self, total: Tensor) -> Collection[Tensor]:
        self._splitter.backward(self._backward_with_anchors, total)
        reached = self._gradients.pop()
        if self._syncs and self._splitter.is_active:
            self._average_gradients()
        elif self._syncs and len(reached) < len(self._trainable):
            self._add_zeros([parameter for parameter in self._trainable if parameter not in reached])
        return [parameter for parameter in self._trainable if not reached.get(parameter)]

    def _deferred_by_gathers(self) -> Sequence[Tensor]:
        """Otherwise ranks that use different parameters would order the buckets and the gathers differently."""
        return [parameter for parameter in self._trainable if parameter not in self._sparse]

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._anchors.clear()
        if "call" in kwargs or not torch.is_grad_enabled():
            return self._objective(*args, **kwargs)
        if unfrozen := next((name for name, parameter in self._frozen.items() if parameter.requires_grad), None):
            raise drawbar.ConfigError(
                f"{unfrozen} was frozen when the model was built, so the ranks do not share its gradient. "
                "To train it later, leave it trainable and freeze it in on_train_start.",
                "model",
            )
        parallel = self._objective if self._splitter.is_active else self._get_parallel()
        self._gradients.pop()
        return parallel(*args, **kwargs)

    @torch.enable_grad()
    def _get_parallel(self) -> DistributedDataParallel:
        """Built at the first training pass: evaluation and inference need no gradient buckets."""
        if self._parallel is None:
            if self.device.type == "cuda" and not self._sparse.isdisjoint(self._trainable):
                raise drawbar.ConfigError("has an embedding with sparse=True, which NCCL cannot reduce", "model")
            with _unfrozen(self._trainable):
                self._parallel = DistributedDataParallel(self._objective, init_sync=False, gradient_as_bucket_view=True)
                self._parallel.broadcast_buffers = False  # the argument for this has another name in each torch
                for parameter in self._trainable:
                    self._gradients.track(parameter, parameter)
            # DDP rebuilds its buckets after its first pass, and the layout decides the order of the sums. An
            # empty first pass makes the first step after a resume round like any other.
            self._parallel(None, call=lambda model, batch: None)
            self._add_zeros(self._trainable)
            for parameter in self._trainable:
                parameter.grad = None
        return self._parallel

    def _average_gradients(self) -> None:
        """DistributedDataParallel takes no split parameters, so these are reduced after the backward pass."""
        gradients = []
        for parameter in self._trainable:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(shard.local if (shard := self.shard_of(parameter.grad)) else parameter.grad)
        self._splitter.sum_gradients(self._trainable)
        if self.data_size > 1:
            all_reduce_coalesced([each.div_(self.data_size) for each in gradients], self._layout.data_group)

    def _add_zeros(self, parameters: list[Tensor]) -> None:
        """DDP waits for a gradient of every parameter. They arrive last to first, as in most models."""
        no_rows = torch.zeros(0, dtype=torch.int64, device=self.device)
        with _unfrozen(parameters):
            empty = [
                nn.functional.embedding(no_rows, each, sparse=True) if each in self._sparse else each.flatten()[:0].real
                for each in parameters
            ]
            torch.autograd.backward([each.sum() for each in empty])


@contextmanager
def _unfrozen(parameters: list[Tensor]) -> Iterator[None]:
    """A hook or an update rule may have frozen some temporarily."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
