"""Every rank holds a part of each parameter, of its gradient and of its optimizer state."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

import drawbar
from drawbar_distributed.base import AsModule, Distributed
from drawbar_distributed.meta import MetaBuild
from drawbar_distributed.modules import select
from drawbar_distributed.recompute import recompute_activations
from drawbar_distributed.trees import tensors_in
from drawbar_distributed.unit_hooks import UnitHooks
from drawbar_distributed.unit_order import UnitOrderCheck
from drawbar_distributed.units import Unit, plan_units

_LARGE_UNIT = 500_000_000
_log = logging.getLogger("drawbar.distributed")


@attrs.define(kw_only=True, eq=False, slots=False)
class FSDP(Distributed):
    """Parameters, gradients and optimizer state are divided among the ranks, with FSDP2.

    `units` names the modules, by class or by a pattern such as `blocks.*`, that are gathered one at a time; the rest
    of the model is gathered for the whole pass. `ranks_per_copy` ranks share one copy, by default all. `build_on_meta`
    never holds the whole model. `recompute` and `timeout_in_s` are as for `ddp`.
    """

    units: str | Sequence[str] = ()
    ranks_per_copy: int | None = None
    build_on_meta: bool = False
    reshard_after_forward: bool = True
    """False keeps units gathered until their backward pass: less traffic, more memory."""
    reduce_every_micro_batch: bool = False
    """Keep only a shard of the gradient between micro-batches: less memory, more traffic."""
    allow_skipped_units: bool = False
    """Has no effect: a loss may always skip units that all ranks skip."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.ranks_per_copy is not None and self.ranks_per_copy < 1:
            raise drawbar.ConfigError(f"must be 1 or more, got {self.ranks_per_copy}", "ranks_per_copy")
        self._meta: MetaBuild | None = None

    def build_model(self, build: Callable[[], nn.Module]) -> nn.Module:
        if not self.build_on_meta:
            return super().build_model(build)
        return super().build_model(lambda: self._build_on_meta(build))

    def _build_on_meta(self, build: Callable[[], nn.Module]) -> nn.Module:
        self._meta = MetaBuild(build)
        return self._meta.model

    def wrap(self, objective: nn.Module, model: nn.Module) -> nn.Module:
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise drawbar.ConfigError("is already sharded. Build a new one for each trainer.", "model")
        self._splitter.prepare(model)
        root = _Root(objective, self.device)
        outermost = plan_units(root, model, select(model, self.units, "backend.units"))
        recompute_activations(model, self.recompute, self.device)
        if self._meta:
            self._meta.stop_recording()
        if not outermost.inner and self.rank == 0 and sum(p.numel() for p in model.parameters()) > _LARGE_UNIT:
            _log.warning("Every rank gathers the whole model in each pass. Name its blocks in backend.units.")
        self._syncs = True
        self._shard(outermost)
        self._root = cast(FSDPModule, root)
        order = None
        if self._monitor and outermost.inner:
            names = [unit.name for unit in outermost.walk()]
            order = UnitOrderCheck(names, self._group.store, self._monitor, self.timeout_in_s)
        self._hooks = UnitHooks(outermost, order, self._anchors, self.reshard_after_forward)
        self._trainable: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._scalars = [parameter for parameter in self._trainable if not isinstance(parameter, DTensor)]
        return AsModule(functools.partial(self._splitter.forward, self._forward))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._syncs = False
        self._root.set_requires_gradient_sync(self.reduce_every_micro_batch)
        try:
            yield
        finally:
            self._syncs = True
            self._root.set_requires_gradient_sync(True)

    def backward(self, total: Tensor) -> Collection[Tensor]:
        self._splitter.backward(self._backward_with_anchors, total)
        self._hooks.after_backward()
        if self._syncs and self._scalars:
            self._average_scalar_gradients()
        if self._syncs:
            self._splitter.sum_gradients(self._trainable)
        reached = self._hooks.gradients.pop()
        return [parameter for parameter in self._trainable if not reached.get(parameter)]

    def _shard(self, unit: Unit) -> None:
        """Only this unit and those around it are ever whole on the device."""
        if self._meta:
            self._meta.materialize(unit.modules)
        for inner in unit.inner:
            self._shard(inner)
        self._splitter.place(unit.tensors())
        scalars = {parameter for parameter in unit.module.parameters() if parameter.dim() == 0}  # FSDP refuses them
        reshard = self.reshard_after_forward and not isinstance(unit.module, _Root)
        fully_shard(unit.module, mesh=self._layout.data_mesh, reshard_after_forward=reshard, ignored_params=scalars)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._anchors.clear()
        try:
            with self._hooks.forward(training="call" not in kwargs and torch.is_grad_enabled()):
                result, _ = cast(nn.Module, self._root)(SimpleNamespace(args=args, kwargs=kwargs))
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note("A unit's parameters are whole only inside its own forward. See backend.units.")
            raise
        return result.output

    def _average_scalar_gradients(self) -> None:
        own = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in self._scalars])
        for parameter, mean in zip(self._scalars, self.all_reduce(own) / self.data_size, strict=True):
            parameter.grad = mean.to(parameter.dtype, copy=True)


class _Root(nn.Module):
    """The outermost unit."""

    def __init__(self, objective: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.objective, self._device = objective, device

    def forward(self, inputs: SimpleNamespace) -> tuple[SimpleNamespace, Any]:
        """The output, and the tensors on which FSDP hooks the backward pass.

        Inputs and output travel in namespaces, because FSDP would rebuild the containers that it knows.
        """
        result = SimpleNamespace(output=self._without_parameter_views(self.objective(*inputs.args, **inputs.kwargs)))
        if "call" in inputs.kwargs:
            return result, result.output
        return result, torch.zeros((), device=self._device, requires_grad=True).clone()  # the loss may be a constant

    def _without_parameter_views(self, output: Any) -> Any:
        """A view of a gathered parameter loses its memory after the pass, so it is replaced by a copy."""
        gathered = {p.untyped_storage() for p in self.parameters() if not isinstance(p, DTensor)}

        def is_view(tensor: Tensor) -> bool:
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            return is_plain and tensor.untyped_storage() in gathered

        tensors = list(tensors_in(output))
        if not any(map(is_view, tensors)):
            return output
        return copy.deepcopy(output, {id(tensor): tensor.clone() if is_view(tensor) else tensor for tensor in tensors})
