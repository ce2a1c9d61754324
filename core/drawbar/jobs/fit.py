"""A training job from start to end."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

import attrs

import drawbar
from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import train_spec
from drawbar.assembly.training import assemble_training
from drawbar.checkpoint.frozen import FrozenFileRepair
from drawbar.checkpoint.store import CheckpointStore
from drawbar.jobs import rank_checks, resume, summaries
from drawbar.jobs.console import Console, aligned, duration
from drawbar.jobs.fresh import start_over
from drawbar.jobs.past.fork import begin_fork
from drawbar.jobs.python_errors import as_the_caller_writes
from drawbar.rundir.directory import RunDirectory
from drawbar.rundir.mirror import Mirror
from drawbar.train.reporting import ending_job
from drawbar.train.signals import exit_by_signal


@attrs.frozen(repr=False)
class FitResult:
    step: int
    finished: bool
    """False if the run was stopped early, and would resume."""
    metrics: Mapping[str, float]
    """The latest value of each logged name."""
    checkpoint: str | None

    def __repr__(self) -> str:
        lines = [f"FitResult: {'finished' if self.finished else 'stopped'} at step {self.step:,}"]
        return "\n".join(lines + aligned(summaries.closing(self.metrics, self.checkpoint)))


def fit(assembly: Assembly, stop_after: int | None, accept_changes: bool, fresh: bool = False) -> FitResult:
    spec, mesh, store = train_spec(assembly.spec), assembly.start_mesh(), CheckpointStore(assembly.save_dir)
    console, signal = Console(mesh.rank), 0
    with console.showing_logs(), ExitStack() as stack:
        if fresh:
            mesh.on_rank_zero(lambda: start_over(assembly))
        directory = RunDirectory(assembly.save_dir, mesh, Mirror.of(assembly.training))
        directory.refuse_foreign_files()
        if assembly.training.fork_from:
            begin_fork(assembly, assembly.training.fork_from, directory, accept_changes)
        repair = FrozenFileRepair(store, mesh)
        # An accepted change may add to the model.
        may_change = accept_changes or assembly.training.fork_from is not None
        restoring = bool(mesh.on_rank_zero(store.resumable_steps)) and not may_change and not repair.is_needed()
        built = assemble_training(assembly, spec, stack, directory, console, stop_after=stop_after, restoring=restoring)
        loop, job, progress = built.loop, built.loop.job, built.loop.job.progress
        rank_checks.for_training(assembly, built)
        stack.enter_context(directory.locked(assembly.training.lock_lease_in_s))
        lines = [*summaries.opening(assembly, loop), *resume.start(assembly, built, directory, repair, accept_changes)]
        stack.callback(loop.optimizers.set_mode, training=False)  # leave the model with the weights to use
        if progress.finished and progress.has_spent(job.total_steps or 0) and not directory.ending_is_pending():
            title = f"Nothing to do: the run finished at step {progress.step:,}. Raise the budget to continue."
            title += f"\nTo start over, pass {as_the_caller_writes('--fresh')}."
        else:
            directory.write_config(job.config_yaml)
            console.table(f"Drawbar {drawbar.__version__}", lines)
            with loop.signals, ending_job(job), console.progress(progress.step, job.total_steps or 0):
                try:
                    signal = loop.run()
                except Exception:
                    directory.note_failure(loop.loader.cursor.step)
                    raise
                if progress.finished:
                    directory.mark_ended()
            title = f"at step {progress.step:,} after {duration(progress.timings.elapsed)}."
            title = f"Finished {title}" if progress.finished else f"Stopped {title}"
            if not (progress.finished or stop_after):
                without = f" without {as_the_caller_writes('--fresh')}" if fresh else ""
                title += f" The same command{without} resumes from here."
        console.table(title, summaries.closing(progress.latest, loop.checkpoints.last_path))
    if signal:
        mesh.backend.agree([signal])  # a launcher may kill all ranks once one exits, while a hook is still uploading
        exit_by_signal(signal)
    return FitResult(progress.step, progress.finished, progress.latest, loop.checkpoints.last_path)
