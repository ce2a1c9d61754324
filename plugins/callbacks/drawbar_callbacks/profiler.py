"""Traces of a few steps."""

from __future__ import annotations

import gzip
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import attrs
import torch.profiler

import drawbar
from drawbar_callbacks.common import log, require_positive, write_new

_MAX_OPERATORS = 40


@attrs.define(kw_only=True, eq=False, slots=False)
class Profiler:
    """Runs torch's profiler for `steps` steps from `start_step` on, and again every `every_n` steps if that is set.

    Each of `ranks` writes a trace to profiles/ in the run's directory, and publishes a table of its costliest
    operators. `shapes`, `memory` and `stacks` add to the trace, and slow the traced steps further.
    """

    only_observes = True

    start_step: int = 10
    steps: int = 3
    every_n: int | None = None
    ranks: Sequence[int] | Literal["all"] = (0,)
    shapes: bool = False
    memory: bool = False
    stacks: bool = False

    def __attrs_post_init__(self) -> None:
        require_positive(self, "start_step", "steps", "every_n")
        if self.every_n is not None and self.every_n < self.steps:
            raise drawbar.ConfigError(f"must be at least `steps`, which is {self.steps}", "every_n")
        self._profile: torch.profiler.profile | None = None
        self._first_step = 0

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if run.rank != 0:
            return
        if self.ranks != "all" and not set(self.ranks) & set(range(run.world_size)):
            log.warning("The profiler will not run: none of its ranks is among this job's %d.", run.world_size)
        elif self.start_step > (run.total_steps or 0):
            log.warning("The profiler will not run: the run ends before its start_step, %d.", self.start_step)

    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        chosen = self.ranks == "all" or run.rank in self.ranks
        if self._profile is None and chosen and self._place_of(run.step + 1) in range(self.steps):
            self._first_step = run.step + 1
            self._profile = torch.profiler.profile(
                record_shapes=self.shapes, profile_memory=self.memory, with_stack=self.stacks, acc_events=True
            )
            self._profile.start()

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        if self._place_of(run.step) == self.steps - 1 or run.step == run.total_steps:
            self._finish(run)

    @drawbar.hookimpl
    def on_train_end(self, run: drawbar.Run) -> None:
        self._finish(run)

    def _place_of(self, step: int) -> int:
        """Counted from the first step of the latest range to trace."""
        place = step - self.start_step
        return place % self.every_n if self.every_n and place > 0 else place

    def _finish(self, run: drawbar.Run) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(str(trace := Path(folder) / "trace.json"))
            content = gzip.compress(trace.read_bytes(), compresslevel=3)
        profiles = drawbar.Location(run.save_dir, run.config.training.storage_retry_in_s) / "profiles"
        file = write_new(profiles, f"step-{self._first_step:09d}-rank-{run.rank}", ".json.gz", content)
        rows = [
            [event.key, event.count, event.self_cpu_time_total / 1000, event.self_device_time_total / 1000]
            for event in profile.key_averages()
        ]
        rows.sort(key=lambda row: (-row[3], -row[2]))
        columns = ["operator", "calls", "cpu_ms", "device_ms"]
        run.publish(drawbar.Table(f"profiler/rank-{run.rank}", columns, rows[:_MAX_OPERATORS]))
        log.info("Wrote the trace %s", file)
