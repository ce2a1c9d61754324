"""Lets a colwise layer hand its own columns to a rowwise one, wherever that gives the same result as gathering them."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import drawbar
from drawbar_distributed.collectives import uncompiled
from drawbar_distributed.tensor_parallel.group import TensorGroup
from drawbar_distributed.tensor_parallel.layers import SplitLayer
from drawbar_distributed.trees import tensors_in

_log = logging.getLogger("drawbar.distributed")


class Pair:
    """A module around such layers, as an MLP or attention is. Its first call is tried both ways."""

    def __init__(self, name: str, module: nn.Module, layers: list[SplitLayer], group: TensorGroup) -> None:
        self._name, self._module, self._layers, self._group = name or "the model", module, layers, group
        self._is_decided, self._has_dropout = False, any(map(_has_dropout, module.modules()))
        self._keeping: list[SplitLayer] = []
        self._forward, self._is_running, self._own_noise = module.forward, False, ExitStack()
        self._draws_apart, self._seen = False, cast("list[Tensor] | None", None)
        for layer in layers:
            layer.pair = self
        module.forward = self.forward

    @uncompiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._is_running = True
        try:
            if not self._is_decided:
                self._is_decided = True
                self._decide(args, kwargs)
            return self._forward(*args, **kwargs)
        finally:
            self._is_running = self._draws_apart = False
            self._own_noise.close()

    def keeps_columns(self, layer: SplitLayer) -> bool:
        """Not if another method of the module calls the layer. The backward pass may recompute a layer alone."""
        return (self._is_running or self._group.in_backward) and layer in self._keeping

    def after_colwise(self, layer: SplitLayer, columns: Tensor) -> Tensor:
        if self._seen is not None:  # with unlike ranks, a norm over all columns is far from one over a rank's
            return columns * (1 + 3 * (self._group.rank % 2))
        is_noisy = self._has_dropout and self._module.training and self._is_running
        if is_noisy and not self._draws_apart and layer in self._keeping:
            # The ranks share a generator, so dropout would give all their columns one mask.
            seed = drawbar.derive_seed(int(torch.randint(2**62, (), device="cpu")), self._group.rank)
            generator = (
                torch.cuda.default_generators[columns.device.index] if columns.is_cuda else torch.default_generator
            )
            self._own_noise.callback(generator.set_state, generator.get_state())
            self._draws_apart = True
            generator.manual_seed(seed)
        return columns

    def before_rowwise(self, inputs: Tensor) -> None:
        self._own_noise.close()
        self._draws_apart = False
        if self._seen is not None:
            self._seen.append(inputs)

    def _decide(self, args: Any, kwargs: Any) -> None:
        last_rowwise = max(slot for slot, layer in enumerate(self._layers) if layer.split.style == "rowwise")
        with _without_trace(self._module, self._group):
            for layers in (self._layers, self._layers[:last_rowwise]):  # a head may come last
                try:
                    differs = not _agree(self._try([], args, kwargs), self._try(layers, args, kwargs))
                except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):  # it needs the whole width
                    differs = True
                if not self._group.max(torch.tensor(float(differs), device=self._group.mesh.device_type)):
                    return
        self._keeping = []
        if dist.get_rank() == 0:
            _log.warning("%s needs all columns of its colwise layers. Gathering them is slower.", self._name)

    def _try(self, keeping: list[SplitLayer], args: Any, kwargs: Any) -> list[Tensor]:
        """The rowwise layers' inputs count too, since their weights may start from zero."""
        with _CopyingTensors():  # the module may work in place, or fill a cache
            args, kwargs = copy.deepcopy((args, kwargs))
        seen: list[Tensor] = []
        self._keeping, self._seen = keeping, seen
        try:
            with torch.random.fork_rng([torch.cuda.current_device()] if self._group.mesh.device_type == "cuda" else []):
                output = self._forward(*args, **kwargs)
        finally:
            self._seen = None
        # Attention may also return its weights, which are those of this rank's heads.
        is_attention = isinstance(output, tuple) and hasattr(self._module, "head_dim")
        return [*seen, *tensors_in(output[0] if is_attention else output)]


@contextmanager
def _without_trace(module: nn.Module, group: TensorGroup) -> Iterator[None]:
    with ExitStack() as undo, torch.no_grad():
        for owner, name in [(group, "in_loss"), *((each, "training") for each in module.modules())]:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        for buffer in module.buffers():
            undo.callback(buffer.data.copy_, buffer.clone())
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


def _has_dropout(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name or name == "p"]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
