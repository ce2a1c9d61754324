"""Squared errors."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_losses.base import OutputLoss, any_in_sample
from drawbar_losses.tensors import broadcast_mask, pick_tensor, predictions_in, require, shaped_like, widened


@attrs.frozen(kw_only=True)
class MSE(OutputLoss):
    """The mean squared error over all target values. Fields are named by key or position."""

    targets: drawbar.Field | None = None
    """A field of the batch. By default `targets`, or position 1 of a tuple."""
    predictions: drawbar.Field | None = None
    """A field of the model's output. By default all of it, or its `logits`."""

    def weight_of(self, batch: Any) -> int:
        return pick_tensor(batch, self.targets, "targets").numel()

    def score(self, output: Any, batch: Any, context: drawbar.LossContext | None) -> drawbar.LossResult:
        targets = pick_tensor(batch, self.targets, "targets")
        predictions = shaped_like(predictions_in(output, self.predictions), targets)
        return drawbar.LossResult(
            total=_squared(_errors(predictions, targets)).sum(),
            weight=targets.numel(),
            outputs={"predictions": predictions, "targets": targets},
        )


@attrs.frozen(kw_only=True)
class MaskedMSE(OutputLoss):
    """The mean squared error over the values that `mask` marks or weights. NaN under the mask does no harm."""

    targets: drawbar.Field | None = None
    """A field of the batch. By default `targets`, or position 1 of a tuple."""
    predictions: drawbar.Field | None = None
    """A field of the model's output. By default all of it, or its `logits`."""
    mask: drawbar.Field | None = None
    """A field of booleans or weights. By default `mask`, or position 2 of a tuple."""

    def weight_of(self, batch: Any) -> Tensor:
        return widened(self._mask(batch)).sum()

    def used_samples(self, batch: Any) -> Tensor:
        return any_in_sample(self._mask(batch) != 0)

    def score(self, output: Any, batch: Any, context: drawbar.LossContext | None) -> drawbar.LossResult:
        targets, mask = pick_tensor(batch, self.targets, "targets"), self._mask(batch)
        if mask.dtype != torch.bool:
            require(mask >= 0, "masked_mse: the mask holds a negative weight or NaN")
        predictions = shaped_like(predictions_in(output, self.predictions), targets)
        squares = _squared(torch.where(mask != 0, _errors(predictions, targets), 0.0))
        return drawbar.LossResult(
            total=(squares * mask.to(squares.dtype)).sum(),
            weight=widened(mask).sum(),
            outputs={"predictions": predictions, "targets": targets, "mask": mask},
        )

    def _mask(self, batch: Any) -> Tensor:
        return broadcast_mask(pick_tensor(batch, self.mask, "mask"), pick_tensor(batch, self.targets, "targets"))


def _errors(predictions: Tensor, targets: Tensor) -> Tensor:
    """In the precision of the predictions. Complex targets keep their imaginary part."""
    return predictions - targets.to(predictions.dtype.to_complex() if targets.is_complex() else predictions.dtype)


def _squared(errors: Tensor) -> Tensor:
    return errors.real.square() + errors.imag.square() if errors.is_complex() else errors.square()
