"""How a training run begins: from a checkpoint of its own, from another run's weights, or from scratch."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import attrs
import torch

from drawbar.assembly.builder import Assembly
from drawbar.assembly.training import Training
from drawbar.base.errors import CheckpointError, ConfigError, DrawbarError, abridge
from drawbar.base.naming import model_state
from drawbar.base.object_state import ObjectState
from drawbar.base.storage import Location
from drawbar.checkpoint.format import Checkpoint, Verified
from drawbar.checkpoint.frozen import FrozenFileRepair
from drawbar.checkpoint.weights import Stored, fill_model, open_weights
from drawbar.comm.mesh import Mesh
from drawbar.components.signature import Change
from drawbar.jobs import skips, weight_edits
from drawbar.jobs.run_checks import Changes, RunChecks
from drawbar.jobs.split_check import check_before_first_step
from drawbar.jobs.summaries import Lines
from drawbar.rundir.directory import RunDirectory
from drawbar.rundir.fork_record import ForkRecord
from drawbar.train.loop import Loop

_LOADED_INTO = ("model", "loss", "callbacks")
_NEEDED_IN_A_FORK = ("model (parameters)", skips.OF_THE_PAST)  # all else may change there without a flag
_log = logging.getLogger("drawbar")


def start(
    assembly: Assembly, built: Training, directory: RunDirectory, repair: FrozenFileRepair, accept: bool
) -> Lines:
    """Load the state to start from, then remove what was written after it. The caller holds the folder's lock."""
    loop, job, mesh = built.loop, built.loop.job, built.loop.job.runner.mesh
    retention, checks, changes = loop.checkpoints.retention, RunChecks(assembly, built), []

    def repair_and_verify(candidate: Checkpoint) -> str | None:
        repair.repair(candidate, model_state(job.runner.model), lambda names: _load_initial(loop, names))
        return _verify(mesh, candidate, None, repair.verified)

    if checkpoint := retention.store.newest_valid(
        mesh.on_rank_zero(retention.store.resumable_steps), repair_and_verify
    ):
        fork = mesh.on_rank_zero(lambda: attrs.asdict(each) if (each := ForkRecord.read(assembly.save_dir)) else None)
        forks_here = fork is not None and fork["step"] == checkpoint.step
        accepts = (lambda change: accept or change.key not in _NEEDED_IN_A_FORK) if accept or forks_here else None
        if changes := load_checkpoint(assembly, loop, checks, checkpoint, accepts):
            say = _log.info if forks_here else _log.warning
            say("Continuing from step %d with these changes:%s", checkpoint.step, _listing(changes))
        mesh.on_rank_zero(lambda: retention.finish_pruning(checkpoint))
        unused = "; initial_checkpoint_dir is not used" if assembly.training.initial_checkpoint_dir else ""
        if fork:
            yield "fork", f"of {fork['run']} at step {fork['step']:,}"
        if not forks_here:
            yield "resuming", f"from step {checkpoint.step:,}{unused}"
    elif job.runner.has_trained or job.runner in weight_edits.filled:
        raise DrawbarError(
            f"this trainer has already changed the model, by training or by loading weights, and {assembly.save_dir} "
            "has no checkpoint to resume from. Make a new Trainer, with a new model."
        )
    else:
        checks.check_repeatable(None)
        yield from warm_start(loop)
        built.generators.seed()
    weight_edits.take_over(job.runner, str(assembly.save_dir))
    checks.begin(checkpoint)
    check_before_first_step(loop, checkpoint.manifest.get("checked_split") if checkpoint and not changes else None)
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
        read = functools.partial(section.read, device=runner.mesh.device)
        loaded = loop.optimizers.load_state_dict(section.tree, read, set(report.loaded))
        summary += f"; optimizer state of {len(loaded):,} parameters"
    yield "warm start", summary


def load_checkpoint(
    assembly: Assembly, loop: Loop, checks: RunChecks, checkpoint: Checkpoint, accept: Callable[[Change], bool] | None
) -> list[Change]:
    """Load it, unless the run now computes something else that `accept` does not allow. Returns the changes."""
    runner, progress = loop.job.runner, loop.job.progress
    known, edited = checks.before_loading(checkpoint), weight_edits.edited(runner, str(assembly.save_dir))
    if edited:
        known.append(Change(f"weights ({abridge(edited)})", "as saved", "edited since"))
    _refuse(checkpoint, [change for change in known if not (accept and accept(change))])
    to_come = skips.changes_to_come(checkpoint, assembly.training)
    # The probe needs the checkpoint's weights, but a refusal must leave the caller's own objects as they were.
    live = {path: each.instance for path, each in assembly.components.items() if path.startswith(_LOADED_INTO)}
    live |= {f"optimizer.{number}": each for number, each in enumerate(loop.optimizers.optimizers)}
    backup = ObjectState(live, runner.mesh.backend.shard_of, all_trainable=assembly.spec.model.use is None)
    edits = {parameter: parameter.detach().clone() for parameter in edited.values()}
    try:
        loop.checkpoints.load(checkpoint, [change.key for change in known], accept is not None)
        changes = checks.after_loading(checkpoint, known)
        finished = progress.finished and progress.has_spent(loop.job.total_steps or 0)
        of_scores = checks.of_scores(changes)
        if not accept:
            _refuse(checkpoint, changes.training)
            _refuse_other_scores(checkpoint, of_scores)
            checks.check_repeatable(None if finished else checkpoint)
        if finished and (unused := changes.training + [each for each in to_come if each.key.endswith("samples")]):
            _refuse_finished(checkpoint, unused)
    except DrawbarError:
        backup.restore()
        raise
    with torch.no_grad():
        for parameter, values in edits.items():
            parameter.copy_(values)
    _forget_old_metrics(loop, checks, checkpoint, changes, finished)
    return changes.training + of_scores + to_come


def _forget_old_metrics(
    loop: Loop, checks: RunChecks, checkpoint: Checkpoint, changes: Changes, finished: bool
) -> None:
    """The old scores of a set that has changed no longer count. A finished run evaluates it again."""
    progress, keep = loop.job.progress, loop.job.config.training.keep_best
    evaluated_again = set()
    for name in changes.validation:
        progress.latest = {key: each for key, each in progress.latest.items() if not key.startswith(f"eval/{name}/")}
        if finished and progress.rows.pop(f"eval/{name}", None) is not None:
            progress.finished = False
            evaluated_again.add(name)
    other_loss = any(change.key.startswith(("loss", "frozen")) for change in changes.training)
    if checks.of_scores(changes) or (keep and other_loss and "loss" in keep.metric.split("/")):
        since = checkpoint.step if checks.ranked_set in evaluated_again else checkpoint.step + 1
        loop.checkpoints.retention.resume(checkpoint, {}, since)


def _refuse(checkpoint: Checkpoint, changes: Sequence[Change]) -> None:
    advice = (
        "Undo the change, choose another training.save_dir, start over with --fresh, "
        "or continue from there with --accept-changes."
    )
    if any(change.key.endswith((".total_steps", ".T_max")) for change in changes):
        advice = f"A schedule's total_steps follows the budget unless it is set. {advice}"
    if any("probe batch" in change.key for change in changes):
        advice = f"Its code has changed, or it has state that is not in a state_dict. {advice}"
    if changes:
        raise ConfigError(
            f"{checkpoint.folder} is from a run that computes something else:{_listing(changes)}\n{advice}"
        )


def _refuse_other_scores(checkpoint: Checkpoint, changes: Sequence[Change]) -> None:
    if changes and checkpoint.manifest["keep_best"]:
        raise ConfigError(
            f"the scores up to {checkpoint.folder} are from another validation set or metric:{_listing(changes)}\n"
            "Undo the change, or continue with --accept-changes. What was best so far can then be pruned.",
            "training.keep_best",
        )


def _refuse_finished(checkpoint: Checkpoint, changes: Sequence[Change]) -> None:
    raise ConfigError(
        f"the run finished at step {checkpoint.step:,}, so no step would be trained with these changes:"
        f"{_listing(changes)}\nRaise the budget, such as training.num_train_steps, choose another training.save_dir, "
        "or start over with --fresh."
    )


def _listing(changes: Sequence[Change]) -> str:
    return "".join(f"\n  {change}" for change in changes)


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
