"""Metrics that follow from a few weighted sums. Their memory does not grow with the validation set."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_metrics.labels import Labels
from drawbar_metrics.summarized import Summarized, ratio


@attrs.define(kw_only=True, eq=False)
class Sums(Summarized):
    """The summary is the weighted sum of each column, and then of the weights. By default, first over second.

    Each sum is kept as several floats that add up to it exactly, so the order of the labels changes no bit.
    """

    def summarize(self, columns: Tensor, weights: Tensor) -> Tensor:
        return _exact_sums([*(weights * columns.T), weights])

    def merge(self, summaries: Sequence[Tensor]) -> Tensor:
        return _exact_sums(torch.cat(list(summaries)).T)

    def results(self, states: Sequence[Tensor]) -> dict[str, float]:
        return {"": self.finish(self.shared(states)[0]) if states else math.nan}

    def finish(self, summary: Tensor) -> float:
        return ratio(summary[0], summary[1])


@attrs.define(kw_only=True, eq=False)
class Count(Sums):
    """The number of labels that count, whatever their weights. The value over tasks is their sum."""

    needs_scores: ClassVar[bool] = False

    def prepared(self, labels: Labels) -> Labels:
        return attrs.evolve(labels, weights=labels.weights != 0)

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.weights]

    def results(self, states: Sequence[Tensor]) -> dict[str, float]:
        return {"": float(sum(state[0, 0] for state in states))}

    def over_tasks(self, values: Sequence[float]) -> float:
        return sum(values)


@attrs.define(kw_only=True, eq=False)
class LabelRate(Sums):
    """The mean label: the share of positives."""

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.targets]


@attrs.define(kw_only=True, eq=False)
class PredictedRate(Sums):
    """The mean predicted probability."""

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.probabilities()]


@attrs.define(kw_only=True, eq=False)
class Calibration(Sums):
    """The predicted rate over the label rate. 1 is calibrated."""

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.probabilities(), labels.targets]


@attrs.define(kw_only=True, eq=False)
class CalibrationError(Sums):
    """The expected calibration error, over `bins` equal ranges of probability. With classes, of the most likely."""

    bins: int = attrs.field(default=15, validator=[attrs.validators.ge(1), attrs.validators.le(10_000)])

    def prepared(self, labels: Labels) -> Labels:
        return labels.checked()

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        if not labels.has_classes:
            return [labels.probabilities(), labels.targets]
        return [labels.probabilities().amax(-1), labels.scores.argmax(-1) == labels.targets]

    def summarize(self, columns: Tensor, weights: Tensor) -> Tensor:
        probabilities, targets = columns.unbind(1)
        places = (probabilities.nan_to_num() * self.bins).long().clamp(max=self.bins - 1)
        gaps = (weights * (probabilities - targets))[places.argsort()]
        return _exact_sums([*gaps.split(places.bincount(minlength=self.bins).tolist()), weights])

    def finish(self, summary: Tensor) -> float:
        return ratio(summary[:-1].abs().sum(), summary[-1])


@attrs.define(kw_only=True, eq=False)
class Decisions(Sums):
    threshold: float = attrs.field(default=0.5, validator=[attrs.validators.ge(0), attrs.validators.lt(1)])

    def prepared(self, labels: Labels) -> Labels:
        return labels.checked().one_against_rest(decided=True)


@attrs.define(kw_only=True, eq=False)
class Precision(Decisions):
    """The share of positives among the labels with a probability above `threshold`."""

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        chosen = labels.above(self.threshold)
        return [chosen * labels.targets, chosen]


@attrs.define(kw_only=True, eq=False)
class Recall(Decisions):
    """The share of the positives that have a probability above `threshold`."""

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.above(self.threshold) * labels.targets, labels.targets]


@attrs.define(kw_only=True, eq=False)
class Accuracy(Decisions):
    """The share of labels on the right side of `threshold`. With classes, of those among the `top_k` most likely."""

    top_k: int = attrs.field(default=1, validator=attrs.validators.ge(1))

    def prepared(self, labels: Labels) -> Labels:
        if self.top_k > 1 and not labels.has_classes:
            raise drawbar.ConfigError("needs scores with a last dimension of classes", "top_k")
        return labels.checked()

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        if not labels.has_classes:
            return [1 - (labels.above(self.threshold) - labels.targets).abs()]
        if self.top_k == 1:
            return [labels.unless_nan(labels.scores.argmax(-1) == labels.targets)]
        # As in argmax, a tie goes to the class with the lower number. `topk` promises no order.
        own, numbers = labels.score_of_target(), torch.arange(labels.scores.shape[-1], device=labels.scores.device)
        ahead = (labels.scores > own) | ((labels.scores == own) & (numbers < labels.targets.unsqueeze(-1)))
        return [labels.unless_nan(ahead.sum(-1) < self.top_k)]


@attrs.define(kw_only=True, eq=False)
class Perplexity(Sums):
    """e to the power of the mean cross-entropy, without any label smoothing."""

    def prepared(self, labels: Labels) -> Labels:
        return labels.checked()

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.cross_entropy()]

    def finish(self, summary: Tensor) -> float:
        return (summary[0] / summary[1]).exp().item()


@attrs.define(kw_only=True, eq=False)
class RCE(Sums):
    """Relative cross-entropy: 100 * (1 - cross-entropy / that of always predicting the label mean)."""

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [labels.cross_entropy(), labels.targets, 1 - labels.targets]

    def finish(self, summary: Tensor) -> float:
        return relative_cross_entropy(summary[0], summary[1:3])


def _exact_sums(columns: Iterable[Tensor]) -> Tensor:
    """[3, columns]: each rounded sum, what that leaves, and what those two leave."""

    def expansion(values: list[float]) -> list[float]:
        if not math.isfinite(rough := sum(values)):
            return [rough, 0.0, 0.0]
        for _ in range(3):
            values.append(-math.fsum(values))
        return [0.0 - each for each in values[-3:]]

    return torch.tensor([expansion(column.tolist()) for column in columns], dtype=torch.float64).T.contiguous()


def relative_cross_entropy(cross_entropy: Tensor, class_weights: Tensor) -> float:
    """From the summed cross-entropy, and the summed weights of the positives and the negatives."""
    baseline = -torch.xlogy(class_weights, class_weights / class_weights.sum()).sum()
    return 100 * (1 - ratio(cross_entropy, baseline))
