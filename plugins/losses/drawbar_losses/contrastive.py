"""InfoNCE."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

import drawbar
from drawbar_losses.base import OutputLoss, run_model
from drawbar_losses.tensors import count_samples, pick_tensor, predictions_in


@attrs.frozen(kw_only=True)
class Contrastive(OutputLoss):
    """InfoNCE: each query must pick its own key among those of the whole step, on all ranks. Logs accuracy."""

    couples_samples: ClassVar[bool] = True

    queries: drawbar.Field = 0
    """A field of the model's output, of shape [samples, features]."""
    keys: drawbar.Field = 1
    """A field of the model's output, of the same shape."""
    views: tuple[drawbar.Field, drawbar.Field] | None = None
    """In place of `inputs`: two fields of the batch, which the model turns into queries and keys."""
    temperature: float = attrs.field(default=0.07, validator=attrs.validators.gt(0))
    """Divides the similarities."""
    logit_scale: drawbar.Field | None = None
    """In place of `temperature`: a field of the model's output that multiplies them, and so can be learnt."""
    normalize: bool = True
    """Cosine similarity. False for dot products."""
    symmetric: bool = True
    """Also let each key pick its query, and take the mean of both."""

    def __attrs_post_init__(self) -> None:
        if self.views is not None and self.inputs is not None:
            raise drawbar.ConfigError("cannot be combined with `inputs`: the model is called on each view", "views")

    def __call__(self, model: nn.Module, batch: Any, context: drawbar.LossContext | None = None) -> drawbar.LossResult:
        if self.views is None:
            return super().__call__(model, batch, context)
        return self.score([run_model(model, batch, view, option="views") for view in self.views], batch, context)

    def weight_of(self, batch: Any) -> int:
        return count_samples(batch)

    def score(self, output: Any, batch: Any, context: drawbar.LossContext | None) -> drawbar.LossResult:
        own = self._pairs(output, count_samples(batch))
        everyone = own if context is None else context.all_gather(own)
        scale: Tensor | float = 1 / self.temperature
        if self.logit_scale is not None:
            scale = pick_tensor(output, self.logit_scale, "logit_scale", "the model's output")
            if scale.numel() != 1:
                raise drawbar.ConfigError(f"must be one number, not of shape {list(scale.shape)}", "loss.logit_scale")
            scale = scale.reshape(())
        # Autocast would round the similarities, and a low temperature magnifies that.
        with torch.autocast(own.device.type, enabled=False):
            sides = [own[:, side] @ everyone[:, 1 - side].T * scale for side in range(1 + self.symmetric)]
        logits = torch.cat(sides)
        partners = torch.arange(len(own), device=own.device).repeat(len(sides))  # this rank's rows come first
        return drawbar.LossResult(
            total=nn.functional.cross_entropy(logits, partners, reduction="sum") / len(sides),
            weight=len(own),
            metrics={"accuracy": _hits(logits.detach(), partners) / len(sides)},
            outputs={"queries": own[:, 0], "keys": own[:, 1]},
        )

    def _pairs(self, output: Any, samples: int) -> Tensor:
        """Of shape [samples, 2, features], so that one collective carries both."""
        if isinstance(output, Tensor):
            raise drawbar.ConfigError(
                "the model returns one tensor. Return queries and keys, or name two fields of the batch as `views`.",
                "loss",
            )
        queries, keys = predictions_in(output, self.queries, "queries"), predictions_in(output, self.keys, "keys")
        if queries.shape != keys.shape or queries.shape[:-1] != (samples,):
            shapes = f"{list(queries.shape)} and {list(keys.shape)}"
            raise drawbar.ConfigError(f"queries and keys must both be [{samples}, features], not {shapes}", "loss")
        pairs = torch.stack([queries, keys], 1)
        return nn.functional.normalize(pairs, dim=-1) if self.normalize else pairs


def _hits(logits: Tensor, partners: Tensor) -> Tensor:
    """A tie among n counts 1/n. `argmax` would favour the first row, and which that is depends on the rank."""
    best = logits == logits.amax(1, keepdim=True)
    return (best.gather(1, partners[:, None]).squeeze(1).to(logits.dtype) / best.sum(1).clamp(min=1)).sum()
