"""TensorFloat-32."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

import drawbar
from drawbar_precision.master_weights import upcast

_log = logging.getLogger("drawbar.precision")


class TF32:
    """Float32, with TensorFloat-32 in CUDA's matrix products. Convolutions have it by torch's default."""

    @contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            _log.info("precision: tf32 is for CUDA. On %s this run computes in float32.", device.type)
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        if before == "tf32":
            yield
            return
        # Torch has an old and a new switch, and its compiler raises if they disagree. Setting the old one sets both.
        matmul.allow_tf32 = True
        try:
            yield
        finally:
            matmul.allow_tf32 = False
            matmul.fp32_precision = before

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return nullcontext()

    @drawbar.hookimpl(trylast=True)  # after the hooks that add adapters
    def on_model_built(self, model: nn.Module) -> None:
        upcast(model, include_frozen=True)
