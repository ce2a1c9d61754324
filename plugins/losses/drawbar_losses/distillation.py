"""Learning from a frozen teacher."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_losses.base import Inputs, OutputLoss, any_in_sample, run_model
from drawbar_losses.classification import one_for_each
from drawbar_losses.tensors import (
    broadcast_mask,
    classes_last,
    count_samples,
    pick_tensor,
    predictions_in,
    require,
    widened,
)


@attrs.frozen(kw_only=True)
class Distillation(OutputLoss):
    """KL(teacher || model) at `temperature`, times its square. The teacher is under `frozen`. Logs agreement."""

    teacher: str = "teacher"
    """Its name under `frozen`."""
    temperature: float = attrs.field(default=1.0, validator=attrs.validators.gt(0))
    predictions: drawbar.Field | None = None
    """A field of the model's output. By default all of it, or its `logits`."""
    teacher_inputs: Inputs = None
    """What the teacher is called with. By default as `inputs`."""
    teacher_predictions: drawbar.Field | None = None
    """A field of the teacher's output. By default as `predictions`."""
    mask: drawbar.Field | None = None
    """A field with a boolean or a weight for each position."""
    targets: drawbar.Field | None = None
    """A field of class numbers, which serves only to leave positions out."""
    ignore_index: int = -100
    """Positions where `targets` has this value do not count."""
    class_dim: int = -1
    """The dimension of the logits that holds the classes."""

    def weight_of(self, batch: Any) -> Tensor | int:
        return count_samples(batch) if (mask := self._mask(batch)) is None else mask.sum()

    def used_samples(self, batch: Any) -> Tensor | None:
        return None if (mask := self._mask(batch)) is None else any_in_sample(mask != 0)

    def score(self, output: Any, batch: Any, context: drawbar.LossContext | None) -> drawbar.LossResult:
        logits = classes_last(predictions_in(output, self.predictions), self.class_dim)
        teacher_logits = self._teacher_logits(batch, context)
        if teacher_logits.shape != logits.shape:
            shapes = f"{list(teacher_logits.shape)}, but the model's have {list(logits.shape)}"
            raise drawbar.ConfigError(f"its logits have the shape {shapes}", "loss.teacher")
        outputs = {"logits": logits, "teacher_logits": teacher_logits}
        if (mask := self._mask(batch)) is None:
            # The batch does not say how many positions a sample has, so each sample is the mean of its own.
            weights = logits.new_full(logits.shape[:-1], 1 / logits.shape[1:-1].numel())
        else:
            require(mask >= 0, "distillation: the mask holds a negative weight or NaN")
            weights = outputs["mask"] = one_for_each(logits, mask, "a mask").to(logits.dtype)
        if self.targets is not None:
            outputs["targets"] = one_for_each(logits, pick_tensor(batch, self.targets, "targets"))
        unused = (weights == 0).unsqueeze(-1)
        ours, theirs = (
            (x.masked_fill(unused, 0.0) / self.temperature).log_softmax(-1) for x in (logits, teacher_logits)
        )
        # A class that the teacher rules out adds nothing, rather than 0 times infinity.
        divergences = (theirs.exp() * (theirs - ours).masked_fill(theirs == -torch.inf, 0.0)).sum(-1)
        return drawbar.LossResult(
            total=(divergences * weights).sum() * self.temperature**2,
            weight=self.weight_of(batch),
            metrics={"agreement": ((logits.detach().argmax(-1) == teacher_logits.argmax(-1)) * weights).sum()},
            outputs=outputs,
        )

    def _teacher_logits(self, batch: Any, context: drawbar.LossContext | None) -> Tensor:
        frozen = {} if context is None else context.frozen
        if self.teacher not in frozen:
            raise drawbar.ConfigError(
                f"there is no module '{self.teacher}' under `frozen`. {drawbar.suggest(self.teacher, frozen)}",
                "loss.teacher",
            )
        inputs = self.inputs if self.teacher_inputs is None else self.teacher_inputs
        with torch.no_grad():
            output = run_model(frozen[self.teacher], batch, inputs, option="teacher_inputs")
        field = self.teacher_predictions
        if field is None and not isinstance(output, Tensor):
            field = self.predictions
        return classes_last(predictions_in(output, field, "teacher_predictions"), self.class_dim)

    def _mask(self, batch: Any) -> Tensor | None:
        mask = None if self.mask is None else widened(pick_tensor(batch, self.mask, "mask"))
        if self.targets is None:
            return mask
        counted = widened(pick_tensor(batch, self.targets, "targets").long() != self.ignore_index)
        return counted if mask is None else counted * broadcast_mask(mask, counted)
