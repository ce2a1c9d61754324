"""The rows of `make bench` that a GPU changes: a step, `compile: step`, the first save and fine-tuning.

    python benchmarks/gpu.py [--device cuda] [--width 512] [--steps 200]

It needs no network. `--device cpu --width 16 --steps 3` only shows that the script runs.
"""

import argparse
import contextlib
import importlib.util
import io
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import drawbar

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import saving, table, tasks
from benchmarks.measuring import Bench, Row
from benchmarks.tasks import Batch, Stopwatch, Task


def transformer(width: int, steps: int) -> Task:
    def build() -> nn.Module:
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(4))
        )

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return (model(batch["x"]) - batch["x"]).square().mean()

    return Task(build, loss, loss, {"x": torch.randn(256, min(width, 128), width)}, 64, warm_up=5, steps=steps)


def by_hand(task: Task, bench: Bench) -> float:
    """It never waits for the device. Batches come from the host, as Drawbar's do."""
    model, stopwatch = task.model().to(bench.device), Stopwatch(task, bench.clock)
    optimizer = tasks.fused_adamw(model)
    for batch in task:
        pinned = {name: each if bench.device == "cpu" else each.pin_memory() for name, each in batch.items()}
        optimizer.zero_grad()
        task.mean_loss(
            model, {name: each.to(bench.device, non_blocking=True) for name, each in pinned.items()}
        ).backward()
        optimizer.step()
        stopwatch.tick()
    return stopwatch.seconds_a_step()


def with_drawbar(task: Task, bench: Bench, precision: str | None = None, **training: Any) -> float:
    keys = {"model": task.model(), "loss": task.loss, "train_data": drawbar.TensorSource(task.data)}
    stopwatch, training = Stopwatch(task, bench.clock), training | {"device": bench.device}
    tasks.fit(len(task), task.batch_size, training, precision=precision, callbacks=[stopwatch], **keys)
    return stopwatch.seconds_a_step()


def steps(bench: Bench, name: str, task: Task, variants: dict[str, dict[str, Any]]) -> Iterator[Row]:
    contenders = {variant: partial(with_drawbar, task, bench, **options) for variant, options in variants.items()}
    seconds = bench.take_turns(contenders | {"by hand": partial(by_hand, task, bench)}, rounds=2, warm_up=0)
    for variant in variants:
        yield Row(f"a step, {name}, {variant} / by hand in fp32", seconds[variant], seconds["by hand"], "s")


def first_save(bench: Bench) -> Iterator[Row]:
    held = saving.with_drawbar(bench, delay=100 * (bench.device != "cpu")).held[0]
    yield Row("held up by a run's first save / a copy", [held], [saving.by_copying(bench)], "s")


def rows(bench: Bench, width: int, count: int) -> Iterator[Row]:
    compiled = {} if bench.tiny else {"compile: step": {"compile": "step"}}
    narrow = {} if bench.tiny else {"bf16": {"precision": "bf16"}}
    topics = {
        "transformer": lambda: steps(bench, "transformer", transformer(width, count), {"eager": {}} | narrow),
        "first save": partial(first_save, bench),
        "tiny": lambda: steps(bench, "masked_regression", tasks.masked_regression(bench), {"eager": {}} | compiled),
        "six layers": lambda: steps(bench, "six layers", tasks.six_layers(bench), {"eager": {}} | compiled),
    }
    if importlib.util.find_spec("drawbar_hf") and not bench.tiny:
        topics["fine-tuning"] = lambda: importlib.import_module("benchmarks.fine_tuning").rows(bench, rounds=1)
    for name, topic in topics.items():
        with bench.attempt(name):
            yield from topic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if (on_gpu := options.device != "cpu") and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")

    def clock() -> float:
        torch.get_device_module(options.device).synchronize()
        return time.perf_counter()

    print(f"{torch.cuda.get_device_name(options.device) if on_gpu else 'CPU'}, torch {torch.__version__}")
    shown = sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        bench = Bench(Path(folder), tiny=not on_gpu, clock=clock, device=options.device, offline=True)
        for row in rows(bench, options.width, options.steps):
            print(table.line(row, markdown=False), file=shown, flush=True)
    if bench.failures:
        sys.exit(f"Not measured: {', '.join(bench.failures)}")


if __name__ == "__main__":
    main()
