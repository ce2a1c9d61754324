"""Runs one loss over a step's micro-batches. A later pass replays the first: the same noise, buffers and data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from drawbar.base.errors import ConfigError
from drawbar.base.loss import LossResult, Number, nonzero
from drawbar.base.tree import copied
from drawbar.train import memory
from drawbar.train.buffers import Backup
from drawbar.train.generators import Snapshot
from drawbar.train.run import Job
from drawbar.train.scalars import StepScalars

T = TypeVar("T")
AllGather = Callable[[Tensor], Tensor]


class MicroBatch:
    """One of this rank's micro-batches, as `Step.forward` and `Step.backward` hand it to an update rule."""

    __slots__ = ("_passes", "data", "index", "result", "size", "total")

    def __init__(self, passes: Passes, index: int, data: Any, size: int) -> None:
        self._passes = passes
        self.index, self.data = index, data
        self.size = size
        """0 for a dummy batch, which only keeps this rank in step with the others. Run the loss on it all the same."""
        self.total: Tensor | None = None
        self.result: LossResult | None = None

    def loss(self, all_gather: AllGather | None = None, with_outputs: bool = False) -> Tensor:
        """Run the loss, and return its sum over this micro-batch.

        `all_gather` replaces `context.all_gather`. `with_outputs` has `LazyOutputs` computed for `result`.
        """
        self.total, self.result = self._passes.run_loss(self, all_gather, with_outputs)
        return self.total


class StepData(NamedTuple):
    """This rank's micro-batches of a step."""

    parts: list[tuple[Any, int, int]]
    """The data, the size and the number of each."""
    shares: list[range] | None
    """With `micro_batch_size`, the numbers of each rank's. Otherwise every rank numbers its own from 0."""
    order: int | None
    """The count of all ranks' micro-batches, if sums over them are taken in a fixed order."""


class Passes:
    def __init__(self, job: Job, scalars: StepScalars, path: str, data: StepData, once: bool) -> None:
        """With `once`, nothing is kept for a replay."""
        self.path, self._job, self._runner, self._data, self._once = path, job, job.runner, data, once
        self._weights_of = getattr(job.runner.losses[path], "term_weights", None)
        self.term_weight: Number = 0.0
        """The sum of all terms' weights."""
        self._terms = self._sum_term_weights(scalars) if self._weights_of and data.parts else None
        self._rng_states: list[Snapshot] = []
        self._buffers: Backup | None = None
        self._has_run = False

    @property
    def has_terms(self) -> bool:
        return self._weights_of is not None

    def run(self, function: Callable[[MicroBatch], T], sync: bool | None) -> list[T]:
        """With `sync`, the backend reduces gradients in the last micro-batch. `None` is for a pass without a graph."""
        replay, self._has_run, fixed = self._has_run, True, self._data.shares is not None
        if not replay and (fixed or not self._once):
            self._buffers = self._runner.buffers.backup(complete=True)
        if not replay:
            return self._run_apart(function, sync, replay) if fixed else self._run_in_turn(function, sync, replay)
        with self._leaving_no_trace():
            if self._buffers:
                self._buffers.restore()
            return self._run_apart(function, sync, replay) if fixed else self._run_in_turn(function, sync, replay)

    def run_loss(
        self, batch: MicroBatch, all_gather: AllGather | None, with_outputs: bool
    ) -> tuple[Tensor, LossResult]:
        context = self._job.progress.step, True, self._job.fetcher.source, all_gather
        is_read = with_outputs or "on_batch_end" in self._job.hooks.reading_results
        total, result = self._runner.run_loss(
            self.path, batch.data, batch.size, *context, term_weights=self._terms, with_outputs=is_read
        )
        if bool(result.terms) != self.has_terms:
            message = "must both return LossResult.from_terms and have term_weights(batch), or neither"
            raise ConfigError(message, self.path)
        return total, result

    def _run_in_turn(self, function: Callable[[MicroBatch], T], sync: bool | None, replay: bool) -> list[T]:
        """Each micro-batch goes on from the generators and buffers that the one before left."""
        returned = []
        for index in range(len(self._data.parts)):
            if replay:
                self._runner.generators.restore(self._rng_states[index])
            elif not self._once:
                self._rng_states.append(self._runner.generators.snapshot())
            returned.append(self._run_one(function, index, sync))
        return returned

    def _run_apart(self, function: Callable[[MicroBatch], T], sync: bool | None, replay: bool) -> list[T]:
        """Each micro-batch has its own seed and starts from the pass's buffers. Those of number 0 are kept."""
        runner, parts, returned, kept = self._runner, self._data.parts, [], None
        with runner.generators.preserved():
            for index, (_, size, number) in enumerate(parts):
                runner.seed_micro_batch(self._job.progress.step + 1, self.path, number)
                returned.append(self._run_one(function, index, sync))
                is_kept = number == 0 and size and not replay
                if self._buffers and not (is_kept and len(parts) == 1):
                    kept = runner.buffers.backup(complete=True) if is_kept else kept
                    self._buffers.restore()
        if kept:
            kept.restore()
        if runner.mesh.world_size > 1 and not replay:
            runner.buffers.take_from_rank_zero()
        return returned

    def _run_one(self, function: Callable[[MicroBatch], T], index: int, sync: bool | None) -> T:
        data, size, _ = self._data.parts[index]
        batch = MicroBatch(self, index, data if self._once else copied(data), size)  # a loss may work in place
        accumulates = sync is False or (sync and index + 1 < len(self._data.parts))
        try:
            if size and not accumulates:
                return function(batch)
            with ExitStack() as stack:
                if accumulates:
                    stack.enter_context(self._runner.mesh.backend.accumulating())
                if not size:
                    stack.enter_context(self._leaving_no_trace())
                return function(batch)
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            training, loss = self._job.config.training, self._runner.losses[self.path]
            coupled = getattr(loss, "couples_samples", False) and len(self._data.parts) == 1
            raise memory.in_training(error, training, max(1, *(n for _, n, _ in self._data.parts)), coupled) from error

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with self._runner.generators.preserved(), self._runner.buffers.preserved():
            yield

    def _sum_term_weights(self, scalars: StepScalars) -> Mapping[str, Number]:
        assert self._weights_of is not None
        given = [(self._weights_of(data), size, number) for data, size, number in self._data.parts]
        names = sorted(given[0][0])
        rows = {number: [scalars.value(weights[name]) for name in names] for weights, size, number in given if size}
        sums = scalars.sum_over_batch(rows, len(names), self._data.order)[0]
        self.term_weight = sum(sums)
        return {name: nonzero(weight) for name, weight in zip(names, sums, strict=True)}
