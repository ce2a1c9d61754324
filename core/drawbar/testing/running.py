"""A tiny run, in this process or on several."""

from __future__ import annotations

import atexit
import functools
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
from torch import Tensor

from drawbar.base import rng
from drawbar.base.errors import ConfigError, suggest
from drawbar.base.storage import Location
from drawbar.checkpoint.weights import open_weights
from drawbar.config.schema import Config
from drawbar.jobs.fit import FitResult
from drawbar.jobs.trainer import Trainer
from drawbar.testing.defaults import Keys, with_callback, with_defaults, with_training
from drawbar.testing.pipes import PipeBackend
from drawbar.testing.probe import Probe
from drawbar.testing.processes import on_ranks
from drawbar.testing.snapshots import Observations

TIMEOUT_IN_S = 120.0


@attrs.frozen(kw_only=True, eq=False)
class TinyRun:
    """What a run left behind."""

    step: int
    finished: bool
    """False if the run was stopped early, and would go on."""
    rows: list[dict[str, Any]]
    """Those of metrics.jsonl."""
    metrics: Mapping[str, float]
    """The latest value of each logged name."""
    weights: dict[str, Tensor] = attrs.field(repr=False)
    """The model's `state_dict` in the last checkpoint."""
    save_dir: Path


def tiny_run(
    *, ranks: int = 1, stop_after: int | None = None, timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> TinyRun:
    """Train for a moment on the CPU. `config` has top-level keys or live objects, in place of the tiny defaults.

    `training` is merged with its defaults key by key. To resume, give an earlier run's `save_dir` there; a temporary
    one lasts as long as this process. Several `ranks` are processes that work on copies of live objects.
    """
    keys = with_defaults(config)
    check_arguments(keys, ranks)
    if (save_dir := keys["training"].get("save_dir")) is None:
        save_dir = tempfile.mkdtemp(prefix="drawbar-")
        atexit.register(shutil.rmtree, save_dir, ignore_errors=True)
    if not (location := Location(save_dir)).is_local:
        raise ConfigError("must be a local folder in a tiny run", "training.save_dir")
    [outcome] = run_jobs([FitRequest(with_training(keys, save_dir=save_dir), stop_after)], ranks, timeout_in_s)
    folder, result = Path(location.path), outcome.result
    log = folder / "metrics.jsonl"
    return TinyRun(
        step=result.step,
        finished=result.finished,
        rows=[json.loads(line) for line in log.read_bytes().splitlines()] if log.exists() else [],
        metrics=result.metrics,
        weights=saved_weights(result),
        save_dir=folder,
    )


class FitRequest(NamedTuple):
    keys: Keys
    stop_after: int | None = None
    subject: str | None = None
    """With the config key of the component under test, a `Probe` looks on."""


class Outcome(NamedTuple):
    result: FitResult
    observed: list[Observations]
    """Of each rank."""


def check_arguments(keys: Keys, ranks: int) -> None:
    """Mistakes of the test, and not of the plugin."""
    if unknown := keys.keys() - (known := attrs.fields_dict(Config)):
        raise TypeError(f"'{min(unknown)}' is neither a keyword nor a config key. {suggest(min(unknown), known)}")
    if ranks < 1:
        raise ValueError(f"ranks must be 1 or more, got {ranks}")


def run_jobs(jobs: Sequence[FitRequest], ranks: int, timeout_in_s: float) -> list[Outcome]:
    """One after the other. On several ranks they share their processes, unless they bring a backend of their own."""
    if ranks == 1:
        return _fit_all(jobs, None)
    outcomes = []
    for group in [[job] for job in jobs] if any(job.keys.get("backend") for job in jobs) else [jobs]:
        for of_ranks in zip(*on_ranks(functools.partial(_fit_all, group), ranks, timeout_in_s), strict=True):
            outcomes.append(Outcome(of_ranks[0].result, [each.observed[0] for each in of_ranks]))
    return outcomes


def saved_weights(result: FitResult) -> dict[str, Tensor]:
    if result.checkpoint is None:
        return {}
    stored, _ = open_weights(Location(result.checkpoint))
    return {name: section.read(value) for name, (section, value) in stored.items()}


def _fit_all(jobs: Sequence[FitRequest], pipes: PipeBackend | None) -> list[Outcome]:
    return [_fit(job, pipes) for job in jobs]


def _fit(job: FitRequest, pipes: PipeBackend | None) -> Outcome:
    probe = Probe(job.subject or "")
    keys = job.keys if job.subject is None else with_callback(job.keys, "probe", probe)
    keys = keys | {"backend": keys.get("backend") or pipes}
    with rng.preserved():
        trainer = Trainer(**keys)
        probe.components = trainer._assembly.components
        try:
            result = trainer.fit(stop_after=job.stop_after)
        except BaseException:
            if pipes is None:  # a rank that left would make the others fail, and hide the cause
                trainer.close()
            raise
        if pipes:
            pipes.share("nothing more: its run is over", None)
        trainer.close()
    return Outcome(result, [probe.observed])
