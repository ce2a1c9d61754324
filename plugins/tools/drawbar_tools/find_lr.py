"""The command `drawbar find-lr`: L. Smith's range test."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import click

import drawbar
from drawbar_tools import plots
from drawbar_tools.output import json_option, keeping_stdout, print_json, print_line, print_table, takes_config

_NEVER = 10**9
_SMOOTHING = 0.8
_SHOWN_ROWS, _BAR_WIDTH = 16, 40
_RATE = click.FloatRange(min=0, max=1e9, min_open=True)


class Ramp:
    """Raises the first group's rate geometrically, and the others' in proportion. It stops once the loss blows up."""

    def __init__(self, lowest: float, highest: float, steps: int) -> None:
        self._lowest, self._growth = lowest, (highest / lowest) ** (1 / (steps - 1))
        self._ratios: list[float] = []
        self._losses: list[float] = []

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        rates = [group.get("lr") for group in run.optimizer.param_groups]
        if None in rates or not rates[0]:
            raise drawbar.ConfigError("needs a learning rate above 0 for drawbar find-lr to vary", "optimizer")
        self._ratios = [float(rate / rates[0]) for rate in rates]

    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        for group, ratio in zip(run.optimizer.param_groups, self._ratios, strict=True):
            group["lr"] = ratio * self._lowest * self._growth**run.step

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        assert run.outcome is not None
        if not math.isfinite(loss := float(run.outcome.loss)):
            run.request_stop()
        elif not run.outcome.skipped:
            self._losses.append(loss)
            curve = _smoothed(self._losses)
            if len(curve) > 10 and curve[-1] > max(curve[:10]) + 3 * abs(min(curve)):
                run.request_stop()


@click.command("find-lr")
@takes_config
@click.option("--min-lr", type=_RATE, default=1e-7, show_default=True, metavar="RATE")
@click.option("--max-lr", type=_RATE, default=10.0, show_default=True, metavar="RATE")
@click.option("--steps", type=click.IntRange(20, 10**4), default=100, show_default=True, metavar="N")
@plots.plot_option
@json_option
def find_lr(
    config: str, overrides: Sequence[str], min_lr: float, max_lr: float, steps: int, plot: str | None, as_json: bool
) -> None:
    """Train briefly at a rising learning rate, and suggest one. No run is left behind."""
    if min_lr >= max_lr:
        raise drawbar.ConfigError(f"must be below --max-lr, {max_lr:g}", "--min-lr")
    file = plots.plot_file(plot)
    settings = {"num_train_steps": _NEVER, "eval_every_n": _NEVER, "train_log_every_n": 1, "on_nonfinite": "skip"}
    own = [f"training.{key}={value}" for key, value in settings.items()]
    own += ["training.num_epochs=null", "training.eval_every_n_epochs=null", "schedule=null"]
    own += [f"callbacks.find_lr={{use: '{__name__}:Ramp', lowest: {min_lr}, highest: {max_lr}, steps: {steps}}}"]
    with keeping_stdout(as_json), drawbar.from_config(config, [*overrides, *own]) as trainer:
        if trainer.config.training.fork_from:
            message = "is not followed by drawbar find-lr. Name the checkpoint as training.initial_checkpoint_dir."
            raise drawbar.ConfigError(message, "training.fork_from")
        key = rate_key(drawbar.from_config(config, overrides))
        rows = [row for row in trainer.dry_run(steps) if math.isfinite(row.get("train/loss", math.nan))]
    rates, losses = [row["train/lr"] for row in rows], [row["train/loss"] for row in rows]
    curve = dict(zip(rates, _smoothed(losses), strict=True))
    suggestion = _suggest(rates, losses)
    if file:
        plots.draw(file, {"train/loss, smoothed": {"loss": _before_blowing_up(curve)}}, "learning rate", suggestion)
    if as_json:
        points = [{"lr": rate, "loss": loss, "smoothed": curve[rate]} for rate, loss in zip(rates, losses, strict=True)]
        print_json({"suggested_lr": suggestion, "key": key, "curve": points})
    else:
        _print(curve, suggestion, key)
    if suggestion is None:
        raise drawbar.DrawbarError("the loss did not clearly fall at any rate. Try other bounds, or more --steps.")


def rate_key(trainer: drawbar.Trainer) -> str:
    """`OneCycleLR` and `CyclicLR` ignore the optimizer's rate."""
    schedule = trainer.config.schedule
    is_cyclic = isinstance(schedule, dict) and str(schedule.get("use")).endswith((":OneCycleLR", ":CyclicLR"))
    return "schedule.max_lr" if is_cyclic else "optimizer.lr"


def _smoothed(losses: Sequence[float]) -> list[float]:
    means, total, weight = [], 0.0, 0.0
    for loss in losses:
        total, weight = _SMOOTHING * total + loss, _SMOOTHING * weight + 1
        means.append(total / weight)
    return means


def _before_blowing_up(curve: dict[float, float]) -> dict[float, float]:
    """What comes after would dwarf the fall."""
    losses = list(curve.values())
    lowest = min(range(len(losses)), key=losses.__getitem__, default=0)
    ceiling = 2 * max(losses[: lowest + 1], default=0) - min(losses, default=0)
    return dict(itertools.takewhile(lambda point: point[1] <= ceiling, curve.items()))


def _suggest(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """The rate by which the loss had done half of its fall. That is near the steepest point, and less noisy."""
    if len(losses) <= 10:
        return None
    curve, start = _smoothed(losses), sum(losses[:10]) / 10
    noise = math.sqrt(sum((loss - start) ** 2 for loss in losses[:10]) / 9)
    lowest = min(range(10, len(curve)), key=curve.__getitem__)
    if start - curve[lowest] <= noise + 1e-6 * abs(start):
        return None
    halfway = (start + curve[lowest]) / 2
    slot = max((slot for slot in range(lowest) if curve[slot] > halfway), default=0)
    lag = round(_SMOOTHING / (1 - _SMOOTHING))
    return float(f"{rates[max(slot - lag, 0)]:.2g}")


def _print(curve: dict[float, float], suggestion: float | None, key: str) -> None:
    points = list(curve.items())[:: -max(math.ceil(len(curve) / _SHOWN_ROWS), 1)][::-1]
    low = min(curve.values(), default=0)
    span = 1.25 * (max([loss for _, loss in points[: len(points) // 2 + 1]], default=0) - low) or 1
    bars = ["#" * (1 + round((_BAR_WIDTH - 1) * min((loss - low) / span, 1))) for _, loss in points]
    print_table(
        ["rate", "loss", ""], [[f"{rate:.1e}", loss, bar] for (rate, loss), bar in zip(points, bars, strict=True)]
    )
    if suggestion is not None:
        print_line(f"\nSuggested: {key}={suggestion:g}", "bold")
