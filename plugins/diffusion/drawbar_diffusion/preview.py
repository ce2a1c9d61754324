"""What `draw_samples` shows of each sample, apart from when, and for which samples."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import drawbar
from drawbar_diffusion import checks, grid
from drawbar_diffusion.clips import VIDEO_DIMENSIONS, Clips, pick, pick_tensor
from drawbar_diffusion.objective import DiffusionLoss, Frozen
from drawbar_diffusion.sampling import Sampler, Solver

_GUIDANCE = (1.0, 2.0, 4.0)
_LABEL_WIDTH, _LABEL_LINES = 28, 3


class Drawing(TypedDict):
    rows: list[list[Tensor]]
    labels: list[str]
    errors: list[float]
    """At each noise level of `x0`: the mean squared errors of the frames, summed."""
    frames: int


@attrs.define(kw_only=True, eq=False)
class Preview:
    guidance: list[float] | None = attrs.field(default=None, validator=checks.not_empty)
    """The scales to sample at. By default 1, 2 and 4, or only 1 if the loss has no `unconditional`."""
    steps: int = attrs.field(default=18, validator=checks.positive)
    """Of the sampler."""
    solver: Solver = "heun"
    """Heun's calls the model twice a step, and Euler's once."""
    conditioning_frames: int | str | None = None
    """The number of leading frames that are given, or a field that marks them. By default the loss's."""
    x0: bool = False
    levels: int = attrs.field(default=6, validator=checks.positive)
    sigma_range: tuple[float, float] = attrs.field(default=(0.05, 20.0), validator=checks.rising_positive_pair)
    """The lowest and the highest noise level of `x0`."""
    control: drawbar.Field | None = None
    """A field to show beside the truth. By default that of the condition named `control`."""
    value_range: tuple[float, float] = attrs.field(default=(-1.0, 1.0), validator=checks.rising_pair)
    """The values that are shown as black and white."""
    control_range: tuple[float, float] = attrs.field(default=(-1.0, 1.0), validator=checks.rising_pair)
    """The control input's values that are shown as black and white."""

    _loss: DiffusionLoss = attrs.field(init=False, repr=False)
    _samplers: list[Sampler] = attrs.field(init=False, repr=False)
    _given: int | str = attrs.field(init=False, repr=False)
    _control: drawbar.Field | None = attrs.field(init=False, repr=False)

    def bind(self, loss: Any) -> None:
        """Resolve the options whose defaults come from the loss."""
        if not isinstance(loss, DiffusionLoss):
            raise drawbar.ConfigError("needs the loss `edm` or `rectified_flow`, or a subclass of one")
        scales = self.guidance or (_GUIDANCE if loss.unconditional else (1.0,))
        given = loss.conditioning_frames if self.conditioning_frames is None else self.conditioning_frames
        loss.check_conditioning(given)
        self._loss, self._given = loss, max(given) if isinstance(given, list) else given
        self._samplers = [Sampler(loss, steps=self.steps, solver=self.solver, guidance=scale) for scale in scales]
        self._control = loss.conditions.get("control") if self.control is None else self.control

    @property
    def sigmas(self) -> list[float]:
        return [float(sigma) for sigma in np.geomspace(*self.sigma_range, self.levels)]

    def field_names(self, is_video: bool) -> list[drawbar.Field]:
        """All that `draw` reads of a batch, with the data's first."""
        loss = self._loss
        names = ["data" if loss.data is None else loss.data, self._control, *loss.conditions.values()]
        names += [value for value in loss.unconditional.values() if isinstance(value, str)]
        if is_video:
            names += [loss.frame_mask, self._given if isinstance(self._given, str) else None]
        return [name for name in dict.fromkeys(names) if name is not None]

    def fields_of(self, batch: Any) -> dict[drawbar.Field, Any]:
        """A batch of its own, with nothing but what `draw` reads."""
        data = _picture(self._loss.data_in(batch), "")
        if self._control is not None:
            _picture(pick_tensor(batch, self._control, "control"), "control")
        first, *others = self.field_names(data.dim() == VIDEO_DIMENSIONS)
        return {first: data} | {name: pick(batch, name, "conditioning_frames") for name in others}

    def titles(self, errors: Sequence[float]) -> list[str]:
        references = ["truth"] if self._control is None else ["truth", "control"]
        if self.x0:
            pairs = zip(self.sigmas, errors, strict=True)
            return references + [f"sigma {sigma:.3g}\nmse {error:.3g}" for sigma, error in pairs]
        return references + [f"guidance {sampler.guidance:g}" for sampler in self._samplers]

    def draw(self, model: nn.Module, batch: Any, frozen: Frozen, seeds: Sequence[int]) -> Drawing:
        """Each sample's noise comes from its own seed, and so does not depend on the samples beside it."""
        loss = self._loss
        clips = loss.read(batch, frozen, self._given)
        rows = [torch.randn(clips.clean.shape[1:], generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        columns, errors = [self._cells(loss.data_in(batch), self.value_range, clips)], []
        if self._control is not None:
            columns.append(self._cells(batch[self._control], self.control_range, clips))
        for estimate in self._estimates(model, clips, torch.stack(rows).to(clips.clean)):
            columns.append(self._cells(loss.decode(estimate, frozen), self.value_range, clips))
            frame_errors = clips.frame_means((estimate - clips.clean).square())
            errors.append(float(frame_errors.sum() if clips.scored is None else frame_errors[clips.scored].sum()))
        frames = clips.shape[0] * clips.shape[1] if clips.scored is None else int(clips.scored.sum())
        cells = [list(row) for row in zip(*columns, strict=True)]
        return Drawing(rows=cells, labels=self._labels(batch, len(cells)), errors=errors, frames=frames)

    def _labels(self, batch: Any, count: int) -> list[str]:
        """For each sample, those of its conditions that are one number or text, such as a class or a caption."""
        columns = {name: _as_texts(batch[field], count) for name, field in self._loss.conditions.items()}
        lines = [[f"{name}: {texts[row]}" for name, texts in columns.items() if texts] for row in range(count)]
        return ["\n".join(textwrap.fill(line, _LABEL_WIDTH, max_lines=_LABEL_LINES) for line in own) for own in lines]

    def _estimates(self, model: nn.Module, clips: Clips, noise: Tensor) -> Iterator[Tensor]:
        loss = self._loss
        if not self.x0:
            yield from (sampler.solve(model, clips, noise) for sampler in self._samplers)
            return
        for sigma in self.sigmas:
            level = loss.constant_level(clips, loss.level_of(sigma))
            yield clips.with_given(loss.denoise(model, clips, loss.add_noise(clips, noise, level), level))

    def _cells(self, values: Tensor, value_range: tuple[float, float], clips: Clips) -> list[Tensor]:
        """Without the padding, where that is known for these frames."""
        cells = grid.to_cells(values, self._loss.frame_dim if values.dim() == VIDEO_DIMENSIONS else None, value_range)
        if clips.real is None or clips.real.shape != cells.shape[:2]:
            return list(cells)
        return [cell[real] if real.any() else cell[:1] for cell, real in zip(cells, clips.real.cpu(), strict=True)]


def _as_texts(values: Any, count: int) -> list[str]:
    """Empty unless there is one number or text for each sample."""
    if isinstance(values, Tensor) and values.numel() == count:
        values = values.flatten().tolist()
    if isinstance(values, list) and len(values) == count and all(isinstance(v, str | int | float) for v in values):
        return [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
    return []


def _picture(values: Tensor, key: str) -> Tensor:
    if not 3 <= values.dim() <= VIDEO_DIMENSIONS:
        raise drawbar.ConfigError(f"can only draw batches of images or clips, not the shape {list(values.shape)}", key)
    return values
