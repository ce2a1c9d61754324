"""A dynamic loss scale for summed losses. It is all tensor arithmetic, so that the host never waits for the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import drawbar

LOWEST_SCALE, HIGHEST_SCALE = 2.0**-16, 2.0**40
_STATE_FORMAT = 1


class Scaler:
    """`torch.amp.GradScaler` unscales and steps the optimizer itself, and knows nothing of a loss's weight."""

    def __init__(self, initial_scale: float, growth_interval: int, device: torch.device) -> None:
        self._growth_interval = growth_interval
        self.mean_scale = torch.full((), initial_scale, dtype=torch.float32, device=device)
        self._weight = torch.zeros_like(self.mean_scale)
        """The first weight above 0, rounded to a power of two so that scaling loses no bits. Until then, 0."""
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def scale(self) -> Tensor:
        return torch.where(self._weight > 0, self.mean_scale / self._weight, self.mean_scale.clamp(max=1.0))

    def update(self, overflowed: Tensor, weight: Tensor) -> Tensor:
        used = self.scale()
        is_first = (self._weight == 0) & (weight > 0) & weight.isfinite()
        self._weight = torch.where(is_first, weight.float().log2().round().exp2(), self._weight)
        # The first step may have overflowed at far less than the initial scale.
        failed_at = torch.where(is_first, torch.minimum(used * self._weight, self.mean_scale), self.mean_scale)
        calibrating = overflowed & (self.mean_scale > LOWEST_SCALE)

        self._good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = self._good_steps >= self._growth_interval
        self._good_steps = torch.where(grows, 0, self._good_steps)
        wanted = torch.where(overflowed, failed_at / 2, torch.where(grows, self.mean_scale * 2, self.mean_scale))
        self.mean_scale = wanted.clamp(LOWEST_SCALE, HIGHEST_SCALE)
        return calibrating

    def state_dict(self) -> dict[str, Any]:
        return {"format": _STATE_FORMAT} | {name: tensor.item() for name, tensor in self._tensors().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] != _STATE_FORMAT:
            raise drawbar.CheckpointError(f"the loss scale has format {state['format']}. Upgrade drawbar-precision.")
        for name, tensor in self._tensors().items():
            tensor.fill_(state[name])

    def _tensors(self) -> dict[str, Tensor]:
        return {"scale": self.mean_scale, "weight": self._weight, "good_steps": self._good_steps}
