"""Calls the update rule once a step, and logs what it did."""

from __future__ import annotations

import torch
from torch import Tensor

from drawbar.base.protocols import LossScaler
from drawbar.data.loader import Batch
from drawbar.optim.container import Optimizers
from drawbar.train.gradients import Gradients
from drawbar.train.model_runner import MAIN_LOSS
from drawbar.train.progress import StepOutcome
from drawbar.train.run import Job
from drawbar.train.scalars import StepScalars
from drawbar.train.skips import SkipCounter
from drawbar.train.step import BackwardPass, Step, StepRecord, StepSetup, UpdateRule

_NO_PASS = BackwardPass(0.0, 0.0, [])


class Updater:
    def __init__(self, job: Job, optimizers: Optimizers, rule: UpdateRule, scaler: LossScaler | None) -> None:
        mesh, stops = job.runner.mesh, job.config.training.on_nonfinite == "stop"
        self.skips = SkipCounter(stop_at_first=stops)
        self._job, self._rule, self._scaler = job, rule, scaler
        self._setup = StepSetup(
            job,
            optimizers,
            scalars := StepScalars(mesh),
            Gradients(optimizers.parameters, mesh.backend, scalars),
            single_pass=getattr(rule, "single_pass", False),
            skips_on_device=optimizers.honour_found_inf and fused_adam_can_skip(mesh.device) and not stops,
        )

    def __call__(self, batch: Batch) -> StepOutcome:
        job, record = self._job, StepRecord()
        self._setup.optimizers.zero_grad()
        parts = [(job.fetcher.on_device(part), part.size) for part in batch.parts if part.data is not None]
        self._rule(Step(self._setup, parts, self._scaler.scale() if self._scaler else None, record))

        first = next(iter(record.passes.values()), _NO_PASS)
        norm, skipped = record.applies[0] if record.applies else (0.0, False)
        for _, later in record.applies[1:]:
            skipped = skipped | later
        self._log(record, first, skipped, batch.source)
        excused = self._update_scale(self._scaler, record, first, skipped) if self._scaler else False
        self.skips.add(job.progress.step + 1, skipped, excused)
        return StepOutcome(first.loss, first.weight, norm, skipped)

    def _log(self, record: StepRecord, first: BackwardPass, skipped: Tensor | bool, source: str | None) -> None:
        job, add = self._job, self._job.accumulator.add_result
        for path, done in record.passes.items():
            for result in done.results:
                if done is first:
                    add("train/", result, skipped, metrics=path == MAIN_LOSS)
                    if job.config.mixer is not None and source is not None:
                        add(f"train/source/{source}/", result, skipped, metrics=False)
                if path != MAIN_LOSS:
                    add(f"train/{path.removeprefix('losses.')}/", result, skipped)
                elif done is not first:
                    add("train/", result, skipped, loss=False)
        if record.applies and job.runner.mesh.rank == 0:  # once a step, also if the number of ranks changes in a window
            job.accumulator.add("train/grad_norm", record.applies[0][0], unless=skipped)

    def _update_scale(
        self, scaler: LossScaler, record: StepRecord, first: BackwardPass, skipped: Tensor | bool
    ) -> Tensor:
        """Returns whether a skip only served to find the scale. No scale cures a loss that is itself not finite."""
        tensor = self._setup.scalars.tensor
        losses = tensor(sum(done.loss for done in record.passes.values()))
        return scaler.update((tensor(skipped) != 0) & losses.isfinite(), tensor(first.weight))


def fused_adam_can_skip(device: torch.device) -> bool:
    """On MPS, torch's kernel may ignore `found_inf`, and would write NaN into the weights."""
    return device.type in ("cpu", "cuda")
