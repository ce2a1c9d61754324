"""Lets a colwise layer hand its own columns to a rowwise one, wherever that gives the same result as gathering them."""

from __future__ import annotations

import copy
import logging
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from drawbar_distributed.collectives import uncompiled
from drawbar_distributed.module_state import ModuleState
from drawbar_distributed.tensor_parallel.dropout import SplitDropout
from drawbar_distributed.tensor_parallel.group import TensorGroup
from drawbar_distributed.tensor_parallel.layers import SplitLayer
from drawbar_distributed.trees import tensors_in

_log = logging.getLogger("drawbar.distributed")


class Pair:
    """A module around such layers, as an MLP or attention is. Its first call in each mode is tried both ways."""

    def __init__(self, name: str, module: nn.Module, layers: list[SplitLayer], group: TensorGroup) -> None:
        self._name, self._module, self._layers, self._group = name or "the model", module, layers, group
        self._modules, self._forward, self._is_running = list(module.modules()), module.forward, False
        self._keeping: list[SplitLayer] = []
        self._keeping_by_mode: dict[tuple[bool, ...], list[SplitLayer]] = {}
        self._seen: list[Tensor] | None = None
        # Those of an inner pair have their own forward already.
        dropouts = [each for each in self._modules if type(each) is nn.Dropout and "forward" not in vars(each)]
        self._dropouts = [SplitDropout(each, group, self._keeps_any_columns) for each in dropouts]
        for layer in layers:
            layer.pair = self
        module.forward = self.forward

    @uncompiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._is_running = True
        try:
            if (mode := tuple(each.training for each in self._modules)) not in self._keeping_by_mode:
                self._keeping_by_mode[mode] = self._decide(args, kwargs)
            self._keeping = self._keeping_by_mode[mode]
            return self._forward(*args, **kwargs)
        finally:
            self._is_running = False

    def keeps_columns(self, layer: SplitLayer) -> bool:
        return self._keeps_any_columns() and layer in self._keeping

    def after_colwise(self, columns: Tensor) -> Tensor:
        """In a trial the ranks are made unlike, so that a norm over all columns is far from one over a rank's."""
        return columns if self._seen is None else columns * (1 + 3 * (self._group.rank % 2))

    def before_rowwise(self, inputs: Tensor) -> None:
        if self._seen is not None:
            self._seen.append(inputs)

    def _keeps_any_columns(self) -> bool:
        """Not if another method of the module calls a layer. The backward pass may recompute a layer alone."""
        return (self._is_running or self._group.in_backward) and bool(self._keeping)

    def _decide(self, args: Any, kwargs: Any) -> list[SplitLayer]:
        last_rowwise = max(slot for slot, layer in enumerate(self._layers) if layer.split.style == "rowwise")
        for layers in (self._layers, self._layers[:last_rowwise]):  # a head may come last
            try:
                differs = not self._matches_gathering(layers, args, kwargs)
            except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):  # it needs the whole width
                differs = True
            if not self._group.max(torch.tensor(float(differs), device=self._group.mesh.device_type)):
                return layers
        if dist.get_rank() == 0 and all(self._keeping_by_mode.values()):
            _log.warning("%s needs all columns of its colwise layers. Gathering them is slower.", self._name)
        return []

    def _matches_gathering(self, keeping: list[SplitLayer], args: Any, kwargs: Any) -> bool:
        expected, whole_shapes = self._try([], args, kwargs)
        given, own_shapes = self._try(keeping, args, kwargs)
        if any(list(map(SplitDropout.find_split, self._dropouts, whole_shapes, own_shapes))):
            given, _ = self._try(keeping, args, kwargs)
        return _agree(given, expected)

    def _try(self, keeping: list[SplitLayer], args: Any, kwargs: Any) -> tuple[list[Tensor], list[list[torch.Size]]]:
        """The tensors that must agree, and the shapes that each dropout got."""
        with _CopyingTensors():  # the module may work in place, or fill a cache
            args, kwargs = copy.deepcopy((args, kwargs))
        seen: list[Tensor] = []  # the rowwise layers' inputs count too, since their weights may start from zero
        shapes: list[list[torch.Size]] = [[] for _ in self._dropouts]
        self._keeping = keeping
        with ExitStack() as undo, _without_trace(self._module, device := self._group.mesh.device_type):
            changes = [(self, "_seen", seen), (self._group, "in_loss", False)]
            for owner, name, value in [*changes, *zip(self._dropouts, repeat("shapes"), shapes)]:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            output = self._forward(*args, **kwargs)
            seen.append(torch.rand(8, device=device))  # shows other noise, however small its effect was here
        # Attention may also return its weights, which are those of this rank's heads.
        is_attention = isinstance(output, tuple) and hasattr(self._module, "head_dim")
        return [*seen, *tensors_in(output[0] if is_attention else output)], shapes


@contextmanager
def _without_trace(module: nn.Module, device_type: str) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if device_type == "cuda" else []
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(devices), ModuleState(module).swapped_in():
        for attributes in map(vars, module.modules()):  # such as a counter, or the length of a cached buffer
            undo.callback(attributes.update, dict(attributes))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.clear_autocast_cache)  # weights that were cast without a graph
        yield


class _CopyingTensors(TorchFunctionMode):
    """deepcopy refuses a tensor that has a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _agree(given: list[Tensor], expected: list[Tensor]) -> bool:
    if [each.shape for each in given] != [each.shape for each in expected]:
        return False
    return not any(
        (one - other).float().norm() > (1e-4 if one.itemsize >= 4 and one.is_cpu else 2e-2) * other.float().norm()
        for one, other in zip(given, expected, strict=True)
        if one.is_floating_point()
    )
