"""A step under `compile: step` beside the fused hand-written loop, and how long the first one takes to come."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial

from torch import nn

from benchmarks import loops, startup, tasks
from benchmarks.measuring import Bench, Row
from benchmarks.tasks import Stopwatch, Task


def compiled(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    """A callback ticks, since the loss's Python no longer runs."""
    loops.with_drawbar(task, model, stopwatch, loss=task.loss, callbacks=[stopwatch], training={"compile": "step"})


def steps(bench: Bench) -> Iterator[Row]:
    for name, build in {"masked_regression": tasks.masked_regression, "six layers": tasks.six_layers}.items():
        contenders = {"by hand": loops.by_indexing, "Drawbar": compiled}
        seconds = tasks.race(bench, build(bench), contenders, rounds=11, tolerance=0.1)
        yield Row(f"compile: step, {name} / by hand, fed by indexing", seconds["Drawbar"], seconds["by hand"], "s")


def first_step(bench: Bench) -> Iterator[Row]:
    cache = tempfile.mkdtemp(dir=bench.folder)
    eager = startup.to_first_step(bench)
    cached = partial(eager, "training.compile=step", TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache)

    def cold() -> None:
        shutil.rmtree(cache)
        os.mkdir(cache)
        cached()

    contenders = {"cold": bench.timed(cold), "cached": bench.timed(cached), "eager": bench.timed(eager)}
    seconds = bench.take_turns(contenders, rounds=3, warm_up=0)
    for name in ("cold", "cached"):
        yield Row(f"command to first step: compile: step, {name} / eager", seconds[name], seconds["eager"], "s")


def rows(bench: Bench) -> Iterator[Row]:
    yield from steps(bench)
    if not bench.tiny:
        yield from first_step(bench)
