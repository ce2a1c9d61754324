"""`drawbar check`: builds everything and tries one batch. It writes nothing."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterable
from contextlib import ExitStack

import attrs

from drawbar.assembly import specs
from drawbar.assembly.builder import Assembly
from drawbar.assembly.training import assemble_training
from drawbar.base.errors import ConfigError, suggest
from drawbar.base.loss import LossResult
from drawbar.checkpoint.store import CheckpointStore
from drawbar.comm.mesh import Mesh
from drawbar.data.source import BoundSource
from drawbar.inference.output import Output
from drawbar.inference.writers import Writer
from drawbar.jobs import evaluate, resume, summaries
from drawbar.jobs.additivity import compare_split
from drawbar.jobs.console import Console, format_number
from drawbar.jobs.loading import WeightsLoader
from drawbar.jobs.predict import Predictor
from drawbar.jobs.split_check import check_before_first_step
from drawbar.jobs.summaries import Lines
from drawbar.rundir.directory import RunDirectory
from drawbar.train.accumulator import number
from drawbar.train.evaluation import Evaluator
from drawbar.train.hooks import Hooks
from drawbar.train.hookspecs import hookimpl
from drawbar.train.loop import Loop
from drawbar.train.run import Job

_log = logging.getLogger("drawbar")


class _LossMetricNames:
    """Records the names that the loss gives, since a row leaves out those that have no weight."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    @hookimpl
    def on_eval_batch(self, name: str, result: LossResult) -> None:
        self.names |= {f"eval/{name}/{key}" for key in [*result.metrics, *(f"loss/{term}" for term in result.terms)]}


def check(assembly: Assembly, mode: str | None = None) -> None:
    """Without a `mode`, every one that the config has data for. Hooks are validated but not run: they may write."""
    config = assembly.config
    data = {"train": config.train_data, "evaluate": config.validation_data, "inference": config.inference_data}
    modes = [mode] if mode else [name for name, entries in data.items() if entries is not None] or ["train"]
    spec, mesh = specs.train_spec(assembly.spec) if "train" in modes else None, assembly.start_mesh()
    console, lines = Console(mesh.rank), [("modes", ", ".join(modes))]
    with console.showing_logs():
        if spec:  # training evaluates too
            lines += _try_training(assembly, spec, mesh, console)
        elif "evaluate" in modes:
            with evaluate.assemble(assembly, evaluate.chosen_sets(assembly), None, False) as (job, evaluator):
                lines += _try_validation(assembly, job, evaluator)
        if "inference" in modes:
            lines += _try_inference(assembly, mesh, needs_output=mode is not None)
        if not spec:
            lines += _try_checkpoint(assembly, mesh, modes)
        console.table("The config is valid.", lines)


def _try_training(assembly: Assembly, spec: specs.TrainSpec, mesh: Mesh, console: Console) -> Lines:
    with ExitStack() as stack:
        directory, no_hooks = RunDirectory(assembly.save_dir, mesh), Hooks({}, mesh.device)
        loop, signature, generators = assemble_training(assembly, spec, stack, directory, console, hooks=no_hooks)
        yield from summaries.opening(assembly, loop)
        if newest := CheckpointStore(assembly.save_dir).newest_committed():
            yield "resuming", f"from step {newest.step:,}"
            for change in signature.changes_from(newest.manifest["signature"]):
                if not signature.is_renaming(change):
                    _log.warning("A resume would need --accept-changes for %s", change)
        else:
            yield from resume.warm_start(loop)
        generators.seed()
        for path in loop.job.runner.losses:
            result, problems = compare_split(loop, path)
            for problem in problems:
                _log.warning("%s", problem)
            yield path.replace("losses.", "additive ") if path != "loss" else "additive", result
        yield "one step", _try_step(loop)
        yield from _try_validation(assembly, loop.job, loop.evaluator)


def _try_step(loop: Loop) -> str:
    loop.optimizers.set_rates(0)
    check_before_first_step(loop, None)
    while not (batch := loop.loader.next()).parts:  # one of `skip_steps`
        pass
    loop.job.runner.begin_step(1)
    outcome = loop.updater(batch)
    summary = f"loss {format_number(number(outcome.loss))}, gradient norm {format_number(number(outcome.grad_norm))}"
    if loop.updater.skips.state_dict()["in_a_row"]:  # a skip that only lowers the loss scale does not count
        message = f"the first step would be skipped, since its loss, gradient or a buffer is not finite: {summary}"
        raise ConfigError(message, "loss")
    if not number(outcome.weight):
        _log.warning("The first step has no weight, so it would learn nothing. Is every target masked?")
    keep, logged = loop.job.config.training.keep_best, loop.job.accumulator.compute(loop.job.runner.mesh.gather_data)
    if keep and keep.metric.startswith("train/") and keep.metric not in ["train/loss", *logged]:
        _warn_of_unseen(keep.metric, logged)
    return f"{summary} (skipped, to lower the loss scale)" if outcome.skipped else summary


def _try_validation(assembly: Assembly, job: Job, full: Evaluator) -> Lines:
    """An `evaluate` function is not called, since it may write."""
    mesh, keep, from_loss = job.runner.mesh, assembly.training.keep_best, _LossMetricNames()
    job = assembly.build_job(job.mode, job.runner, job.fetcher, hooks=Hooks({"check": from_loss}, mesh.device))
    sets = {name: each._replace(weights=None) for name, each in full.sets.items()}
    evaluator = Evaluator(job, sets, full.metrics, attrs.evolve(assembly.training, num_eval_steps=1))
    hooks_may_record = assembly.build_hooks(mesh).implemented.keys() & {"on_eval_start", "on_eval_batch", "on_eval"}
    for name, each in sets.items():
        if not isinstance(each.data, BoundSource):
            yield f"function {name}", "not tried"
            continue
        row, prefix = evaluator.evaluate(name) or {}, f"eval/{name}/"
        yield f"one batch of {name}", f"loss {format_number(row[f'{prefix}loss'])}"
        if keep and keep.metric.startswith(prefix) and keep.metric not in [*row, *from_loss.names]:
            # A metric that is split by stratum may have more names over the whole set.
            if not hooks_may_record and not any(keep.metric.startswith(f"{prefix}{key}/") for key in full.metrics):
                message = f"'{keep.metric}' is not logged. {suggest(keep.metric, row)}"
                raise ConfigError(message, "training.keep_best.metric")
            _warn_of_unseen(keep.metric, row)


def _try_inference(assembly: Assembly, mesh: Mesh, needs_output: bool) -> Lines:
    """`output` is often given on the command line, so a config without it is valid unless inference is asked for."""
    run, writer = assembly.spec, None
    data = [specs.inference_data_spec(run, name) for name in specs.data_specs(run, "inference_data") or [None]]
    function = specs.predict_spec(run)
    if needs_output or assembly.config.output is not None:
        destination = specs.output_spec(run)
        writer = assembly.build(destination.writer, Writer)
        yield "output", Output(destination, writer).location.url
    else:
        yield "output", "not set: inference will need output=URL"
    sources = [assembly.build_source(name, spec, training=False) for name, spec in data]
    with assembly.start_fetcher(mesh, sources, inference=True) as fetcher:
        runner = assembly.build_runner(mesh)
        predictor = Predictor(assembly.build(function), runner, fetcher)
        with runner.precision.active(mesh.device), runner.evaluating(0):
            for source in sources:
                batch = next(fetcher.one_pass(source, assembly.training.batch_size_outside_training, 1))
                rows = [row.fields for row in predictor.rows(batch, 0)]
                if rows and writer is not None:
                    writer.write(iter(rows), io.BytesIO())
                yield (
                    f"one batch of {source.path}",
                    f"{len(rows):,} rows of {', '.join(rows[0])}" if rows else "no rows",
                )


def _try_checkpoint(assembly: Assembly, mesh: Mesh, modes: list[str]) -> Lines:
    sets = specs.data_specs(assembly.spec, "validation_data").values() if "evaluate" in modes else ()
    loader = WeightsLoader(assembly, mesh, named={each.weights for each in sets if each.weights})
    if mesh.on_rank_zero(CheckpointStore(assembly.save_dir).resumable_steps):
        loaded = loader.load(assembly.build_runner(mesh).model, None, loader.find(None))
        yield "checkpoint", f"{loaded.origin} fits the model"
    else:
        yield "checkpoint", f"none yet in {assembly.save_dir}"


def _warn_of_unseen(metric: str, logged: Iterable[str]) -> None:
    _log.warning("training.keep_best.metric: one batch without hooks gave no '%s'. %s", metric, suggest(metric, logged))
