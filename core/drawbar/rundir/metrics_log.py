"""metrics.jsonl, and logs like it: one JSON object a line, each with a step.

An object store cannot append, and uploading the whole file again and again would be quadratic in the steps. So there,
new rows go to segments in `.NAME.parts/`, each named after the index of its first row. They are merged into the file
whenever it would grow by half, and when the job ends.
"""

from __future__ import annotations

import json
import math
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any

from drawbar.base.deletion import delete_files, delete_if_empty
from drawbar.base.local_files import sync_to_disk
from drawbar.base.storage import Location, writing

_UPLOAD_EVERY_IN_S = 30.0
_UPLOADS_PER_SEGMENT = 8
_SEGMENT = re.compile(r"rows-from-(\d{12})")


class MetricsLog:
    def __init__(self, file: Location) -> None:
        self._file, self._segment_folder = file, _segment_folder(file)
        self._lines: list[bytes] = []  # kept only for a store that cannot append
        self._segments: list[str] = []
        self._merged = self._uploaded = 0
        self._segment_start = self._segment_uploads = 0
        self._uploaded_at = -math.inf
        self._lock = threading.Lock()

    def truncate_after(self, step: int, rows: int | None = None) -> None:
        """Keep the first `rows` rows up to `step`, and drop a row that a kill left incomplete. Call this first."""
        content, self._lines, self._segments = _read(self._file)
        if self._segments:  # first, so that a kill in between neither loses rows nor brings dropped ones back
            self._merge()
            content = b"".join(self._lines)
        lines = [line for line in self._lines if json.loads(line)["step"] <= step][:rows]
        if b"".join(lines) != content or _is_shared(self._file):
            self._file.write(lines)
        self._lines = [] if self._file.is_local else lines
        self._merged = self._uploaded = self._segment_start = len(self._lines)
        self._segment_uploads = 0

    def append(self, step: int, row: Mapping[str, Any]) -> None:
        if self._file.is_local:
            self._file.append(line_of(step, row))
            return
        self._lines.append(line_of(step, row))
        if time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_IN_S:
            self.sync()

    def sync(self) -> None:
        """Make what was appended durable. The thread that saves calls this too."""
        if self._file.is_local:
            if self._file.exists():
                with writing(self._file), open(self._file.path, "ab") as file:
                    sync_to_disk(file)
            return
        with self._lock:
            if (count := len(self._lines)) == self._uploaded:
                return
            if count >= 1.5 * self._merged:
                self._merge()
            else:
                self._upload_segment(count)
            self._uploaded_at = time.monotonic()

    def close(self) -> None:
        """Leave all rows in the one file."""
        with self._lock:
            if len(self._lines) != self._merged:
                self._merge()

    def _upload_segment(self, end: int) -> None:
        if self._segment_uploads == _UPLOADS_PER_SEGMENT:
            self._segment_start, self._segment_uploads = self._uploaded, 0
        if (name := f"rows-from-{self._segment_start:012d}") not in self._segments[-1:]:
            self._segments.append(name)
        (self._segment_folder / name).write(b"".join(self._lines[self._segment_start : end]))
        self._uploaded, self._segment_uploads = end, self._segment_uploads + 1

    def _merge(self) -> None:
        self._file.write(b"".join(lines := list(self._lines)))
        self._merged = self._uploaded = self._segment_start = len(lines)
        self._segment_uploads = 0
        if self._segments:
            delete_files(self._segment_folder, self._segments)
            delete_if_empty(self._segment_folder)
            self._segments = []


def line_of(step: int, row: Mapping[str, Any]) -> bytes:
    return json.dumps({"step": step} | json_safe(row), allow_nan=False).encode() + b"\n"


def read_rows(file: Location) -> list[dict[str, Any]]:
    """Also those that a running or killed job has not yet merged into the file."""
    return [json.loads(line) for line in _read(file)[1]]


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _read(file: Location) -> tuple[bytes, list[bytes], list[str]]:
    """The file's content, the lines of all rows, and the names of the segments."""
    folder = _segment_folder(file)
    starts = {name: int(match[1]) for name in folder.names() if (match := _SEGMENT.fullmatch(name))}
    # Segments first: one that is gone by now has been merged into the file.
    segments = [(start, _valid_lines((folder / name).read_if_present() or b"")) for name, start in starts.items()]
    lines = _valid_lines(content := file.read_if_present() or b"")
    for start, rows in segments:
        lines += rows[max(len(lines) - start, 0) :]
    return content, lines, list(starts)


def _valid_lines(content: bytes) -> list[bytes]:
    return [line + b"\n" for line in content.splitlines() if parse_row(line)]


def _segment_folder(file: Location) -> Location:
    return file.sibling(f".{file.name.lstrip('.')}.parts")


def _is_shared(file: Location) -> bool:
    """Appending to a link, as `cp -al` and `cp -rs` make, would change another run's log."""
    return file.is_local and os.path.isfile(file.path) and (file.is_link() or os.stat(file.path).st_nlink > 1)
