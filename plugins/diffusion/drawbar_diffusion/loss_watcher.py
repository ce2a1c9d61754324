"""What `frame_loss` and `sigma_loss` share: taking each frame's loss from the device, over steps, ranks and resumes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import drawbar
from drawbar_diffusion.loss_cells import Cells

_MAX_VALUES = 1_000_000  # what may wait on the device for a logging step
_MIN_VALUES = 64  # what a micro-batch counts for, however small, as each tensor has its overhead
_FORMAT = 1


@attrs.define(eq=False)
class _Windows:
    step: list[tuple[bool, Tensor]] = attrs.Factory(list)
    """Of each micro-batch: whether it is video, and [3, samples, frames] of loss, sigma and whether it is scored."""
    pending: list[tuple[bool, Tensor]] = attrs.Factory(list)
    pending_values: int = 0
    own: Cells = attrs.Factory(Cells)
    """This rank's, since the ranks last gathered."""
    unlogged: Cells = attrs.Factory(Cells)
    """All ranks', kept by the first."""
    unpublished: Cells = attrs.Factory(Cells)


@attrs.define(eq=False, kw_only=True)
class LossWatcher:
    reads_sigma: ClassVar[bool]
    name: ClassVar[str]

    _windows: _Windows = attrs.field(init=False, factory=_Windows)
    _has_named_losses: bool = attrs.field(init=False, default=False)

    def multiples(self) -> tuple[int, int]:
        """Of the log interval: for `metrics`, and for `artifacts`."""
        raise NotImplementedError

    def metrics(self, cells: Cells) -> Mapping[str, float]:
        raise NotImplementedError

    def artifacts(self, kind: str, cells: Cells, step: int) -> Sequence[drawbar.Artifact]:
        raise NotImplementedError

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        self._has_named_losses = bool(run.config.losses)

    @drawbar.hookimpl
    def on_batch_end(self, result: drawbar.LossResult) -> None:
        outputs = result.outputs
        if "frame_loss" not in outputs and self._has_named_losses:
            return  # another of the named losses, such as a discriminator's
        loss = self._output(outputs, "frame_loss")
        if loss.dim() != 2:
            raise self._misshapen("frame_loss", loss, "[samples, frames]")
        sigma = self._for_each_frame(outputs, "sigma", loss) if self.reads_sigma else torch.ones_like(loss)
        masked = outputs.get("frame_mask") is not None
        scored = self._for_each_frame(outputs, "frame_mask", loss) if masked else torch.ones_like(loss)
        if not isinstance(is_video := outputs.get("is_video"), bool):
            raise drawbar.ConfigError(f"{self.name} needs True or False as `is_video` in its outputs", "loss")
        dtype = torch.promote_types(loss.dtype, torch.float32)
        self._windows.step.append((is_video, torch.stack([each.to(dtype) for each in (loss, sigma, scored)])))

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        assert run.outcome is not None
        windows, skipped = self._windows, run.outcome.skipped
        for _, values in windows.step:
            if isinstance(skipped, Tensor):  # reading it would wait for the device
                values[2].masked_fill_(skipped, 0)
            elif skipped:
                values[2] = 0
            windows.pending_values += max(values[0].numel(), _MIN_VALUES)
        windows.pending += windows.step
        windows.step = []
        if windows.pending_values > _MAX_VALUES:
            self._fetch()

    @drawbar.hookimpl
    def on_before_metrics(self, run: drawbar.Run) -> None:
        self._fetch()
        windows, interval = self._windows, run.config.training.train_log_every_n
        gathered, windows.own = run.gather_data(attrs.asdict(windows.own)), Cells()
        if run.rank != 0:
            return
        new = Cells().joined(*(Cells(**each) for each in gathered))
        windows.unlogged, windows.unpublished = windows.unlogged.joined(new), windows.unpublished.joined(new)
        last = run.step == run.total_steps or run.step % interval != 0
        logs, publishes = (last or run.step % (interval * multiple) == 0 for multiple in self.multiples())
        if logs:
            self._log(run, windows.unlogged)
            windows.unlogged = Cells()
        if publishes:
            self._publish(run, windows.unpublished)
            windows.unpublished = Cells()

    @drawbar.hookimpl
    def on_train_end(self, run: drawbar.Run) -> None:
        if run.finished:  # a hook may have ended the run after its last row
            self._publish(run, self._windows.unpublished)

    @drawbar.hookimpl
    def on_job_end(self) -> None:
        self._windows = _Windows()  # a later fit() of the same Trainer starts from a checkpoint

    def rank_state_dict(self) -> dict[str, Any]:
        self._fetch()
        parts = {part: attrs.asdict(getattr(self._windows, part)) for part in ("own", "unlogged", "unpublished")}
        return {"format": _FORMAT, "cells": parts}

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._windows = windows = _Windows()
        for state in states:
            if state["format"] != _FORMAT:
                raise drawbar.CheckpointError(f"{self.name} was saved by a newer drawbar-diffusion. Upgrade it.")
            for part, cells in state["cells"].items():
                setattr(windows, part, getattr(windows, part).joined(Cells(**cells)))

    def _log(self, run: drawbar.Run, window: Cells) -> None:
        for kind, cells in window.by_kind():
            frames = {f"video/frame_{frame}": own for frame, own in cells.by("frame")} if kind == "video" else {}
            for group, members in {kind: cells, **frames}.items():
                for metric, value in self.metrics(members).items():
                    run.record(f"{self.name}/{group}/{metric}", value)

    def _publish(self, run: drawbar.Run, window: Cells) -> None:
        for kind, cells in window.by_kind():
            for artifact in self.artifacts(kind, cells, run.step):
                run.publish(artifact)

    def _fetch(self) -> None:
        windows = self._windows
        if not windows.pending:
            return
        loss, sigma, scored = torch.cat([values.flatten(1) for _, values in windows.pending], 1).cpu().double().numpy()
        is_video = np.concatenate([np.full(values[0].numel(), int(flag)) for flag, values in windows.pending])
        frame = np.concatenate([np.indices(values.shape[1:])[1].ravel() for _, values in windows.pending])
        kept = (scored != 0) & np.isfinite(loss) & ~np.isnan(sigma)
        new = Cells.of(is_video[kept], frame[kept], loss[kept], sigma[kept] if self.reads_sigma else None)
        windows.own, windows.pending, windows.pending_values = windows.own.joined(new), [], 0

    def _output(self, outputs: Mapping[str, Any], name: str) -> Tensor:
        if not isinstance(value := outputs.get(name), Tensor):
            raise drawbar.ConfigError(
                f"{self.name} needs a tensor `{name}` in its outputs, as edm and rectified_flow give. "
                f"Its outputs are: {', '.join(outputs) or 'none'}",
                "loss",
            )
        return value.detach()

    def _for_each_frame(self, outputs: Mapping[str, Any], name: str, loss: Tensor) -> Tensor:
        value = self._output(outputs, name)
        if value.shape not in (loss.shape, loss.shape[:1], (len(loss), 1)):
            raise self._misshapen(name, value, f"{list(loss.shape)} or {list(loss.shape[:1])}")
        value = value.to(loss.device, non_blocking=not loss.is_cpu)
        return (value if value.dim() == 2 else value[:, None]).expand_as(loss)

    def _misshapen(self, name: str, value: Tensor, expected: str) -> drawbar.ConfigError:
        shapes = f"the shape {expected}, not {list(value.shape)}"
        return drawbar.ConfigError(f"{self.name} needs the output `{name}` to have {shapes}", "loss")
