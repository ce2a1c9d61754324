"""Calls the update rule once a step, and logs what it did."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drawbar.base.errors import ConfigError
from drawbar.base.loss import Number
from drawbar.base.naming import sparse_parameters
from drawbar.base.protocols import LossScaler
from drawbar.data.loader import Batch
from drawbar.optim.container import Optimizers
from drawbar.train import memory
from drawbar.train.compiled_step import CompiledStep
from drawbar.train.gradients import Gradients
from drawbar.train.model_runner import MAIN_LOSS
from drawbar.train.passes import StepData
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
        scalars = StepScalars(mesh)
        gradients = Gradients(optimizers.parameters, mesh.backend, scalars)
        self._setup = StepSetup(
            job,
            optimizers,
            scalars,
            gradients,
            single_pass=getattr(rule, "single_pass", False),
            skips_on_device=fused_adam_can_skip(mesh.device) and not stops,
            overflows=_overflow_check(job, gradients, getattr(scaler, "max_gradient", None)),
            sparse=sparse_parameters(job.runner.model),
            refusals={},
        )
        self._compiled = CompiledStep(self._setup, rule, scaler) if job.config.training.compile == "step" else None
        self.joins_micro_batches: bool = getattr(rule, "joins_micro_batches", False)
        self.check_losses: Callable[[], dict[str, Exception]] = dict
        """Called before the first step. It gives an error for each loss that may not be trained on."""
        self._has_begun = False

    @property
    def losses_passed(self) -> bool:
        return self._has_begun and not self._setup.refusals

    def __call__(self, batch: Batch) -> StepOutcome:
        job, record, optimizers = self._job, StepRecord(), self._setup.optimizers
        if not batch.parts:  # it is in `skip_steps`
            self.skips.add(job.progress.step + 1, True, excused=True)
            return StepOutcome(0.0, 0.0, 0.0, True)
        if not self._has_begun:
            self._begin()
        optimizers.set_mode(training=True)
        try:
            if not (self._compiled and self._compiled.run(batch, record)):
                optimizers.zero_grad()
                scale = self._scaler.scale() if self._scaler else None
                self._rule(Step(self._setup, self._data_of(batch), scale, record))
        except RuntimeError as error:
            if memory.is_out_of_memory(error):
                raise memory.OutOfMemoryError(
                    error, "in the update, whatever the batch", memory.SMALLER_MODEL
                ) from error
            raise

        first = next(iter(record.passes.values()), _NO_PASS)
        norm, skipped = record.applies[0] if record.applies else (0.0, False)
        for _, later in record.applies[1:]:
            skipped = skipped | later
        excused = self._update_scale(self._scaler, record, first, skipped) if self._scaler else False
        if record.skipped_on_request:
            skipped, excused = True, bool(excused or not skipped)
        self._log(record, first, skipped, batch.source)
        self.skips.add(job.progress.step + 1, skipped, excused)
        return StepOutcome(first.loss, first.weight, norm, skipped)

    def _data_of(self, batch: Batch) -> StepData:
        job, shares = self._job, batch.shares
        first = 0 if shares is None else shares[job.runner.mesh.data_rank].start
        parts = [
            (job.fetcher.on_device(part), part.size, number)
            for number, part in enumerate(batch.parts, first)
            if part.data is not None
        ]
        return StepData(parts, shares, shares[-1].stop if shares and job.config.training.deterministic else None)

    def _begin(self) -> None:
        self._has_begun, runner = True, self._job.runner
        for optimizer in self._setup.optimizers.with_modes:
            _refuse_running_statistics(runner.model, type(optimizer).__name__)
        self._setup.refusals.update(self.check_losses())
        for path, error in self._setup.refusals.items():
            if path != MAIN_LOSS:  # beside named losses, that one may be only for validation
                raise error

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


def _overflow_check(job: Job, gradients: Gradients, limit: float | None) -> Callable[[], Number] | None:
    """Micro-batches add up in float32, where the whole batch's gradient would have been computed in the narrow type."""
    training, ranks = job.config.training, job.runner.mesh.data_size
    if limit is None or (ranks * training.gradient_accumulation == 1 and not training.micro_batch_size):
        return None
    if not training.sums_in_order or gradients.sharded or job.runner.mesh.tensor_size > 1:
        limit /= ranks  # backends average over ranks
    # Autocast narrows the layers that multiply matrices, and neither embeddings nor norms.
    layers = [each for each in job.runner.model.modules() if not isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    owned = [list(layer.parameters(recurse=False)) for layer in layers]
    narrow = [parameter for own in owned if any(each.dim() > 1 for each in own) for parameter in own]
    return lambda: gradients.exceed(narrow, limit)


def _refuse_running_statistics(model: nn.Module, optimizer: str) -> None:
    for name, module in model.named_modules():
        if module.training and getattr(module, "running_mean", None) is not None:
            raise ConfigError(
                f"{optimizer} evaluates other weights than it trains, which the running statistics of the norm layer "
                f"'{name}' would not fit. Use GroupNorm or LayerNorm, keep the layer in eval mode, or use another "
                "optimizer.",
                "optimizer",
            )


def fused_adam_can_skip(device: torch.device) -> bool:
    """On MPS, torch's kernel may ignore `found_inf`, and would write NaN into the weights."""
    return device.type in ("cpu", "cuda")
