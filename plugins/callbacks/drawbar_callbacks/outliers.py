"""Whether a value is far above recent ones, by a measure that earlier outliers do not distort."""

from __future__ import annotations

from collections import deque
from statistics import median

import drawbar

_MIN_HISTORY = 20
_DEVIATIONS_PER_MAD = 1.4826  # of a normal distribution
_MIN_SPREAD = 0.01  # of the median, so that a nearly constant loss does not make every small rise a spike


def check_window(window: int) -> None:
    if window < 3:
        raise drawbar.ConfigError(f"must be 3 or more, got {window}", "window")


def is_outlier(value: float, recent: deque[float], threshold: float, min_ratio: float | None = None) -> bool:
    """More than `threshold` robust standard deviations above the median, and more than `min_ratio` times it."""
    if len(recent) < min(_MIN_HISTORY, recent.maxlen or _MIN_HISTORY):
        return False
    usual = median(recent)
    if value - usual <= threshold * _MIN_SPREAD * abs(usual) or (min_ratio and value <= min_ratio * usual):
        return False
    return value - usual > threshold * _DEVIATIONS_PER_MAD * median(abs(each - usual) for each in recent)
