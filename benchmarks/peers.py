"""Time a step of examples/masked_regression beside other trainers.

Each has the fused optimizer and the fastest feed, and is spared all logging, saving, clipping and progress bars.
Each imports its own library, so that a broken one costs only its row.
"""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import loops, tasks
from benchmarks.measuring import Bench, Row
from benchmarks.tasks import Batch, Stopwatch, Task, fused_adamw


def with_ignite(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    import ignite.engine

    optimizer, loss = fused_adamw(model), stopwatch.before(task.mean_loss)

    def step(engine: ignite.engine.Engine, batch: Batch) -> None:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    ignite.engine.Engine(step).run(task)


def with_accelerate(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    import accelerate

    accelerator, loss = accelerate.Accelerator(cpu=True), stopwatch.before(task.mean_loss)
    model, optimizer = accelerator.prepare(model, fused_adamw(model))
    for batch in task:
        optimizer.zero_grad()
        accelerator.backward(loss(model, batch))
        optimizer.step()


def with_lightning(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    loss = stopwatch.before(task.mean_loss)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Batch) -> Tensor:
            return loss(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return fused_adamw(self.model)

    lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True).fit(Module(), task)


def with_transformers(task: Task, model: nn.Module, stopwatch: Stopwatch) -> None:
    import transformers

    loss = stopwatch.before(task.mean_loss)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return task

        def compute_loss(self, model: nn.Module, inputs: Batch, **_: Any) -> Tensor:
            return loss(model, inputs)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=len(task),
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=task, optimizers=(fused_adamw(model), None)).train()


PEERS = {
    "Ignite": with_ignite,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "transformers' Trainer": with_transformers,
}


def rows(bench: Bench) -> Iterator[Row]:
    task = tasks.masked_regression(bench)
    for peer, loop in PEERS.items():
        with bench.attempt(what := f"a step / {peer}"):
            seconds = tasks.race(bench, task, {"Drawbar": loops.with_drawbar, peer: loop}, rounds=11)
            yield Row(what, seconds["Drawbar"], seconds[peer], "s")
