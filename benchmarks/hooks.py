"""What hooks add to a step of examples/masked_regression."""

from __future__ import annotations

import cProfile
import dataclasses
import pstats
from collections.abc import Iterator
from functools import partial
from typing import Any

import drawbar
from benchmarks import loops, tasks
from benchmarks.measuring import Bench, Row
from drawbar.train import hooks


class AtStart:
    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        pass


class AtStepEnd:
    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        pass


class AllThroughStep(AtStepEnd):
    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        pass

    @drawbar.hookimpl
    def on_batch_end(self, run: drawbar.Run, batch: Any, result: drawbar.LossResult) -> None:
        pass

    @drawbar.hookimpl
    def on_before_optimizer_step(self, run: drawbar.Run) -> None:
        pass


def with_ten(callback: type) -> tasks.Loop:
    return partial(loops.with_drawbar, callbacks={f"empty{number}": callback() for number in range(10)})


def calls_to_dispatch(task: tasks.Task, loop: tasks.Loop) -> float:
    """In a step that neither logs nor saves. No clock can tell a very short time from none, but a count can."""
    task, profile = dataclasses.replace(task, warm_up=2, steps=10), cProfile.Profile()
    switches = iter([profile.enable, profile.disable])
    loop(task, task.model(), tasks.Stopwatch(task, clock=lambda: next(switches)()))
    counts = pstats.Stats(profile).stats.items()
    return sum(calls for (file, _, _), (_, calls, *_) in counts if file == hooks.__file__) / task.steps


def rows(bench: Bench) -> Iterator[Row]:
    task = tasks.masked_regression(bench)
    idle, busy = ([calls_to_dispatch(task, with_ten(callback))] for callback in (AtStart, AllThroughStep))
    yield Row("dispatch in a step: hooks that nobody implements / that ten do", idle, busy, "calls")
    kinds = {"no hook of a step": AtStart, "on_step_end": AtStepEnd, "all 4 hooks of a step": AllThroughStep}
    contenders = {"none": loops.with_drawbar} | {name: with_ten(callback) for name, callback in kinds.items()}
    seconds = tasks.race(bench, task, contenders, rounds=21)
    for name in kinds:
        yield Row(f"a step: ten empty callbacks with {name} / none", seconds[name], seconds["none"], "s")
