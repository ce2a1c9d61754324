"""A tensor's memory as bytes, without a copy."""

from __future__ import annotations

import torch
from torch import Tensor


def flat_bytes(tensor: Tensor) -> Tensor:
    """On the tensor's device, and shared with it if that is contiguous."""
    flat = tensor.detach().resolve_conj().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def bytes_of(tensor: Tensor) -> memoryview:
    """Writable, and shared with `tensor` if that is contiguous and on the CPU."""
    return flat_bytes(tensor.detach().cpu()).numpy().data
