"""Takes batches to the device. On CUDA the copy runs beside the kernels that are still queued from the last step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from drawbar.base.tree import map_leaves, to_device


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Any) -> Any:
        if self._stream is None:
            return to_device(batch, self._device)
        computing = torch.cuda.current_stream(self._device)

        def move(leaf: Any) -> Any:
            if type(leaf) is not Tensor or not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested:
                return to_device(leaf, self._device)
            # Workers' batches arrive pinned. From other memory, the copy would make the host wait.
            pinned = leaf if leaf.is_pinned() else torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            with torch.cuda.stream(self._stream):
                moved = pinned.to(self._device, non_blocking=True)
            moved.record_stream(computing)  # or its memory could go to the next copy while kernels still read it
            return moved

        batch = map_leaves(move, batch)
        computing.wait_stream(self._stream)
        return batch
