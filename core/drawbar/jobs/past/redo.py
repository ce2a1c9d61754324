"""Sets up a loop that does a run's past steps again. Nothing of it is logged."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import attrs

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import train_spec
from drawbar.assembly.training import Redo, assemble_training
from drawbar.base.errors import CheckpointError, DrawbarError
from drawbar.base.storage import Location
from drawbar.checkpoint.format import Checkpoint
from drawbar.checkpoint.store import CheckpointStore
from drawbar.components.signature import Change
from drawbar.config.origin import Origin
from drawbar.config.schema import Config
from drawbar.jobs import resume, weight_edits
from drawbar.jobs.past.history import Route
from drawbar.jobs.past.settings import with_settings
from drawbar.jobs.run_checks import RunChecks
from drawbar.rundir.directory import RunDirectory
from drawbar.train.loop import Loop
from drawbar.train.progress import StepOutcome


def past_config(assembly: Assembly, route: Route, stack: ExitStack) -> tuple[Config, Origin]:
    """Its `save_dir` is a temporary folder, which takes whatever hooks write."""
    config, origin = assembly.config, assembly.spec.origin
    if route.settings is not None:
        config, origin = with_settings(config, origin, route.settings)
    return in_temporary_folder(config, stack), origin


def in_temporary_folder(config: Config, stack: ExitStack) -> Config:
    unset = dict.fromkeys(["artifact_mirror", "fork_from", "keep_best", "checkpoint_max_to_keep"])
    changes: dict[str, Any] = {"save_dir": stack.enter_context(tempfile.TemporaryDirectory()), **unset}
    return attrs.evolve(config, training=attrs.evolve(config.training, **changes))


class RowWatcher:
    """Takes the console's place, and hands each new training row to `on_row`."""

    def __init__(self, on_row: Callable[[int, Mapping[str, float]], None]) -> None:
        self._on_row = on_row

    def step_done(self, step: int, outcome: StepOutcome | None, epochs: float | None) -> None:
        pass

    def row(self, step: int, kind: str, row: Mapping[str, float]) -> None:
        if kind == "train":
            self._on_row(step, row)


def restored_loop(
    assembly: Assembly, parent: Location, route: Route, redo: Redo, watcher: RowWatcher, last: int, stack: ExitStack
) -> tuple[Loop, list[Change]]:
    """A loop that runs from the start of `route` to the step `last`, and how it differs from the run of that time."""
    directory = RunDirectory(assembly.save_dir, assembly.start_mesh())
    built = assemble_training(
        assembly, train_spec(assembly.spec), stack, directory, watcher, stop_after=last, redo=redo
    )
    loop, checks = built.loop, RunChecks(assembly, built)
    if redo.start is not None:
        changes = resume.load_checkpoint(assembly, loop, checks, redo.start, accept=lambda change: True)
    elif weight_edits.has_been_in_a_job(loop.job.runner):
        raise DrawbarError(
            f"{parent} has no checkpoint before step {route.step:,}, so its steps are done again from the model as it "
            "is built. This one has been trained or loaded since. Make a new Trainer, with a new model."
        )
    else:
        if route.reference:
            # If it is damaged, the logged rows still judge the result.
            with suppress(CheckpointError, FileNotFoundError):
                saved = Checkpoint(CheckpointStore(parent).folder(route.reference["step"])).section("optimizer").tree
                loop.optimizers.split_as_in(saved, saved["parameters"])
        list(resume.warm_start(loop))
        built.generators.seed()
        changes = built.signature.changes_from(route.reference["signature"]) if route.reference else []
    checks.begin(redo.start)
    recorded = [(row["key"], row["after"]) for row in route.accepted]
    return loop, [change for change in changes if (change.key, change.after) not in recorded]


def start_of(parent: Location, route: Route) -> Checkpoint | None:
    return Checkpoint(CheckpointStore(parent).folder(route.start)) if route.start else None


def agrees(row: Mapping[str, float], logged: Mapping[str, Any], tolerance: float) -> bool:
    """Whether a training row has the loss and the skips of the one that the run logged."""
    loss, expected = row["train/loss"], logged["train/loss"]
    same_loss = not math.isfinite(loss) if expected is None else math.isclose(loss, expected, rel_tol=tolerance)
    return same_loss and row["train/skipped_steps"] == logged.get("train/skipped_steps", 0)


def rounding_of(loop: Loop) -> float:
    """The relative difference in a logged loss that another split of the batch or another device explains."""
    is_narrow = any(each.element_size() < 4 for each in loop.optimizers.parameters)
    return 2e-2 if is_narrow or loop.job.config.precision is not None else 1e-4
