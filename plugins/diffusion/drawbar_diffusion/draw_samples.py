"""The `draw_samples` callback."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

import drawbar
from drawbar_diffusion import checks, grid
from drawbar_diffusion.clips import VIDEO_DIMENSIONS
from drawbar_diffusion.kept_samples import KeptSamples, Piece, on_device
from drawbar_diffusion.objective import DiffusionLoss
from drawbar_diffusion.preview import Drawing, Preview

_log = logging.getLogger("drawbar.diffusion")
# Of two artifacts with one name only one is kept, so a second callback of that name would be lost silently.
_publishers: dict[tuple[int, str], DrawSamples] = {}


@attrs.define(kw_only=True, eq=False)
class DrawSamples(Preview):
    """Every `every_n` steps and at the end, publishes samples from fixed noise beside the truth and the control input.

    `weights: ema` samples with the EMA. `x0` shows one-step denoising at `levels` noise levels instead, with the error
    at each. Images and clips get a grid each.
    """

    every_n: int = attrs.field(default=5000, validator=checks.positive)
    weights: str | None = None
    name: str | None = None
    """To publish under. By default `samples/regular`, `samples/ema`, `x0/regular` and so on."""
    batch: Literal["fixed", "current"] = "fixed"
    """The run's first samples, which checkpoints keep, or those of the current step."""
    source: str | None = None
    """Take samples of this training source only."""
    validation_set: str | None = None
    """Take this set's first samples instead."""
    samples: int = attrs.field(default=4, validator=checks.positive)
    """Rows in each grid."""
    seed: int = 0
    """Of the noise."""
    frames_shown: int = attrs.field(default=4, validator=checks.positive)
    """Evenly spaced frames in a strip."""
    fps: float = attrs.field(default=8.0, validator=checks.positive)
    """The video's frame rate."""

    _kept: KeptSamples = attrs.field(init=False, repr=False)
    _first_step: int = attrs.field(init=False, repr=False, default=0)
    _offered: list[Any] = attrs.field(init=False, repr=False, factory=list)
    """The current step's micro-batches. Each named loss passes over the same ones."""

    def __attrs_post_init__(self) -> None:
        if self.validation_set is not None and (self.source is not None or self.batch == "current"):
            raise drawbar.ConfigError("cannot be given together with `source` or `batch: current`", "validation_set")
        self._kept = KeptSamples(self.samples)

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        losses = run.losses.values()
        self.bind(next((each for each in losses if isinstance(each, DiffusionLoss)), None))
        if _publishers.setdefault((id(run), self._prefix), self) is not self:
            raise drawbar.ConfigError(f"another callback also publishes '{self._prefix}'. Name one of them.", "name")
        _check_name(self.source, run.config.train_data, "source")
        _check_name(self.validation_set, run.config.validation_data, "validation_set")
        self._first_step = run.step
        # What an earlier config kept may lack a field that this one draws.
        self._kept.retain(lambda piece: piece["fields"].keys() >= {*self.field_names(piece["kind"] == "clips")})

    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        if run.step == self._first_step:
            with run.weights(self.weights):  # a wrong name should not wait for the first drawing
                pass
        if self.batch == "current":
            self._kept = KeptSamples(self.samples)

    @drawbar.hookimpl
    def on_batch_end(self, run: drawbar.Run, batch: Any) -> None:
        wanted = self.batch == "fixed" or self._is_scheduled(run, run.step + 1) or run.step == self._first_step
        if wanted and self.validation_set is None and self.source in (None, run.source):
            if not any(batch is each for each in self._offered):
                self._keep(batch)
            self._offered.append(batch)

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        scheduled, self._offered = self._is_scheduled(run, run.step), []
        # Synchronizing early keeps each rank's candidates out of the checkpoints, and powers of two make it rare.
        if self.validation_set is None and (scheduled or (self.batch == "fixed" and run.step.bit_count() == 1)):
            self._kept.synchronize(run.data_rank, run.gather_data)
        if scheduled and self._kept.shared:
            self._draw_and_publish(run)
        elif scheduled and run.rank == 0 and not (self.validation_set and _evaluates(run)):
            origin = self.validation_set or self.source or "training"
            _log.warning("Step %d: %s has had no batch of '%s' to draw.", run.step, self._prefix, origin)

    @drawbar.hookimpl
    def on_eval_start(self, run: drawbar.Run, name: str) -> None:
        if self._awaits(run, name):
            self._kept = KeptSamples(self.samples)  # an interrupted evaluation starts over

    @drawbar.hookimpl
    def on_eval_batch(self, run: drawbar.Run, name: str, batch: Any) -> None:
        if self._awaits(run, name):
            self._keep(batch)

    @drawbar.hookimpl
    def on_eval(self, run: drawbar.Run, name: str) -> None:
        if self._awaits(run, name):
            self._kept.synchronize(run.data_rank, run.gather_data)
            if self._is_scheduled(run, run.step):
                self._draw_and_publish(run)

    @drawbar.hookimpl
    def on_job_end(self, run: drawbar.Run) -> None:
        self._offered = []
        _publishers.pop((id(run), self._prefix), None)
        self._kept = KeptSamples(self.samples)  # a later fit() of the same Trainer starts from a checkpoint

    def state_dict(self) -> dict[str, Any]:
        return self._saved(self._kept.shared)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept.adopt(self._loaded(state))

    def rank_state_dict(self) -> dict[str, Any]:
        return self._saved(self._kept.own)

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._kept.own = [piece for state in states for piece in self._loaded(state)]

    def _saved(self, pieces: list[Piece]) -> dict[str, Any]:
        origin = [self.source, self.validation_set]
        return {"version": 1, "origin": origin, "pieces": pieces if self.batch == "fixed" else []}

    def _loaded(self, state: Mapping[str, Any]) -> list[Piece]:
        return state["pieces"] if state["origin"] == [self.source, self.validation_set] else []

    @property
    def _prefix(self) -> str:
        return self.name or f"{'x0' if self.x0 else 'samples'}/{self.weights or 'regular'}"

    def _is_scheduled(self, run: drawbar.Run, step: int) -> bool:
        return step % self.every_n == 0 or step == run.total_steps

    def _awaits(self, run: drawbar.Run, name: str) -> bool:
        return run.mode == "train" and name == self.validation_set and not self._kept.shared

    def _keep(self, batch: Any) -> None:
        data = self._loss.data_in(batch)
        kind = "clips" if data.dim() == VIDEO_DIMENSIONS else "images"
        if self._kept.room_for(kind) > 0:
            self._kept.offer(Piece(kind=kind, size=len(data), fields=self.fields_of(batch)))

    def _draw_and_publish(self, run: drawbar.Run) -> None:
        # One kind at a time: a sharded model may skip units for images, and all ranks must skip the same.
        for kind in sorted({piece["kind"] for piece in self._kept.shared}):
            pieces, drawings = [piece for piece in self._kept.shared if piece["kind"] == kind], []
            with run.weights(self.weights):
                for first in range(0, len(pieces), run.data_size):
                    # A rank with no piece of its own repeats one, since a sharded model runs only on all ranks at once.
                    own = first + run.data_rank < len(pieces)
                    drawing = self._draw_piece(run, pieces, first + run.data_rank if own else first)
                    drawings += [each for each in run.gather_data(drawing if own else None) if each is not None]
            if run.rank == 0:
                self._publish(run, kind, drawings)

    def _draw_piece(self, run: drawbar.Run, pieces: list[Piece], index: int) -> Drawing:
        piece, first = pieces[index], sum(earlier["size"] for earlier in pieces[:index])
        seeds = [drawbar.derive_seed("draw_samples", self.seed, row) for row in range(first, first + piece["size"])]
        with run.evaluating(self.seed):
            draw = functools.partial(self.draw, frozen=run.frozen, seeds=seeds)
            return run.call(draw, on_device(piece["fields"], run.device))

    def _publish(self, run: drawbar.Run, kind: str, drawings: list[Drawing]) -> None:
        name, frames = f"{self._prefix}/{kind}", sum(drawing["frames"] for drawing in drawings)
        sums = map(sum, zip(*(drawing["errors"] for drawing in drawings), strict=True))
        errors = [total / frames if frames else math.nan for total in sums]
        titles, rows = self.titles(errors), [row for drawing in drawings for row in drawing["rows"]]
        labels = [label for drawing in drawings for label in drawing["labels"]]
        run.publish(drawbar.Image(name, grid.as_image(titles, labels, rows, self.frames_shown)))
        if kind == "clips":
            run.publish(drawbar.Video(f"{self._prefix}/video", grid.as_video(titles, labels, rows), self.fps))
        if self.x0 and frames:
            run.publish(drawbar.Table(f"{name}_error", ["sigma", "mse"], list(zip(self.sigmas, errors, strict=True))))
            for sigma, error in zip(self.sigmas, errors, strict=True):
                run.record(f"{name}/mse_at_sigma_{sigma:.3g}", error)


def _evaluates(run: drawbar.Run) -> bool:
    return run.is_eval_step or run.step == run.total_steps


def _check_name(name: str | None, section: Any, key: str) -> None:
    named = section is None or (isinstance(section, Mapping) and "use" not in section)
    if name is not None and named and name not in (section or {}):
        raise drawbar.ConfigError(f"the config has no '{name}'. {drawbar.suggest(name, section or {})}", key)
