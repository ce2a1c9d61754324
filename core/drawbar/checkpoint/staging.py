"""The host buffers that a save copies the state into."""

from __future__ import annotations

import mmap
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64


def host_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An empty CPU tensor like each, pinned if that is on a GPU."""
    on_gpu = {name: tensor for name, tensor in tensors.items() if tensor.is_cuda}
    others = {name: tensor for name, tensor in tensors.items() if not tensor.is_cuda}
    return packed_buffers(on_gpu, pin_memory=True) | packed_buffers(others, pin_memory=False)


class Reserve:
    """Buffers that a thread makes ahead of the first save. Mapping new memory takes ten times as long as a copy."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._free: dict[object, list[Tensor]] = defaultdict(list)
        self._thread = threading.Thread(target=self._fill, args=[like], name="drawbar-reserve")
        self._thread.start()

    def take(self, like: Tensor) -> Tensor | None:
        self._thread.join()
        free = self._free.get((like.shape, like.dtype))
        return free.pop() if free else None

    def _fill(self, like: Sequence[Tensor]) -> None:
        with suppress(MemoryError, RuntimeError):  # the save tries again, and reports it
            if like[0].is_cuda:
                torch.cuda.set_device(like[0].device)  # pinning would otherwise take memory on the first device
            for buffer in host_buffers({str(number): each for number, each in enumerate(like)}).values():
                if not like[0].is_cuda:
                    buffer.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE] = 0
                self._free[buffer.shape, buffer.dtype].append(buffer)


def packed_buffers(tensors: Mapping[str, Tensor], pin_memory: bool) -> dict[str, Tensor]:
    """torch rounds each pinned allocation up to a power of two, so the buffers share blocks of such sizes."""
    sizes = [tensor.nbytes for tensor in tensors.values()]
    block_sizes, places = _pack([size + -size % _ALIGNMENT for size in sizes])
    blocks = [_block(size, pin_memory) for size in block_sizes]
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


def _block(size: int, pin_memory: bool) -> Tensor:
    if pin_memory:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages, which are far quicker to map
