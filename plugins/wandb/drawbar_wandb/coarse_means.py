"""The means of several training rows, as if they had been logged as one."""

from __future__ import annotations

from collections.abc import Mapping

import attrs


@attrs.define
class CoarseMeans:
    sums: dict[str, list[float]] = attrs.Factory(dict)
    """Σtotal and Σweight by name."""
    _losses: tuple[str, ...] = ("train/loss",)
    """Of the latest row."""

    def add(self, metrics: Mapping[str, float], weights: Mapping[str, float]) -> None:
        self._losses = tuple(name for name in metrics if name.endswith("/loss"))
        for name, weight in weights.items():
            if name.startswith("train/"):
                total, total_weight = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = [total + metrics[name] * weight, total_weight + weight]

    def close(self) -> dict[str, float]:
        """A loss that never had a weight of its own is the sum of its terms."""
        means = {name: total / weight for name, (total, weight) in self.sums.items() if weight}
        self.sums = {}
        for loss in [name for name in self._losses if name not in means]:
            if terms := [mean for name, mean in means.items() if name.startswith(f"{loss}/")]:
                means[loss] = sum(terms)
        return means
