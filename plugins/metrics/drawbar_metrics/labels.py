"""A batch's labels with their scores, and what follows from each pair."""

from __future__ import annotations

import math
from typing import Literal, Self

import attrs
import torch
from torch import Tensor

import drawbar

Scale = Literal["logits", "probabilities", "predictions"]

MAX_CLASSES = 1000

_UNSATURATED = -690.0, 12.0
"""The log-odds between which float64 probabilities leave room to distinguish all float32 logits beyond them."""

MIN_PROBABILITY = 1e-7
"""Keeps the cross-entropy of a probability of exactly 0 or 1 finite. Logits need no such floor."""


@attrs.frozen(kw_only=True)
class Labels:
    """`targets`, `weights` and `strata` have one shape. `scores` has it too, or a further dimension of classes."""

    scores: Tensor
    scale: Scale
    targets: Tensor
    """0 where the weight is 0."""
    weights: Tensor
    """0 for a label that does not count."""
    strata: Tensor
    """Positions in `stratum_names`."""
    stratum_names: list[str]
    names: list[str] | None
    """Of the classes if there are any, and otherwise of the tasks in the last dimension."""

    @property
    def has_classes(self) -> bool:
        return self.scores.dim() > self.targets.dim()

    @property
    def tasks(self) -> list[str]:
        """Labels that are not split into tasks are one task without a name."""
        return [""] if self.names is None or self.has_classes else self.names

    def checked(self) -> Self:
        """Refuse what is not the output of a classifier."""
        if self.scale == "predictions":
            raise drawbar.ConfigError(
                "it is not known whether the predictions are logits or probabilities. Name their field as the option "
                "`logits` or `probabilities`, or have the loss output them under one of those names."
            )
        counted = self.weights != 0
        most = self.scores.shape[-1] - 1 if self.has_classes else 1
        wrong = (self.targets < 0) | (self.targets > most)
        if self.has_classes and self.targets.is_floating_point():
            wrong |= self.targets.frac() != 0
        if wrong.any():
            kind = "a class number from 0" if self.has_classes else "in the range 0"
            raise drawbar.DataError(
                f"the label {self.targets[wrong][0].item():g} is not {kind} to {most}. A `mask` leaves labels out."
            )
        if self.scale == "probabilities":
            wrong = ((self.scores < 0) | (self.scores > 1)) & (counted.unsqueeze(-1) if self.has_classes else counted)
            if wrong.any():
                raise drawbar.DataError(f"{self.scores[wrong][0].item():g} is no probability. Are these `logits`?")
        return self

    def probabilities(self) -> Tensor:
        scores = widened(self.scores)
        if self.scale != "logits":
            return scores
        return scores.softmax(-1) if self.has_classes else scores.sigmoid()

    def log_odds(self) -> Tensor:
        """Of each label, or of each class against the rest. They stay distinct where probabilities round to 0 or 1."""
        scores = widened(self.scores)
        if self.scale != "logits":
            return scores.logit()
        if not self.has_classes:
            return scores
        logs, top = scores.log_softmax(-1), scores.argmax(-1, keepdim=True)
        # Only the top class can have a probability near 1. Its complement is the sum of the others'.
        others = logs.scatter(-1, top, -math.inf).logsumexp(-1, keepdim=True)
        return logs - (-logs.exp()).log1p().scatter(-1, top, others)

    def ordered_probabilities(self) -> Tensor:
        """For a library that ranks probabilities: where they would saturate, they approach 0 and 1 more slowly."""
        if self.scale != "logits":
            return self.probabilities()
        odds = self.log_odds()
        inner = odds.clamp(*_UNSATURATED)
        slowing = 1 + (odds - inner).abs().log1p()
        return torch.where(odds > inner, 1 - (-inner).sigmoid() / slowing, inner.sigmoid() / slowing)

    def cross_entropy(self) -> Tensor:
        if self.has_classes:
            # Only the chosen scores are widened: a language model's logits are large enough as they are.
            chosen = widened(self.score_of_target().squeeze(-1))
            if self.scale == "logits":
                return widened(self.scores.logsumexp(-1)) - chosen
            return -chosen.clamp(min=MIN_PROBABILITY).log()
        scores, targets = widened(self.scores), widened(self.targets)
        if self.scale == "probabilities":
            scores = scores.logit(MIN_PROBABILITY)
        if_positive, if_negative = (-torch.nn.functional.logsigmoid(sign * scores) for sign in (1, -1))
        return targets * if_positive.where(targets != 0, 0.0) + (1 - targets) * if_negative.where(targets != 1, 0.0)

    def score_of_target(self) -> Tensor:
        return self.scores.gather(-1, self.targets.long().unsqueeze(-1))

    def above(self, threshold: float) -> Tensor:
        """1 where the probability exceeds `threshold`, else 0."""
        return self.unless_nan(self.probabilities() > threshold)

    def unless_nan(self, decisions: Tensor) -> Tensor:
        """A comparison with NaN is false, which would hide a diverged model."""
        broken = self.scores.amax(-1).isnan() if self.has_classes else self.scores.isnan()
        return widened(decisions).masked_fill(broken, math.nan)

    def one_against_rest(self, decided: bool = False) -> Labels:
        """Each class as a binary task. If `decided`, the most likely class has the probability 1."""
        if not self.has_classes:
            return self
        if self.scores.shape[-1] > MAX_CLASSES:
            raise drawbar.ConfigError(
                f"takes each class as a task, and {self.scores.shape[-1]:,} are more than {MAX_CLASSES:,}. "
                "Use accuracy, perplexity, or a Multiclass metric of torchmetrics."
            )
        classes = torch.arange(self.scores.shape[-1], device=self.scores.device)
        scale: Scale = "probabilities" if decided else self.scale
        if decided:
            scores = widened(self.scores.argmax(-1, keepdim=True) == classes)
            scores = scores.masked_fill(self.scores.isnan().any(-1, keepdim=True), math.nan)
        else:
            scores = self.log_odds() if scale == "logits" else self.probabilities()
        return attrs.evolve(
            self,
            scores=scores,
            scale=scale,
            targets=(self.targets.unsqueeze(-1) == classes).long(),
            weights=self.weights.unsqueeze(-1).expand_as(scores),
            strata=self.strata.unsqueeze(-1).expand_as(scores),
            names=self.names or [str(number) for number in range(len(classes))],
        )


def widened(values: Tensor) -> Tensor:
    return values.to(torch.float32 if values.is_mps else torch.float64)
