"""Weights that move with the step."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import numpy as np

import drawbar
from drawbar_mixers.allocation import Integers
from drawbar_mixers.proportional import Proportional
from drawbar_mixers.weights import Floats, shares_of


@attrs.frozen(kw_only=True, eq=False)
class Scheduled(Proportional):
    """`weights` maps a number of steps done to the sources' weights at that point.

    The shares move in a straight line from point to point, or with `interpolate: false` hold until the next.
    The first point also holds before it, and the last one after it.
    """

    weights: dict[int, dict[str, float | None] | None]
    interpolate: bool = True

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self._record_shares(run)

    def _points(self) -> list[int]:
        return sorted(point for point, weights in self.weights.items() if weights is not None)

    def _given_shares(self, sizes: Mapping[str, int | None]) -> Floats:
        if not (points := self._points()):
            raise drawbar.ConfigError("is empty. Map a number of steps done to the weights there.", "weights")
        if points[0] < 0:
            raise drawbar.ConfigError("is a number of steps done, and cannot be negative", f"weights.{points[0]}")
        return np.stack([shares_of(self.weights[point] or {}, sizes, f"weights.{point}") for point in points], axis=1)

    def _shares(self, steps: Integers) -> Floats:
        points, done = self._points(), steps - 1
        if self.interpolate:
            return np.array([np.interp(done, points, line) for line in self._given])
        return self._given[:, np.searchsorted(points[1:], done, side="right")]
