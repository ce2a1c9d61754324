"""Splits a model's layers by a plan, and completes its gradients after a backward pass."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

import drawbar
from drawbar_distributed.collectives import all_reduce_coalesced, broadcast_coalesced
from drawbar_distributed.layout import Layout
from drawbar_distributed.tensor_parallel import plan, tables
from drawbar_distributed.tensor_parallel.group import TensorGroup
from drawbar_distributed.tensor_parallel.layers import SplitLayer
from drawbar_distributed.tensor_parallel.logits import gather_all
from drawbar_distributed.tensor_parallel.pairs import Pair

_log = logging.getLogger("drawbar.distributed")


class ModelSplitter:
    """With a degree of 1 it only checks the plan."""

    def __init__(
        self, layout: Layout, device: torch.device, degree: int, styles: Mapping[str, plan.Style] | None
    ) -> None:
        self._layout, self._device, self._degree, self._styles = layout, device, degree, styles
        self._group = TensorGroup(layout.mesh["tensor"]) if layout.tensor_size > 1 else None
        self._dims: dict[Tensor, int] = {}
        """The split dimension of each parameter that is still whole."""
        self._owners: dict[Tensor, list[tuple[nn.Module, str]]] = {}

    @property
    def is_active(self) -> bool:
        return self._group is not None

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        if not self._styles:
            return build()
        with tables.lazy_tables():
            return build()

    def prepare(self, model: nn.Module) -> None:
        """Make the layers ready for their parts. Tables that are still empty get theirs at once."""
        splits = plan.resolve(model, self._styles, self._degree) if self._degree > 1 or self._styles else []
        if group := self._group:
            heads = [each for each in model.modules() if isinstance(each, nn.Linear)][-1:]
            layers = {each.layer: SplitLayer(each, group, each.layer in heads or each.gathers) for each in splits}
            for name, (module, inside) in plan.pairs_in(model, splits).items():
                Pair(name, module, [layers[split.layer] for split in inside], group)
            for split in splits:
                for name, parameter in split.layer.named_parameters(recurse=False):
                    if name == "weight" or (name == "bias" and split.style == "colwise"):
                        self._dims[parameter] = split.dim
                        self._owners.setdefault(parameter, []).append((split.layer, name))
            for table, dim in list(self._dims.items()):
                # A tied head that is still to be initialized draws for the whole weight before its bias.
                if any(each.is_meta for layer, _ in self._owners[table] for each in layer.parameters()):
                    continue
                if (part := tables.part_of(table, dim, group.rank, group.size)) is not None:
                    self._replace(table, part)
                elif isinstance(table, tables.LazyTable) and group.rank == self._layout.data_rank == 0:
                    name = next(each.name for each in splits if each.layer is self._owners[table][0][0])
                    _log.warning("Every rank has built all of %s, since its initialization is not elementwise.", name)
        for parameter in model.parameters():
            tables.make_plain(parameter)

    def place(self, tensors: Iterable[Tensor]) -> None:
        """Move these to the device with rank 0's values, and keep this rank's part of those that are split."""
        tensors = [each for each in tensors if not isinstance(each, DTensor)]
        whole = [each for each in tensors if each not in self._dims]
        for tensor in whole:
            tensor.data = tensor.data.to(self._device).contiguous()  # in place, so that tied weights stay tied
        broadcast_coalesced(whole)
        for tensor in [each for each in tensors if each in self._dims]:
            assert self._group is not None
            broadcast_coalesced([values := tensor.data.to(self._device)])
            part = values.chunk(self._group.size, self._dims[tensor])[self._group.rank]
            self._replace(tensor, part.clone(memory_format=torch.contiguous_format))

    def forward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inside a loss, logits stay split. Those that it hands to hooks and metrics are gathered on all ranks."""
        if self._group is None or "call" in kwargs:
            return run(*args, **kwargs)
        with self._flags("in_loss"):
            total, result = run(*args, **kwargs)
        if kwargs.get("with_outputs") and isinstance(result, drawbar.LossResult):
            result = dataclasses.replace(result, outputs=gather_all(dict(result.outputs)))
        return total, result

    def backward(self, run: Callable[[Tensor], None], total: Tensor) -> None:
        if self._group is None:
            return run(total)
        with self._flags("in_loss", "in_backward"):  # a recomputation must do what the forward pass did
            try:
                return run(total / self._group.size)
            except (RuntimeError, AttributeError) as error:
                if "DTensor" not in str(error) and "placements" not in str(error):
                    raise
                advice = "Only the layer's own forward can use it. For a penalty on weights, use weight_decay."
                raise drawbar.ConfigError(f"splits a weight that the loss reads. {advice}", plan.KEY) from error

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Of those that are not split. Each rank has the share that came through its own columns."""
        if self._group is not None:
            gradients = [each.grad for each in parameters if each.grad is not None and not _is_split(each)]
            shards = (self._layout.shard_of(each) or drawbar.TensorShard(each, ()) for each in gradients)
            all_reduce_coalesced([shard.local for shard in shards], self._group.group)

    def _replace(self, parameter: Tensor, part: Tensor) -> None:
        assert self._group is not None
        placement = Shard(self._dims.pop(parameter))
        values = DTensor.from_local(part.to(self._device), self._group.mesh, [placement])
        split = nn.Parameter(values, parameter.requires_grad)
        for layer, name in self._owners.pop(parameter):
            setattr(layer, name, split)

    @contextmanager
    def _flags(self, *names: str) -> Iterator[None]:
        vars(self._group).update(dict.fromkeys(names, True))
        try:
            yield
        finally:
            vars(self._group).update(dict.fromkeys(names, False))


def _is_split(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and "tensor" in (parameter.device_mesh.mesh_dim_names or ())
