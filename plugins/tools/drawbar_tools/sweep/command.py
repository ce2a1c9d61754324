"""The command `drawbar sweep`."""

from __future__ import annotations

import math
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout, suppress
from typing import Any, NamedTuple

import attrs
import click

import drawbar
from drawbar_tools.find_lr import rate_key
from drawbar_tools.output import json_option, keeping_stdout, print_json, print_line, print_table, shown
from drawbar_tools.scores import Curve, Mode, curves_of, default_metric, mode_of, mode_option, score_of
from drawbar_tools.sweep.optuna_search import OptunaSearch
from drawbar_tools.sweep.processes import in_another_process
from drawbar_tools.sweep.scheduling import run_trials
from drawbar_tools.sweep.space import Range, Space, parse_space
from drawbar_tools.sweep.trials import Grid, Search, Trial

_ONE_STEP = ["training.train_log_every_n=1", "training.eval_every_n=1", "training.num_eval_steps=1"]


class _Objective(NamedTuple):
    metric: str
    mode: Mode
    counts_best: bool
    """Whether a run's best value counts, as it does if the run keeps that checkpoint. Otherwise its last."""

    def value_of(self, curve: Curve) -> float:
        score = score_of(curve, self.mode)
        value = score.best if self.counts_best else score.last
        return math.nan if value is None else value


@click.command()
@click.argument("config")
@click.argument("arguments", nargs=-1, metavar="KEY=a,b,c...")
@click.option("--dir", "directory", required=True, metavar="DIR", help="Each run gets a folder in it.")
@click.option("--metric", metavar="NAME", help="The logged name to rank by. By default the validation loss.")
@mode_option
@click.option("--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Runs at a time.")
@click.option("--trials", type=click.IntRange(min=1), metavar="N", help="Let Optuna choose N runs, and prune.")
@json_option
def sweep(
    config: str,
    arguments: Sequence[str],
    directory: str,
    metric: str | None,
    mode: Mode | None,
    jobs: int,
    trials: int | None,
    as_json: bool,
) -> None:
    """Train a run for each combination of values, and rank them. The same command does what is left.

    With --trials, a value may also be a range: uniform(0,0.5), log(1e-5,1e-1) or int(2,8).
    """
    space, folder = parse_space(arguments), drawbar.Location(directory)
    if trials is None and (ranges := [key for key, axis in space.axes.items() if isinstance(axis, Range)]):
        raise drawbar.ConfigError("is a range, which needs --trials N", ranges[0])
    if drawbar.StoredRun(directory).exists():
        raise drawbar.ConfigError(f"{folder} is a run. Choose a folder for the sweep alone.", "--dir")
    with redirect_stdout(sys.stderr):
        objective = _objective(config, space, _check_configs(config, space), metric, mode)
    search: Search = (
        Grid(space, folder)
        if trials is None
        else OptunaSearch(space, folder, trials, *objective[:2], objective.value_of)
    )

    def command_of(trial: Trial) -> list[str]:
        return [
            "run",
            config,
            *space.overrides(trial.point),
            _path_override("training.save_dir", trial.run.save_dir.url),
        ]

    ended = list[tuple[Trial, dict[str, Any]]]()
    former = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with keeping_stdout(as_json), closing(run_trials(search, jobs, command_of)) as results:
            print_line(f"{search.count:,} runs in {folder}, {jobs} at a time", "bold")
            for trial in results:
                ended.append((trial, _row(trial, objective)))
                outcome = trial.status if trial.status != "finished" else shown(ended[-1][1]["value"])
                print_line(
                    f"{len(ended):>{len(str(search.count))}}/{search.count}  {trial.run.save_dir.name}  {outcome}"
                )
    finally:
        signal.signal(signal.SIGTERM, former)
    ended.sort(key=lambda each: _rank(each[1], objective.mode))
    best, rows = ended[0][0], [row for _, row in ended]
    has_best = best.status == "finished" and math.isfinite(rows[0]["value"])
    words = _going_on(config, space.overrides(best.point), best.run, rows[0]["step"]) if has_best else []
    if as_json:
        command = drawbar.printable(" ".join(words)) or None
        print_json({"metric": objective.metric, "mode": objective.mode, "runs": rows, "command": command})
    else:
        _print(rows, objective, words)
    if not has_best or any(row["status"] in ("failed", "stopped") for row in rows):
        sys.exit(1)


def _check_configs(config: str, space: Space) -> drawbar.TrainingConfig:
    for point in space.corners():
        with drawbar.from_config(config, space.overrides(point)) as trainer:
            trainer.check_config()
        if (
            point.keys() & {"optimizer.lr", "schedule", "schedule.use"} == {"optimizer.lr"}
            and (key := rate_key(trainer)) != "optimizer.lr"
        ):
            raise drawbar.ConfigError(f"has no effect under this schedule. Sweep {key}.", "optimizer.lr")
        for key, value in point.items():
            if any(drawbar.printable(text) != text for text in (value, f"{key}={value}")):
                raise drawbar.ConfigError(
                    "cannot be swept, since its values are secrets or hold control characters", key
                )
    return trainer.config.training


def _objective(
    config: str, space: Space, training: drawbar.TrainingConfig, metric: str | None, mode: Mode | None
) -> _Objective:
    keep_best = attrs.asdict(training.keep_best) if training.keep_best else None
    names: list[str] = []
    for point in space.corners():
        with suppress(Exception):  # the run itself will report that
            names += in_another_process(_logged_names, config, space.overrides(point))
        if names and (metric is None or metric in names):
            break
    if metric is None:
        metric = default_metric(names, keep_best)
    elif names and metric not in names:
        raise drawbar.ConfigError(
            f"a run's first step logs no '{metric}'. {drawbar.suggest(metric, names)}", "--metric"
        )
    if (mode := mode or mode_of(metric, keep_best)) is None:
        raise drawbar.ConfigError(f"is required, to say whether a lower or a higher {metric} is better", "--mode")
    return _Objective(metric, mode, counts_best=bool(keep_best and keep_best["metric"] == metric))


def _logged_names(config: str, overrides: list[str]) -> list[str]:
    with drawbar.from_config(config, [*overrides, *_ONE_STEP]) as trainer:
        return list(curves_of(trainer.dry_run()))


def _path_override(key: str, path: str) -> str:
    """Quoted where YAML would read something else."""
    is_plain = path[0].isalpha() or path[0] in "./~"
    return f"{key}={path}" if is_plain else "{}='{}'".format(key, path.replace("'", "''"))


def _row(trial: Trial, objective: _Objective) -> dict[str, Any]:
    """What a failed run logged may be from before a change that it was refused for, so it has no value."""
    rows = trial.run.history()
    curve = {} if trial.status == "failed" else curves_of(rows).get(objective.metric, {})
    return {
        "run": str(trial.run.save_dir),
        "values": dict(trial.point),
        "status": trial.status,
        "step": max((row["step"] for row in rows), default=0),
        "value": objective.value_of(curve),
        **score_of(curve, objective.mode)._asdict(),
        "error": trial.error,
    }


def _rank(row: dict[str, Any], mode: Mode) -> tuple[int, float, str]:
    value = row["value"] if mode == "min" else -row["value"]
    order = ["finished", "stopped", "pruned", "failed"].index(row["status"])
    return order, value if math.isfinite(value) else math.inf, row["run"]


def _going_on(config: str, overrides: list[str], run: drawbar.StoredRun, step: int) -> list[str]:
    """A fork, so that the sweep's own run stays as it was ranked."""
    replaced = ("training.num_train_steps", "training.num_epochs", "training.fork_from")
    overrides = [each for each in overrides if not each.startswith(replaced) or each.endswith("=null")]
    epochs = run.config().get("training", {}).get("num_epochs")
    budget = f"training.num_epochs={2 * epochs:g}" if epochs else f"training.num_train_steps={2 * step}"
    places = {"training.fork_from.run": run.save_dir.url, "training.save_dir": f"{run.save_dir.url},longer"}
    words = [
        *overrides,
        budget,
        f"training.fork_from.step={step}",
        *(_path_override(key, path) for key, path in places.items()),
    ]
    return [f"drawbar run {shlex.quote(config)}", *map(shlex.quote, words)]


def _print(rows: list[dict[str, Any]], objective: _Objective, command: list[str]) -> None:
    counted = "best" if objective.counts_best else "last"
    print_line(
        f"\nBy the {counted} {objective.metric}, {'lowest' if objective.mode == 'min' else 'highest'} first", "bold"
    )
    print_table(
        ["", *rows[0]["values"], "last", "best", "step", ""],
        [
            [
                rank,
                *row["values"].values(),
                row["last"],
                row["best"],
                row["step"],
                row["status"].replace("finished", ""),
            ]
            for rank, row in enumerate(rows, 1)
        ],
    )
    for row in rows:
        if row["error"]:
            print_line(f"\n{row['run']} failed:", "red")
            print_line(row["error"])
    if command:
        print_line("\nTo train the best one for as long again:")
        print_line(" \\\n  ".join(command), wrap=False)
