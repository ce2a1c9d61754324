"""`--nproc`: runs the current command on several ranks of this machine, as torchrun would."""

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
from typing import TYPE_CHECKING

import click

from drawbar.base.errors import ConfigError, DrawbarError

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing import PContext

ARGUMENTS = "drawbar.arguments"
"""Where click's context holds the command line."""

_LAUNCHER = "DRAWBAR_LAUNCHER_PID"
_LOOPBACK = "127.0.0.1"
_TIME_TO_SAVE_IN_S = 3600  # torchrun's own 30 s would cut a large save short


def launch(nproc: int) -> None:
    """Run this command on `nproc` ranks and exit as they did. Returns in one of those ranks, and for one process."""
    if _LAUNCHER in os.environ:
        from drawbar.data.workers import leave_with

        # Each rank has a session of its own, so a SIGKILL to the command would leave them training.
        threading.Thread(target=leave_with, args=(int(os.environ.pop(_LAUNCHER)),), daemon=True).start()
        return
    from drawbar.comm.single import launched_processes

    by_torchrun, by_srun = "TORCHELASTIC_RUN_ID" in os.environ, int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1
    # A WORLD_SIZE that a script exported has started nothing.
    if (running := launched_processes() if by_srun or os.environ.get("RANK") else 1) > 1:
        if "SLURM_JOB_ID" in os.environ and not (by_torchrun or by_srun):
            raise ConfigError("would start the ranks, but the batch script has exported RANK. Unset RANK.", "--nproc")
        nodes = os.environ.get("GROUP_WORLD_SIZE" if by_torchrun else "SLURM_STEP_NUM_NODES", "1")
        if running != nproc or nodes != "1":
            raise ConfigError(f"is {nproc}, but a launcher has already started {running} ranks. Drop it.", "--nproc")
    elif nproc > 1:
        with tempfile.TemporaryDirectory(prefix="drawbar-") as log_dir:
            sys.exit(_run_ranks(nproc, click.get_current_context().meta[ARGUMENTS], log_dir))


def _run_ranks(nproc: int, arguments: list[str], log_dir: str) -> int:
    """With torchrun's process manager, since torchrun itself has no shutdown timeout to set in torch 2.11."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    listener = socket.create_server((_LOOPBACK, 0))  # torch would listen on every interface
    port = listener.getsockname()[1]
    _store = TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    logging.disable(logging.ERROR)  # the ranks say what happened
    commands = dict.fromkeys(range(nproc), ("-u", "-m", "drawbar", *arguments))
    environments = {rank: _environment(rank, nproc, port) for rank in range(nproc)}
    try:
        ranks = start_processes("drawbar", sys.executable, commands, environments, DefaultLogsSpecs(log_dir))
    except SignalException as received:  # the ranks that have started end with this process
        return 128 + received.sigval
    try:
        result = ranks.wait(period=0.1)
    except SignalException as received:
        _forward_signal(ranks, received.sigval)
        return _reported_code(log_dir) or 128 + received.sigval
    if result is None or not result.failures:
        return 0
    return _reported_code(log_dir) or _code_of({rank: failure.exitcode for rank, failure in result.failures.items()})


def _environment(rank: int, nproc: int, port: int) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": max(1, _usable_cores() // nproc),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), nproc),
        "GROUP_RANK": 0,
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "drawbar",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        _LAUNCHER: os.getpid(),
    }
    return {name: str(value) for name, value in variables.items()}


def _forward_signal(ranks: PContext, number: signal.Signals) -> None:
    """Pass it on, and wait for the ranks to save. A further signal is passed on too."""
    from torch.distributed.elastic.multiprocessing import SignalException

    try:
        ranks.close(number, timeout=_TIME_TO_SAVE_IN_S)
    except SignalException as received:
        _forward_signal(ranks, received.sigval)


def _reported_code(log_dir: str) -> int | None:
    """The exit code of a failure that a rank has shown."""
    reports = Path(log_dir).rglob("error.json")
    return next((int(json.loads(report.read_text()).get("exit_code", 1)) for report in reports), None)


def _code_of(codes: dict[int, int]) -> int:
    """A negative code is death by a signal. The launcher itself ends the other ranks with SIGTERM."""
    rank, code = min(codes.items(), key=lambda item: item[1] == -signal.SIGTERM)
    if code < 0:
        raise DrawbarError(f"rank {rank} was killed by {signal.Signals(-code).name}. The same command resumes the run.")
    return code


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
