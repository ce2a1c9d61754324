"""The built-in optimizers. A factory takes torch's list of parameter groups, and gives one optimizer or several."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch.optim import Optimizer

Groups = list[dict[str, Any]]


def adamw(
    groups: Groups,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    amsgrad: bool = False,
    fused: bool | None = None,
) -> Optimizer:
    """`torch.optim.AdamW` and its options, fused where the parameters allow it."""
    return torch.optim.AdamW(groups, lr, betas, eps, weight_decay, amsgrad, fused=_fusing(groups, fused))


def adam(
    groups: Groups,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    fused: bool | None = None,
) -> Optimizer:
    """`torch.optim.Adam` and its options, fused where the parameters allow it."""
    return torch.optim.Adam(groups, lr, betas, eps, weight_decay, amsgrad, fused=_fusing(groups, fused))


def sgd(
    groups: Groups,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    fused: bool | None = None,
) -> Optimizer:
    """`torch.optim.SGD` and its options, fused where the parameters allow it."""
    # The fused kernel fails if one parameter gets its first gradient later than the others. Momentum that starts at
    # zero avoids that, and is the same as none unless it is dampened. It takes no sharded tensors.
    dampened = any(group.get("dampening", dampening) for group in groups)
    fusing = _fusing(groups, False if fused is None and (dampened or is_sharded(groups)) else fused)
    optimizer = torch.optim.SGD(groups, lr, momentum, dampening, weight_decay, nesterov, fused=fusing)
    for group in optimizer.param_groups:
        if fusing and group["momentum"] and not dampened:
            optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in group["params"]})
    return optimizer


def muon(
    groups: Groups,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "match_rms_adamw",
) -> list[Optimizer]:
    """`torch.optim.Muon` and its options, for hidden matrices. AdamW at the same rate and decay trains the rest.

    By default Muon's updates are scaled to the size of AdamW's, so that one rate suits both.
    """
    matrices, others = [], []
    for group in groups:
        shared = {key: group[key] for key in ("name", "lr", "weight_decay") if key in group}
        hidden = {p for p in group["params"] if _is_matrix(p)}.difference(group.get("for_adamw", ()))
        own = {key: value for key, value in group.items() if key != "for_adamw"}
        matrices.append(own | {"params": [p for p in group["params"] if p in hidden]})
        others.append(shared | {"params": [p for p in group["params"] if p not in hidden]})
    matrices, others = ([group for group in part if group["params"]] for part in (matrices, others))
    optimizers: list[Optimizer] = []
    if matrices:
        options: dict[str, Any] = {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        kind = torch.optim.Muon
        if is_sharded(matrices):
            from drawbar.optim import sharded  # importing torch's sharded tensors takes a second

            kind = sharded.Muon
        optimizers.append(kind(matrices, lr, weight_decay, momentum, nesterov, **options))
    if others:
        optimizers.append(adamw(others, lr, weight_decay=weight_decay))
    return optimizers


def is_sharded(groups: Groups) -> bool:
    return any(hasattr(parameter, "device_mesh") for group in groups for parameter in group["params"])


def _is_matrix(parameter: torch.Tensor) -> bool:
    return parameter.dim() == 2 and min(parameter.shape) > 1


def _fusing(groups: Groups, wanted: bool | None) -> bool | None:
    """torch reads False as "one tensor at a time", so None stands for "not fused"."""
    if wanted is None:
        wanted = not any(group.get("sparse") for group in groups) and all(
            p.is_floating_point() and p.device.type in ("cpu", "cuda", "mps") and _is_dense(p)
            for group in groups
            for p in group["params"]
        )
    return wanted or None


def _is_dense(parameter: torch.Tensor) -> bool:
    return parameter.is_contiguous() or (
        parameter.dim() == 4 and parameter.is_contiguous(memory_format=torch.channels_last)
    )
