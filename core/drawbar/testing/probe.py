"""The callback through which the checks see a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from drawbar.base.naming import model_state
from drawbar.base.tree import leaves
from drawbar.components.spec import Component
from drawbar.testing.snapshots import Observation, Observations, attributes, flat, generators
from drawbar.train.hookspecs import hookimpl
from drawbar.train.run import Run

# The kinds of observation, in the order in which they best explain a difference.
ATTRIBUTE, STATE, RANK_STATE, GENERATOR, MODE, METRIC, WEIGHT, SHARD = KINDS = (
    "attribute",
    "saved state",
    "rank's saved state",
    "global generator",
    "training mode of",
    "metric",
    "weight",
    "shard of",
)
_INSPECTED = ("model", "loss", "update", "mixer", "precision", "callbacks")


class Probe:
    """Records this rank's state after each step, and the attributes of the components under the key `subject`."""

    components: Mapping[str, Component]

    def __init__(self, subject: str) -> None:
        self.observed: Observations = {}
        self._subject = subject

    @hookimpl(trylast=True)
    def on_step_end(self, run: Run) -> None:
        components = run._job.states
        self._record(run, GENERATOR, generators())
        self._record(run, MODE, {name or "model": module.training for name, module in run.model.named_modules()})
        self._record(run, WEIGHT, model_state(run.model))
        self._record(run, STATE, {path: entry["state"] for path, entry in components.state_dict().items()})
        self._record(run, STATE, components.named_weights())
        self._record(run, RANK_STATE, {path: entry["state"] for path, entry in components.rank_state_dict().items()})
        for path, (_, instance, _) in self.components.items():
            if instance is not self and path.split(".")[0] in _INSPECTED and f"{path}.".startswith(f"{self._subject}."):
                self._record(run, ATTRIBUTE, attributes(instance, path))

    @hookimpl(trylast=True)
    def on_metrics(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._record(run, METRIC, dict(metrics))

    def _record(self, run: Run, kind: str, tree: Any) -> None:
        sharded = {name for name, leaf in leaves(tree) if isinstance(leaf, Tensor) and run.shard_of(leaf)}
        for name, value in flat(tree).items():
            self.observed[Observation(run.step, SHARD if name in sharded else kind, name)] = value
