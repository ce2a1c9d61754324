"""`--nproc`: runs the current command on several ranks of this machine, through torchrun."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

import click

from drawbar.base.errors import ConfigError, DrawbarError

ARGUMENTS = "drawbar.arguments"
"""Where click's context holds the command line."""

_LAUNCHER = "DRAWBAR_LAUNCHER_PID"
_LOOPBACK = "127.0.0.1"
_TIME_TO_SAVE_IN_S = 3600  # torchrun's own 30 s would cut a large save short


def launch(nproc: int) -> None:
    """Run this command on `nproc` ranks and exit as they did. Returns in one of those ranks, and for one process."""
    if _LAUNCHER in os.environ:
        from drawbar.data.workers import leave_with

        # torchrun gives each rank a session of its own, so a SIGKILL to the command would leave them training.
        threading.Thread(target=leave_with, args=(int(os.environ.pop(_LAUNCHER)),), daemon=True).start()
        return
    from drawbar.comm.single import launched_processes

    if (running := launched_processes()) > 1:
        if running != nproc:
            raise ConfigError(f"is {nproc}, but a launcher has already started {running} ranks. Drop it.", "--nproc")
    elif nproc > 1:
        with tempfile.TemporaryDirectory(prefix="drawbar-") as log_dir:
            sys.exit(_torchrun(nproc, click.get_current_context().meta[ARGUMENTS], log_dir))


def _torchrun(nproc: int, arguments: list[str], log_dir: str) -> int:
    from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # torchrun would listen on every interface. It shares a store that is already on its port.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    _store = TCPStore(_LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    os.environ[_LAUNCHER] = str(os.getpid())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _usable_cores() // nproc)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_TIME_TO_SAVE_IN_S))
    logging.disable(logging.ERROR)  # the ranks say what happened
    options = [f"--nproc-per-node={nproc}", f"--master-addr={_LOOPBACK}", f"--master-port={port}"]
    try:
        run.run(run.parse_args([*options, f"--log-dir={log_dir}", "--module", "--", "drawbar", *arguments]))
    except SignalException as received:
        return _reported_code(log_dir) or 128 + received.sigval
    except ChildFailedError as failed:
        codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
        return _reported_code(log_dir) or _code_of(codes)
    return 0


def _reported_code(log_dir: str) -> int | None:
    """The exit code of a failure that a rank has shown."""
    reports = Path(log_dir).rglob("error.json")
    return next((int(json.loads(report.read_text()).get("exit_code", 1)) for report in reports), None)


def _code_of(codes: dict[int, int]) -> int:
    """A negative code is death by a signal. torchrun itself ends the other ranks with SIGTERM."""
    rank, code = min(codes.items(), key=lambda item: item[1] == -signal.SIGTERM)
    if code < 0:
        raise DrawbarError(f"rank {rank} was killed by {signal.Signals(-code).name}. The same command resumes the run.")
    return code


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
