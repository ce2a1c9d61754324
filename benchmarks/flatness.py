"""Whether anything grows with the steps of a run, or with the size of its data."""

from __future__ import annotations

import multiprocessing
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil

import drawbar
from benchmarks import tasks
from benchmarks.measuring import Bench, Row
from benchmarks.tasks import Batch, Task


class Repeated:
    """A source of any length that takes no memory."""

    draws_random = False

    def __init__(self, data: Batch, length: int) -> None:
        self.rows, self.length, self.fingerprint = drawbar.TensorSource(data), length, str(length)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Batch:
        return self.rows[index % len(self.rows)]

    def read_batch(self, indices: Sequence[int]) -> Batch:
        return self.rows.read_batch(np.asarray(indices) % len(self.rows))


class Ageing:
    """Times a run's last stretches of steps. After each, a new run takes a turn, to cancel the machine's drift."""

    def __init__(self, bench: Bench, task: Task, stretches: int, young_run: Callable[[], float]) -> None:
        self.clock, self.task, self.young_run = bench.clock, task, young_run
        self.timed = range(stretches)[-(bench.rounds or bench.size(15, 1)) :]
        self.started = 0.0
        self.old: list[float] = []
        self.young: list[float] = []
        self.resident: list[int] = []

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        done, rest = divmod(run.step - self.task.warm_up, self.task.steps)
        if rest:
            return
        if done - 1 in self.timed:
            self.old.append((self.clock() - self.started) / self.task.steps)
            self.young.append(self.young_run())
        self.resident.append(psutil.Process().memory_info().rss)
        self.started = self.clock()


def age(bench: Bench, task: Task, stretches: int, young_run: Callable[[], float]) -> Ageing:
    """With evaluation too, and with every checkpoint kept, so that all that could grow is there."""
    tasks.fit(
        task.warm_up + stretches * task.steps,
        task.batch_size,
        model=task.model(),
        loss=task.loss,
        train_data=drawbar.TensorSource(task.data),
        validation_data=drawbar.TensorSource({name: tensor[:128] for name, tensor in task.data.items()}),
        callbacks=[ageing := Ageing(bench, task, stretches, young_run)],
    )
    return ageing


def first_stretch(bench: Bench) -> float:
    return age(bench, tasks.masked_regression(bench), 1, young_run=lambda: 0.0).old[0]


def long_run(bench: Bench, task: Task) -> Iterator[Row]:
    stretches = bench.size(200, 20)
    steps, early = stretches * task.steps, stretches // 20
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other_process:

        def young_run() -> float:
            return other_process.submit(first_stretch, bench).result()

        young_run()  # starts the process, while this one is young too
        ageing = age(bench, task, stretches, young_run)
    yield Row(f"a step: near step {steps:,} / in a new run", ageing.old, ageing.young, "s")
    what = f"resident memory: at step {steps:,} / at step {early * task.steps:,}"
    yield Row(what, [ageing.resident[-1]], [ageing.resident[early]], "B")


def peak_allocated(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def large_data(bench: Bench, task: Task) -> Iterator[Row]:
    def train(length: int) -> None:
        source = Repeated(task.data, length)
        tasks.fit(len(task), task.batch_size, model=task.model(), loss=task.loss, train_data=source)

    runs = {"large": partial(train, 10**9), "small": partial(train, 10**5)}
    seconds = bench.take_turns({name: bench.timed(run) for name, run in runs.items()}, rounds=15)
    what = "10⁹ samples / 10⁵"
    yield Row(f"a run of {len(task):,} steps: {what}", seconds["large"], seconds["small"], "s")
    peaks = bench.take_turns({name: partial(peak_allocated, run) for name, run in runs.items()}, rounds=3, warm_up=0)
    yield Row(f"its peak allocation: {what}", peaks["large"], peaks["small"], "B")


def rows(bench: Bench) -> Iterator[Row]:
    task = tasks.masked_regression(bench)
    with bench.attempt("a long run"):
        yield from long_run(bench, task)
    with bench.attempt("10⁹ samples"):
        yield from large_data(bench, task)
