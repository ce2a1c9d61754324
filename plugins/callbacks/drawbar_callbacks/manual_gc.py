"""Garbage collection at the same steps on all ranks."""

from __future__ import annotations

import gc

import attrs

import drawbar
from drawbar_callbacks.common import require_positive

_FULL_EVERY = 10
_FROZEN_BY_PYTHON = 1000  # 3.12 starts with a few hundred; more than this were frozen by the program


@attrs.define(kw_only=True, eq=False, slots=False)
class ManualGC:
    """Turns Python's own collector off during training, and collects every `every_n` steps instead.

    Left alone, each rank pauses at steps of its own, and all the others wait for it. Every tenth collection is a full
    one; the rest take only young objects.
    """

    every_n: int = 50

    def __attrs_post_init__(self) -> None:
        require_positive(self, "every_n")
        self._was_enabled: bool | None = None
        self._eval_batches, self._froze = 0, False

    @drawbar.hookimpl
    def on_train_start(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()
        self._froze = gc.get_freeze_count() < _FROZEN_BY_PYTHON
        if self._froze:  # or each full collection would walk through all of torch
            gc.collect()
            gc.freeze()

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self._maybe_collect(run.step)

    @drawbar.hookimpl
    def on_eval_batch(self) -> None:
        if self._was_enabled is not None:  # a long evaluation makes garbage too
            self._eval_batches += 1
            self._maybe_collect(self._eval_batches)

    @drawbar.hookimpl
    def on_job_end(self) -> None:
        if self._was_enabled:
            gc.enable()
        if self._froze:
            gc.unfreeze()
        self._was_enabled, self._froze = None, False

    def _maybe_collect(self, count: int) -> None:
        if count % self.every_n == 0:
            gc.collect(1 if count % (self.every_n * _FULL_EVERY) else 2)
