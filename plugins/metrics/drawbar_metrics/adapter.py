"""Any torchmetrics class as a Drawbar metric."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_metrics.grouped import Grouped
from drawbar_metrics.labels import Labels, widened
from drawbar_metrics.reading import find

if TYPE_CHECKING:
    from drawbar_metrics.library import Running, Template

_NEED_LABELS = ("logits", "probabilities", "predictions", "targets", "mask", "weights", "tasks", "stratum")


@attrs.define(kw_only=True, eq=False)
class TorchMetric(Grouped):
    """The torchmetrics class `metric`, built with `arguments`. Logits reach it as probabilities."""

    metric: Any
    arguments: dict[str, Any] = attrs.Factory(dict)
    predictions: drawbar.Field | None = None
    """In place of `logits` or `probabilities`: a field of values to pass on as they are."""
    flatten: bool = True
    """Pass the labels that count in one dimension, task by task. False passes whole samples."""
    inputs: dict[str, drawbar.Field] | None = None
    """For a metric that takes other things, such as text: a field for each keyword of its `update`."""
    _template: Template = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        from drawbar_metrics.library import Template  # torchmetrics takes over a second to import

        super().__attrs_post_init__()
        self._template = Template(self.metric, self.arguments)
        self._template.check_inputs(self.inputs)
        for option in _NEED_LABELS if self.inputs is not None else ():
            if getattr(self, option) is not None:
                raise drawbar.ConfigError(
                    "cannot be combined with `inputs`, whose fields are passed as they are", option
                )

    def update(self, batch: Any, result: drawbar.LossResult) -> None:
        if self.inputs is not None:
            outputs = self.outputs_of(result)
            inputs = {name: find(outputs, batch, field, f"inputs.{name}") for name, field in self.inputs.items()}
            inputs = {name: _full_precision(value) for name, value in inputs.items()}
            scores = inputs.get("preds") if self._template.classifies else None
            if isinstance(scores, Tensor) and scores.is_floating_point() and ((scores < 0) | (scores > 1)).any():
                raise drawbar.ConfigError("must be probabilities, since it is passed as it is", "inputs.preds")
            self._running("", "", result.total.device).update_with(inputs)
            return
        labels = self.read(batch, result)
        if ((labels.weights != 0) & (labels.weights != 1)).any():
            raise drawbar.ConfigError("must be false, since torchmetrics takes no sample weights", "weighted")
        scores, targets = self._arguments(labels)
        split = self._by_label if self.flatten and not self._template.takes_all_tasks else self._by_sample
        for task, stratum, own_scores, own_targets in split(labels, scores, targets):
            self._states.setdefault(task, {})  # a task without labels is undefined, not left out
            if len(own_targets):
                self._running(task, stratum, scores.device).update(own_scores, own_targets)

    def shared(self, state: Running) -> Any:
        return state.shared()

    def results(self, states: Sequence[Any]) -> dict[str, float]:
        return self._template.results(states) if states else {"": math.nan}

    def _running(self, task: str, stratum: str, device: torch.device) -> Running:
        by_stratum: dict[str, Running] = self._states.setdefault(task, {})
        if stratum not in by_stratum:
            by_stratum[stratum] = self._template.start(device)
            self.check_strata(by_stratum)
        return by_stratum[stratum]

    def _arguments(self, labels: Labels) -> tuple[Tensor, Tensor]:
        """Classification metrics take any batch with a value outside 0 to 1 for logits, so they are never sent one."""
        template, targets = self._template, labels.targets
        if template.takes_classes and labels.scale != "predictions" and not labels.has_classes:
            raise drawbar.ConfigError(  # it would cut each probability down to the class number 0
                f"{template.name} takes scores with a last dimension of classes, and these have the targets' shape. "
                "For binary labels, take its Binary or Multilabel form.",
                "metric",
            )
        if labels.scale != "predictions" or (template.classifies and labels.scores.is_floating_point()):
            labels.checked()
            if not template.ranks:
                scores = labels.probabilities()
            else:  # a rank correlation takes any numbers, and narrows them to float32
                scores = labels.ordered_probabilities() if template.classifies else widened(labels.scores)
        else:
            scores = widened(labels.scores) if labels.scores.is_floating_point() else labels.scores
        if template.classifies or (labels.has_classes and labels.scale != "predictions"):
            if not torch.equal(whole := targets.long(), targets):
                raise drawbar.DataError(f"{template.name} takes whole numbers as labels")
            return scores, whole
        are_values = targets.is_floating_point() or (scores.is_floating_point() and not labels.has_classes)
        return scores, widened(targets) if are_values else targets

    def _by_label(self, labels: Labels, scores: Tensor, targets: Tensor) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        tasks = labels.tasks
        scores = scores.reshape(-1, len(tasks), *scores.shape[targets.dim() :])
        targets, strata = targets.reshape(-1, len(tasks)), labels.strata.reshape(-1, len(tasks))
        counted = labels.weights.reshape(-1, len(tasks)) != 0
        for column, task in enumerate(tasks):
            for number, stratum in enumerate(labels.stratum_names):
                rows = counted[:, column] & (strata[:, column] == number)
                yield task, stratum, scores[rows, column], targets[rows, column]

    def _by_sample(self, labels: Labels, scores: Tensor, targets: Tensor) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        counted, strata = labels.weights.reshape(len(targets), -1) != 0, labels.strata.reshape(len(targets), -1)
        if (strata != strata[:, :1]).any():
            raise drawbar.ConfigError("must have one value a sample, since the metric takes whole samples", "stratum")
        if (counted.any(1) != counted.all(1)).any():
            if self._template.ignore_index is None:
                raise drawbar.ConfigError(
                    f"a sample lacks some of its labels. {self._template.name} takes whole samples, so it needs an "
                    "ignore_index to mark them with.",
                    "arguments",
                )
            missing = labels.weights == 0
            targets = targets.masked_fill(missing, self._template.ignore_index)
            scores = scores.masked_fill(missing.unsqueeze(-1) if labels.has_classes else missing, 0)
        if labels.has_classes and self._template.classifies:
            scores = scores.movedim(-1, 1)
        for number, stratum in enumerate(labels.stratum_names):
            rows = counted.any(1) & (strata[:, 0] == number)
            yield "", stratum, scores[rows], targets[rows]


def _full_precision(value: Any) -> Any:
    """torchmetrics would sum a batch in half precision, which rounds and overflows."""
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4 else value
