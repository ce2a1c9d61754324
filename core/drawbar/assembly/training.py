"""Puts a training job's parts together, in order, without touching the run directory."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

import drawbar
from drawbar.assembly.builder import Assembly
from drawbar.assembly.signatures import training_signature
from drawbar.assembly.specs import TrainSpec
from drawbar.base import rng
from drawbar.base.errors import ConfigError
from drawbar.checkpoint.format import Checkpoint
from drawbar.checkpoint.retention import Retention
from drawbar.checkpoint.store import CheckpointStore
from drawbar.comm.mesh import Mesh
from drawbar.components.signature import Signature
from drawbar.config.schema import TrainingConfig
from drawbar.config.steps import StepSet
from drawbar.data.loader import Loader
from drawbar.data.plan import Cursor, Planner
from drawbar.rundir.directory import RunDirectory
from drawbar.train.checkpoint_manager import CheckpointManager
from drawbar.train.evaluation import Evaluator
from drawbar.train.loop import Loop
from drawbar.train.reporting import Display, Reporter, ending_job
from drawbar.train.signals import SignalHandler
from drawbar.train.updater import Updater

_EPOCH_KEYS = {
    "num_epochs": "num_train_steps",
    "eval_every_n_epochs": "eval_every_n",
    "checkpoint_every_n_epochs": "checkpoint_every_n",
}
_log = logging.getLogger("drawbar")


class Training(NamedTuple):
    loop: Loop
    signature: Signature
    generators: rng.TrainingRNG


class Redo(NamedTuple):
    """For steps that a run has done before. Components that only observe get no hooks."""

    start: Checkpoint | None
    store: CheckpointStore
    """Where the step `only_save` is saved."""
    only_save: float
    before_commit: Callable[[bool], object]


def assemble_training(
    assembly: Assembly,
    spec: TrainSpec,
    stack: ExitStack,
    directory: RunDirectory,
    display: Display,
    *,
    stop_after: int | None = None,
    restoring: bool = False,
    redo: Redo | None = None,
    **parts: Any,
) -> Training:
    """`stack` takes what must be closed. `parts` go to `Assembly.build_job`."""
    training, mesh = assembly.training, assembly.start_mesh()
    store = redo.store if redo else CheckpointStore(assembly.save_dir)
    planner = assembly.build_planner(spec.data)
    sets, metrics = assembly.build_validation(spec.validation)
    if planner.epoch_source is None:
        _refuse_counting_epochs(training, spec)
    total_steps = count_steps(training, mesh, planner, (lambda: redo.start) if redo else store.newest_committed)
    sources = [*planner.sources.values(), *(each.data for each in sets.values())]
    fetcher = stack.enter_context(assembly.start_fetcher(mesh, sources))
    if training.num_workers and any(source.iterable for source in planner.sources.values()):
        _log.warning("Iterable sources are read in the training process, without workers.")

    rule = assembly.build_function(spec.update)
    runner = assembly.build_runner(mesh, restoring)
    _refuse_split_coupled_loss(training, runner.losses, rule)
    scaler = stack.enter_context(runner.precision.active(mesh.device))
    optimizers = spec.optimizer.build(runner.model, total_steps, assembly.build_function)
    stack.callback(optimizers.reset_rates)
    stack.callback(optimizers.zero_grad)

    if redo:
        parts["hooks"] = hooks = assembly.build_redo_hooks(mesh)
        stack.callback(hooks.remove_torch_hooks, runner.roots.values())
    job = assembly.build_job("train", runner, fetcher, optimizers=optimizers, total_steps=total_steps, **parts)
    if redo:
        stack.enter_context(ending_job(job))
    if planner.epoch_source is None and "on_epoch_end" in job.hooks.implemented:
        _log.warning("on_epoch_end will not be called. A run has epochs only with a single source that has a length.")
    loader = Loader(planner, fetcher, min(total_steps, stop_after or total_steps), StepSet(training.skip_steps))
    updater = Updater(job, optimizers, rule, scaler)
    signature = training_signature(assembly.spec, spec, runner.model, planner, fetcher.workers, total_steps)
    generators = rng.TrainingRNG(
        mesh.device, lambda: rng.derive_seed(training.seed, "training", job.progress.step, mesh.data_rank)
    )
    versions = {"drawbar": drawbar.__version__, "torch": str(torch.__version__), **assembly.spec.resolver.plugins}
    checkpoints = CheckpointManager(
        job,
        optimizers,
        states={"progress": job.progress, "skips": updater.skips, "components": job.states, "data": loader},
        rank_states={"window": job.accumulator, "components": job.states, "rng": generators},
        retention=Retention(store, training.checkpoint_max_to_keep, training.keep_best),
        manifest={"versions": versions, "signature": signature.to_json(), "config": job.config_yaml},
        before_commit=redo.before_commit if redo else directory.before_commit,
    )
    loop = Loop(
        job=job,
        loader=loader,
        optimizers=optimizers,
        updater=updater,
        evaluator=Evaluator(job, sets, metrics, training),
        reporter=Reporter(job, loader, optimizers, updater.skips, directory, display),
        checkpoints=checkpoints,
        signals=SignalHandler(mesh.world_size),
        stop_after=stop_after,
        only_save=redo.only_save if redo else None,
    )
    return Training(loop, signature, generators)


def count_steps(
    training: TrainingConfig, mesh: Mesh, planner: Planner, find_start: Callable[[], Checkpoint | None]
) -> int:
    """The budget. One in epochs counts on from the checkpoint to start from, since the batch size may have changed."""
    if training.num_epochs is None:
        return training.num_train_steps or 0
    source = next(iter(planner.sources.values()))

    def position() -> dict[str, Any]:
        if (newest := find_start()) is None:
            return Cursor(0, {}).to_state()
        if source.sampler is None:
            return Cursor(newest.step, newest.manifest["consumed"]).to_state()
        return Cursor(0, {}).to_state() if newest.verify(["state"], 0, 1) else saved_state(newest, "data")

    return planner.step_reaching(Cursor.from_state(mesh.on_rank_zero(position)), training.num_epochs)


def saved_state(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """One of the states that `assemble_training` names, without reading the others."""
    section = checkpoint.section("state")
    return dict(section.read(section.tree[name]))


def _refuse_counting_epochs(training: TrainingConfig, spec: TrainSpec) -> None:
    for each in spec.optimizer.schedulers():
        if each.interval == "epoch":
            raise ConfigError(
                "can be `epoch` only with a single source that has a length", f"{each.component.path}.interval"
            )
    for key, in_steps in _EPOCH_KEYS.items():
        if getattr(training, key) is not None:
            raise ConfigError(f"needs a single source that has a length. Set {in_steps}.", f"training.{key}")


def _refuse_split_coupled_loss(training: TrainingConfig, losses: Mapping[str, Any], rule: object) -> None:
    is_split = training.gradient_accumulation > 1 or training.micro_batch_size
    if not is_split or getattr(rule, "joins_micro_batches", False):
        return
    key, demand = (
        ("micro_batch_size", "cannot be set") if training.micro_batch_size else ("gradient_accumulation", "must be 1")
    )
    for path, loss in losses.items():
        if getattr(loss, "couples_samples", False):
            advice = "Or use an update rule that joins the micro-batches, as grad_cache does."
            raise ConfigError(f"{demand}, since the {path} couples the samples of a batch. {advice}", f"training.{key}")
