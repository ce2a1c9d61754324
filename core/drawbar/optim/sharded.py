"""Muon and L-BFGS for sharded parameters, on which torch's own fail. Their names and state are torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

_OF_THE_UPDATE = ("lr", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")


class Muon(torch.optim.Muon):
    """Momentum stays sharded, and each update is gathered to be orthogonalised."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state, gradient = self.state[parameter], parameter.grad
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        whole = _whole(gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum)
        # Without momentum and decay, torch's step from zero is the change itself.
        change = torch.zeros_like(whole)
        change.grad = whole
        torch.optim.Muon([change], weight_decay=0, momentum=0, **{key: group[key] for key in _OF_THE_UPDATE}).step()
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).add_(_sharded_like(parameter, change))


class LBFGS(torch.optim.Optimizer):
    """Every rank runs torch's L-BFGS on whole copies of the parameters, so its history is not sharded."""

    def __init__(self, plain: torch.optim.LBFGS) -> None:
        super().__init__(plain.param_groups, plain.defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        copies = {parameter: _whole(parameter.detach()).clone() for parameter in group["params"]}
        inner = torch.optim.LBFGS(list(copies.values()), **{key: group[key] for key in self.defaults if key in group})
        inner.state[copies[group["params"][0]]] = self.state[group["params"][0]]

        @torch.no_grad()
        def write_back() -> None:
            for parameter, whole in copies.items():
                parameter.copy_(_sharded_like(parameter, whole))

        def evaluate() -> Any:
            write_back()
            loss = closure()
            for parameter, whole in copies.items():
                whole.grad = None if parameter.grad is None else _whole(parameter.grad)
            return loss

        inner.step(evaluate)
        write_back()


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _sharded_like(parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        return whole
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
