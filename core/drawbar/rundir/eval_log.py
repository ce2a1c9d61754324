"""`eval/`: what evaluation jobs write. Any number of them may run at once, beside a trainer, without a lock.

Each result is a file of its own in `results/`, and these are what a watcher remembers. metrics.jsonl is made from them.
"""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from drawbar.base.storage import Location
from drawbar.rundir.artifact_files import ArtifactFiles
from drawbar.rundir.metrics_log import json_safe, line_of
from drawbar.rundir.mirror import Mirror

FORMAT_VERSION = 1

_RESULT = re.compile(r"step-\d{9,}-[0-9a-f]+-\d+\.json")


class EvalLog:
    """An `identity` stands for one evaluation of one checkpoint. Doing it again replaces its row."""

    def __init__(self, save_dir: Location, mirror: Mirror | None = None) -> None:
        self.folder = save_dir / "eval"
        self.artifacts = ArtifactFiles(self.folder / "artifacts", mirror and Mirror(mirror.root / "eval"))
        self._results = self.folder / "results"
        self._read: dict[str, dict[str, Any]] = {}  # a file is never changed, so it is read once

    def add(self, step: int, identity: str, facts: Mapping[str, Any], row: Mapping[str, float]) -> None:
        earlier, now = [name for name in self._names() if _identity(name) == identity], time.time_ns()
        result = {"format": FORMAT_VERSION, "step": step, "time": now / 1e9, **facts, "metrics": json_safe(row)}
        (self._results / f"step-{step:09d}-{identity}-{now}.json").write(json.dumps(result, indent=1).encode())
        for name in earlier:
            (self._results / name).remove()
        self.rebuild()

    def result_of(self, identity: str) -> Mapping[str, Any] | None:
        """The row under "metrics", with the facts that were given to `add`."""
        return self._by_identity(self._names()).get(identity)

    def row_of(self, identity: str) -> dict[str, float] | None:
        if (result := self.result_of(identity)) is None:
            return None
        return {name: math.nan if value is None else value for name, value in result["metrics"].items()}

    def rebuild(self) -> None:
        """Another job may add a result meanwhile, and have its metrics.jsonl replaced by this one. So look again."""
        written: list[str] = []
        while (names := self._names()) != written:
            results = sorted(self._by_identity(names).values(), key=lambda result: (result["step"], result["time"]))
            (self.folder / "metrics.jsonl").write([line_of(result["step"], result["metrics"]) for result in results])
            written = names

    def _names(self) -> list[str]:
        return [name for name in self._results.names() if _RESULT.fullmatch(name)]

    def _by_identity(self, names: list[str]) -> dict[str, dict[str, Any]]:
        for name in names:
            if name not in self._read and (result := _parse((self._results / name).read_if_present())):
                self._read[name] = result
        return {_identity(name): self._read[name] for name in names if name in self._read}


def _identity(name: str) -> str:
    return name.split("-")[2]


def _parse(content: bytes | None) -> dict[str, Any] | None:
    """A result that cannot be read counts as not done."""
    try:
        result: dict[str, Any] = json.loads(content or b"")
        return result if {"step", "time", "metrics"} <= result.keys() else None
    except (ValueError, AttributeError):
        return None
