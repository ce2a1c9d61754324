"""Worker processes that last for the whole job and serve every source.

Batches come back over a socket rather than through shared memory, which containers ration and killed jobs leak.
"""

from __future__ import annotations

import atexit
import functools
import gc
import logging
import multiprocessing
import multiprocessing.resource_tracker
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch

from drawbar.base.errors import ConfigError, DrawbarError
from drawbar.data import messages
from drawbar.data.forking import OpenFile, files_open_for_reading
from drawbar.data.reading import Reader

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_FORKS = sys.platform == "linux"  # the system libraries of macOS do not survive a fork
_SLOW_AFTER_IN_S = 30.0
_POLL_IN_S = 0.5
_SPAWNING_ADVICE = (
    " Workers are spawned on this system, so they must be able to import each source's code, and a script must train "
    'under `if __name__ == "__main__":`.'
)

_log = logging.getLogger("drawbar.data")


class WorkerTraceback(Exception):
    """Shows where in a worker an error was raised."""


class Workers:
    """Calls the reader's methods in `count` processes. With none, a call runs here when its result is asked for."""

    def __init__(self, reader: Reader, count: int, pin_memory: bool = False) -> None:
        self.reader, self.count = reader, count
        self._workers: deque[_Worker] = deque()
        copy = _packed_for_spawning(reader) if count and not _FORKS else []
        atexit.register(self.close)
        try:
            self._workers.extend(_Worker(None if copy else reader, number, pin_memory) for number in range(count))
            # Not as an argument of the process: multiprocessing hangs on a large one if the child dies at its start.
            for worker in self._workers:
                worker.send(copy)
        except BaseException:
            self.close()
            raise
        for worker in self._workers:  # only now: a fork should not copy running threads
            worker.receiver.start()

    def submit(self, method: str, *arguments: Any) -> Callable[[], Any]:
        if not self._workers:
            return functools.partial(getattr(self.reader, method), *arguments)
        self._workers.rotate()
        worker = self._workers[0]
        return _Call(worker, worker.submit(method, arguments), self.reader)

    def close(self) -> None:
        atexit.unregister(self.close)
        while self._workers:
            self._workers.pop().close()


def are_done(calls: Iterable[Callable[[], Any]], wait: bool = False) -> bool:
    """Whether no worker is still busy with `calls`. With `wait`, it waits for a moment first."""
    return all(call.is_done(_POLL_IN_S if wait else 0) for call in calls if isinstance(call, _Call))


def name_unfinished(calls: Iterable[Callable[[], Any]]) -> None:
    """For a job that stops without the results of `calls`."""
    for call in calls:
        if isinstance(call, _Call) and not call.is_done(0):
            call.worker.warn_if_slow(call.reader, after_in_s=2 * _POLL_IN_S)


@attrs.frozen
class _Call:
    worker: _Worker
    future: Future[Any]
    reader: Reader

    def __call__(self) -> Any:
        while not self.is_done(_POLL_IN_S):
            pass
        return self.future.result()

    def is_done(self, timeout_in_s: float) -> bool:
        if timeout_in_s and not self.future.done() and wait([self.future], timeout_in_s).not_done:
            self.worker.warn_if_slow(self.reader, _SLOW_AFTER_IN_S)
        return self.future.done()


class _Worker:
    def __init__(self, reader: Reader | None, number: int, pin_memory: bool) -> None:
        """Without a reader to inherit, the process is spawned, and takes its first message for one."""
        self._number, self._pin_memory = number, pin_memory
        self._waiting: deque[tuple[Future[Any], Any]] = deque()  # with what each call reads
        self._busy_since = self._warned_at = 0.0
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(None)
        context: Any = multiprocessing.get_context("fork" if reader else "spawn")
        if not reader:
            multiprocessing.resource_tracker.ensure_running()  # started along with the worker, it would unblock signals
        with far_end, _undisturbed():
            files = files_open_for_reading() if reader else []
            self._process = context.Process(target=_serve, args=(reader, far_end, os.getpid(), files), daemon=True)
            self._process.start()
        self.receiver = threading.Thread(target=self._receive_all, name=f"drawbar-worker-{number}", daemon=True)

    def submit(self, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._failure:
                future.set_exception(self._failure)
                return future
            if not self._waiting:
                self._busy_since = time.monotonic()
            self._waiting.append((future, arguments[0]))
        self.send(messages.pack((method, arguments)))
        return future

    def warn_if_slow(self, reader: Reader, after_in_s: float) -> None:
        """Again each time that the wait has doubled. A read may be slow and still be healthy, so none is given up."""
        with self._lock:
            now, since, subject = time.monotonic(), self._busy_since, self._waiting[0][1] if self._waiting else None
        if subject is not None and now - since >= max(after_in_s, 2 * (self._warned_at - since)):
            self._warned_at = now
            message = "Data worker %d (process %d) has been reading %s for %.0f s, and may be stuck."
            _log.warning(message, self._number, self._process.pid, reader.describe(subject), now - since)

    def send(self, message: messages.Message) -> None:
        try:
            messages.send(self._socket, message)
        except OSError:
            self._process.join(2)  # it may be about to give its own exit code
            self._process.kill()  # the receiver reports it

    def close(self) -> None:
        self._process.kill()
        self._process.join(5)  # a read from a hung mount can outlast SIGKILL
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a child of the worker may still hold the other end
        if self.receiver.is_alive():
            self.receiver.join()
        self._socket.close()

    def _receive_all(self) -> None:
        try:
            while True:
                value, trace = messages.receive(self._socket, self._pin_memory)
                with self._lock:
                    (future, _), self._busy_since = self._waiting.popleft(), time.monotonic()
                if trace is None:
                    future.set_result(value)
                else:
                    value.__cause__ = WorkerTraceback(f"in data worker {self._number}:\n{trace}")
                    future.set_exception(value)
        except (EOFError, OSError):
            failure: BaseException = DrawbarError(
                f"data worker {self._number} died ({self._cause_of_death()}). If memory ran out, lower "
                "training.num_workers; set it to 0 to see an error in place. The same command resumes the run."
                + ("" if _FORKS else _SPAWNING_ADVICE)
            )
        except Exception as error:
            failure = error
        with self._lock:
            self._failure = failure
            while self._waiting:
                self._waiting.popleft()[0].set_exception(failure)

    def _cause_of_death(self) -> str:
        # Not `join`: it gives up at once if another thread has reaped the process and is yet to note the code.
        deadline = time.monotonic() + 2
        while (code := self._process.exitcode) is None:
            if time.monotonic() > deadline:
                return "it closed its connection"
            time.sleep(0.01)
        return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A worker that starts inside gets no stop signal and collects no garbage until `_serve` has seen to both."""
    mask, collecting = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(reader: Reader | None, connection: socket.socket, parent: int, files: list[OpenFile]) -> None:
    gc.freeze()  # the trainer's garbage may hold CUDA or pinned tensors, and freeing one aborts a forked process
    gc.enable()
    for file in files:
        file.reopen()
    # A signal to the whole process group is the trainer's to act on, and it needs its workers until it has saved.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    torch.set_num_threads(1)
    connection.settimeout(None)
    threading.Thread(target=leave_with, args=(parent,), daemon=True).start()
    if reader is None:
        sys.dont_write_bytecode = True  # a recipe's folder stays free of __pycache__
        reader = messages.receive(connection, pin_memory=False)
    try:
        while True:
            method, arguments = messages.receive(connection, pin_memory=False)
            try:
                message = messages.pack((getattr(reader, method)(*arguments), None))
            except Exception as error:
                message = messages.pack((_portable(error), traceback.format_exc().rstrip()))
            messages.send(connection, message)
    except (EOFError, OSError):
        os._exit(0)


def leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy


def _packed_for_spawning(reader: Reader) -> messages.Message:
    reader = reader.without_iterables()
    try:
        return messages.pack(reader)
    except Exception:
        for source in reader.sources.values():
            for key, part in {"": source.dataset, ".map": source.map, ".collate": source.collate}.items():
                try:
                    messages.pack(part)
                except Exception as cause:
                    advice = "Define it at the top level of a module, or set training.num_workers to 0."
                    fault = f"cannot be pickled for the workers, which are spawned on this system ({cause})"
                    raise ConfigError(f"{fault}. {advice}", source.path + key) from None
        raise
