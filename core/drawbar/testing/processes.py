"""Runs a function on several ranks, under a time limit, and leaves no process behind."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import torch

from drawbar.testing.pickling import pack
from drawbar.testing.pipes import PipeBackend, hang
from drawbar.testing.rules import ContractViolation

T = TypeVar("T")

# Importing these takes seconds, so ranks are forked from a server that has done it once.
_PRELOADED = ["torch._dynamo", "drawbar.testing"]
_DUMP_IN_S = 2.0


def on_ranks(work: Callable[[PipeBackend], T], count: int, timeout_in_s: float) -> list[T]:
    """Each rank's result, or the first error of any. The processes have the variables that torchrun would set."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    packed, shared = pack(work), {**os.environ, **_rendezvous(count)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        links = [context.Pipe() for _ in range(count - 1)]
        reports = [context.Pipe(duplex=False) for _ in range(count)]
        for end in (end for pair in (*links, *reports) for end in pair):
            stack.enter_context(end)
        processes = []
        for rank in range(count):
            pipes = [links[rank - 1][1]] if rank else [near for near, _ in links]
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            arguments = packed, environment, pipes, reports[rank][1], folder / str(rank)
            processes.append(process := context.Process(target=_serve, args=arguments))
            with _without_main():
                process.start()
            stack.callback(_end, process, folder / str(rank))
        return _collect(processes, [near for near, _ in reports], folder, timeout_in_s)


def _collect(processes: Sequence[BaseProcess], reports: list[Connection], folder: Path, limit: float) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = time.monotonic() + limit
    while awaited := [rank for rank in range(len(processes)) if rank not in results]:
        events = [event for rank in awaited for event in (reports[rank], processes[rank].sentinel)]
        if not wait(events, max(deadline - time.monotonic(), 0)):
            places = [
                "the work is done" if rank in results else _place_of(process, folder / f"{rank}.stack")
                for rank, process in enumerate(processes)
            ]
            raise hang(places, f"They did not end within timeout_in_s={limit:g}.")
        for rank in awaited:
            if reports[rank].poll():
                error, results[rank] = pickle.loads(reports[rank].recv_bytes())
                if error is not None:
                    raise error
            elif (code := processes[rank].exitcode) is not None:
                output = _text_of(folder / f"{rank}.err")[-2000:]
                raise ContractViolation(
                    "No rank dies", f"Rank {rank} ended with code {code}.\n{output}", "Raise an error instead."
                )
    return [results[rank] for rank in sorted(results)]


def _place_of(process: BaseProcess, dump: Path) -> str:
    if not dump.exists() or process.pid is None:
        return "the process is still starting"
    os.kill(process.pid, signal.SIGUSR1)
    deadline = time.monotonic() + _DUMP_IN_S
    while f"in {_serve.__name__}" not in _text_of(dump) and time.monotonic() < deadline:
        time.sleep(0.02)
    return "the stack is, innermost first:\n" + "\n".join(_text_of(dump).splitlines()[1:13])


def _end(process: BaseProcess, stem: Path) -> None:
    """Also ends what the rank started itself, and passes on what it printed."""
    assert process.pid is not None
    process.kill()
    with suppress(ProcessLookupError, PermissionError):  # the second is macOS's word for a group of zombies
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    process.close()
    sys.stdout.write(_text_of(stem.with_suffix(".out")))
    sys.stderr.write(_text_of(stem.with_suffix(".err")))


def _text_of(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _serve(packed: bytes, environment: dict[str, str], pipes: list[Connection], report: Connection, stem: Path) -> None:
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    rank, count = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    out, err, stack = (
        os.open(stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for suffix in (".out", ".err", ".stack")
    )
    os.dup2(out, 1)
    os.dup2(err, 2)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)

    def finish(error: BaseException | None, result: Any = None) -> NoReturn:
        """A rank then stays, so that no other fails merely for its absence."""
        sys.stdout.flush()
        report.send_bytes(pickle.dumps((error, result)))
        while True:
            signal.pause()

    try:
        finish(None, pickle.loads(packed)(PipeBackend(rank, count, pipes, finish)))
    except BaseException as error:
        finish(_portable(error, rank))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _portable(error: BaseException, rank: int) -> BaseException:
    where = f"Raised on rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__, -4)).rstrip()}"
    copy: BaseException = RuntimeError("".join(traceback.format_exception_only(error)).rstrip())
    if isinstance(error, Exception):
        with suppress(Exception):  # not every error can be pickled
            copy = pickle.loads(pickle.dumps(error))
    copy.add_note(where)
    return copy


def _rendezvous(count: int) -> dict[str, str]:
    # The port is left in TIME_WAIT, where a server may still bind it but the kernel hands it to nobody else.
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        port = server.getsockname()[1]
    return {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


@contextmanager
def _without_main() -> Iterator[None]:
    """Otherwise multiprocessing would run a plain script again in each rank, checks and all."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
