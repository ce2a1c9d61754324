"""Gives a fork its first checkpoint. From there on it is a run like any other, and needs nothing of its parent."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import ExitStack

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import location_of
from drawbar.assembly.torch_settings import torch_settings
from drawbar.assembly.training import Redo
from drawbar.base.errors import CheckpointError, ConfigError, counted
from drawbar.base.storage import Location
from drawbar.checkpoint.copying import copy_files, copy_frozen_files, copy_manifest
from drawbar.checkpoint.store import CheckpointStore
from drawbar.config.schema import ForkFrom
from drawbar.jobs.past import redo
from drawbar.jobs.past.history import History, Route
from drawbar.rundir.directory import RunDirectory
from drawbar.rundir.fork_record import ForkRecord
from drawbar.rundir.ownership import refuse_foreign_fork_record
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
            mesh.on_rank_zero(lambda: _refuse_other_origin(assembly.save_dir, fork))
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


def _refuse_other_origin(save_dir: Location, fork: ForkFrom) -> None:
    """The parent may have been moved or deleted since, so only the step is compared."""
    record = ForkRecord.read(save_dir)
    if record is None or fork.step not in (None, record.step):
        what = f"a fork from step {record.step:,} of {record.run}" if record else "a run that is no fork"
        raise ConfigError(
            f"{_KEY}: would not be used, since {save_dir} holds {what}. Choose another training.save_dir, or go on "
            "with that run with --accept-changes."
        )


def _redo(assembly: Assembly, parent: Location, route: Route, how: Redo) -> None:
    """Do the parent's steps up to the fork again, and save the last of them."""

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
        loop, changes = redo.restored_loop(past, parent, route, how, redo.RowWatcher(compare), route.step, stack)
        if changes:
            raise refusal("".join(f"\n  {change}" for change in changes))
        ranks = route.reference["world_size"] if route.reference else None
        if ranks not in (None, loop.job.runner.mesh.world_size) and not past.training.micro_batch_size:
            _log.warning(
                "%s had %s. Without micro_batch_size, any noise in these steps differs.",
                parent,
                counted(ranks or 0, "rank"),
            )
        with loop.signals:
            signal = loop.run()
        if signal:
            loop.job.runner.mesh.backend.agree([signal])
            exit_by_signal(signal)
        if loop.job.progress.step < route.step:
            raise refusal(f"the run ends at step {loop.job.progress.step:,}.")
