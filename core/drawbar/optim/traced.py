"""Adam, AdamW and SGD in tensor operations, for `compile: step`. They work on the torch optimizers' own state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW
from torch.utils.hooks import RemovableHandle

from drawbar.optim.container import Optimizers

State = dict[str, Tensor]


class TracedOptimizers:
    def __init__(self, optimizers: Optimizers, device: torch.device) -> None:
        self._groups = [(optimizer, group) for optimizer in optimizers.optimizers for group in optimizer.param_groups]
        self._device, self._values, self._options = device, list[Any](), torch.empty(0)
        self._rules = [  # for each of `optimizers.parameters`: its group's number, and what cannot change in a run
            (number, type(optimizer) is SGD, {key: group.get(key) for key in _SWITCHES})
            for number, (optimizer, group) in enumerate(self._groups)
            for _ in group["params"]
        ]

    def options(self) -> Tensor:
        """A row for each group. It is an input of the graph, so a new rate compiles nothing."""
        values = [
            (group["lr"], group["weight_decay"], group.get("eps", 0), *group.get("betas", (group.get("momentum"), 0)))
            for _, group in self._groups
        ]
        if values != self._values or isinstance(values[0][0], Tensor):
            dtype = torch.float32 if self._device.type == "mps" else torch.float64
            self._values, self._options = values, torch.tensor(values, dtype=dtype).to(self._device, non_blocking=True)
        return self._options

    def states(self) -> list[State]:
        """For each parameter. Zeros act as no state does, so they can be made before the first gradient."""
        return [
            optimizer.state[each] or _fill(optimizer.state[each], group, each)
            for optimizer, group in self._groups
            for each in group["params"]
        ]

    def update(
        self, slot: int, parameter: Tensor, gradient: Tensor, state: State, options: Tensor, held: Tensor
    ) -> None:
        number, is_sgd, switches = self._rules[slot]
        gradient = -gradient if switches["maximize"] else gradient
        weights, moments = (_sgd if is_sgd else _adam)(parameter, gradient, state, options[number], switches)
        parameter.copy_(torch.where(held, parameter, weights))
        for key, value in moments.items():
            state[key].copy_(torch.where(held, state[key], value))


_SWITCHES = ("maximize", "amsgrad", "decoupled_weight_decay", "nesterov")


def can_trace(optimizers: Optimizers) -> bool:
    """A subclass may step in its own way."""
    return not optimizers.masters.of and all(
        (type(optimizer) in (Adam, AdamW) and group["fused"]) or (type(optimizer) is SGD and not group["dampening"])
        for optimizer in optimizers.optimizers
        for group in optimizer.param_groups
    )


def hook_table(register: Callable[[Any], RemovableHandle]) -> Sized:
    """The live collection of the hooks that `register` adds to. torch shows it only through a handle."""
    with register(lambda *_: None) as handle:
        return cast(Sized, handle.hooks_dict_ref())


def _fill(state: State, group: Mapping[str, Any], parameter: Tensor) -> State:
    if not parameter.requires_grad:
        return state
    if "betas" not in group:
        keys = ["momentum_buffer"] if group["momentum"] else []
    else:
        keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
    state.update({key: torch.zeros_like(parameter) for key in keys})
    return state


def _adam(
    weights: Tensor, gradient: Tensor, state: State, options: Tensor, switches: Mapping[str, Any]
) -> tuple[Tensor, State]:
    lr, decay, eps, beta1, beta2 = options.unbind()
    if switches["decoupled_weight_decay"]:
        weights = weights * (1 - lr * decay)
    else:
        gradient = gradient + decay * weights
    step = state["step"] + 1
    mean = state["exp_avg"] + (1 - beta1) * (gradient - state["exp_avg"])
    square = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient
    moments = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
    if switches["amsgrad"]:
        moments["max_exp_avg_sq"] = square = torch.maximum(state["max_exp_avg_sq"], square)
    return weights - lr / (1 - beta1**step) * mean / (square.sqrt() * (1 - beta2**step).rsqrt() + eps), moments


def _sgd(
    weights: Tensor, gradient: Tensor, state: State, options: Tensor, switches: Mapping[str, Any]
) -> tuple[Tensor, State]:
    lr, decay, _, momentum, _ = options.unbind()
    gradient = gradient + decay * weights
    if "momentum_buffer" not in state:
        return weights - lr * gradient, {}
    buffer = momentum * state["momentum_buffer"] + gradient
    return weights - lr * (gradient + momentum * buffer if switches["nesterov"] else buffer), {
        "momentum_buffer": buffer
    }
