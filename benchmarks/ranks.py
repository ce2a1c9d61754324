"""Two ranks of one thread each, over gloo on loopback, beside hand-written DDP."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import loops, tasks
from benchmarks.measuring import Bench, Row
from benchmarks.tasks import Loop, Stopwatch, Task

RANKS = 2


def with_drawbar(task: Task, model: nn.Module, stopwatch: Stopwatch, **training: Any) -> None:
    """A callback ticks, since the check of a split batch runs the loss too."""
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(shared := [folder])
        keywords = {"backend": "ddp", "loss": task.loss, "callbacks": [stopwatch]}
        loops.with_drawbar(task, model, stopwatch, training={"save_dir": shared[0], **training}, **keywords)
        dist.barrier()


def by_hand(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    share = copy.copy(task)
    share.order = task.order.chunk(RANKS, dim=1)[dist.get_rank()].contiguous()
    loops.by_indexing(share, DistributedDataParallel(model, gradient_as_bucket_view=True), stopwatch)


def race_on_ranks(bench: Bench, task: Task, contenders: Mapping[str, Loop]) -> dict[str, list[float]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    results = torch.multiprocessing.get_context("fork").SimpleQueue()

    def on_rank(rank: int, meeting: str) -> None:
        store = dist.FileStore(meeting, RANKS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))
        seconds = tasks.race(bench, task, contenders, rounds=9)
        dist.destroy_process_group()
        if rank == 0:
            results.put(seconds)

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(on_rank, (f"{folder}/store",), RANKS, start_method="fork")
    return results.get()


def rows(bench: Bench) -> Iterator[Row]:
    named: dict[str, Callable[[], Task]] = {
        "transformer": partial(tasks.language_model, bench, batch_size=16, steps=5),
        # With a mask, DDP's mean of the ranks' means is another gradient than Drawbar's mean over all targets.
        "masked_regression": partial(tasks.masked_regression, bench, masked=False),
    }
    for name, build in named.items():
        with bench.attempt(what := f"two ranks, {name} / hand-written DDP"):
            seconds = race_on_ranks(bench, task := build(), {"Drawbar": with_drawbar, "by hand": by_hand})
            yield Row(what, *([task.batch_size / each for each in own] for own in seconds.values()), "samples/s")
