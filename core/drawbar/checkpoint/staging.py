"""The host buffers that a save copies the state into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64


def host_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An empty CPU tensor like each, pinned if that is on a GPU."""
    on_gpu = {name: tensor for name, tensor in tensors.items() if tensor.is_cuda and tensor.numel()}
    pinned = packed_buffers(on_gpu, pin_memory=True)
    return {name: pinned[name] if name in pinned else _pageable(tensor) for name, tensor in tensors.items()}


def packed_buffers(tensors: Mapping[str, Tensor], pin_memory: bool) -> dict[str, Tensor]:
    """torch rounds each pinned allocation up to a power of two, so the buffers share blocks of such sizes."""
    sizes = [_size_of(tensor) for tensor in tensors.values()]
    block_sizes, places = _pack([size + -size % _ALIGNMENT for size in sizes])
    blocks = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin_memory) for size in block_sizes]
    return {
        name: blocks[block][start : start + size].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), size, (block, start) in zip(tensors.items(), sizes, places, strict=True)
    }


def _pack(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """First fit, largest first. Returns the sizes of the blocks, and each item's block and offset."""
    blocks: list[int] = []
    used: list[int] = []
    places, remaining = [(0, 0)] * len(sizes), sum(sizes)
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        size = sizes[item]
        block = next((block for block, total in enumerate(blocks) if used[block] + size <= total), len(blocks))
        if block == len(blocks):  # the largest block that the rest can fill, if that holds this item
            blocks.append(1 << max(remaining.bit_length() - 1, (size - 1).bit_length()))
            used.append(0)
        places[item] = block, used[block]
        used[block] += size
        remaining -= size
    return blocks, places


def _pageable(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    # NumPy asks for huge pages, which spares a run's first save most of its page faults.
    return torch.from_numpy(np.empty(_size_of(tensor), np.uint8)).view(tensor.dtype).view(tensor.shape)


def _size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
