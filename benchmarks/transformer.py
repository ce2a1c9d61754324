"""Tokens a second of a 4-layer transformer of width 256, with `bf16` and `compile`, on two threads."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import loops, tasks
from benchmarks.measuring import Bench, Row, cpu_time
from benchmarks.tasks import Batch, Stopwatch, Task


def with_drawbar(task: Task, model: nn.Module, stopwatch: Stopwatch, bf16: bool) -> None:
    """A callback ticks, since a tick in the loss would break the compiled graph."""
    tuning = {"precision": "bf16" if bf16 else None, "training": {"compile": True}}
    loops.with_drawbar(task, model, stopwatch, loss=task.loss, callbacks=[stopwatch], **tuning)


def by_hand(task: Task, model: nn.Module, stopwatch: Stopwatch, bf16: bool) -> None:
    compiled = torch.compile(task.mean_loss)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return compiled(model, batch)

    loops.by_hand(model, stopwatch.before(loss), task)


def tokens_a_second(bench: Bench, bf16: bool) -> list[list[float]]:
    emulated = bf16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    batch_size, steps = (2, 2) if emulated else (8, 5)
    task = tasks.language_model(bench, batch_size, steps)
    contenders = {"Drawbar": partial(with_drawbar, bf16=bf16), "by hand": partial(by_hand, bf16=bf16)}
    seconds = tasks.race(bench, task, contenders, rounds=15, tolerance=0.1 if bf16 else 0.01)
    tokens = batch_size * task.data["targets"].shape[1]
    return [[tokens / each for each in own] for own in seconds.values()]


def rows(bench: Bench) -> Iterator[Row]:
    # Threads spin while they wait for each other, which CPU time would count.
    torch.set_num_threads(1 if bench.tiny or bench.clock is cpu_time else 2)
    if bench.tiny:
        torch.compiler.set_stance("force_eager")  # compiling takes long at any size
    # A CPU that emulates bf16 is so slow at it that any cost of the loop is hidden. In fp32 it shows.
    for precision in ("bf16", "fp32"):
        with bench.attempt(what := f"transformer, compiled, {precision} / by hand, tuned alike"):
            torch.compiler.reset()  # or the second batch size would be compiled as a dynamic one
            yield Row(what, *tokens_a_second(bench, precision == "bf16"), "tokens/s")
