"""Every hook: when it fires, and its arguments.

This file is the hooks' reference. docs/hooks.md says how to implement them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from torch import nn

    from drawbar.base.artifacts import Artifact
    from drawbar.base.loss import LossResult, Number
    from drawbar.train.run import Run

hookimpl = pluggy.HookimplMarker("drawbar")
hookspec = pluggy.HookspecMarker("drawbar")


@hookspec
def on_model_built(model: nn.Module, restoring: bool) -> None:
    """In every mode, before wrapping, the optimizer and any restore: load base weights, freeze, add adapters.

    If `restoring`, a checkpoint is sure to replace all of the model's `state_dict`, so there is no need to load any.
    """


@hookspec
def on_train_start(run: Run) -> None:
    """State is restored; `run.resumed` says whether there was any. A run that has ended does not start again."""


@hookspec
def on_step_start(run: Run) -> None:
    """Before a step's first micro-batch. `run.step` does not count this step yet."""


@hookspec
def on_batch_end(run: Run, batch: Any, result: LossResult) -> None:
    """After each micro-batch of a loss's first backward pass. Ranks may differ in how many they have: do not gather."""


@hookspec
def on_before_optimizer_step(run: Run) -> None:
    """Before each `step.apply`, which may still be skipped. Gradients are reduced, normalised and unscaled.

    They are not yet clipped, and only the groups that are about to be stepped have any.
    """


@hookspec
def on_gradient_norm(run: Run, groups: Sequence[str], loss: Number, grad_norm: Number) -> None:
    """Right before the `groups` are stepped: the place to call `run.request_skip()`.

    `loss` is that of the latest backward pass, and `grad_norm` is from before clipping. Both are over all ranks.
    """


@hookspec
def on_step_end(run: Run) -> None:
    """After the update, or its skipping. `run.step` counts the steps done, from 1."""


@hookspec
def on_epoch_end(run: Run, epoch: int) -> None:
    """After `on_step_end` of the step that took an epoch's last sample, before that step's evaluation and checkpoint.

    `epoch` counts the epochs done, from 1. A run has epochs only with a single source that has a length.
    """


@hookspec
def on_eval_start(run: Run, name: str) -> None:
    """Before the validation set `name`."""


@hookspec
def on_eval_batch(run: Run, name: str, batch: Any, result: LossResult) -> None:
    """After each micro-batch of the set. Ranks may differ in how often they get here, so do not gather."""


@hookspec
def on_eval(run: Run, name: str, metrics: Mapping[str, float]) -> None:
    """After the whole set. `metrics` are over all ranks and carry no prefix, as in `metrics["loss"]`."""


@hookspec
def on_before_metrics(run: Run) -> None:
    """A training row is about to be closed, also the last one of a run cut short.

    This is the place to gather, and to record a metric once a window.
    """


@hookspec
def on_metrics(run: Run, step: int, metrics: Mapping[str, float], weights: Mapping[str, float]) -> None:
    """A row of metrics.jsonl, already reduced over the window and the ranks. NaN marks an undefined value.

    `weights` has the Σweight of each mean in a training row, so that rows can be joined.
    """


@hookspec
def on_artifact(run: Run, artifact: Artifact) -> None:
    """An image, video, table or text was published, on any rank."""


@hookspec
def on_checkpoint(run: Run, step: int, path: str) -> None:
    """The checkpoint of `step` is committed. It was written in the background, so `run.step` may be further on."""


@hookspec
def on_train_end(run: Run, error: BaseException | None) -> None:
    """Always, also after a failure, which is `error`. Other ranks may be gone then, so do not gather.

    `run.finished` tells the end from a pause. The last row and checkpoint are already written. If this fails or is
    killed in a finished run, the same command calls it again, without a step.
    """


@hookspec
def on_job_end(run: Run, error: BaseException | None) -> None:
    """The last hook of training and of a separate evaluation job, also after a failure: clean up here.

    All artifacts are delivered by now. An error in it is only a warning. Unlike `on_train_end`, it also follows the
    steps that a fork or a replay does again.
    """
