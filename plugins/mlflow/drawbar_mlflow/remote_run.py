"""The requests for one MLflow run. Each may be repeated after a failure."""

from __future__ import annotations

import hashlib
import json
import math
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

_ID_TAG, _LOSS = "drawbar_id", "train/loss"
_MAX_KEY, _MAX_VALUE = 230, 6000


@attrs.define(eq=False)
class RemoteRun:
    client: MlflowClient
    experiment: str
    name: str
    identity: str
    """Drawbar's own id, which exists before the server has been reached. It is a tag of the run."""
    tags: Mapping[str, str]
    config_yaml: str
    steps_in_order: bool
    """As in training. An evaluation job may take any checkpoint."""

    _id: str = attrs.field(init=False, default="")
    _last_steps: dict[str, int] = attrs.field(init=False, factory=dict)
    _losses: dict[int, float] = attrs.field(init=False, factory=dict)
    _has_changed: bool = attrs.field(init=False, default=False)

    def open(self) -> None:
        """Find or create the run, and log the config."""
        experiment = self.client.get_experiment_by_name(self.experiment)
        experiment_id = experiment.experiment_id if experiment else self.client.create_experiment(self.experiment)
        found = self.client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{_key(self.identity)}'", max_results=1)
        tags = {_ID_TAG: _key(self.identity)}
        run = found[0] if found else self.client.create_run(experiment_id, tags=tags, run_name=self.name)
        self._id, stored = run.info.run_id, run.data.params
        self._last_steps = {each.key: each.step for each in run.data.to_proto().metrics}
        values = {_key(key): text[:_MAX_VALUE] for key, text in _flattened(yaml.safe_load(self.config_yaml))}
        # A parameter can never change, so a later value is a tag.
        changed = {f"changed.{key}": values.get(key, "null") for key in stored}
        changed = {
            tag: text for tag, text in changed.items() if text != run.data.tags.get(tag, stored[tag.partition(".")[2]])
        }
        params = [Param(key, text) for key, text in values.items() if key not in stored]
        self.client.log_batch(
            self._id, params=params, tags=[RunTag(*each) for each in {**self.tags, **changed}.items()]
        )
        self.client.update_run(self._id, status="RUNNING")

    def log_rows(self, rows: Sequence[Mapping[str, Any]], are_new: bool) -> None:
        """MLflow cannot delete points. So steps that it has are left out, unless they now have another loss."""
        if are_new and not self._has_changed:
            self._has_changed = any(map(self._has_another_loss, rows))
        now = int(time.time() * 1000)
        points = [Metric(_key(name), row[name], now, row["step"]) for row in rows for name in row if name != "step"]
        if not are_new or (self.steps_in_order and not self._has_changed):
            points = [each for each in points if each.step > self._last_steps.get(each.key, -1)]
        for start in range(0, len(points), 1000):
            self.client.log_batch(self._id, metrics=(batch := points[start : start + 1000]))
            self._last_steps |= {each.key: each.step for each in batch}

    def _has_another_loss(self, row: Mapping[str, Any]) -> bool:
        if not math.isfinite(loss := row.get(_LOSS, math.nan)) or row["step"] > self._last_steps.get(_LOSS, -1):
            return False
        if not self._losses:
            self._losses = {each.step: each.value for each in self.client.get_metric_history(self._id, _LOSS)}
        return not math.isclose(self._losses.get(row["step"], loss), loss, rel_tol=1e-4)

    def log_file(self, path: str, content: bytes) -> None:
        folder, _, name = path.replace("%", "_").rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, name)).write_bytes(content)
            self.client.log_artifact(self._id, str(file), folder or None)

    def end(self, status: str) -> None:
        self.client.set_terminated(self._id, status)


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, default=str)


def _key(name: str) -> str:
    """MLflow takes few characters, and no name that looks like a path out of its folder. A changed name gets a hash."""
    parts = [part if part.strip(".") else "_" for part in re.sub(r"[^\w\-./ ]", "_", name).split("/")]
    key = "/".join(parts).lstrip(".")[:_MAX_KEY]
    return key if key == name else f"{key}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
