"""Keeps what the optimizer updates in float32. In 16 bits, a small update is rounded away."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_log = logging.getLogger("drawbar.precision")


def upcast(model: nn.Module, include_frozen: bool = False) -> None:
    """A module is upcast as a whole, since kernels such as batch norm want one type for weights and statistics."""
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if include_frozen or any(parameter.requires_grad for parameter in parameters):
            _to_float32([*parameters, *module.buffers(recurse=False)])
    if float64 := [name for name, parameter in model.named_parameters() if parameter.dtype == torch.float64]:
        _log.warning("precision does not apply to float64 parameters, such as %s.", float64[0])


def _to_float32(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()  # in place, so that ties and an optimizer's references hold
