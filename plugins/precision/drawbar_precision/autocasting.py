"""The 16-bit formats."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import torch
from attrs.validators import ge, le
from torch import nn

import drawbar
from drawbar_precision.master_weights import upcast
from drawbar_precision.scaler import HIGHEST_SCALE, LOWEST_SCALE, Scaler

_SCALE = "train/loss_scale"
_log = logging.getLogger("drawbar.precision")


@attrs.define(eq=False)
class BF16:
    """Autocast to bfloat16. It has the range of float32, and so needs no loss scale."""

    def active(self, device: torch.device) -> AbstractContextManager[None]:
        if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise drawbar.ConfigError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use fp16.", "precision")
        return nullcontext()

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16)

    @drawbar.hookimpl(trylast=True)  # after the hooks that freeze parameters or add adapters
    def on_model_built(self, model: nn.Module) -> None:
        upcast(model)


@attrs.define(kw_only=True, eq=False)
class FP16:
    """Autocast to float16, with the mean loss scaled so that small gradients survive.

    The scale starts at `initial_scale`, halves when a gradient overflows, and doubles after `growth_interval` steps
    in which none did.
    """

    initial_scale: float = attrs.field(default=2.0**16, validator=[ge(LOWEST_SCALE), le(HIGHEST_SCALE)])
    growth_interval: int = attrs.field(default=2000, validator=ge(1))

    _scaler: Scaler = attrs.field(init=False, repr=False)
    _warned: bool = attrs.field(init=False, default=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self.active(torch.device("cpu"))

    def active(self, device: torch.device) -> AbstractContextManager[Scaler]:
        self._scaler = Scaler(self.initial_scale, self.growth_interval, device)
        return nullcontext(self._scaler)

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.float16)

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scaler.load_state_dict(state)

    @drawbar.hookimpl(trylast=True)  # after the hooks that freeze parameters or add adapters
    def on_model_built(self, model: nn.Module) -> None:
        upcast(model)

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        if run.rank == 0:
            run.record(_SCALE, self._scaler.mean_scale)

    @drawbar.hookimpl
    def on_metrics(self, metrics: Mapping[str, float]) -> None:
        if not self._warned and metrics.get(_SCALE, 1.0) < min(self.initial_scale, 1.0):
            self._warned = True
            _log.warning(
                "Gradients kept overflowing float16, and %s fell below 1, where small ones are lost. "
                "Look for a loss that is very large or a gradient that is NaN, or use bf16.",
                _SCALE,
            )
