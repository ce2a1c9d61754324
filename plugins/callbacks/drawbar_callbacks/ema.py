"""A running average of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

import drawbar
from drawbar_callbacks.common import log, refuse_both
from drawbar_callbacks.running_stats import AveragedStatistics

_DEFAULT_WIDTH = 0.1
_WIDEST = 12**-0.5  # that of a plain mean


def exponent_of(relative_width: float) -> float:
    """The g whose profile t^g has that width: the greatest root of (g + 2)² (g + 3) = (g + 1) / width²."""
    inverse = relative_width**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


@attrs.define(kw_only=True, eq=False, slots=False)
class EMA:
    """Keeps an average of the trainable weights and batch norm statistics in full precision, as the weights `name`.

    Give a fixed `decay`, or the `relative_width` of the power-function profile of Karras et al. (EDM2), which
    stretches with the run. With neither, the relative width is 0.1.
    """

    decay: float | None = None
    relative_width: float | None = None
    name: str = "ema"

    def __attrs_post_init__(self) -> None:
        refuse_both(self, "decay", "relative_width")
        if self.decay is not None and not 0 <= self.decay < 1:
            raise drawbar.ConfigError(f"must be at least 0 and below 1, got {self.decay}", "decay")
        if self.relative_width is not None and not 1e-9 < self.relative_width <= _WIDEST:
            raise drawbar.ConfigError(f"must be above 0 and up to 0.2886, got {self.relative_width}", "relative_width")
        if not self.name.isidentifier():
            raise drawbar.ConfigError(f"may hold only letters, digits and _, got {self.name!r}", "name")
        self._exponent = exponent_of(self.relative_width or _DEFAULT_WIDTH)
        self._averages: dict[str, Tensor] = {}
        self._restored: dict[str, Tensor] = {}
        self._pairs: list[tuple[Tensor, Tensor]] = []
        """This rank's shard of each average, with its parameter."""
        self._statistics = AveragedStatistics()
        self._run: drawbar.Run | None = None
        self._began_after = self._updated_at = self._statistics_at = 0
        self._started = False

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        self._averages, self._restored = self._restored, {}
        self._run, self._started = None, True
        self._updated_at = self._statistics_at = run.step
        if not self._averages:
            self._began_after, self._statistics = run.step, AveragedStatistics()
            if run.step and run.rank == 0:
                log.warning("No average named '%s' was restored. It starts from the live weights.", self.name)

    @drawbar.hookimpl
    def on_step_start(self, run: drawbar.Run) -> None:
        if self._run is not None:
            return
        self._run, self._pairs = run, []  # not in on_train_start, where a later callback may still load weights
        self._statistics.bind(run.model)
        for name, parameter in run.parameters().items():
            if parameter.requires_grad or name in self._averages:
                start = self._averages[name] if name in self._averages else parameter.detach().clone()
                self._averages[name] = start.to(parameter.device, torch.promote_types(parameter.dtype, torch.float32))
                self._pairs.append((_own_part(run, self._averages[name]), parameter))

    @drawbar.hookimpl
    def on_step_end(self) -> None:
        self._update()

    @drawbar.hookimpl
    def on_job_end(self) -> None:
        self._run = None

    def named_weights(self) -> dict[str, Mapping[str, Tensor]]:
        """Empty before the first step, when the average is the live weights."""
        self._update()  # a callback that is listed earlier may ask before this one's on_step_end
        if self._statistics_at != self._updated_at:  # once a step: later, the model may hold other weights
            self._statistics_at = self._updated_at
            self._averages |= self._statistics.values(self._decay_at(self._updated_at))
        return {self.name: self._averages} if self._started else {}

    def load_named_weights(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        self._restored = dict(weights.get(self.name, {}))

    def state_dict(self) -> dict[str, Any]:
        return {"began_after": self._began_after, "statistics": self._statistics.entries}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._began_after, self._statistics.entries = state["began_after"], state.get("statistics", {})

    def _decay_at(self, step: int) -> float:
        return (1 - 1 / (step - self._began_after)) ** (self._exponent + 1) if self.decay is None else self.decay

    def _update(self) -> None:
        """Once for each step."""
        if (run := self._run) is None or run.step == self._updated_at:
            return
        self._updated_at, decay = run.step, self._decay_at(run.step)
        pairs = [(average, _own_part(run, parameter)) for average, parameter in self._pairs]
        averages, values = [], []
        for average, live in pairs + self._statistics.pairs(run.model):
            if live.dtype == average.dtype:
                averages.append(average)
                values.append(live)
            else:  # one at a time, so that there is never a second wide copy of the model
                average.lerp_(live.to(average.dtype), 1 - decay)
        if averages:
            get_ema_multi_avg_fn(decay)(averages, values, None)
        self._statistics.calibrate(decay)


def _own_part(run: drawbar.Run, tensor: Tensor) -> Tensor:
    shard = run.shard_of(tensor)
    return shard.local if shard else tensor.detach()
