"""Runs one loss over a step's micro-batches. A later pass replays the first: the same noise, buffers and data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor

from drawbar.base.errors import ConfigError
from drawbar.base.loss import LossResult, Number, nonzero
from drawbar.base.tree import copied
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

    def loss(self, all_gather: AllGather | None = None) -> Tensor:
        """Run the loss, and return its sum over this micro-batch. `all_gather` replaces `context.all_gather`."""
        self.total, self.result = self._passes.run_loss(self, all_gather)
        return self.total


class Passes:
    def __init__(self, job: Job, scalars: StepScalars, path: str, parts: list[tuple[Any, int]], once: bool) -> None:
        """`parts` are the data and size of each micro-batch. With `once`, nothing is kept for a replay."""
        self.path, self._job, self._runner, self._parts, self._once = path, job, job.runner, parts, once
        self._weights_of = getattr(job.runner.losses[path], "term_weights", None)
        self.term_weight: Number = 0.0
        """The sum of all terms' weights."""
        self._terms = self._sum_term_weights(scalars) if self._weights_of and parts else None
        self._rng_states: list[Snapshot] = []
        self._buffers: Backup | None = None
        self._has_run = False

    @property
    def has_terms(self) -> bool:
        return self._weights_of is not None

    def run(self, function: Callable[[MicroBatch], T], sync: bool | None) -> list[T]:
        """With `sync`, the backend reduces gradients in the last micro-batch. `None` is for a pass without a graph."""
        if not self._has_run:
            self._buffers, self._has_run = None if self._once else self._runner.buffers.backup(complete=True), True
            return self._run(function, sync, replay=False)
        with self._leaving_no_trace():
            if self._buffers:
                self._buffers.restore()
            return self._run(function, sync, replay=True)

    def run_loss(self, batch: MicroBatch, all_gather: AllGather | None) -> tuple[Tensor, LossResult]:
        context = self._job.progress.step, True, self._job.fetcher.source, all_gather
        total, result = self._runner.run_loss(self.path, batch.data, batch.size, *context, term_weights=self._terms)
        if bool(result.terms) != self.has_terms:
            message = "must both return LossResult.from_terms and have term_weights(batch), or neither"
            raise ConfigError(message, self.path)
        return total, result

    def _run(self, function: Callable[[MicroBatch], T], sync: bool | None, replay: bool) -> list[T]:
        mesh, returned = self._runner.mesh, []
        for index, (data, size) in enumerate(self._parts):
            if replay:
                self._runner.generators.restore(self._rng_states[index])
            elif not self._once:
                self._rng_states.append(self._runner.generators.snapshot())
            batch = MicroBatch(self, index, data if self._once else copied(data), size)  # a loss may work in place
            accumulates = sync is False or (sync and index + 1 < len(self._parts))
            if size and not accumulates:
                returned.append(function(batch))
                continue
            with ExitStack() as stack:
                if accumulates:
                    stack.enter_context(mesh.backend.accumulating())
                if not size:
                    stack.enter_context(self._leaving_no_trace())
                returned.append(function(batch))
        return returned

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with self._runner.generators.preserved(), self._runner.buffers.preserved():
            yield

    def _sum_term_weights(self, scalars: StepScalars) -> Mapping[str, Number]:
        assert self._weights_of is not None
        given = [(self._weights_of(data), bool(size)) for data, size in self._parts]
        names = sorted(given[0][0])
        sums = [sum(scalars.value(weights[name]) * real for weights, real in given) for name in names]
        sums = scalars.all_reduce(sums)[0]
        self.term_weight = sum(sums)
        return {name: nonzero(weight) for name, weight in zip(names, sums, strict=True)}
