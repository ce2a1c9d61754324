"""A run's logged values of one metric, and which of them is best."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import click

Mode = Literal["min", "max"]
Curve = dict[int, float]
"""By step."""

mode_option = click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Whether lower or higher is better, if its name does not say."
)

_WORDS: dict[Mode, set[str]] = {
    "min": {"loss", "error", "perplexity", "mse", "mae", "rmse"},
    "max": {"accuracy", "auroc", "auc", "precision", "recall", "rce", "f1", "second"},
}


class Score(NamedTuple):
    last: float | None = None
    best: float | None = None
    best_step: int | None = None


def curves_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """By metric, without evaluations that timed out."""
    curves: dict[str, Curve] = {}
    for row in sorted(rows, key=lambda row: row["step"]):
        if not any(name.startswith("eval/") and name.endswith("/incomplete") for name in row):
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    curves.setdefault(name, {})[row["step"]] = value
    return curves


def score_of(curve: Curve, mode: Mode | None) -> Score:
    last = next(reversed(curve.values()), None)
    steps = [step for step, value in curve.items() if math.isfinite(value)]
    if mode is None or not steps:
        return Score(last)
    step = (min if mode == "min" else max)(steps, key=curve.__getitem__)
    return Score(last, curve[step], step)


def default_metric(names: Iterable[str], keep_best: Mapping[str, Any] | None) -> str:
    of_validation = (name for name in names if re.fullmatch(r"eval/[^/]+/loss", name))
    return str(keep_best["metric"]) if keep_best else next(of_validation, "train/loss")


def mode_of(metric: str, keep_best: Mapping[str, Any] | None) -> Mode | None:
    """`None` if neither the config nor the metric's name says."""
    if keep_best and keep_best.get("metric") == metric:
        return "max" if keep_best.get("mode") == "max" else "min"
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"^(eval/[^/]+|train)/", "", metric).lower()))
    modes = [mode for mode, known in _WORDS.items() if known & words]
    return modes[0] if len(modes) == 1 else None
