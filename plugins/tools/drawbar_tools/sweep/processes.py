"""Runs `drawbar run` in processes that save and end when the sweep does, however it ends."""

from __future__ import annotations

import multiprocessing
import os
import re
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_GRACE_IN_S = 0.3
_TAIL_BYTES = 4000

_forks = multiprocessing.get_context("forkserver")


def environment_of(slot: int, jobs: int) -> dict[str, str]:
    """Runs that go on at once share the cores evenly, and take the visible GPUs in turn."""
    environment = dict(os.environ)
    environment.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // jobs, 1)))
    if jobs > 1 and (count := torch.cuda.device_count()) > 1:
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible[slot % count]
    return environment


def in_another_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that the sweep itself never holds a model or a device. What it prints is dropped."""
    _forks.set_forkserver_preload(["drawbar_tools.sweep.preload"])
    with ProcessPoolExecutor(1, _forks, _enter, (dict(os.environ), os.devnull)) as pool:
        return pool.submit(function, *arguments).result()


class RunProcess:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log, self._log_start = log, log.stat().st_size if log.exists() else 0
        theirs, self._lifeline = _forks.Pipe(duplex=False)
        self._process = _forks.Process(target=_main, args=(arguments, environment, str(log), theirs))
        self._process.start()
        theirs.close()
        self.sentinel = self._process.sentinel

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def stop(self) -> None:
        """Ask it to save and exit."""
        self._lifeline.close()

    def join(self) -> None:
        self._process.join()

    def error(self) -> str:
        """Drawbar's message, or the end of a traceback."""
        if (code := self.exit_code or 0) < 0:
            return f"killed by {signal.Signals(-code).name}"
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _TAIL_BYTES))
            tail = "\n" + file.read().decode(errors="replace").rstrip()
        _, found, message = tail.rpartition("\nerror: ")
        return message if found else re.split(r"\n  .*", tail)[-1].strip() or f"exit code {code}"


def _enter(environment: Mapping[str, str], log: str) -> None:
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS", "").partition(",")[0]:
        torch.set_num_threads(int(threads))
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for stream in (1, 2):
        os.dup2(descriptor, stream)


def _main(arguments: Sequence[str], environment: Mapping[str, str], log: str, lifeline: Connection) -> None:
    _enter(environment, log)
    signals, signalled = os.pipe()
    os.set_blocking(signalled, False)
    signal.set_wakeup_fd(signalled)
    threading.Thread(target=_stop_with_the_sweep, args=(lifeline, signals), daemon=True).start()
    sys.argv = ["drawbar", *arguments]
    runpy.run_module("drawbar", run_name="__main__")


def _stop_with_the_sweep(lifeline: Connection, signals: int) -> None:
    """Ctrl-C and schedulers signal the runs too, and a second signal would end a run without saving."""
    wait([lifeline])
    if not (wait([signals], _GRACE_IN_S) and {signal.SIGINT, signal.SIGTERM} & set(os.read(signals, 4096))):
        os.kill(os.getpid(), signal.SIGTERM)
