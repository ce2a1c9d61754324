"""Takes metrics and artifacts to the run directory, the console and the hooks."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import attrs

from drawbar.base import artifacts
from drawbar.data.loader import Batch, Loader
from drawbar.optim.container import Optimizers
from drawbar.rundir.artifact_files import ArtifactFiles
from drawbar.rundir.directory import RunDirectory
from drawbar.train.progress import StepOutcome
from drawbar.train.run import Job
from drawbar.train.skips import SkipCounter

_MAX_ROUNDS = 8  # an on_artifact hook may publish in turn
_log = logging.getLogger("drawbar")


class Display(Protocol):
    def step_done(self, step: int, outcome: StepOutcome | None, epochs: float | None) -> None: ...

    def row(self, step: int, kind: str, row: Mapping[str, float]) -> None: ...


@attrs.frozen(eq=False)
class Reporter:
    job: Job
    loader: Loader
    optimizers: Optimizers
    skips: SkipCounter
    directory: RunDirectory
    display: Display

    def step_done(self, batch: Batch, seconds: float) -> None:
        job, samples = self.job, sum([part.size for part in batch.parts], 0.0)
        job.accumulator.add("train/steps_per_second", 1.0, seconds)
        job.accumulator.add("train/samples_per_second", samples, seconds / job.runner.mesh.data_size)
        self.display.step_done(job.progress.step, job.progress.outcome, job.progress.epochs)

    def training_row(self) -> dict[str, float]:
        """Close the logging window."""
        job, gather = self.job, self.job.runner.mesh.gather_data
        job.hooks.call("on_before_metrics", run=job.run)
        self.optimizers.refuse_unfrozen()
        self.skips.flush()
        self.loader.reduce_drops(gather)
        means = job.accumulator.compute(gather)
        if "train/loss" not in means and "train/grad_norm" in means:
            message = "The loss had a weight of 0 in all steps of the window up to %d, so nothing was learnt."
            _log.warning(message, job.progress.step)
        rates = {f"train/{name}": rate for name, rate in self.optimizers.rates().items()}
        return {"train/loss": math.nan} | rates | means | self._counts()

    def log(self, kind: str, row: Mapping[str, float]) -> None:
        job, step = self.job, self.job.progress.step
        if job.runner.mesh.rank == 0:
            self.directory.metrics.append(step, row)
        self.display.row(step, kind, row)
        weights = job.accumulator.last_weights if kind == "train" else {}
        job.hooks.call("on_metrics", run=job.run, step=step, metrics=dict(row), weights=weights)

    def deliver_artifacts(self, with_other_ranks: bool = True) -> None:
        deliver_artifacts(self.job, self.directory.artifacts, with_other_ranks)

    def _counts(self) -> dict[str, float]:
        """Since the run began."""
        loader = self.loader
        counts = {"train/skipped_steps": float(self.skips.count)}
        if loader.dropped:
            counts["train/dropped_samples"] = float(loader.dropped.total())
        for name, source in loader.planner.sources.items():
            prefix = "train/" if loader.planner.mixer is None else f"train/source/{name}/"
            counts[f"{prefix}samples"] = float(loader.cursor.consumed.get(name, 0))
            if loader.cursor.steps:
                counts[f"{prefix}steps"] = float(loader.cursor.steps.get(name, 0))
            if source.length:
                counts[f"{prefix}epochs"] = loader.planner.epochs_done(loader.cursor, name)
        return counts


@contextmanager
def ending_job(job: Job) -> Iterator[None]:
    """Calls `on_job_end`. The job's result is final by then, so an error in the hook is only a warning."""
    failure = None
    try:
        yield
    except BaseException as error:
        failure = error
        if isinstance(error, Exception):
            job.runner.mesh.announce_failure()
        raise
    finally:
        warn_of(job.hooks.call_despite_errors("on_job_end", run=job.run, error=failure))


def warn_of(errors: Iterable[Exception]) -> None:
    for error in errors:
        _log.warning("%s: %s. %s", type(error).__name__, error, " ".join(getattr(error, "__notes__", [])))


def deliver_artifacts(job: Job, files: ArtifactFiles, with_other_ranks: bool = True) -> None:
    """Write what was published and pass it to the hooks. Unless `with_other_ranks` is off, all ranks must call this."""
    mesh = job.runner.mesh
    for _ in range(_MAX_ROUNDS):
        published = {artifact.name: artifact for artifact in job.requests.artifacts}
        job.requests.artifacts.clear()
        if with_other_ranks and mesh.world_size > 1:
            # Names first, so that what every rank published is sent only once.
            taken = {name for names in mesh.gather(list(published))[: mesh.rank] for name in names}
            sent = [(type(a).__name__, attrs.asdict(a, recurse=False)) for n, a in published.items() if n not in taken]
            received = [getattr(artifacts, kind)(**fields) for each in mesh.gather(sent) for kind, fields in each]
            published = {artifact.name: artifact for artifact in received}
        if not published:
            return
        for artifact in published.values():
            if mesh.rank == 0:
                files.write(artifact, job.progress.step)
            job.hooks.call("on_artifact", run=job.run, artifact=artifact)
