"""Gives a fork its first checkpoint. From there on it is a run like any other, and needs nothing of its parent."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import location_of
from drawbar.assembly.torch_settings import torch_settings
from drawbar.assembly.training import Redo
from drawbar.base.errors import CheckpointError, ConfigError, DrawbarError, counted
from drawbar.base.storage import Location
from drawbar.checkpoint.copying import copy_files, copy_frozen_files, copy_manifest
from drawbar.checkpoint.store import CheckpointStore
from drawbar.config.parsing import parse
from drawbar.config.schema import ForkFrom
from drawbar.config.steps import StepSet
from drawbar.jobs.past import redo
from drawbar.jobs.past.history import History, Route
from drawbar.rundir.directory import RunDirectory
from drawbar.rundir.fork_record import ForkRecord
from drawbar.rundir.ownership import has_started, refuse_foreign_fork_record
from drawbar.train.signals import exit_by_signal

_KEY = "training.fork_from"
_log = logging.getLogger("drawbar")


def begin_fork(assembly: Assembly, fork: ForkFrom, directory: RunDirectory, accept_changes: bool) -> None:
    mesh, store = assembly.start_mesh(), CheckpointStore(assembly.save_dir)
    parent = location_of(assembly.config, fork.run, f"{_KEY}.run")
    if (parent.fs, parent.path.rstrip("/")) == (assembly.save_dir.fs, assembly.save_dir.path.rstrip("/")):
        raise ConfigError("is this run's own save_dir. Give the fork another training.save_dir.", f"{_KEY}.run")
    if mesh.on_rank_zero(store.resumable_steps):
        if not accept_changes:
            mesh.on_rank_zero(lambda: _refuse_other_origin(assembly.save_dir, fork, parent))
        return
    mesh.on_rank_zero(lambda: refuse_foreign_fork_record(assembly.save_dir))
    try:
        route = Route(*mesh.on_rank_zero(lambda: _find_route(parent, fork)))
    except CheckpointError as error:
        raise ConfigError(str(error), _KEY) from None
    if (budget := assembly.training.num_train_steps) is not None and budget < route.step:
        raise ConfigError(
            f"counts the parent's steps too, so it must be {route.step:,} or more", "training.num_train_steps"
        )
    if not accept_changes:
        _refuse_other_past_skips(assembly, route)
    with directory.locked(assembly.training.lock_lease_in_s):
        if mesh.on_rank_zero(store.resumable_steps):  # another job has been here meanwhile
            return
        mesh.on_rank_zero(lambda: store.truncate_after(0))
        record = ForkRecord(str(parent), route.step)
        try:
            if (start := redo.start_of(parent, route)) is not None:
                copy_frozen_files(start, store, mesh)
            if start is None or route.start < route.step:
                _redo(
                    assembly, parent, route, Redo(start, store, route.step, lambda _: record.write(assembly.save_dir))
                )
                gc.collect()  # the model of those steps, before the fork builds its own
                return
            copy_files(start, store, mesh)
            mesh.on_rank_zero(lambda: record.write(assembly.save_dir))
            mesh.on_rank_zero(lambda: copy_manifest(start, store))
        except FileNotFoundError:
            if not route.start or CheckpointStore(parent).folder(route.start).names():
                raise
            raise ConfigError(f"{parent} pruned step {route.start:,} while it was being read", _KEY) from None


def _find_route(parent: Location, fork: ForkFrom) -> Route:
    history = History(parent)
    return history.route(fork.step or history.newest_checkpoint(), redo_step=False)


def _refuse_other_origin(save_dir: Location, fork: ForkFrom, parent: Location) -> None:
    record = ForkRecord.read(save_dir)
    if record is None or fork.step not in (None, record.step) or _is_another_run(record.run, parent):
        what = f"a fork from step {record.step:,} of {record.run}" if record else "a run that is no fork"
        raise ConfigError(
            f"{_KEY}: would not be used, since {save_dir} holds {what}. Choose another training.save_dir, or go on "
            "with that run with --accept-changes."
        )


def _is_another_run(recorded: str, parent: Location) -> bool:
    """Not if the recorded one is gone: it may have been moved there."""
    with suppress(DrawbarError):
        former = Location(recorded, retry_in_s=0)
        addresses = {os.path.realpath(each.path) if each.is_local else str(each) for each in (former, parent)}
        return len(addresses) > 1 and has_started(former)
    return False


def _refuse_other_past_skips(assembly: Assembly, route: Route) -> None:
    if route.settings is not None:
        stored = parse(route.settings, ".yaml", "the parent's config").get("training", {}).get("skip_steps", ())
        before, now = (StepSet(each).up_to(route.step) for each in (stored, assembly.training.skip_steps))
        if before != now:
            raise ConfigError(
                f"is {now} up to step {route.step:,}, where the parent had {before}. The fork takes those steps as "
                "they were done: fork from before the first one that is to differ.",
                "training.skip_steps",
            )


def _redo(assembly: Assembly, parent: Location, route: Route, how: Redo) -> None:
    """Do the parent's steps up to the fork again, and save the last of them.

    If the parent logged no row in them, this goes on to its next one, so as to have something to compare.
    """
    last = max(route.step, min(route.logged, default=0))

    def refusal(cause: str) -> ConfigError:
        steps = f"{counted(route.step - route.start, 'step')} up to {route.step:,}"
        return ConfigError(f"the {steps} cannot be done again as {parent} did them: {cause}\n{route.nearest}", _KEY)

    def compare(step: int, row: Mapping[str, float]) -> None:
        if step in route.logged and not redo.agrees(row, route.logged[step], max(redo.rounding_of(loop), 1e-3)):
            logged = route.logged[step]["train/loss"]
            raise refusal(f"at step {step:,} the loss is {row['train/loss']}, and it logged {logged}.")

    with ExitStack() as stack:
        past = assembly.variant(*redo.past_config(assembly, route, stack))
        stack.enter_context(torch_settings(past.training))
        _log.info("Doing steps %s to %s of %s again.", f"{route.start + 1:,}", f"{route.step:,}", parent)
        loop, changes = redo.restored_loop(past, parent, route, how, redo.RowWatcher(compare), last, stack)
        if changes:
            raise refusal("".join(f"\n  {change}" for change in changes))
        ranks, mesh = route.reference["world_size"] if route.reference else None, loop.job.runner.mesh
        if route.reference and route.reference["tensor_size"] != mesh.tensor_size:
            _log.warning("%s had another tensor_parallel, so any noise in these steps differs.", parent)
        elif ranks not in (None, mesh.world_size) and not past.training.micro_batch_size:
            _log.warning(
                "%s had %s. Without micro_batch_size, any noise in these steps differs.",
                parent,
                counted(ranks or 0, "rank"),
            )
        try:
            with loop.signals:
                signal = loop.run()
            if signal:
                loop.job.runner.mesh.backend.agree([signal])
                exit_by_signal(signal)
        except BaseException:
            if loop.job.runner.mesh.rank == 0:  # a checkpoint that was not confirmed must not be resumed from
                how.store.truncate_after(0)
            raise
        if loop.job.progress.step < route.step:
            raise refusal(f"the run ends at step {loop.job.progress.step:,}.")
