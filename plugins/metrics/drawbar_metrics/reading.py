"""The options that all metrics share, and finding the labels that they point to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_metrics.labels import Labels, Scale, widened

_SCALES: tuple[Scale, ...] = ("logits", "probabilities", "predictions")


@attrs.define(kw_only=True, eq=False)
class Reader:
    needs_scores: ClassVar[bool] = True

    logits: drawbar.Field | None = None
    """The field with the scores, if they are logits. By default the loss's output of this name."""
    probabilities: drawbar.Field | None = None
    """The field with the scores, if they are probabilities. By default the loss's output of this name."""
    targets: drawbar.Field | None = None
    """The field with the labels. By default the loss's, else the batch's."""
    mask: drawbar.Field | None = None
    """A field of booleans or weights, on top of the loss's mask."""
    weights: drawbar.Field | None = None
    """A field with a weight for each sample or each label. By default the loss's."""
    weighted: bool = True
    """False counts every label once."""
    term: str | None = None
    """The term of a `weighted_sum` whose outputs to use. By default the only one with targets."""
    tasks: list[str] | None = None
    """Names for the tasks or classes. By default the loss's."""
    by_task: bool = True
    """False logs only the value over tasks."""
    stratum: drawbar.Field | None = None
    """A field with a number or text for each sample or each label. Each of its values gets a value."""

    def __attrs_post_init__(self) -> None:
        if len(named := self._named_scales()) > 1:
            raise drawbar.ConfigError(f"cannot be combined with `{named[0]}`", named[1])
        if self.weights is not None and not self.weighted:
            raise drawbar.ConfigError("cannot be combined with `weighted: false`", "weights")
        if self.tasks is not None and (not self.tasks or len(set(self.tasks) - {""}) < len(self.tasks)):
            raise drawbar.ConfigError("must name at least one task, and each only once", "tasks")

    def read(self, batch: Any, result: drawbar.LossResult) -> Labels:
        outputs = self.outputs_of(result)
        if self.targets is None and "targets" not in outputs and not self._named_scales() and _terms(outputs):
            raise drawbar.ConfigError(f"is required to choose among {', '.join(_terms(outputs))}", "term")
        targets = _tensor(outputs, batch, "targets" if self.targets is None else self.targets, "targets")
        # The loss's mask, weights and task names belong to the loss's targets.
        own = outputs if self.targets in (None, "targets") else {}
        scale, scores = self._scores(outputs, batch) if self.needs_scores else ("predictions", targets)
        scores, targets = _match_shapes(scores, targets.to(scores.device))
        names = self.tasks or own.get("tasks")
        if names is not None and len(names) == 1 and scores.shape == targets.shape and scores.shape[1:][-1:] != (1,):
            scores, targets = scores.unsqueeze(-1), targets.unsqueeze(-1)
        if names is not None and (scores.dim() < 2 or len(names) != scores.shape[-1]):
            raise drawbar.ConfigError(
                f"there are {len(names)} names for the last dimension of the shape {list(scores.shape)}", "tasks"
            )
        weights = self._weights(outputs, own, batch, targets)
        strata, stratum_names = self._strata(outputs, batch, targets)
        return Labels(
            scores=scores.to(torch.promote_types(scores.dtype, torch.float32)) if scale != "predictions" else scores,
            scale=scale,
            targets=(targets if targets.is_floating_point() else targets.long()).masked_fill(weights == 0, 0),
            weights=weights,
            strata=strata,
            stratum_names=stratum_names,
            names=None if names is None else [str(name) for name in names],
        )

    def _named_scales(self) -> list[Scale]:
        return [scale for scale in _SCALES if getattr(self, scale, None) is not None]

    def outputs_of(self, result: drawbar.LossResult) -> Mapping[str, Any]:
        if self.term is None:
            return result.outputs
        if self.term not in (terms := _terms(result.outputs)):
            raise drawbar.ConfigError(
                f"the loss has no outputs for a term '{self.term}'. {drawbar.suggest(self.term, terms)}", "term"
            )
        prefix = f"{self.term}/"
        return {key.removeprefix(prefix): value for key, value in result.outputs.items() if key.startswith(prefix)}

    def _scores(self, outputs: Mapping[str, Any], batch: Any) -> tuple[Scale, Tensor]:
        """The name says what the scores are. Their values never do: logits may all be between 0 and 1."""
        for scale in self._named_scales():
            return scale, _tensor(outputs, batch, getattr(self, scale), scale)
        if "logits" in outputs and "probabilities" in outputs:
            raise drawbar.ConfigError(
                "the loss outputs both. Choose with `logits: logits` or `probabilities: probabilities`.", "logits"
            )
        for scale in _SCALES:
            if scale in outputs:
                return scale, _tensor(outputs, batch, scale, scale)
        raise drawbar.ConfigError(
            f"the loss's outputs ({', '.join(outputs) or 'none'}) hold no `logits` or `probabilities`. Return "
            'LossResult(..., outputs={"logits": ..., "targets": ...}), or name the field in an option of that name.'
        )

    def _weights(self, outputs: Mapping[str, Any], own: Mapping[str, Any], batch: Any, targets: Tensor) -> Tensor:
        fields: list[tuple[drawbar.Field, str]] = [("mask", "mask")] if "mask" in own else []
        if self.mask is not None and not (self.mask == "mask" and "mask" in own):
            fields.append((self.mask, "mask"))
        if self.weights is not None or (self.weighted and "weights" in own):
            fields.append(("weights" if self.weights is None else self.weights, "weights"))
        weights = widened(~targets.isnan())
        for field, option in fields:
            factor = _broadcast(_tensor(outputs, batch, field, option), targets, option)
            weights = torch.where(weights != 0, weights * widened(factor), 0.0)
        if not (weights >= 0).all() or weights.isinf().any():
            raise drawbar.DataError("a weight or mask is negative or not finite")
        return weights if self.weighted else widened(weights != 0)

    def _strata(self, outputs: Mapping[str, Any], batch: Any, targets: Tensor) -> tuple[Tensor, list[str]]:
        if self.stratum is None:
            return targets.new_zeros((), dtype=torch.long).expand_as(targets), [""]
        values = find(outputs, batch, self.stratum, "stratum")
        shape = tuple(getattr(values, "shape", ()))
        values = values.reshape(-1).tolist() if shape else values
        if not isinstance(values, list | tuple) or not all(isinstance(v, str | int | float | None) for v in values):
            raise drawbar.ConfigError("must hold a number or a text for each sample", "stratum")
        places: dict[str, int] = {}
        known = {value: places.setdefault(_stratum_name(value), len(places)) for value in dict.fromkeys(values)}
        strata = torch.tensor([known[value] for value in values]).reshape(shape or (-1,))
        return _broadcast(strata, targets, "stratum"), list(places)


def _terms(outputs: Mapping[str, Any]) -> list[str]:
    """A weighted sum outputs each term's outputs as TERM/NAME."""
    return sorted({key.rpartition("/")[0] for key in outputs} - {""})


def _stratum_name(value: str | float | None) -> str:
    """The same name whichever type a batch happens to give the column."""
    if value is None or value != value:
        return "null"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.7g}"
    return str(int(value)) if isinstance(value, bool) else str(value)


def find(outputs: Mapping[str, Any], batch: Any, field: drawbar.Field, option: str) -> Any:
    """A name is looked for in the loss's outputs and then in the batch; a position only in the batch."""
    if field in outputs or str(field).partition(".")[0] in outputs:
        return drawbar.get_field(outputs, field)
    if field == "targets" and isinstance(batch, Sequence) and "targets" not in getattr(batch, "_fields", ()):
        field = 1
    try:
        return drawbar.get_field(batch, field)
    except drawbar.DataError as error:
        raise drawbar.ConfigError(
            f"in the batch, {error} Nor is it among the loss's outputs ({', '.join(outputs) or 'none'}).", option
        ) from None


def _tensor(outputs: Mapping[str, Any], batch: Any, field: drawbar.Field, option: str) -> Tensor:
    value = find(outputs, batch, field, option)
    if not isinstance(value, Tensor) or value.dim() == 0:
        found = "one number" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise drawbar.ConfigError(f"the field holds {found}, not a tensor with a row for each sample", option)
    if value.is_complex():
        raise drawbar.ConfigError("the field is complex. Output its real view, as torch.view_as_real gives.", option)
    return value.detach()


def _match_shapes(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A last dimension of 1 on either side means nothing. A longer one on the scores' side holds classes."""
    if scores.shape in (targets.shape, (*targets.shape, 1)) or (*scores.shape, 1) == targets.shape:
        return scores.reshape(targets.shape), targets
    if scores.dim() > 1 and targets.shape in (scores.shape[:-1], (*scores.shape[:-1], 1)):
        return scores, targets.reshape(scores.shape[:-1])
    raise drawbar.ConfigError(
        f"the shape {list(targets.shape)} does not fit scores of shape {list(scores.shape)}. The two must be the "
        "same, but for a last dimension of classes in the scores.",
        "targets",
    )


def _broadcast(values: Tensor, targets: Tensor, option: str) -> Tensor:
    """A value for each sample covers all its labels, which is not how torch would broadcast it."""
    padded = values.squeeze(-1) if values.dim() > targets.dim() else values
    padded = padded[(..., *[None] * (targets.dim() - padded.dim()))]
    fits = padded.dim() == targets.dim() and len(padded) == len(targets)
    if not fits or any(own not in (1, size) for own, size in zip(padded.shape, targets.shape, strict=True)):
        raise drawbar.ConfigError(
            f"its shape {list(values.shape)} does not fit the targets' {list(targets.shape)}", option
        )
    return padded.to(targets.device).expand_as(targets)
