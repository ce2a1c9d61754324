"""How a training run begins: from a checkpoint of its own, from another run's weights, or from scratch."""

from __future__ import annotations

import logging
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase

from drawbar.assembly.builder import Assembly
from drawbar.assembly.training import Training
from drawbar.base.errors import CheckpointError, ConfigError, DrawbarError
from drawbar.base.naming import model_state
from drawbar.base.storage import Location
from drawbar.checkpoint.format import Checkpoint, Verified
from drawbar.checkpoint.frozen import FrozenFileRepair
from drawbar.checkpoint.weights import Stored, fill_model, open_weights
from drawbar.comm.mesh import Mesh
from drawbar.components.signature import Change, Signature
from drawbar.jobs.summaries import Lines
from drawbar.rundir.directory import RunDirectory
from drawbar.train.loop import Loop

_log = logging.getLogger("drawbar")


def start(
    assembly: Assembly, built: Training, directory: RunDirectory, repair: FrozenFileRepair, accept: bool
) -> Lines:
    """Load the state to start from, then remove what was written after it. The caller holds the folder's lock."""
    loop, job, mesh = built.loop, built.loop.job, built.loop.job.runner.mesh
    retention, changes = loop.checkpoints.retention, []

    def repair_and_verify(candidate: Checkpoint) -> str | None:
        repair.repair(candidate, model_state(job.runner.model), lambda names: _load_initial(loop, names))
        return _verify(mesh, candidate, None, repair.verified)

    if checkpoint := retention.store.newest_valid(
        mesh.on_rank_zero(retention.store.resumable_steps), repair_and_verify
    ):
        changes = _accepted_changes(built.signature, checkpoint, accept)
        loop.checkpoints.load(checkpoint, [change.key for change in changes], accept)
        mesh.on_rank_zero(lambda: retention.finish_pruning(checkpoint))
        unused = "; initial_checkpoint_dir is not used" if assembly.training.initial_checkpoint_dir else ""
        yield "resuming", f"from step {checkpoint.step:,}{unused}"
    elif job.runner.has_trained:
        raise DrawbarError(
            f"this trainer has already changed the model, and {assembly.save_dir} has no checkpoint to resume from. "
            "Make a new Trainer, with a new model."
        )
    else:
        yield from warm_start(loop)
        built.generators.seed()
    mesh.on_rank_zero(lambda: retention.store.truncate_after(job.progress.step))
    directory.truncate_after(job.progress.step, job.progress.logged_rows, [change._asdict() for change in changes])


def warm_start(loop: Loop) -> Lines:
    """Load `initial_checkpoint_dir`, if there is one, and say what was loaded."""
    training, runner = loop.job.config.training, loop.job.runner
    if not training.initial_checkpoint_dir:
        return
    options = training.warm_start
    try:
        stored, checkpoint = _open_initial(loop, ["model", "optimizer"] if options.optimizer else ["model"])
        origin = str(checkpoint.folder if checkpoint else training.initial_checkpoint_dir)
        if options.optimizer and checkpoint is None:
            raise CheckpointError(f"{origin} holds no optimizer state, which training.warm_start.optimizer asks for")
        report = fill_model(runner.model, stored, origin, options.strict, options.skip)
        if not report.loaded:
            raise CheckpointError(f"nothing in {origin} fits the model: {report}")
    except (CheckpointError, ConfigError) as error:
        advice = " Both are set under training.warm_start." if "`strict`" in str(error) else ""
        raise ConfigError(f"{error}{advice}", "training.initial_checkpoint_dir") from None
    summary = f"{origin}: {report}"
    if options.optimizer and checkpoint:
        section = checkpoint.section("optimizer", runner.mesh.backend.shard_of)
        loaded = loop.optimizers.load_state_dict(section.tree, section.read, set(report.loaded))
        summary += f"; optimizer state of {len(loaded):,} parameters"
    yield "warm start", summary


def _accepted_changes(signature: Signature, checkpoint: Checkpoint, accept: bool) -> list[Change]:
    changes = signature.changes_from(checkpoint.manifest["signature"])
    listing = "".join(f"\n  {change}" for change in changes)
    if changes and not accept:
        advice = "Undo the change, choose another training.save_dir, or continue from there with --accept-changes."
        if any(change.key.endswith(".total_steps") for change in changes):
            advice = f"A schedule's total_steps follows the budget unless it is set. {advice}"
        raise ConfigError(f"{checkpoint.folder} is from a run that computes something else:{listing}\n{advice}")
    if changes:
        _log.warning("Continuing from step %d with these changes:%s", checkpoint.step, listing)
    return changes


def _verify(
    mesh: Mesh, checkpoint: Checkpoint, sections: list[str] | None, verified: Verified | None = None
) -> str | None:
    """What is wrong with a checkpoint's files, if anything. Each rank checks a share of them."""
    return next(filter(None, mesh.gather(checkpoint.verify(sections, mesh.rank, mesh.world_size, verified))), None)


def _open_initial(loop: Loop, sections: list[str]) -> tuple[Stored, Checkpoint | None]:
    training, mesh = loop.job.config.training, loop.job.runner.mesh
    path = Location(str(training.initial_checkpoint_dir), training.storage_retry_in_s)
    return open_weights(path, None, None, mesh.backend.shard_of, lambda each: _verify(mesh, each, sections))


def _load_initial(loop: Loop, names: Collection[str]) -> None:
    """Give the named parameters the values that the warm start gave them."""
    training = loop.job.config.training
    if training.initial_checkpoint_dir:
        with suppress(CheckpointError):  # it may be long gone
            stored, _ = _open_initial(loop, ["model"])
            wanted = [n for n in names if n in stored and not any(fnmatchcase(n, p) for p in training.warm_start.skip)]
            fill_model(loop.job.runner.model, {name: stored[name] for name in wanted}, "", strict=False)
