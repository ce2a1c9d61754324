"""An evaluation outside training: of one checkpoint, or of each that a running job saves."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NoReturn

import attrs

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import ValidationSpec, validation_spec
from drawbar.base.errors import ConfigError
from drawbar.comm.mesh import Mesh
from drawbar.components.spec import Component
from drawbar.components.state import ComponentStates, NamedWeights
from drawbar.jobs import rank_checks
from drawbar.jobs.console import Console, format_number
from drawbar.jobs.known_results import KnownResults
from drawbar.jobs.loading import Loaded, WeightsLoader
from drawbar.jobs.watch import Watcher
from drawbar.rundir.eval_log import EvalLog
from drawbar.rundir.mirror import Mirror
from drawbar.train.evaluation import Evaluator, ValidationSet
from drawbar.train.progress import INCOMPLETE
from drawbar.train.reporting import deliver_artifacts, ending_job
from drawbar.train.run import Job
from drawbar.train.signals import SignalHandler, exit_by_signal

Rows = dict[str, dict[str, float]]
"""Rows of metrics.jsonl, by the name of their set."""

_log = logging.getLogger("drawbar")


def evaluate(
    assembly: Assembly,
    checkpoint: str | None,
    weights: str | None,
    chosen: Sequence[str],
    watch: bool,
    accept_changes: bool = False,
) -> dict[str, float]:
    if watch and checkpoint is not None:
        raise ConfigError("cannot be given with --watch, which takes each newest checkpoint", "--checkpoint")
    spec, mesh = chosen_sets(assembly, chosen), assembly.start_mesh()
    needed = {weights or each.weights for each in spec.sets.values()}
    loader = WeightsLoader(assembly, mesh, named=set(filter(None, needed)), accept_changes=accept_changes)
    console, stop = Console(mesh.rank), _Stop(mesh)
    log, stored = EvalLog(assembly.save_dir, Mirror.of(assembly.training)), _StoredWeights({})
    with console.showing_logs(), closing(log):
        mesh.on_rank_zero(log.refuse_foreign_files)
        url = None if watch else loader.find(checkpoint)  # before the data and the model are built
        states = ComponentStates([Component("checkpoint", stored)])
        with (
            assemble(assembly, spec, weights, watch or url is not None, states=states) as (job, evaluator),
            SignalHandler(mesh.world_size, "exiting") as signals,
        ):
            results = KnownResults(assembly, spec, job, evaluator, log)
            runs = _Evaluations(job, spec, evaluator, console, signals, stop, log, stored, results)
            with stop.leaving_together(), ending_job(job):
                if watch:
                    rows = runs.follow(Watcher(assembly, mesh, loader, signals, stop))
                else:
                    rows = runs.evaluate(loader.load(job.runner.model, checkpoint, url), list(spec.sets))
    return {name: value for row in rows.values() for name, value in row.items()}


def chosen_sets(assembly: Assembly, chosen: Sequence[str] = ()) -> ValidationSpec:
    if not (spec := validation_spec(assembly.spec, chosen)).sets:
        raise ConfigError("is required for evaluation", "validation_data")
    return spec


@contextmanager
def assemble(
    assembly: Assembly, spec: ValidationSpec, weights: str | None, restoring: bool, **parts: Any
) -> Iterator[tuple[Job, Evaluator]]:
    """`weights` replaces each set's own choice of named weights."""
    mesh, (sets, metrics) = assembly.start_mesh(), assembly.build_validation(spec)
    sets = {name: ValidationSet(data, weights or own) for name, (data, own) in sets.items()}
    sources = [each.data for each in sets.values()]
    shared = {"sets and weights": [[name, each.weights] for name, each in sets.items()], "metrics": list(metrics)}
    rank_checks.for_sources(assembly, mesh, sources, shared)
    with assembly.start_fetcher(mesh, sources) as fetcher:
        job = assembly.build_job("evaluate", assembly.build_runner(mesh, restoring), fetcher, **parts)
        with job.runner.precision.active(mesh.device):
            yield job, Evaluator(job, sets, metrics, assembly.training)


@attrs.define
class _Stop:
    """Ends the job on a signal that all ranks have agreed on."""

    mesh: Mesh
    signal: int = 0

    def __call__(self, signal: int) -> NoReturn:
        self.signal = signal
        exit_by_signal(signal)

    @contextmanager
    def leaving_together(self) -> Iterator[None]:
        """A launcher may kill all ranks once one exits, while a hook is still uploading."""
        try:
            yield
        finally:
            if self.signal:
                self.mesh.backend.agree([self.signal])


@attrs.define
class _StoredWeights:
    """Offers a checkpoint's named weights in place of the component that made them, which need not be installed."""

    weights: NamedWeights

    def named_weights(self) -> NamedWeights:
        return self.weights

    def load_named_weights(self, weights: NamedWeights) -> None:
        self.weights = weights


@attrs.frozen(eq=False)
class _Evaluations:
    job: Job
    spec: ValidationSpec
    evaluator: Evaluator
    console: Console
    signals: SignalHandler
    stop: _Stop
    log: EvalLog
    stored: _StoredWeights
    results: KnownResults
    _logged: set[str] = attrs.Factory(set)

    def evaluate(self, loaded: Loaded, names: Sequence[str]) -> Rows:
        self.job.progress.step, self.stored.weights, rows = loaded.step, loaded.named, Rows()
        try:
            for name in names:
                if (
                    row := self.evaluator.evaluate(name, lambda: bool(self.signals.received), self._label(name))
                ) is None:
                    self.stop(self.job.runner.mesh.backend.agree([self.signals.received])[0])
                rows[name] = row
                self._log_row(name, loaded, row)
        finally:  # metrics that cannot be stored are still worth seeing
            if rows:
                self.console.line(f"Step {loaded.step:,}, from {loaded.origin}", "bold")
                self.console.line(_table({self._label(name): row for name, row in rows.items()}))
        loaded.named.clear()  # a watcher would hold them while it reads the next
        return rows

    def follow(self, watcher: Watcher) -> Rows:
        mesh, rows = self.job.runner.mesh, Rows()
        mesh.on_rank_zero(self.log.rebuild)  # a kill may have come between a result and metrics.jsonl
        for newest in watcher.checkpoints():
            if (loaded := watcher.load(self.job.runner.model, newest)) is None:
                continue
            rows = self._known_rows(loaded)  # only with the weights can a probe tell whether the code is the same
            if missing := [name for name in self.evaluator.sets if name not in rows]:
                rows |= self.evaluate(loaded, missing)
            else:
                _log.info("Step %s has been evaluated before.", f"{newest.step:,}")
        return rows

    def _log_row(self, name: str, loaded: Loaded, row: dict[str, float]) -> None:
        job = self.job
        job.hooks.call("on_metrics", run=job.run, step=loaded.step, metrics=dict(row), weights={})
        deliver_artifacts(job, self.log.artifacts)
        # Last, so that a job killed before the loggers have the row does not remember it as done.
        identity, facts = self.results.place_of(name, loaded)
        about = {"checkpoint": loaded.origin, "set": name, "weights": self.evaluator.sets[name].weights} | facts

        def store() -> None:
            timed_out = self._timed_out(name, row)
            if timed_out and (earlier := self.log.row_of(identity)) and not self._timed_out(name, earlier):
                _log.warning("%s keeps the complete metrics that it has for '%s'.", self.log.folder, name)
            else:
                self.log.add(loaded.step, identity, about, row)

        job.runner.mesh.on_rank_zero(store)
        self._logged.add(identity)

    def _timed_out(self, name: str, row: Mapping[str, float]) -> bool:
        return f"eval/{self._label(name)}/{INCOMPLETE}" in row

    def _known_rows(self, loaded: Loaded) -> Rows:
        """One that timed out is tried again by the next watcher, which may have been given more time."""
        self.job.progress.step, rows = loaded.step, Rows()
        for name in self.evaluator.sets:
            identity, _ = self.results.place_of(name, loaded)
            row = self.job.runner.mesh.on_rank_zero(functools.partial(self.log.row_of, identity))
            if row and (not self._timed_out(name, row) or identity in self._logged):
                rows[name] = row
        return rows

    def _label(self, name: str) -> str:
        """Metrics of other weights than the set's own must not be mistaken for those that training logs."""
        weights = self.evaluator.sets[name].weights
        return name if weights == self.spec.sets[name].weights else f"{name}@{weights}"


def _table(rows: Mapping[str, Mapping[str, float]]) -> str:
    """A column for each set, and a line for each metric."""
    columns = {
        label: {name.removeprefix(f"eval/{label}/"): format_number(value) for name, value in row.items()}
        for label, row in rows.items()
    }
    for column in columns.values():
        if INCOMPLETE in column:
            column[INCOMPLETE] = "yes"
    names = dict.fromkeys(name for column in columns.values() for name in column)
    cells = [["", *columns], *([name, *(column.get(name, "") for column in columns.values())] for name in names)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]).rstrip() for name, *values in cells
    )
