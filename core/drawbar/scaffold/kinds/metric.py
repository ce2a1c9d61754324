"""A metric for Drawbar: a value over a whole validation set. `drawbar.Metric` describes each method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import drawbar


@dataclass
class PluginClass:
    """The mean probability that the model gives to its most likely class."""

    logits: str = "logits"
    """Which of the loss's outputs holds the logits, with the classes last."""

    def reset(self) -> None:
        self._total, self._count = 0.0, 0

    def update(self, batch: Any, result: drawbar.LossResult) -> None:
        logits = drawbar.get_field(result.outputs, self.logits, "logits")
        confidence = logits.float().softmax(-1).amax(-1)
        self._total += confidence.sum().item()
        self._count += confidence.numel()

    def compute(self, gather: Callable[[Any], list[Any]]) -> float:
        # Add up over the ranks first, and divide once.
        totals, counts = zip(*gather([self._total, self._count]), strict=True)
        return float(sum(totals) / sum(counts)) if sum(counts) else math.nan
