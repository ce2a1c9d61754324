"""The training loop. It puts the other parts in sequence, and advances `Progress`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from drawbar.base.errors import ConfigError, suggest
from drawbar.data.loader import Batch, Loader
from drawbar.data.waiting import ReadInterrupted, wait_for_reads
from drawbar.data.workers import are_done
from drawbar.optim.container import Optimizers
from drawbar.train.checkpoint_manager import CheckpointManager
from drawbar.train.evaluation import Evaluator
from drawbar.train.progress import INCOMPLETE, StepOutcome, Timings
from drawbar.train.reporting import Reporter, warn_of
from drawbar.train.run import Job
from drawbar.train.signals import SignalHandler
from drawbar.train.updater import Updater


class _Flags(NamedTuple):
    """Each is set if it is on any rank."""

    signal: int
    stop: int
    finish: int
    checkpoint: int
    artifacts: int
    still_saving: int
    still_reading: int


@attrs.frozen(eq=False, kw_only=True)
class Loop:
    job: Job
    loader: Loader
    optimizers: Optimizers
    updater: Updater
    evaluator: Evaluator
    reporter: Reporter
    checkpoints: CheckpointManager
    signals: SignalHandler
    stop_after: int | None
    update: Callable[[Batch], StepOutcome] = attrs.Factory(lambda loop: loop.updater, takes_self=True)
    """Takes a step. A replay looks on here."""
    only_save: float | None = None
    """If set, this step is saved and no other. A replay saves none."""

    def run(self) -> int:
        """Train until the run is finished or interrupted. Returns the number of the signal that ended it, or 0."""
        job = self.job
        job.progress.finished, job.progress.epochs = False, self.loader.epochs_done()
        try:
            job.hooks.call("on_train_start", run=job.run)
            self.checkpoints.begin()
            self.evaluator.check_weights()
            signal = self._train()
        except BaseException as error:
            job.progress.finished = False
            if isinstance(error, Exception):  # anything else means "exit now"
                job.runner.mesh.announce_failure()
                self.checkpoints.saver.join()
            warn_of(job.hooks.call_despite_errors("on_train_end", run=job.run, error=error))
            with suppress(Exception):  # the first error is the one to report
                self.reporter.deliver_artifacts(with_other_ranks=False)
            raise
        errors = job.hooks.call_despite_errors("on_train_end", run=job.run, error=None)
        self.reporter.deliver_artifacts(with_other_ranks=not errors)
        if errors:
            warn_of(errors[1:])
            raise errors[0]
        return signal

    def _train(self) -> int:
        progress = self.job.progress
        began, first = perf_counter() - progress.timings.elapsed, progress.step + 1
        # An interruption may have left the logging or evaluation of the restored step undone.
        flags = self._end_step() if progress.resumed else self._synchronize()
        while not (progress.finished or self._interrupted(flags)):
            try:
                self._take_step(began, flags.still_reading)
            except ReadInterrupted as interruption:
                if progress.step:
                    self._save()
                flags = flags._replace(signal=interruption.signal)
            else:
                if progress.step == first and self.only_save is None:
                    self.checkpoints.prepare()
                flags = self._end_step()
        self.checkpoints.saver.wait()
        return flags.signal

    def _take_step(self, began: float, still_reading: int) -> None:
        job, progress, start = self.job, self.job.progress, perf_counter()
        if still_reading:
            wait_for_reads(self.loader.next_reads(), job.runner.mesh, lambda: self.signals.received)
        batch = self.loader.next()
        data_wait = perf_counter() - start
        self.optimizers.advance_schedulers(progress.step, progress.epochs)
        self.optimizers.set_rates(progress.step)
        job.runner.begin_step(progress.step + 1, has_passes=bool(batch.parts))
        if "on_step_start" in job.hooks.implemented:
            job.hooks.call("on_step_start", run=job.run)
        progress.outcome = self.update(batch)
        end = perf_counter()
        progress.step, progress.rows = progress.step + 1, {}
        progress.timings = Timings(end - start, data_wait, end - began)
        progress.set_epochs(self.loader.epochs_done())
        if "on_step_end" in job.hooks.implemented:
            job.hooks.call("on_step_end", run=job.run)
        for epoch in progress.ended_epochs:
            job.hooks.call("on_epoch_end", run=job.run, epoch=epoch)
        # The host runs ahead of a device. If it is about to wait anyway, that wait belongs to the steps' time.
        if isinstance(progress.outcome.loss, Tensor) and (self._pending_rows() or self._checkpoint_is_due()):
            torch.get_device_module(job.runner.mesh.device).synchronize()
        self.reporter.step_done(batch, perf_counter() - start)

    def _end_step(self) -> _Flags:
        """Log, evaluate and save, as far as each is due and not yet done for this step."""
        progress, flags = self.job.progress, self._synchronize()
        while (pending := self._pending_rows()) and not flags.signal:
            self._log_row(pending[0])
            flags = self._synchronize()  # the hooks that just ran may have asked for more
        progress.finished = self._budget_is_spent() and not pending
        is_best = progress.rows and self.checkpoints.retention.is_among_best(progress.step, progress.metrics())
        is_wanted = flags.checkpoint or is_best or progress.step == self.only_save
        if self._checkpoint_is_due() or progress.finished or self._interrupted(flags) or is_wanted:
            self._save()
            self.job.requests.checkpoint = False
        return flags

    def _pending_rows(self) -> list[str]:
        """The rows that this step has yet to log: "train", and "eval/NAME" for each validation set."""
        due = self._rows_due(last=self._budget_is_spent())
        return [kind for kind in due if kind not in self.job.progress.rows] if due else due

    def _rows_due(self, last: bool) -> list[str]:
        progress, training = self.job.progress, self.job.config.training
        due = ["train"] if last or progress.step % training.train_log_every_n == 0 else []
        if last or progress.is_at_interval(training.eval_every_n, training.eval_every_n_epochs):
            due += [f"eval/{name}" for name in self.evaluator.sets]
        return due

    def _log_row(self, kind: str) -> None:
        row: Mapping[str, float] | None
        if kind == "train":
            row = self.reporter.training_row()
        else:
            with self._saving_on_error():
                row = self.evaluator.evaluate(kind.removeprefix("eval/"), lambda: bool(self.signals.received))
        if row is None:
            return
        self.job.progress.add_row(kind, row)
        self.reporter.log(kind, row)
        # The further row at the end of a budget must not change what a raised budget computes.
        if f"{kind}/{INCOMPLETE}" not in row and kind in self._rows_due(last=False):
            for scheduler in self.optimizers.schedulers.values():
                scheduler.observe(kind, row)
        keep = self.job.config.training.keep_best
        if keep and keep.metric.startswith(f"{kind}/") and keep.metric not in row:
            with self._saving_on_error():
                message = f"'{keep.metric}' is not logged. {suggest(keep.metric, row)}"
                raise ConfigError(message, "training.keep_best.metric")

    def _save(self, prune: bool = True) -> None:
        if not self.checkpoints.is_saved() and self.only_save in (None, self.job.progress.step):
            self.loader.reduce_drops(self.job.runner.mesh.gather_data)
            self.checkpoints.save(self.loader.cursor.consumed, prune)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Around work that leaves training's state alone, so that an error in it need not cost the steps done.

        Not if a hook raised, since only some callbacks were then called, nor if only some ranks may have failed.
        """
        try:
            yield
        except Exception:
            if self.job.runner.mesh.world_size == 1 and not self.job.hooks.failed:
                with suppress(Exception):  # the first error is the one to report
                    self._save(prune=False)
                    self.checkpoints.saver.wait()
            raise

    def _synchronize(self) -> _Flags:
        """Agree with the other ranks on signals and requests, and act on those that need no save."""
        job, requests, saver = self.job, self.job.requests, self.checkpoints.saver
        wants_save = requests.checkpoint or self.checkpoints.is_overdue()
        own = self.signals.received, requests.stop, requests.finish, wants_save, len(requests.artifacts)
        is_reading = job.fetcher.workers.count > 0 and not are_done(self.loader.next_reads())
        flags = _Flags._make(job.runner.mesh.backend.agree([*own, saver.busy, is_reading]))
        if flags.finish and job.progress.step:
            job.progress.cut_short_of = job.total_steps
        if flags.artifacts:
            self.reporter.deliver_artifacts()
        if not flags.still_saving:
            saver.advance()
        return flags

    def _checkpoint_is_due(self) -> bool:
        training = self.job.config.training
        return self.job.progress.is_at_interval(training.checkpoint_every_n, training.checkpoint_every_n_epochs)

    def _budget_is_spent(self) -> bool:
        return self.job.progress.has_spent(self.job.total_steps or 0)

    def _interrupted(self, flags: _Flags) -> bool:
        return bool(flags.signal or flags.stop or (self.stop_after and self.job.progress.step >= self.stop_after))
