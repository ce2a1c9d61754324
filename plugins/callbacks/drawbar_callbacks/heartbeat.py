"""A file that tells a supervisor that the run makes progress."""

from __future__ import annotations

import json
import os
import socket
import threading
import time

import attrs

import drawbar
from drawbar_callbacks.common import log, require_positive

FORMAT_VERSION = 1

_LAST_WRITE_IN_S = 10.0
_MAX_BYTES = 4096


@attrs.define(kw_only=True, eq=False, slots=False)
class Heartbeat:
    """While steps or validation batches go by, rewrites a JSON file with the step and the time.

    `path` is any fsspec URL, by default heartbeat.json in the run's directory. It is written at most once in
    `every_in_s` seconds, in the background, and a failed write never stops the run.
    """

    only_observes = True

    path: str | None = attrs.field(default=None, converter=attrs.converters.optional(os.fsdecode))
    every_in_s: float = 30.0

    def __attrs_post_init__(self) -> None:
        require_positive(self, "every_in_s")
        if self.path == "":
            raise drawbar.ConfigError("is empty", "path")
        self._file: drawbar.Location | None = None
        self._writer: threading.Thread | None = None
        self._next_at, self._failing, self._checked = 0.0, False, False

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        try:
            file = drawbar.Location(self.path or f"{run.save_dir}/heartbeat.json", retry_in_s=0)
        except drawbar.ConfigError as error:
            raise error.under("path") from None
        if any(run.gather(run.rank == 0 and _is_known_foreign(file))):
            raise drawbar.ConfigError(f"{file} exists and is not a heartbeat. Move it, or choose another path.", "path")
        self._file, self._next_at, self._checked = file if run.rank == 0 else None, 0.0, False
        self._maybe_beat(run)

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self._maybe_beat(run)

    @drawbar.hookimpl
    def on_eval_batch(self, run: drawbar.Run) -> None:
        self._maybe_beat(run)

    @drawbar.hookimpl
    def on_train_end(self, run: drawbar.Run, error: BaseException | None) -> None:
        if self._file is not None and self._is_idle(_LAST_WRITE_IN_S):
            self._beat(run, "ended" if error is None else "failed")
            self._is_idle(_LAST_WRITE_IN_S)
        self._file = None

    def _maybe_beat(self, run: drawbar.Run) -> None:
        # The loop starts each write. A timer would keep beating for a run that hangs.
        if self._file is not None and time.monotonic() >= self._next_at and self._is_idle(0):
            self._next_at = time.monotonic() + self.every_in_s
            self._beat(run, "running")

    def _is_idle(self, within_s: float) -> bool:
        if self._writer is not None:
            self._writer.join(within_s)
        return self._writer is None or not self._writer.is_alive()

    def _beat(self, run: drawbar.Run, state: str) -> None:
        beat = {"format": FORMAT_VERSION, "state": state, "step": run.step, "total_steps": run.total_steps}
        beat |= {"time": time.time(), "host": socket.gethostname(), "pid": os.getpid()}
        arguments = self._file, f"{json.dumps(beat)}\n".encode()
        self._writer = threading.Thread(target=self._write, args=arguments, name="drawbar-heartbeat", daemon=True)
        self._writer.start()

    def _write(self, file: drawbar.Location, content: bytes) -> None:
        try:
            if not self._checked and _is_foreign(file):  # the store may have been unreachable at the start
                raise drawbar.StorageError(f"{file} exists and is not a heartbeat")
            self._checked = True
            file.write(content)
        except Exception as error:
            if not self._failing:
                log.warning("The heartbeat is not being written: %s", error)
            self._failing = True
        else:
            self._failing = False


def _is_foreign(file: drawbar.Location) -> bool:
    """Whether it has content that this callback did not write."""
    if not file.exists() or not (size := file.size()):
        return False
    try:
        beat = json.loads(file.read(0, min(size, _MAX_BYTES)))
    except ValueError:
        return True
    return not (isinstance(beat, dict) and beat.keys() >= {"format", "state", "step", "host", "pid"})


def _is_known_foreign(file: drawbar.Location) -> bool:
    try:
        return _is_foreign(file)
    except OSError:
        return False
