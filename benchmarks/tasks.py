"""What the contenders train, and the proof that they all did the same."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import drawbar
from benchmarks.measuring import ROOT, Bench

Batch = dict[str, Tensor]

LEARNING_RATE = 1e-3


@dataclass
class Task:
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Batch], drawbar.LossResult]
    mean_loss: Callable[[nn.Module, Batch], Tensor]
    """The same loss, as it is written without Drawbar."""
    data: Batch
    batch_size: int
    warm_up: int
    steps: int
    """Those that are timed, after the warm-up."""
    order: Tensor = field(init=False)
    """Each step's samples in Drawbar's order. The others are handed them, and so shuffle for free."""

    def __post_init__(self) -> None:
        self.order = _order(len(next(iter(self.data.values()))), self.batch_size, self.warm_up + self.steps + 1)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[Batch]:
        """The fastest feed there is: one indexing of each tensor a step."""
        for rows in self.order.unbind():
            yield {name: tensor.index_select(0, rows) for name, tensor in self.data.items()}


def _order(size: int, batch_size: int, steps: int) -> Tensor:
    batches = []

    def note(model: nn.Module, batch: Batch) -> Tensor:
        batches.append(batch["row"])
        return model(torch.ones(1))

    source = drawbar.TensorSource({"row": torch.arange(size)})
    fit(steps, batch_size, model=nn.Linear(1, 1), loss=note, train_data=source)
    return torch.stack(batches)


def fit(steps: int, batch_size: int, training: Mapping[str, Any] | None = None, **keywords: Any) -> None:
    """Drawbar through its public entry, with its default checks, logging and saving."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"num_train_steps": steps, "global_batch_size": batch_size, "device": "cpu", "save_dir": folder}
        optimizer = {"lr": LEARNING_RATE, "weight_decay": 0}
        with drawbar.Trainer(optimizer=optimizer, training={**settings, **(training or {})}, **keywords) as trainer:
            trainer.fit()


def fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)


class Stopwatch:
    """Ticks once a step, always at the same place in it, and so times whole steps apart from any start or end."""

    def __init__(self, task: Task, clock: Callable[[], float]) -> None:
        self._marks, self._clock = (task.warm_up + 1, task.warm_up + 1 + task.steps), clock
        self._ticks = 0
        self._times: list[float] = []

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks in self._marks:
            self._times.append(self._clock())

    def before(self, loss: Callable[[nn.Module, Batch], Any]) -> Callable[[nn.Module, Batch], Any]:
        """In the loss, it costs every contender the same, and needs no callback."""

        def ticking(model: nn.Module, batch: Batch) -> Any:
            if torch.is_grad_enabled():  # the probe at each of Drawbar's saves is no step
                self.tick()
            return loss(model, batch)

        return ticking

    @drawbar.hookimpl
    def on_step_end(self) -> None:
        self.tick()

    def seconds_a_step(self) -> float:
        first, last = self._marks
        if self._ticks != last:
            raise RuntimeError(f"{self._ticks} steps were taken, not {last}")
        return (self._times[1] - self._times[0]) / (last - first)


Loop = Callable[[Task, nn.Module, Stopwatch], None]


class _Lap(NamedTuple):
    seconds: float
    change: Tensor


def race(
    bench: Bench, task: Task, loops: Mapping[str, Loop], rounds: int, tolerance: float = 1e-3
) -> dict[str, list[float]]:
    """Each loop's seconds a step, by round. All must move the weights as the first does, within `tolerance` of that."""

    def lap(loop: Loop) -> _Lap:
        model, stopwatch = task.model(), Stopwatch(task, bench.clock)
        start = parameters_to_vector(model.parameters()).detach()
        loop(task, model, stopwatch)
        return _Lap(stopwatch.seconds_a_step(), parameters_to_vector(model.parameters()).detach() - start)

    laps = bench.take_turns({name: lambda loop=loop: lap(loop) for name, loop in loops.items()}, rounds)
    first = next(iter(laps))
    expected = laps[first][0].change
    for name, own in laps.items():
        for _, change in own:
            if not (apart := (change - expected).norm() / expected.norm()) <= tolerance:
                raise RuntimeError(f"'{name}' did not do the work of '{first}': their updates are {apart:.2%} apart")
    return {name: [seconds for seconds, _ in own] for name, own in laps.items()}


@functools.cache
def recipe_of(example: str) -> ModuleType:
    """Known by a name, which the compiler needs, and leaving no bytecode in the example's folder."""
    path = ROOT / "examples" / example / "recipe.py"
    recipe = sys.modules[example] = ModuleType(example)
    exec(compile(path.read_text("utf-8"), path, "exec"), vars(recipe))
    return recipe


def masked_regression(bench: Bench, masked: bool = True) -> Task:
    """The timed steps hold ten of Drawbar's logged rows and one of its saves, as any thousand do."""
    recipe = recipe_of("masked_regression")
    data = recipe.rows(1024, seed=0).tree
    data["mask"] |= not masked

    def mean_loss(model: nn.Module, batch: Batch) -> Tensor:
        errors = torch.where(batch["mask"], model(batch["inputs"]) - batch["targets"], 0.0)
        return errors.square().sum() / batch["mask"].sum()

    return Task(recipe.mlp, recipe.masked_mse, mean_loss, data, 32, *bench.size((200, 1000), (2, 10)))


def six_layers(bench: Bench) -> Task:
    """The same task, with six layers of width 128 and layer norm."""

    def build() -> nn.Module:
        blocks = [(nn.Linear(inputs, 128), nn.LayerNorm(128), nn.GELU()) for inputs in [4] + [128] * 5]
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(128, 2))

    task = masked_regression(bench)
    task.build = build
    return task


def language_model(bench: Bench, batch_size: int, steps: int) -> Task:
    """The transformer of examples/byte_lm with 4 layers of width 256, on 128 bytes of its prose a sample."""
    recipe = recipe_of("byte_lm")
    width, layers, context = bench.size((256, 4, 128), (16, 1, 8))
    data = {name: tensor.contiguous() for name, tensor in recipe.Windows("prose", context)[torch.arange(1024)].items()}

    def build() -> nn.Module:
        return recipe.ByteTransformer(width, layers, heads=4, ngrams=1)

    def cross_entropy(model: nn.Module, batch: Batch, reduction: str = "mean") -> Tensor:
        logits = model(batch["inputs"]).flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch["targets"].flatten(), reduction=reduction)

    def loss(model: nn.Module, batch: Batch) -> drawbar.LossResult:
        return drawbar.LossResult(total=cross_entropy(model, batch, "sum"), weight=batch["targets"].numel())

    return Task(build, loss, cross_entropy, data, batch_size, warm_up=1, steps=bench.size(steps, 2))
