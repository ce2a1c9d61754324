"""Binary cross-entropy for several tasks at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import drawbar
from drawbar_losses.base import OutputLoss, any_in_sample
from drawbar_losses.tensors import (
    broadcast_mask,
    check_factors,
    pick,
    pick_tensor,
    predictions_in,
    require,
    shaped_like,
    widened,
)


class _Labels(NamedTuple):
    """Tensors with a column for each task."""

    tasks: list[str]
    values: Tensor
    known: Tensor
    weights: Tensor
    """0 where the label is missing."""


@attrs.frozen(kw_only=True)
class MultitaskBCE(OutputLoss):
    """Binary cross-entropy of logits: the weighted sum of each task's mean over its own labels. NaN is no label."""

    tasks: list[str] | None = None
    """Their names, in the order of the columns. By default the keys of the targets, else 0, 1 and so on."""
    targets: drawbar.Field | list[drawbar.Field] | None = None
    """A field, or one for each task. By default `targets`, position 1, or the fields named as the tasks."""
    predictions: drawbar.Field | None = None
    """A field of the model's output. By default all of it, or its `logits`."""
    task_weights: dict[str, float] = attrs.Factory(dict)
    """The factor on each task. 1 where it is left out."""
    pos_weight: float | dict[str, float] = 1.0
    """The factor on positive labels: one number, or one for each task."""
    sample_weights: drawbar.Field | None = None
    """A field with a weight for each sample or each label."""
    mask: drawbar.Field | None = None
    """A field that is 0 or false where a label is missing."""
    missing_label: float | None = None
    """A value besides NaN that means no label, such as -1."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.targets, list) and len(self.targets) != len(self.tasks or self.targets or [None]):
            raise drawbar.ConfigError("must list one field for each task", "targets")
        if not isinstance(self.pos_weight, dict) and not 0 <= self.pos_weight < float("inf"):
            raise drawbar.ConfigError(f"must be a finite number, 0 or more; got {self.pos_weight}", "pos_weight")
        if self.tasks is not None:
            if not self.tasks or len(set(self.tasks)) < len(self.tasks):
                raise drawbar.ConfigError("must name at least one task, and each only once", "tasks")
            self._check_factors(self.tasks, "")

    def term_weights(self, batch: Any) -> dict[str, Tensor]:
        labels = self._labels(batch)
        return dict(zip(labels.tasks, _by_task(labels.weights), strict=True))

    def used_samples(self, batch: Any) -> Tensor:
        return any_in_sample(self._labels(batch).weights != 0)

    def score(self, output: Any, batch: Any, context: drawbar.LossContext | None) -> drawbar.LossResult:
        tasks, values, known, weights = self._labels(batch)
        logits = shaped_like(self._logits(output, tasks), values)
        counted = weights != 0
        scored, labels = torch.where(counted, logits, 0.0), torch.where(counted, values.to(logits.dtype), 0.0)
        require(
            (labels >= 0) & (labels <= 1),
            "multitask_bce: a label is outside 0 to 1. If it means a missing label, set loss.missing_label to it.",
        )
        require(weights >= 0, "multitask_bce: a sample weight is negative or NaN")

        def totals(pos_weight: Tensor | None = None) -> Sequence[Tensor]:
            losses = binary_cross_entropy_with_logits(scored, labels, pos_weight=pos_weight, reduction="none")
            return _by_task(losses * weights.to(losses.dtype))

        plain, counts = totals(), _by_task(weights)
        weighted = plain if self.pos_weight == 1 else totals(logits.new_tensor(self._pos_weights(tasks)))
        terms = {
            task: (total * self.task_weights[task] if task in self.task_weights else total, count)
            for task, total, count in zip(tasks, weighted, counts, strict=True)
        }
        metrics: dict[str, tuple[Tensor, Tensor]] = {}
        if self.task_weights or self.pos_weight != 1:
            metrics = {f"bce/{task}": (plain[column].detach(), counts[column]) for column, task in enumerate(tasks)}
        outputs: dict[str, Any] = {"logits": logits, "targets": values, "mask": known, "tasks": tuple(tasks)}
        return drawbar.LossResult.from_terms(terms, metrics=metrics, outputs=outputs | {"weights": weights})

    def _labels(self, batch: Any) -> _Labels:
        tasks, values = self._targets(batch)
        if self.tasks is None:
            self._check_factors(tasks, "loss.")
        known = ~values.isnan()
        if self.missing_label is not None:
            known &= values != self.missing_label
        if self.mask is not None:
            known &= broadcast_mask(pick_tensor(batch, self.mask, "mask"), values) != 0
        if self.sample_weights is None:
            return _Labels(tasks, values, known, widened(known))
        weights = broadcast_mask(pick_tensor(batch, self.sample_weights, "sample_weights"), values, "sample_weights")
        return _Labels(tasks, values, known, torch.where(known, widened(weights), 0.0))

    def _targets(self, batch: Any) -> tuple[list[str], Tensor]:
        if isinstance(self.targets, list):
            return self.tasks or list(map(str, self.targets)), _columns(batch, self.targets)
        if self.targets is None and self.tasks and isinstance(batch, Mapping) and "targets" not in batch:
            return self.tasks, _columns(batch, self.tasks)
        if isinstance(by_task := pick(batch, self.targets, "targets"), Mapping):
            return self.tasks or list(map(str, by_task)), _columns(by_task, self.tasks or list(by_task))
        values = pick_tensor(batch, self.targets, "targets")
        values = values.unsqueeze(-1) if values.dim() == 1 else values
        if self.tasks and len(self.tasks) != values.shape[-1]:
            raise drawbar.ConfigError(
                f"names {len(self.tasks)} tasks, but the targets have the shape {list(values.shape)}, tasks last",
                "loss.tasks",
            )
        return self.tasks or [str(column) for column in range(values.shape[-1])], values

    def _logits(self, output: Any, tasks: list[str]) -> Tensor:
        if self.predictions is not None:
            output = pick(output, self.predictions, "predictions", "the model's output")
        if isinstance(output, Mapping) and isinstance(by_task := output.get("logits", output), Mapping):
            output = _columns(by_task, tasks, "predictions", "the model's output")
        return predictions_in(output, None)

    def _pos_weights(self, tasks: list[str]) -> list[float]:
        if isinstance(self.pos_weight, dict):
            return [self.pos_weight.get(task, 1.0) for task in tasks]
        return [self.pos_weight] * len(tasks)

    def _check_factors(self, tasks: list[str], path: str) -> None:
        check_factors(self.task_weights, tasks, "task", f"{path}task_weights")
        if isinstance(self.pos_weight, dict):
            check_factors(self.pos_weight, tasks, "task", f"{path}pos_weight")


def _columns(tree: Any, fields: Sequence[drawbar.Field], option: str = "targets", where: str = "the batch") -> Tensor:
    """One tensor for each task, side by side."""
    columns = [pick_tensor(tree, field, option, where) for field in fields]
    columns = [column.squeeze(-1) if column.dim() > 1 else column for column in columns]
    if len({column.shape for column in columns}) > 1:
        shapes = ", ".join(f"'{field}' has {list(each.shape)}" for field, each in zip(fields, columns, strict=True))
        raise drawbar.ConfigError(f"the tasks must have one shape, but {shapes}", f"loss.{option}")
    return torch.stack(columns, -1)


def _by_task(values: Tensor) -> Sequence[Tensor]:
    return values.flatten(0, -2).sum(0).unbind()
