"""`eval/`: what evaluation jobs write. Any number of them may run at once, beside a trainer, without a lock.

Each result is a file of its own in `results/`, and these are what a watcher remembers. metrics.jsonl is made from them.
"""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from drawbar.base.deletion import delete_abandoned, delete_files
from drawbar.base.errors import DataError
from drawbar.base.storage import Location, read_record
from drawbar.base.url_secrets import redact
from drawbar.rundir import ownership
from drawbar.rundir.artifact_files import ArtifactFiles
from drawbar.rundir.metrics_log import json_safe, line_of
from drawbar.rundir.mirror import Mirror

FORMAT_VERSION = 1

_RESULT = re.compile(r"step-\d{9,}-[0-9a-f]+-\d+\.json")


class EvalLog:
    """An `identity` names one evaluation of one checkpoint. Doing it again replaces its row."""

    def __init__(self, save_dir: Location, mirror: Mirror | None = None) -> None:
        self.folder = save_dir / "eval"
        self._artifact_index = _ArtifactIndex(lambda: self._read_all(self._names()))
        self.artifacts = ArtifactFiles(save_dir, "eval/artifacts", self._artifact_index, mirror)
        self._results, self._file = self.folder / "results", self.folder / "metrics.jsonl"
        self._read: dict[str, dict[str, Any]] = {}  # a file is never changed, so it is read once
        self._written_rows, self._is_stale = 0, False

    def refuse_foreign_files(self) -> None:
        """metrics.jsonl is replaced whole, so it must have been made from the results."""
        if self._file.exists() and not (self._names() and ownership.begins_with(self._file, ownership.has_metrics)):
            raise ownership.foreign(self.folder, self._file.name)

    def add(self, step: int, identity: str, facts: Mapping[str, Any], row: Mapping[str, float]) -> None:
        results, now = self._read_all(self._names()), time.time_ns()
        earlier = [name for name in results if _identity(name) == identity]
        artifacts = {path: name for each in earlier for path, name in results[each].get("artifacts", {}).items()}
        result = {
            "format": FORMAT_VERSION,
            "step": step,
            "time": now / 1e9,
            **{key: redact(value) if isinstance(value, str) else value for key, value in facts.items()},
            "metrics": json_safe(row),
            "artifacts": artifacts | self._artifact_index.take_new(),
        }
        (self._results / f"step-{step:09d}-{identity}-{now}.json").write(json.dumps(result, indent=1).encode())
        delete_files(self._results, earlier)
        delete_abandoned(self._results)  # each result has a new name, so no later write reuses such a file
        self._is_stale = True
        # To upload all rows after each would be quadratic.
        if self.folder.is_local or len(results) + 1 >= 1.2 * self._written_rows:
            self.rebuild()

    def result_of(self, identity: str) -> Mapping[str, Any] | None:
        """The row under "metrics", with the facts that were given to `add`."""
        return self._by_identity(self._names()).get(identity)

    def row_of(self, identity: str) -> dict[str, float] | None:
        if (result := self.result_of(identity)) is None:
            return None
        return {name: math.nan if value is None else value for name, value in result["metrics"].items()}

    def rows(self) -> list[dict[str, Any]]:
        """What metrics.jsonl holds once it is up to date."""
        return [{"step": result["step"], **result["metrics"]} for result in self._in_order(self._names())]

    def rebuild(self) -> None:
        """Another job may add a result meanwhile, and have its metrics.jsonl replaced by this one. So look again."""
        written: list[str] = []
        while (names := self._names()) != written:
            self._file.write([line_of(result["step"], result["metrics"]) for result in self._in_order(names)])
            written = names
        self._written_rows, self._is_stale = len(written), False

    def close(self) -> None:
        if self._is_stale:
            self.rebuild()

    def _names(self) -> list[str]:
        return [name for name in self._results.names() if _RESULT.fullmatch(name)]

    def _in_order(self, names: list[str]) -> list[dict[str, Any]]:
        return sorted(self._by_identity(names).values(), key=lambda result: (result["step"], result["time"]))

    def _by_identity(self, names: list[str]) -> dict[str, dict[str, Any]]:
        return {_identity(name): result for name, result in self._read_all(names).items()}

    def _read_all(self, names: list[str]) -> dict[str, dict[str, Any]]:
        for name in names:
            if name not in self._read and (result := _parse(self._results / name)):
                self._read[name] = result
                self._artifact_index.names |= result.get("artifacts", {})
        return {name: self._read[name] for name in names if name in self._read}


class _ArtifactIndex:
    """Each result lists the artifacts that were written with it, so that no two jobs write to one index."""

    def __init__(self, refresh: Callable[[], object]) -> None:
        self.names: dict[str, str] = {}
        self._new: dict[str, str] = {}
        self._refresh = refresh

    def name_at(self, path: str) -> str | None:
        if not self._new:
            self._refresh()
        return self.names.get(path)

    def add(self, step: int, path: str, name: str) -> None:
        self.names[path] = self._new[path] = name

    def take_new(self) -> dict[str, str]:
        new, self._new = self._new, {}
        return new


def _identity(name: str) -> str:
    return name.split("-")[2]


def _parse(file: Location) -> dict[str, Any] | None:
    """A result that cannot be read counts as not done."""
    try:
        result: dict[str, Any] = json.loads(read_record(file) or b"")
        return result if {"step", "time", "metrics"} <= result.keys() else None
    except (DataError, ValueError, AttributeError, RecursionError):
        return None
