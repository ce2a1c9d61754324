"""What `micro_batch_size` and `deterministic` cost, against the same split by accumulation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from benchmarks import loops, ranks, tasks
from benchmarks.measuring import Bench, Row
from benchmarks.tasks import Stopwatch, Task


def in_one_process(task: Task, model: nn.Module, stopwatch: Stopwatch, **training: Any) -> None:
    loops.with_drawbar(task, model, stopwatch, loss=task.loss, callbacks=[stopwatch], training=training)


def rows(bench: Bench) -> Iterator[Row]:
    task = tasks.language_model(bench, batch_size=16, steps=5)
    splits: dict[str, dict[str, Any]] = {
        "accumulation": {"gradient_accumulation": 2},
        "micro_batch_size": {"micro_batch_size": 4},
        "with deterministic": {"micro_batch_size": 4, "deterministic": True},
    }
    contenders = {name: partial(ranks.with_drawbar, **training) for name, training in splits.items()}
    seconds = ranks.race_on_ranks(bench, task, contenders)
    for name in list(splits)[1:]:
        yield Row(f"two ranks, transformer: {name} / accumulation", seconds[name], seconds["accumulation"], "s")

    contenders = {"micro_batch_size": partial(in_one_process, micro_batch_size=8)}
    contenders["accumulation"] = partial(in_one_process, gradient_accumulation=4)
    seconds = tasks.race(bench, tasks.masked_regression(bench), contenders, rounds=9)
    yield Row("one process, masked_regression: micro_batch_size / accumulation", *seconds.values(), "s")
