"""Lets a colwise layer hand its own columns to a rowwise one, wherever that gives the same result as gathering them."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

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
        self._own_noise: ExitStack | None = None
        self._seen: list[Tensor] | None = None
        for layer in layers:
            layer.observe = self._observe
        module.register_forward_pre_hook(self._before, with_kwargs=True)
        module.register_forward_hook(self._after, always_call=True)

    @uncompiled
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._own_noise:  # a recomputation stopped half way, and torch has put the generators back
            self._own_noise.pop_all()
            self._own_noise = None
        if not self._is_decided:
            self._is_decided = True
            self._decide(args, kwargs)

    @uncompiled
    def _after(self, *_: Any) -> None:
        if self._own_noise:
            self._own_noise.close()
            self._own_noise = None

    def _observe(self, layer: SplitLayer, inputs: Tensor) -> None:
        if layer.split.style == "rowwise":
            self._after()
            if self._seen is not None:
                self._seen.append(inputs)
        elif layer.keeps_columns and self._has_dropout and self._module.training and not self._own_noise:
            # The ranks share a generator, so dropout would give all their columns one mask.
            seed, self._own_noise = (
                drawbar.derive_seed(int(torch.randint(2**62, (), device="cpu")), self._group.rank),
                ExitStack(),
            )
            generator = (
                torch.cuda.default_generators[inputs.device.index] if inputs.is_cuda else torch.default_generator
            )
            self._own_noise.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)

    def _decide(self, args: Any, kwargs: Any) -> None:
        last_rowwise = max(slot for slot, layer in enumerate(self._layers) if layer.split.style == "rowwise")
        with _without_trace(self._module, self._group):
            expected = self._try([], args, kwargs)
            for layers in (self._layers, self._layers[:last_rowwise]):  # a head may come last
                try:
                    differs = not _agree(self._try(layers, args, kwargs), expected)
                except (RuntimeError, ValueError, IndexError, AssertionError):  # it counts on the whole width
                    differs = True
                if not self._group.max(torch.tensor(float(differs), device=self._group.mesh.device_type)):
                    return
        for layer in self._layers:
            layer.keeps_columns = False
        if dist.get_rank() == 0:
            _log.warning("%s needs all columns of its colwise layers. Gathering them is slower.", self._name)

    def _try(self, keeping: list[SplitLayer], args: Any, kwargs: Any) -> list[Tensor]:
        """The rowwise layers' inputs count too, since their weights may start from zero."""
        for layer in self._layers:
            layer.keeps_columns = layer in keeping
        args, kwargs = _copied((args, kwargs))  # the module may work in place, or fill a cache
        seen = self._seen = []
        try:
            with torch.random.fork_rng([torch.cuda.current_device()] if self._group.mesh.device_type == "cuda" else []):
                output = self._module.forward(*args, **kwargs)
        finally:
            self._seen = None
        # Attention may also return its weights, which are those of this rank's heads.
        return [
            *seen,
            *tensors_in(output[0] if isinstance(output, tuple) and hasattr(self._module, "head_dim") else output),
        ]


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


def _copied(arguments: Any) -> Any:
    return copy.deepcopy(arguments, {id(each): each.detach().clone() for each in tensors_in(arguments)})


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
