"""Metrics that need all the scores: a table of each distinct score, with the weights of its positives and negatives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from drawbar_metrics.labels import MIN_PROBABILITY, Labels
from drawbar_metrics.summarized import Summarized, ratio
from drawbar_metrics.sums import relative_cross_entropy


@attrs.define(kw_only=True, eq=False)
class Curve(Summarized):
    resolution: float | None = attrs.field(
        default=None, validator=attrs.validators.optional([attrs.validators.gt(0), attrs.validators.le(1)])
    )
    """Round logits to multiples of this, to bound memory. By default the metric is exact."""

    def value(self, scores: Tensor, positives: Tensor, negatives: Tensor) -> float:
        """From distinct scores, the highest first."""
        raise NotImplementedError

    def scores(self, labels: Labels) -> Tensor:
        """Logits are ranked as they are: a sigmoid would make ties of the large ones."""
        return labels.scores if self.resolution is None else self._log_odds(labels)

    def _log_odds(self, labels: Labels) -> Tensor:
        logits = labels.log_odds()
        return logits if self.resolution is None else (logits / self.resolution).round() * self.resolution

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        return [self.scores(labels), labels.targets]

    def summarize(self, columns: Tensor, weights: Tensor) -> Tensor:
        scores, targets = columns.unbind(1)
        return self.merge([torch.stack([scores, weights * targets, weights * (1 - targets)], 1)])

    def merge(self, summaries: Sequence[Tensor]) -> Tensor:
        table = torch.cat(list(summaries))
        scores, order = table[:, 0].sort(descending=True)
        scores, places = scores.unique_consecutive(return_inverse=True)
        merged = torch.zeros(len(scores), 3, dtype=torch.float64)
        merged[:, 0] = scores
        for column in (1, 2):
            merged[:, column].index_add_(0, places, table[:, column][order].double())
        return _narrowed(merged)

    def finish(self, summary: Tensor) -> float:
        scores, positives, negatives = summary.double().unbind(1)
        if scores.isnan().any() or not positives.any() or not negatives.any():
            return math.nan
        return self.value(scores, positives, negatives)


@attrs.define(kw_only=True, eq=False)
class AUROC(Curve):
    """The area under the ROC curve: how often a positive scores above a negative, by weight. Ties count half."""

    def value(self, scores: Tensor, positives: Tensor, negatives: Tensor) -> float:
        ahead = positives.cumsum(0) - positives / 2
        return ratio((negatives * ahead).sum(), positives.sum() * negatives.sum())


@attrs.define(kw_only=True, eq=False)
class PRAUC(Curve):
    """The area under the precision-recall curve, in steps and not interpolated: the average precision."""

    def value(self, scores: Tensor, positives: Tensor, negatives: Tensor) -> float:
        precisions = positives.cumsum(0) / (positives + negatives).cumsum(0)
        return ratio((positives * precisions).sum(), positives.sum())


@attrs.define(kw_only=True, eq=False)
class NormalizedRCE(Curve):
    """RCE of the probabilities once they are rescaled so that their mean is the label mean."""

    def scores(self, labels: Labels) -> Tensor:
        return self._log_odds(labels)

    def value(self, scores: Tensor, positives: Tensor, negatives: Tensor) -> float:
        probabilities = scores.sigmoid()
        probabilities *= ratio(positives.sum(), (probabilities * (positives + negatives)).sum())
        probabilities.clamp_(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        cross_entropy = -(positives * probabilities.log() + negatives * (-probabilities).log1p()).sum()
        return relative_cross_entropy(cross_entropy, torch.stack([positives.sum(), negatives.sum()]))


def _narrowed(table: Tensor) -> Tensor:
    """In half the memory if that loses nothing, as with float32 scores and whole weights."""
    narrow = table.float()
    return narrow if torch.equal(narrow.double(), table) else table
