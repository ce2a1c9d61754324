"""`skip_steps` and `skip_samples` may change at a resume, as far as they concern steps that are still to come."""

from __future__ import annotations

from typing import Any

from drawbar.checkpoint.format import Checkpoint
from drawbar.components.signature import Change
from drawbar.config.schema import TrainingConfig
from drawbar.config.steps import StepSet

OF_THE_PAST = "training.skip_steps (of the steps done)"


def described(training: TrainingConfig) -> dict[str, Any]:
    """For a checkpoint's manifest. The order of the lists does not count."""
    keys = training.skip_samples or []
    samples = {name: _sorted(each) for name, each in keys.items() if each} if isinstance(keys, dict) else _sorted(keys)
    return {"steps": StepSet(training.skip_steps).up_to(), "samples": samples or []}


def changes_to_the_past(checkpoint: Checkpoint, training: TrainingConfig) -> list[Change]:
    before, after = (
        StepSet(each).up_to(checkpoint.step) for each in (_saved(checkpoint)["steps"], training.skip_steps)
    )
    return [] if before == after else [Change(OF_THE_PAST, before, after)]


def changes_to_come(checkpoint: Checkpoint, training: TrainingConfig) -> list[Change]:
    before, after = _saved(checkpoint), described(training)
    return [Change(f"training.skip_{kind}", before[kind], after[kind]) for kind in after if before[kind] != after[kind]]


def _saved(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(checkpoint.manifest.get("skips", {"steps": [], "samples": []}))


def _sorted(keys: list[int | str]) -> list[str]:
    return sorted(set(map(str, keys)))
