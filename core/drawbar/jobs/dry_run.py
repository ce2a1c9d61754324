"""Trains a run's first steps, and keeps nothing but their rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import train_spec
from drawbar.assembly.training import Redo, assemble_training
from drawbar.checkpoint.store import CheckpointStore
from drawbar.jobs import resume, weight_edits
from drawbar.jobs.console import Console
from drawbar.jobs.past.redo import in_temporary_folder
from drawbar.rundir.directory import RunDirectory
from drawbar.train.progress import StepOutcome


class _Rows(list[dict[str, Any]]):
    """Takes the console's place."""

    def step_done(self, step: int, outcome: StepOutcome | None, epochs: float | None) -> None:
        pass

    def row(self, step: int, kind: str, row: Mapping[str, float]) -> None:
        self.append({"step": step, **row})


def dry_run(assembly: Assembly, steps: int) -> list[dict[str, Any]]:
    rows, mesh = _Rows(), assembly.start_mesh()
    with Console(mesh.rank).showing_logs(), ExitStack() as stack:
        trial = Assembly(in_temporary_folder(assembly.config, stack), assembly.spec.origin)
        trial.mesh = mesh
        unsaved = Redo(None, CheckpointStore(trial.save_dir), math.inf, bool)
        directory = RunDirectory(trial.save_dir, mesh)
        built = assemble_training(trial, train_spec(trial.spec), stack, directory, rows, stop_after=steps, redo=unsaved)
        weight_edits.take_over(built.loop.job.runner, str(assembly.save_dir))
        list(resume.warm_start(built.loop))
        built.generators.seed()
        built.loop.run()
    return list(rows)
