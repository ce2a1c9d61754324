"""One optimizer's state by parameter name, so that it fits whatever grouping and sharding the next run has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from drawbar.optim.master_weights import HALF

Read = Callable[[Any, Tensor | None], Any]
"""`read(tree, parameter)` fetches a tree's tensors, laying out like `parameter` those that have its shape."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def unpack(optimizer: Optimizer, names: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state of each parameter, and what the optimizer's own `state_dict` adds to torch's."""
    packed, kind = optimizer.state_dict(), type(optimizer).__name__
    states = packed.get("state", {})
    by_name = {
        names[number]: {"optimizer": kind, "state": dict(state)}
        for number, state in states.items()
        if isinstance(number, int) and state
    }
    return by_name, {key: value for key, value in packed.items() if key not in ("state", "param_groups")}


def load(optimizer: Optimizer, states: Mapping[int, Any], extra: Mapping[str, Any], masters: set[Tensor]) -> None:
    """`states` are by the parameter's place in the optimizer."""
    packed = optimizer.state_dict() | dict(extra)
    if "state" in packed:
        packed["state"] = {**packed["state"], **states}
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):  # newer releases warn without it
        optimizer.load_state_dict(packed)
    # torch loads all state in the parameter's type, which would turn an integer count or a narrow moment into it.
    for number, parameter in enumerate(parameters_of(optimizer)):
        loaded = optimizer.state.get(parameter, {})
        for key, value in states.get(number, {}).items():
            if key == "step" or not isinstance(value, Tensor) or not isinstance(loaded.get(key), Tensor):
                continue
            if loaded[key].dtype != value.dtype and not (parameter in masters and value.dtype in HALF):
                loaded[key] = value.to(loaded[key].device)
