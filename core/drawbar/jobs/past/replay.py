"""Does a past step of a run again, in this process, and writes nothing."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor

from drawbar.assembly.builder import Assembly
from drawbar.assembly.torch_settings import torch_settings
from drawbar.assembly.training import Redo
from drawbar.base.errors import ConfigError, suggest
from drawbar.base.loss import LossResult
from drawbar.base.tree import copied
from drawbar.checkpoint.store import CheckpointStore
from drawbar.comm.single import SingleBackend
from drawbar.config.origin import Origin
from drawbar.config.schema import Config
from drawbar.data.loader import Batch
from drawbar.jobs import weight_edits
from drawbar.jobs.console import Console
from drawbar.jobs.past import redo
from drawbar.jobs.past.history import History, Route
from drawbar.train.accumulator import number
from drawbar.train.loop import Loop
from drawbar.train.memory import OutOfMemoryError
from drawbar.train.model_runner import MAIN_LOSS, detached
from drawbar.train.progress import StepOutcome

_SEE_EVALUATIONS = {"on_eval_start", "on_eval_batch", "on_eval", "on_metrics"}


class Replay:
    """The step that is about to be done again. The model and all other state are as the step before left them."""

    def __init__(self, loop: Loop, batch: Batch) -> None:
        self._loop, self._parts = loop, [part for part in batch.parts if part.size]
        self.run = loop.job.run
        self.batches: list[Any] = [copied(part.data) for part in self._parts]
        """The step's micro-batches, on the CPU."""
        sources, rows = loop.job.fetcher.sources, [row for part in self._parts for row in part.kept.rows()]
        self._places = [(path, position) for path, position, _ in rows]
        self.samples: list[dict[str, Any]] = [
            {"source": sources[path].name, "index": index, "key": key}
            for (path, _, index), key in zip(rows, self.run.sample_keys, strict=True)
        ]
        """In the order of the micro-batches' rows."""

    def gradient(self, slots: Sequence[int], loss: str = MAIN_LOSS) -> tuple[LossResult, list[Tensor]]:
        """That loss on a batch of some `samples`, and the gradient of its `total` for each trainable parameter.

        It draws the same noise in each call, and leaves generators, buffers and `.grad` as they were.
        """
        job, runner = self._loop.job, self._loop.job.runner
        if loss not in self.run.losses:
            raise ConfigError(f"there is no loss '{loss}'. {suggest(loss, self.run.losses)}")
        assert self._loop.loader.kept_samples is not None
        samples, given = self._loop.loader.kept_samples
        slot_of = {(path, position): slot for slot, (path, position, _) in enumerate(samples.rows())}
        chosen = samples.select(np.array([slot_of[self._places[slot]] for slot in slots], np.int64))
        part = job.fetcher.workers.reader.read(chosen, copied(given))
        path, context = loss if loss == MAIN_LOSS else f"losses.{loss}", (job.progress.step, True, job.fetcher.source)
        parameters = [each for each in self._loop.optimizers.parameters if each.requires_grad]
        with runner.generators.seeded(0), runner.buffers.preserved(), job.accumulator.separate(), torch.enable_grad():
            data = job.fetcher.on_device(part)
            total, result = runner.run_loss(path, data, part.size, *context, probing=True, with_outputs=True)
            if not total.requires_grad:
                return detached(result), [torch.zeros_like(each) for each in parameters]
            return detached(result), list(torch.autograd.grad(total, parameters, materialize_grads=True))


@attrs.frozen(kw_only=True)
class ReplayResult:
    step: int
    from_step: int
    """That of the checkpoint which the replay began from; 0 for none."""
    loss: float
    grad_norm: float
    skipped: bool
    logged_step: int | None
    """The first logged row whose window holds the step. The replay goes on to it. `None` if there is none yet."""
    logged_loss: float | None
    replayed_loss: float | None
    """The mean over that window."""
    match: Literal["same", "rounding", "differs"] | None
    """Whether the two have the same bits, agree to rounding, or differ."""
    notes: list[str]
    """What may explain a difference."""


Around = Callable[[Replay], AbstractContextManager[object]]


def replay(assembly: Assembly, step: int, around: Around | None) -> ReplayResult:
    """The batch is split as the run did. If that does not fit, a larger `gradient_accumulation` of today's is used."""
    tried: list[int] = []
    try:
        return _replay(assembly, step, around, tried.append)
    except OutOfMemoryError:
        if (parts := assembly.training.gradient_accumulation) <= tried[0]:
            raise
    gc.collect()
    result = _replay(assembly, step, around, tried.append, parts)
    return attrs.evolve(result, notes=[*result.notes, f"It ran in {parts} micro-batches, so any noise differs."])


def _replay(
    assembly: Assembly, step: int, around: Around | None, note_parts: Callable[[int], None], parts: int | None = None
) -> ReplayResult:
    history, rows, outcomes = History(assembly.save_dir), dict[int, Mapping[str, float]](), list[StepOutcome]()
    route = history.route(step, redo_step=True)
    logged_step = min((each for each in route.logged if each >= step), default=None)

    def update(batch: Batch) -> StepOutcome:
        is_wanted = loop.job.progress.step + 1 == step
        with around(Replay(loop, batch)) if around and is_wanted else nullcontext():
            outcome = loop.updater(batch)
        outcomes.extend([outcome] if is_wanted else [])
        loop.loader.kept_samples = None  # so that they are those of the next step
        return outcome

    with Console().showing_logs(), ExitStack() as stack:
        past = stack.enter_context(closing(_in_one_process(*redo.past_config(assembly, route, stack), route, parts)))
        note_parts(past.training.gradient_accumulation)
        stack.enter_context(torch_settings(past.training))
        how = Redo(redo.start_of(assembly.save_dir, route), CheckpointStore(past.save_dir), math.inf, bool)
        watcher = redo.RowWatcher(rows.__setitem__)
        loop, changes = redo.restored_loop(past, assembly.save_dir, route, how, watcher, logged_step or step, stack)
        weight_edits.take_over(loop.job.runner, str(assembly.save_dir))
        if not loop.job.hooks.implemented.keys() & _SEE_EVALUATIONS and not loop.optimizers.schedulers:
            loop.evaluator.sets = {}  # training cannot depend on them
        attrs.evolve(loop, update=update).run()
    if not outcomes:
        raise ConfigError(f"the replay ended at step {loop.job.progress.step:,}, where the run had gone on")

    notes = [f"The run computed something else: {change}" for change in changes]
    if (ranks := _ranks_of(route)) > 1 and not past.training.micro_batch_size:
        notes.append(f"The run had {ranks} ranks and no micro_batch_size, so any noise and running statistics differ.")
    if route.reference and route.reference["tensor_size"] > 1:
        notes.append("The run had tensor_parallel, so any dropout between its split layers differs.")
    logged, row = route.logged.get(logged_step or 0), rows.get(logged_step or 0)
    match: Literal["same", "rounding", "differs"] | None = None
    if logged and row:
        close = redo.agrees(row, logged, redo.rounding_of(loop))
        match = "same" if redo.agrees(row, logged, 0) else "rounding" if close else "differs"
    return ReplayResult(
        step=step,
        from_step=route.start,
        loss=number(outcomes[0].loss),
        grad_norm=number(outcomes[0].grad_norm),
        skipped=bool(outcomes[0].skipped),
        logged_step=logged_step if match else None,
        logged_loss=logged["train/loss"] if logged and match else None,
        replayed_loss=row["train/loss"] if row and match else None,
        match=match,
        notes=notes,
    )


def _in_one_process(config: Config, origin: Origin, route: Route, parts: int | None) -> Assembly:
    """Each of the run's ranks becomes micro-batches of this one, unless a loss needs all samples together."""
    training = attrs.evolve(config.training, num_workers=0, on_nonfinite="skip")
    config = attrs.evolve(config, backend={"use": SingleBackend}, training=training)
    assembly = Assembly(config, origin)
    coupled = any(getattr(assembly.build(loss), "couples_samples", False) for loss in assembly.spec.losses.values())
    if training.micro_batch_size or (coupled and training.gradient_accumulation == 1):
        return assembly
    parts = min(parts or training.gradient_accumulation * _ranks_of(route), training.largest_batch_size)
    return Assembly(attrs.evolve(config, training=attrs.evolve(training, gradient_accumulation=parts)), origin)


def _ranks_of(route: Route) -> int:
    return int(route.reference["world_size"] // route.reference["tensor_size"]) if route.reference else 1
