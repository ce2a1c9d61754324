"""Two ranks that split each layer: a step beside hand-written `parallelize_module`, and a rank's peak memory."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import drawbar
from benchmarks import loops, ranks, tasks
from benchmarks.measuring import ROOT, Bench, Row, peak_resident
from benchmarks.tasks import Batch, Stopwatch, Task

PLAN = {f"*.{name}": "colwise" for name in ("q", "k", "v", "up")} | {"*.out": "rowwise", "*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.before(x)
        heads = (each(normed).unflatten(-1, (-1, 32)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.between(x))))


def blocks(width: int, count: int = 4) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(count)))


def table(width: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(1000 * width, 64), nn.Linear(64, 64))


def inputs(width: int, ids: bool = False) -> drawbar.TensorSource:
    return drawbar.TensorSource({"x": torch.arange(64) if ids else torch.randn(16, 128, width)})


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(batch["x"]).square().mean()


def with_drawbar(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(shared := [folder])
        keywords = {"backend": {"use": "ddp", "tensor_parallel": 2, "tensor_plan": PLAN}, "callbacks": [stopwatch]}
        loops.with_drawbar(task, model, stopwatch, training={"save_dir": shared[0]}, loss=loss, **keywords)
        dist.barrier()
    _gather(model)


def by_hand(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    styles = {name: ColwiseParallel() if style == "colwise" else RowwiseParallel() for name, style in PLAN.items()}
    parallelize_module(model, DeviceMesh.from_group(dist.group.WORLD, "cpu"), styles)
    groups = [{"params": [p for p in model.parameters() if isinstance(p, DTensor) == split]} for split in (True, False)]
    optimizer, timed = (
        torch.optim.AdamW(groups, tasks.LEARNING_RATE, weight_decay=0, fused=True),
        stopwatch.before(loss),
    )
    for batch in task:
        optimizer.zero_grad()
        timed(model, batch).backward()
        optimizer.step()
    _gather(model)


def _gather(model: nn.Module) -> None:
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if isinstance(parameter, DTensor):
                setattr(layer, name, nn.Parameter(parameter.full_tensor()))


class Peak:
    """From before the model is built to the end of the first save."""

    def __init__(self, path: str) -> None:
        torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # its first use imports much of torch
        self.path, self.before = Path(path), peak_resident()

    @drawbar.hookimpl
    def on_checkpoint(self, run: drawbar.Run) -> None:
        most = max(run.gather(peak_resident() - self.before))
        if run.rank == 0:
            self.path.write_text(str(most))


def peak(bench: Bench, count: int, model: str, plan: dict[str, str]) -> int:
    folder, width = Path(tempfile.mkdtemp(dir=bench.folder)), bench.size(1024, 64)
    config: dict[str, Any] = {
        "model": {"use": f"{__name__}:{model}", "width": width},
        "loss": f"{__name__}:loss",
        "train_data": {"use": f"{__name__}:inputs", "width": width, "ids": model == "table"},
        "backend": {"use": "ddp", "tensor_parallel": count, "tensor_plan": plan} if count > 1 else "single",
        "callbacks": {"peak": {"use": f"{__name__}:Peak", "path": str(folder / "peak")}},
        "training": {"save_dir": str(folder / "run"), "num_train_steps": 2, "global_batch_size": 4, "device": "cpu"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    # With a fixed threshold, glibc gives freed tensors back, and the resident size follows what is in use.
    env = os.environ | {"PYTHONPATH": str(ROOT), "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "drawbar", "run", folder / "config.json", f"--nproc={count}"]
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
    return int((folder / "peak").read_text())


def rows(bench: Bench) -> Iterator[Row]:
    width = bench.size(256, 64)
    task = Task(lambda: blocks(width), loss, loss, inputs(width).tree, 8, warm_up=1, steps=bench.size(5, 1))
    seconds = ranks.race_on_ranks(bench, task, {"Drawbar": with_drawbar, "by hand": by_hand})
    speeds = ([task.batch_size / each for each in own] for own in seconds.values())
    yield Row("tensor_parallel: 2, transformer / parallelize_module", *speeds, "samples/s")
    for name, model, plan in ("transformer", "blocks", PLAN), ("embedding table", "table", {"0": "rowwise"}):
        sizes = ([peak(bench, count, model, plan)] for count in (2, 1))
        yield Row(f"tensor_parallel: 2, {name}: a rank's peak memory / one process", *sizes, "B")
