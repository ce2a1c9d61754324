"""Checksums of a module's tensors, computed on their device, that do not depend on how they are sharded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from drawbar.base.object_state import is_plain
from drawbar.base.protocols import TensorShard
from drawbar.base.tensor_bytes import flat_bytes

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**22
_ODD = 0x2545F4914F6CDD1D


def local_checksums(tensors: Mapping[str, Any], shard_of: Callable[[Tensor], TensorShard | None]) -> dict[str, int]:
    """Of this rank's part of each dense tensor. The parts' checksums add up to the whole one's, modulo 2**64."""
    sums = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and (shard_of(tensor) or is_plain(tensor.detach())):
            shard = shard_of(tensor) or TensorShard(tensor, (0,) * tensor.dim())
            sums[name] = _checksum(shard.local.detach(), shard.offset) if shard.saves else 0
    return sums


def checksums(
    tensors: Mapping[str, Any], shard_of: Callable[[Tensor], TensorShard | None], gather: Callable[[Any], list[Any]]
) -> dict[str, str]:
    """Of the whole tensors. All ranks must call this."""
    every = gather(local_checksums(tensors, shard_of))
    totals = {name: sum(each[name] for each in (every if shard_of(tensors[name]) else every[:1])) for name in every[0]}
    return {name: f"{total % 2**64:016x}" for name, total in totals.items()}


def _checksum(tensor: Tensor, offset: tuple[int, ...]) -> int:
    """The sum of each element's bits times a factor that follows from its position."""
    if tensor.is_complex():
        tensor, offset = torch.view_as_real(tensor.resolve_conj()), (*offset, 0)
    if tensor.dim() == 0:
        tensor, offset = tensor[None], (0,)
    total, rows = 0, max(_CHUNK * len(tensor) // max(tensor.numel(), 1), 1)
    for first in range(0, len(tensor) if tensor.numel() else 0, rows):
        part = tensor[first : first + rows]
        values = flat_bytes(part).view(_INTEGERS[part.element_size()]).view(part.shape)
        for dim in reversed(range(part.dim())):
            start = offset[dim] + (0 if dim else first)
            mixed = (torch.arange(start, start + part.shape[dim], device=part.device) + 1 + (dim << 40)) * _ODD
            values = (values * ((mixed ^ mixed >> 29) * _ODD | 1)).sum(-1)
        total += int(values)
    return total
