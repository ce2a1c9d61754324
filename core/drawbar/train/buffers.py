"""Keeps the buffers of the model and the loss as they were, for skipped steps, dummy batches and evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from drawbar.base.naming import model_state

_Slot = tuple[nn.Module, str]


class Buffers:
    """The buffers that a checkpoint would hold."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        saved = {id(value) for root in roots for value in model_state(root).values()}
        self._groups: dict[object, list[_Slot]] = {}
        for module in dict.fromkeys(module for root in roots for module in root.modules()):
            for name, buffer in module.named_buffers(recurse=False):
                if id(buffer) in saved and buffer.layout == torch.strided:
                    self._groups.setdefault((buffer.dtype, buffer.device), []).append((module, name))

    def backup(self) -> list[Backup]:
        return [Backup(slots) for slots in self._groups.values()]

    def tensors(self) -> list[Tensor]:
        return [getattr(module, name) for slots in self._groups.values() for module, name in slots]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        backups = self.backup()
        try:
            yield
        finally:
            for backup in backups:
                backup.restore()


class Backup:
    """Buffers of one type in one flat tensor, so that the number of kernels does not grow with theirs."""

    def __init__(self, slots: list[_Slot]) -> None:
        self._slots = slots
        self._shapes = [buffer.shape for buffer in self._buffers()]
        self._values = self._flat()

    def became_nonfinite(self) -> Tensor | bool:
        """Whether a value that was finite no longer is. A constant mask may hold infinities."""
        if not self._values.is_floating_point():
            return False
        now = self._flat()
        return (
            (self._values.isfinite() > now.isfinite()).any() if now.shape == self._values.shape else now.isnan().any()
        )

    @torch.no_grad()
    def restore(self, only_if: Tensor | None = None) -> None:
        buffers = self._buffers()
        if [buffer.shape for buffer in buffers] == self._shapes:
            values = self._values if only_if is None else torch.where(only_if, self._values, self._flat())
            if all(buffer.is_contiguous() for buffer in buffers):  # one kernel on a GPU
                flat = [buffer.view(-1) for buffer in buffers]
                torch.split_with_sizes_copy(values, [len(each) for each in flat], out=flat)
            else:
                for buffer, value in zip(buffers, self._unflatten(values), strict=True):
                    buffer.copy_(value)
        elif only_if is None or only_if:
            for (module, name), value in zip(self._slots, self._unflatten(self._values), strict=True):
                setattr(module, name, value.clone())

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]  # a module may have assigned a new tensor

    def _flat(self) -> Tensor:
        return torch.cat([buffer.detach().reshape(-1) for buffer in self._buffers()])

    def _unflatten(self, values: Tensor) -> list[Tensor]:
        parts = values.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
