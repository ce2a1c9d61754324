"""The command `drawbar compare`."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import click

import drawbar
from drawbar_tools import plots
from drawbar_tools.output import json_option, print_json, print_line, print_table
from drawbar_tools.scores import Curve, Mode, curves_of, default_metric, mode_of, mode_option, score_of

_READERS = 16


class _Run(NamedTuple):
    name: str
    config: dict[str, Any]
    """By dotted key."""
    curves: dict[str, Curve]

    @property
    def step(self) -> int:
        return max((max(curve) for curve in self.curves.values()), default=0)

    @property
    def keep_best(self) -> dict[str, Any] | None:
        rule = {key: self.config.get(f"training.keep_best.{key}") for key in ("metric", "mode")}
        return rule if rule["metric"] else None


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="RUN...")
@click.option("--metric", "metrics", metavar="NAME", multiple=True, help="A logged name. It may be repeated.")
@mode_option
@plots.plot_option
@json_option
def compare(paths: Sequence[str], metrics: Sequence[str], mode: Mode | None, plot: str | None, as_json: bool) -> None:
    """Show how runs differ in their configs and metrics. A RUN is a save_dir, or a folder of them."""
    file = plots.plot_file(plot)
    with ThreadPoolExecutor(_READERS) as pool:
        runs = list(pool.map(_read, [run for found in pool.map(_find, dict.fromkeys(paths)) for run in found]))
    logged = list(dict.fromkeys(name for run in runs for name in run.curves))
    for metric in metrics:
        if metric not in logged:
            raise drawbar.ConfigError(f"no run has logged '{metric}'. {drawbar.suggest(metric, logged)}", "--metric")
    keep_best = runs[0].keep_best
    modes = {metric: mode_of(metric, keep_best) or mode for metric in metrics or [default_metric(logged, keep_best)]}
    modes = dict.fromkeys(modes, mode) if mode and len(modes) == 1 else modes
    keys = [key for key in dict.fromkeys(key for run in runs for key in run.config) if key != "training.save_dir"]
    keys = [key for key in keys if any(run.config.get(key) != runs[0].config.get(key) for run in runs)]
    rows: list[dict[str, Any]] = [
        {
            "run": run.name,
            "step": run.step,
            "config": {key: run.config.get(key) for key in keys},
            "metrics": {name: score_of(run.curves.get(name, {}), each)._asdict() for name, each in modes.items()},
            "parts_from_first": None if run is runs[0] else _parting(runs[0], run, modes),
        }
        for run in runs
    ]
    labels = _labels([run.name for run in runs])
    if file:
        panels = {
            name: {label: run.curves.get(name, {}) for label, run in zip(labels, runs, strict=True)} for name in modes
        }
        plots.draw(file, panels, "step")
    if as_json:
        print_json(rows)
        return
    _print(rows, labels, keys, modes)
    if file:
        print_line(f"\nThe plot is in {file}")


def _find(path: str) -> list[drawbar.StoredRun]:
    if (run := drawbar.StoredRun(path)).exists():
        return [run]
    inside = [drawbar.StoredRun((run.save_dir / name).url) for name in run.save_dir.names()]
    if not (runs := [each for each in inside if each.exists()]):
        raise drawbar.ConfigError(f"{run.save_dir} is not a run, and holds none. Give a run's training.save_dir.")
    return runs


def _read(run: drawbar.StoredRun) -> _Run:
    """Where training and a separate job evaluated the same step, training's value counts."""
    config = dict(_flattened(run.config()))
    inside = f"{config.get('training.save_dir')}/"
    for key, value in config.items():  # paths that follow save_dir are no difference
        if isinstance(value, str) and value.startswith(inside):
            config[key] = "${training.save_dir}/" + value.removeprefix(inside)
    return _Run(str(run.save_dir), config, curves_of(run.evaluations() + run.history()))


def _flattened(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix[:-1] if key == "use" else f"{prefix}{key}", value  # `loss: x` is short for `loss: {use: x}`


def _parting(first: _Run, other: _Run, chosen: dict[str, Any]) -> dict[str, Any]:
    """The first logged step at which the two differ, and the last one before it at which they agree."""
    interval = first.config.get("training.train_log_every_n") or 1
    same_interval = interval == other.config.get("training.train_log_every_n")
    # A run whose budget was raised has a further row where it had ended.
    steps = first.curves.get("train/loss", {}).keys() ^ other.curves.get("train/loss", {}).keys()
    uneven = {(step - 1) // interval for step in steps}
    pairs = []
    for name, curve in first.curves.items():
        if name.endswith(("/loss", "/grad_norm")) or (name in chosen and name.startswith("eval/")):
            for step in curve.keys() & other.curves.get(name, {}).keys():
                # A training row is a mean since the row before, so only like windows can be compared.
                if name.startswith("eval/") or (same_interval and (step - 1) // interval not in uneven):
                    pairs.append((step, name, curve[step], other.curves[name][step]))
    differing = [each for each in pairs if each[2] != each[3] and not (math.isnan(each[2]) and math.isnan(each[3]))]
    earliest: Sequence[Any] = min(differing, key=lambda each: (each[0], each[1] != "train/loss"), default=(None, None))
    step, metric, *values = earliest
    agreed = max((each[0] for each in pairs if step is None or each[0] < step), default=None)
    return {"step": step, "metric": metric, "values": values, "same_up_to": agreed}


def _labels(names: list[str]) -> list[str]:
    """Without the folders that all share."""
    parts = [name.split("/") for name in names]
    while all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    return list(map("/".join, parts))


def _print(rows: list[dict[str, Any]], labels: list[str], keys: list[str], modes: dict[str, Mode | None]) -> None:
    numbers = [f"#{number}" for number in range(1, len(rows) + 1)]
    columns, scores = list[str](), [list[Any]() for _ in rows]
    for name, mode in modes.items():
        parts = {"last": name} | ({"best": "best", "best_step": "at step"} if mode else {})
        columns += parts.values()
        for row, each in zip(rows, scores, strict=True):
            each += [row["metrics"][name][part] for part in parts]
    cells = zip(numbers, labels, rows, scores, strict=True)
    print_table(
        ["", "run", "step", *columns], [[number, label, row["step"], *each] for number, label, row, each in cells]
    )
    for name in [name for name, mode in modes.items() if mode is None]:
        print_line(f"For the best {name}, say with --mode whether lower or higher is better.")
    if len(rows) == 1:
        return
    print_line()
    values = [[_text(row["config"][key]) for key in keys] for row in rows]
    if not keys:
        print_line("Their configs are the same.")
    elif len(keys) >= len(rows):
        print_table(["key", *numbers], zip(keys, *values, strict=True))
    else:
        print_table(["", *keys], [[number, *each] for number, each in zip(numbers, values, strict=True)])
    print_line()
    by_verdict: dict[str, list[int]] = {}
    for number, row in enumerate(rows[1:], 2):
        by_verdict.setdefault(_verdict(row["parts_from_first"], len(rows) == 2), []).append(number)
    for verdict, alike in by_verdict.items():
        print_line(f"{_spans(alike)} against #1: {verdict}")


def _spans(numbers: list[int]) -> str:
    spans = [[n for _, n in each] for _, each in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"#{span[0]}" + (f" to #{span[-1]}" if span[1:] else "") for span in spans)


def _verdict(parting: dict[str, Any], with_values: bool) -> str:
    step, same = parting["step"], parting["same_up_to"]
    if step is None:
        return "no logged step in common." if same is None else f"the same up to step {same:,}, the last in common."
    values = f" ({parting['values'][0]:.7g} and {parting['values'][1]:.7g})" if with_values else ""
    before = f"the same up to step {same:,}, then " if same else ""
    return f"{before}another {parting['metric']} at step {step:,}{values}."


def _text(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else "-"
        if value is None
        else json.dumps(value, ensure_ascii=False, default=str)
    )
