"""Skips updates whose loss or gradient is far out of line."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor

import drawbar
from drawbar_callbacks.common import fetch, log, require_positive
from drawbar_callbacks.outliers import check_window, is_outlier

_MAX_WARNINGS = 10


@attrs.define(kw_only=True, eq=False, slots=False)
class SpikeSkip:
    """Skips an update whose loss or gradient norm is far above the recent ones.

    That is more than `threshold` robust standard deviations above the median of the last `window` updates of the same
    source and groups, and for the norm also more than `min_ratio` times that median.
    """

    threshold: float = 8.0
    window: int = 100
    min_ratio: float = 3.0

    def __attrs_post_init__(self) -> None:
        require_positive(self, "threshold", "min_ratio")
        check_window(self.window)
        self._recent: dict[str, tuple[deque[float], deque[float]]] = {}
        self._skipped = 0

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if not run.resumed:
            self._recent, self._skipped = {}, 0

    @drawbar.hookimpl
    def on_gradient_norm(
        self, run: drawbar.Run, groups: Sequence[str], loss: Tensor | float, grad_norm: Tensor | float
    ) -> None:
        loss, norm = fetch([loss, grad_norm])
        if not math.isfinite(loss + norm) or not norm:  # it makes no update anyway
            return
        empty = deque[float](maxlen=self.window), deque[float](maxlen=self.window)
        losses, norms = self._recent.setdefault(f"{run.source} {list(groups)}", empty)
        # Norms have a long tail, so a large deviation alone would skip sound steps.
        if is_outlier(loss, losses, self.threshold) or is_outlier(norm, norms, self.threshold, self.min_ratio):
            run.request_skip()
            self._skipped += 1
            if run.rank == 0 and self._skipped <= _MAX_WARNINGS:
                log.warning("Skipped step %d, a spike: loss %.4g, gradient norm %.4g.", run.step + 1, loss, norm)
        # Spikes count too, so that values which stay high become the usual ones and training goes on.
        losses.append(loss)
        norms.append(norm)

    @drawbar.hookimpl
    def on_before_metrics(self, run: drawbar.Run) -> None:
        if run.rank == 0:
            run.record("spike_skip/skipped", self._skipped)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self._skipped, "recent": {key: list(map(list, each)) for key, each in self._recent.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skipped = state["skipped"]
        self._recent = {key: (deque(a, self.window), deque(b, self.window)) for key, (a, b) in state["recent"].items()}
