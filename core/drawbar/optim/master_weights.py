"""Float32 copies of 16-bit parameters, for the optimizer to update. In 16 bits, a small update is rounded away."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

HALF = (torch.float16, torch.bfloat16)


class MasterWeights:
    """The optimizers hold the copies only while they work, so that hooks find the model's own parameters in them."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.of: dict[Tensor, Tensor] = {}
        """By parameter."""
        for optimizer in optimizers:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if parameter.dtype in HALF and parameter.requires_grad:
                    self.of[parameter] = parameter.detach().float().requires_grad_()
                    state = optimizer.state.get(parameter, {})
                    state.update({k: v.float() for k, v in state.items() if getattr(v, "dtype", None) in HALF})

    @contextmanager
    def in_optimizers(self) -> Iterator[None]:
        self._replace(self.of)
        try:
            yield
        finally:
            self._replace({master: parameter for parameter, master in self.of.items()})

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around a call in which the optimizers change weights."""
        self.read_model()
        try:
            with self.in_optimizers():
                yield
        finally:
            self.write_model()

    @torch.no_grad()
    def read_model(self) -> None:
        """Take the gradients, and the weights that something else has changed, such as a hook or a warm start."""
        for parameter, master in self.of.items():
            master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter.float()))
            master.grad = None if parameter.grad is None else parameter.grad.float()

    @torch.no_grad()
    def write_model(self) -> None:
        for parameter, master in self.of.items():
            parameter.copy_(master)
            master.grad = None

    def _replace(self, replacements: Mapping[Tensor, Tensor]) -> None:
        for optimizer in self._optimizers if replacements else ():
            for group in optimizer.param_groups:
                group["params"][:] = [replacements.get(each, each) for each in group["params"]]
            for old in [each for each in optimizer.state if each in replacements]:
                optimizer.state[replacements[old]] = optimizer.state.pop(old)
