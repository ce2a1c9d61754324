"""SIGTERM and Ctrl-C: the first asks the run to save and exit, and a second exits at once."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn, Self

_LAUNCHER_ECHO_IN_S = 2.0  # launchers pass on a signal that the process also got directly
_SHOW_CURSOR = "\x1b[?25h"


class SignalHandler:
    def __init__(self, world_size: int, doing: str = "saving after this step") -> None:
        self.received = 0
        self._echo_in_s, self._doing = _LAUNCHER_ECHO_IN_S if world_size > 1 else 0.0, doing
        self._first_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._first_at = number, time.monotonic()
            _print(f"{signal.Signals(number).name}: {self._doing}. Another signal exits at once.")
        elif time.monotonic() - self._first_at >= self._echo_in_s:
            if number == signal.SIGINT and (hasattr(sys, "ps1") or "ipykernel" in sys.modules):
                raise KeyboardInterrupt  # the session holds more than this run
            _print("Exiting without saving." + (_SHOW_CURSOR if os.isatty(2) else ""))
            os._exit(128 + number)


def exit_by_signal(number: int) -> NoReturn:
    """End the program as the signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _print(text: str) -> None:
    if (os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0") != "0":
        return  # a launcher signals all of a node's ranks
    with suppress(OSError):  # past the buffers, which the interrupted code may hold
        os.write(2, f"\n{text}\n".encode())
