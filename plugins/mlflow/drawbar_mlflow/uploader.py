"""Makes a run's requests on a thread, and keeps trying while the server is away."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tenacity
from mlflow.exceptions import MlflowException

from drawbar_mlflow.remote_run import RemoteRun

_MAX_WAITING_BYTES = 256 * 2**20
_log = logging.getLogger("drawbar.mlflow")


class Uploader:
    def __init__(self, remote: RemoteRun, earlier_rows: Sequence[Mapping[str, Any]]) -> None:
        """Those of the `earlier_rows` that the server lacks are sent first."""
        self._remote = remote
        self._rows: deque[Mapping[str, Any]] = deque()
        self._files = deque([("config.yaml", remote.config_yaml.encode(errors="backslashreplace"))])
        self._status: str | None = None
        self._has_work, self._given_up = threading.Event(), threading.Event()
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._upload, args=(earlier_rows,), name="drawbar-mlflow", daemon=True)
        self._thread.start()

    def add_row(self, row: Mapping[str, Any]) -> None:
        self._rows.append(row)
        self._has_work.set()

    def add_file(self, path: str, content: bytes) -> None:
        if sum(len(each) for _, each in list(self._files)) > _MAX_WAITING_BYTES:
            self._warn("Too many artifacts are waiting for MLflow. Further ones go only to save_dir.")
        else:
            self._files.append((path, content))
            self._has_work.set()

    def close(self, status: str, timeout_in_s: float) -> None:
        self._status = status
        self._has_work.set()
        self._thread.join(timeout_in_s)
        self._given_up.set()
        if self._thread.is_alive():
            self._warn(
                f"MLflow did not take everything within {timeout_in_s:g} s. `drawbar mlflow SAVE_DIR` sends the rest."
            )

    def _upload(self, earlier_rows: Sequence[Mapping[str, Any]]) -> None:
        if not self._try("start the run, and gets nothing of this job", self._remote.open):
            self._rows, self._files = deque(maxlen=0), deque(maxlen=0)
            return
        self._try("log metrics", partial(self._remote.log_rows, earlier_rows, are_new=False))
        while not self._given_up.is_set():
            self._has_work.clear()
            status = self._status  # read first: all that came before it is in the queues
            if rows := [self._rows.popleft() for _ in range(len(self._rows))]:
                self._try("log metrics", partial(self._remote.log_rows, rows, are_new=True))
            elif self._files:
                self._try("log an artifact", partial(self._remote.log_file, *self._files.popleft()))
            elif status:
                self._try("end the run", partial(self._remote.end, status))
                return
            else:
                self._has_work.wait()

    def _try(self, action: str, request: Callable[[], None]) -> bool:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage),
            stop=tenacity.stop_when_event_set(self._given_up),
            wait=tenacity.wait_exponential(0.2, max=30),
            sleep=tenacity.sleep_using_event(self._given_up),
            before_sleep=lambda _: self._warn("MLflow cannot be reached. Training goes on, and uploads wait."),
            reraise=True,
        )
        try:
            retrying(request)
        except Exception as error:
            if not self._given_up.is_set():
                self._warn(f"MLflow could not {action}", f": {error}")
            return False
        return True

    def _warn(self, message: str, detail: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s%s", message, detail)


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, MlflowException):
        return bool(error.get_http_status_code() >= 500 or error.get_http_status_code() == 429)
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return isinstance(error, OSError) and status >= 500
