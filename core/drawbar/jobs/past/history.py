"""What a run's directory says about its past steps. This only reads, and the run may be going on."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from drawbar.base.errors import CheckpointError, counted
from drawbar.base.storage import Location, read_record
from drawbar.checkpoint.store import CheckpointStore
from drawbar.config.parsing import parse
from drawbar.rundir.directory import failed_step
from drawbar.rundir.fork_record import ForkRecord
from drawbar.rundir.metrics_log import read_rows
from drawbar.rundir.ownership import has_started


class Route(NamedTuple):
    """How to reach the end of `step` again. It is JSON, so that rank 0 can find it for all."""

    step: int
    start: int
    """The step of the checkpoint to begin from; 0 for the model as it is built."""
    settings: str | None
    """The config that the steps in between had; `None` if it is no longer known."""
    accepted: list[dict[str, Any]]
    """The changes that the run took on right after `start`."""
    logged: dict[int, dict[str, Any]]
    """The training rows from `start` on, as long as those settings held."""
    reference: dict[str, Any] | None
    """The step, the signature and the number of ranks of a checkpoint that has those settings."""
    nearest: str
    """For messages: the checkpoints on either side."""


class History:
    def __init__(self, save_dir: Location) -> None:
        self.save_dir, self.store = save_dir, CheckpointStore(save_dir)
        self.checkpoints = {each.step: each for each in self.store.committed()}
        if not self.checkpoints and not has_started(save_dir):
            raise CheckpointError(f"{save_dir} is not a run. Give a run's training.save_dir.")
        self.rows = {row["step"]: row for row in read_rows(save_dir / "metrics.jsonl") if "train/loss" in row}
        self._changes = read_rows(save_dir / "changes.jsonl")
        self._fork = ForkRecord.read(save_dir)

    def newest_checkpoint(self) -> int:
        if not self.checkpoints:
            raise CheckpointError(f"there is no checkpoint in {self.save_dir}")
        return max(self.checkpoints)

    def route(self, step: int, redo_step: bool) -> Route:
        """With `redo_step`, it starts before `step` even if that has a checkpoint, and `step` may have failed."""
        failed = failed_step(self.save_dir)
        done = max([0, *self.checkpoints, *self.rows, failed if redo_step else failed - 1])
        if step > done:
            known = f"Its log and its checkpoints end at step {done:,}." if done else "It has logged none."
            raise CheckpointError(f"{self.save_dir} has no step {step:,}. {known}")
        if self._fork and step - redo_step < self._fork.step:
            raise CheckpointError(
                f"{self.save_dir} is a fork that begins after step {self._fork.step:,}. "
                f"Step {step:,} is one of {self._fork.run}."
            )
        earlier = (each for number, each in reversed(self.checkpoints.items()) if number <= step - redo_step)
        start = next((each for each in earlier if each.verify() is None), None)
        begun = start.step if start else 0
        later = next((each for number, each in self.checkpoints.items() if number >= max(step, begun + 1)), None)
        around = [f"{each.step:,}" for each in (start, later) if each]
        nearest = f"The nearest checkpoints are of step {' and '.join(around)}." if len(around) == 2 else ""
        nearest = nearest or (f"The nearest checkpoint is of step {around[0]}." if around else "It has no checkpoint.")

        # Settings change only where a run resumes, and each checkpoint holds those of the step that it ends.
        accepted = [row for row in self._changes if row["step"] == begun + 1]
        next_change = min([row["step"] for row in self._changes if row["step"] > begun + 1], default=done + 1)
        is_described = next_change > (later.step if later else done)
        reference = later if is_described else None if accepted or next_change <= step else start
        settings = reference.manifest.get("config") if reference else None
        if settings is None and next_change > done:
            settings = (read_record(self.save_dir / "config.yaml") or b"").decode("utf-8", "replace") or None
        if start is None and self._lost_a_checkpoint(step - redo_step, settings):
            raise CheckpointError(
                f"{self.save_dir} no longer has a valid checkpoint {'before' if redo_step else 'up to'} step "
                f"{step:,}: it was pruned, deleted or damaged. {nearest}"
            )
        if next_change <= step:
            raise CheckpointError(
                f"{self.save_dir} changed its settings at step {next_change:,} and has no checkpoint from there, so "
                f"the {counted(step - begun, 'step')} up to {step:,} cannot be done again. {nearest}"
            )
        logged = {number: row for number, row in self.rows.items() if begun < number < next_change}
        known_by = reference or start or later
        facts = {key: known_by.manifest[key] for key in ("step", "signature", "world_size")} if known_by else None
        if facts and known_by:
            facts["tensor_size"] = known_by.manifest.get("tensor_size", 1)
        return Route(step, begun, settings, accepted, logged, facts, nearest)

    def _lost_a_checkpoint(self, step: int, settings: str | None) -> bool:
        """Whether one was saved by `step`. Starting from scratch instead could take as long as the run did."""
        if self._fork or any(number <= step for number in self.store.steps()) or settings is None:
            return True
        training = parse(settings, ".yaml", f"the config of {self.save_dir}").get("training", {})
        has_other_times = training.get("checkpoint_every_n_epochs") or training.get("checkpoint_every_in_s")
        was_due = step >= (training.get("checkpoint_every_n") or step + 1)
        has_pruned = len(self.checkpoints) >= (training.get("checkpoint_max_to_keep") or math.inf)
        return bool(was_due or (step and has_other_times and has_pruned))
