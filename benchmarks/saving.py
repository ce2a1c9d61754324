"""How long a save of 1 GiB holds training up, and what it takes in memory."""

from __future__ import annotations

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, median

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import drawbar
from benchmarks import tasks
from benchmarks.measuring import Bench, Row, in_new_process, peak_resident

SAVES = 3
QUIET_STEPS = 2  # before each save, with no write under way


def network(bench: Bench, frozen: bool = False, wide: bool = False) -> nn.ModuleList:
    """1 GiB to save: with AdamW's state, or three times the layers, of which all but one are frozen."""
    width, layers = bench.size((2991, 10) if wide else (1026, 85), (600, 1))
    layer = nn.Linear(width, width)
    model = nn.ModuleList(copy.deepcopy(layer) for _ in range(3 * layers if frozen else layers))
    model[:-1].requires_grad_(not frozen)
    return model


def loss(model: nn.ModuleList, batch: Tensor) -> Tensor:
    return sum(layer(batch).square().mean() for layer in model)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        state |= {f"{name}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return state


class Measured(BaseException):
    """Leaves a run without one more save."""


class Saves:
    """Asks for saves. Training is held up from the end of such a step to the start of the next."""

    def __init__(self, clock: Callable[[], float], delay: int) -> None:
        """`delay` are further steps before the first save."""
        self.clock, self.delay = clock, delay
        self.held: list[float] = []
        self.quiet_steps: list[float] = []
        self.steps_beside_write: list[float] = []
        self.state_bytes = self.peak_before = self.added_bytes = 0
        self.asked = self.committed = 0
        self.started = self.ended = 0.0

    @drawbar.hookimpl
    def on_step_start(self) -> None:
        self.started = self.clock()
        if len(self.held) < self.asked:
            self.held.append(self.started - self.ended)

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self.peak_before = self.peak_before or peak_resident()  # the save's buffers are made after the first step
        if run.step > 1 + self.delay:  # the first allocates
            steps = self.steps_beside_write if self.committed < self.asked else self.quiet_steps
            steps.append(self.clock() - self.started)
        if self.committed == SAVES:
            self.added_bytes = peak_resident() - self.peak_before
            raise Measured
        if len(self.quiet_steps) == QUIET_STEPS * (self.asked + 1):
            self.state_bytes = sum(tensor.nbytes for tensor in state_of(run.model, run.optimizer).values())
            self.asked += 1
            run.request_checkpoint()
        self.ended = self.clock()

    @drawbar.hookimpl
    def on_checkpoint(self) -> None:
        self.committed += 1


def with_drawbar(bench: Bench, frozen: bool = False, wide: bool = False, delay: int = 0) -> Saves:
    model, saves, never = network(bench, frozen, wide), Saves(bench.clock, delay), 10**9
    source = drawbar.TensorSource(torch.randn(64, model[0].in_features))
    training = {"checkpoint_every_n": never, "checkpoint_max_to_keep": 1, "device": bench.device}
    with contextlib.suppress(Measured):
        tasks.fit(never, 8, training, model=model, loss=loss, train_data=source, callbacks=[saves])
    return saves


def trained_state(bench: Bench) -> dict[str, Tensor]:
    optimizer = tasks.fused_adamw(model := network(bench).to(bench.device))
    loss(model, torch.randn(8, model[0].in_features, device=bench.device)).backward()
    optimizer.step()
    return state_of(model, optimizer)


def by_copying(bench: Bench) -> float:
    pairs = [
        (each.cpu().pin_memory() if each.is_cuda else each.clone(), each) for each in trained_state(bench).values()
    ]
    copy_all = bench.timed(lambda: [buffer.copy_(tensor, non_blocking=True) for buffer, tensor in pairs])
    return median(copy_all() for _ in range(SAVES))


def with_async_save(bench: Bench) -> float:
    """Its second save, with a stager that keeps its buffers from the first."""
    state, stager = trained_state(bench), DefaultStager(StagingOptions(False, False, False, False))
    warnings.simplefilter("ignore")  # that there is no process group
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            start = bench.clock()
            written = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)
            held = bench.clock() - start
            written.result()
    return held


def with_torch_save(bench: Bench) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return bench.timed(partial(torch.save, trained_state(bench), f"{folder}/state.pt"))()


def rows(bench: Bench) -> Iterator[Row]:
    contenders = {
        "trained": with_drawbar,
        "later": partial(with_drawbar, delay=7),
        "copying it into kept buffers": by_copying,
        "frozen": partial(with_drawbar, frozen=True),
        "torch's async save": with_async_save,
        "torch.save": with_torch_save,
    }
    turns = {name: partial(in_new_process, contender, bench) for name, contender in contenders.items()}
    seconds = bench.take_turns(turns, rounds=3, warm_up=0)
    runs, frozen_runs = seconds.pop("trained"), seconds.pop("frozen")
    later, copying = seconds.pop("later"), seconds["copying it into kept buffers"]
    held, frozen_held = ([mean(run.held[1:]) for run in each] for each in (runs, frozen_runs))
    for name, theirs in seconds.items():
        yield Row(f"held up by saving 1 GiB / {name}", held, theirs, "s")
    for step, each in ((10, later), (3, runs)):
        yield Row(
            f"held up by a run's first save, at step {step} / that copy", [run.held[0] for run in each], copying, "s"
        )
    # The allocator hands wide gradients back to the system. Narrow ones fragment its heap, with or without saves.
    wide = in_new_process(partial(with_drawbar, wide=True), bench)
    yield Row("peak memory that saving adds / the state", [wide.added_bytes], [wide.state_bytes], "B")
    beside, quiet = [median(run.steps_beside_write) for run in runs], [median(run.quiet_steps) for run in runs]
    yield Row("a step: while the save is written / otherwise", beside, quiet, "s")
    yield Row("held up by saving 1 GiB, frozen / that copy", frozen_held, copying, "s")
    first = [run.held[0] for run in frozen_runs]
    yield Row("held up by its first save, frozen / torch.save", first, seconds["torch.save"], "s")
