"""metrics.jsonl, and logs like it: one JSON object a line, each with a step."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from drawbar.base.storage import Location, sync_to_disk, writing

_UPLOAD_EVERY_IN_S = 30.0


class MetricsLog:
    """An object store cannot append, so there the whole file goes up now and then, and before each commit."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._lines: list[bytes] = []
        self._uploaded, self._uploaded_at = 0, -math.inf
        self._lock = threading.Lock()

    def truncate_after(self, step: int | None = None, rows: int | None = None) -> None:
        """Keep the first `rows` rows up to `step`, and nothing that a kill tore. Call this before appending."""
        content = self._file.read_if_present() or b""
        lines = [line for line, row in _parse(content) if step is None or row["step"] <= step][:rows]
        if b"".join(lines) != content:
            self._file.write(lines)
        if not self._file.is_local:
            self._lines, self._uploaded = lines, len(lines)

    def append(self, step: int, row: Mapping[str, Any]) -> None:
        if self._file.is_local:
            self._file.append(line_of(step, row))
            return
        self._lines.append(line_of(step, row))
        if time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_IN_S:
            self.sync()

    def sync(self) -> None:
        """Make what was appended last. The thread that saves calls this too."""
        if self._file.is_local:
            if self._file.exists():
                with writing(self._file), open(self._file.path, "ab") as file:
                    sync_to_disk(file)
            return
        with self._lock:
            if len(lines := list(self._lines)) != self._uploaded:
                self._file.write(b"".join(lines))
                self._uploaded, self._uploaded_at = len(lines), time.monotonic()


def line_of(step: int, row: Mapping[str, Any]) -> bytes:
    return json.dumps({"step": step} | json_safe(row), allow_nan=False).encode() + b"\n"


def read_rows(file: Location) -> list[dict[str, Any]]:
    return [row for _, row in _parse(file.read_if_present() or b"")]


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parse(content: bytes) -> Iterator[tuple[bytes, dict[str, Any]]]:
    for line in content.splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield line + b"\n", row
