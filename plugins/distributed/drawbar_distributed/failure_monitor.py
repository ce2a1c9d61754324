"""Ends every rank soon after one fails or dies, and has one of them report the cause.

It works through the rendezvous store, on a thread, since collectives no longer work after a failure.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

import drawbar

ShowError = Callable[[Exception, int | None], None]

_HEARTBEAT_IN_S = 0.5
_REPLY_TIMEOUT_IN_S = 5.0
_GRACE_IN_S = 10.0
_SKEW_IN_S = 0.2  # between ranks that meet the same error
_RESUME = "The same command resumes the run."
_LEFT = -(2**40)  # added to a rank's heartbeat count when it exits normally


class FailureMonitor:
    def __init__(self, store: Store, rank: int, world_size: int, timeout_in_s: float) -> None:
        self._store: Store = store.clone()  # type: ignore[attr-defined]
        self._rank, self._world_size = rank, world_size
        self._timeout_in_s = timeout_in_s
        self.progress = 0
        """A counter that the main thread advances. The other ranks can read it once it stalls."""
        self._code: int | None = None
        self._has_announced = False
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._store.add(f"heartbeats/{rank}", 1)
        self._thread = threading.Thread(target=self._run, name="drawbar-failure-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self._code is None:
            with suppress(dist.DistError):
                self._store.add(f"heartbeats/{self._rank}", _LEFT)
                self._store.add("left", 1)
                self._acknowledge()
                self._keep_store_for_others()

    def announce(self) -> None:
        """This rank has an error, and runs its closing hooks before it calls `fail`."""
        with self._lock, suppress(dist.DistError):
            if not self._has_announced and self._code is None:  # otherwise the store may be gone
                self._store.add("in hooks", 1)
                self._has_announced = True

    def fail(self, error: Exception, show: ShowError) -> int:
        """The first rank here shows its error. The others wait for that, since a launcher kills all when one ends."""
        with self._lock:
            has_acknowledged = self._code is not None and not self._has_announced
            if self._code is None:
                try:
                    self._code = self._report(error, show)
                except dist.DistError:
                    self._code = self._report_without_store(error, show)
                    return self._code
            with suppress(dist.DistError):
                if self._has_announced:
                    self._wait_for_hooks()
                if not has_acknowledged:
                    self._acknowledge()
                self._keep_store_for_others()
            return self._code

    def progress_of(self, rank: int) -> int:
        return self._store.add(f"progress/{rank}", 0)

    def _report(self, error: Exception, show: ShowError) -> int:
        if self._store.add("failures", 1) > 1:
            _wait_until(lambda: self._store.add("code", 0) > 0, _REPLY_TIMEOUT_IN_S + _GRACE_IN_S)
            return self._store.add("code", 0) or 1
        rank = None if isinstance(error, _PeerError) else self._rank
        if is_connection_error(error):
            if dead := self._find_dead_ranks():
                error, rank = _PeerError(f"{dead} died or left the job early. {_RESUME}"), None
            else:
                error.add_note("Every rank is alive, so one is stuck or they make different collective calls.")
        show(error, rank)
        code = error.exit_code if isinstance(error, drawbar.DrawbarError) else 1
        with suppress(dist.DistError):  # the error has been shown, even if the store is gone
            self._store.add("code", code)
        return code

    def _report_without_store(self, error: Exception, show: ShowError) -> int:
        if not is_connection_error(error):
            show(error, self._rank)
            return error.exit_code if isinstance(error, drawbar.DrawbarError) else 1
        if self._rank == 1:
            show(_PeerError(f"rank 0 or its launcher died. {_RESUME}"), None)
        else:
            time.sleep(2 * _HEARTBEAT_IN_S)
        return 1

    def _find_dead_ranks(self) -> str:
        """Names the ranks whose heartbeats have stopped."""
        silent = {rank: self._heartbeats(rank) for rank in range(self._world_size) if rank != self._rank}

        def all_answered() -> bool:
            for rank in [rank for rank, heartbeats in silent.items() if self._heartbeats(rank) > heartbeats]:
                del silent[rank]
            return all(heartbeats < 0 for heartbeats in silent.values())

        _wait_until(all_answered, _REPLY_TIMEOUT_IN_S)
        for rank in silent:
            self._store.set(f"acknowledged/{rank}", "dead")  # so that rank 0 does not wait for it
        if not silent:
            return ""
        names = ", ".join(map(str, list(silent)[:8]))
        if len(silent) > 8:
            names += f" and {len(silent) - 8} more"
        return f"ranks {names}" if len(silent) > 1 else f"rank {names}"

    def _run(self) -> None:
        try:
            failure = self._monitor()
        except dist.DistError as error:
            failure = error
        if failure is None:
            return
        # A main thread that is in a collective, or soon will be, exits more cleanly: it runs the closing hooks.
        if not self._closing.wait(_GRACE_IN_S):
            os._exit(self.fail(failure, _print_error))

    def _monitor(self) -> Exception | None:
        """Send heartbeats, and check the next rank's, until the job is over."""
        next_rank, last, missed = (self._rank + 1) % self._world_size, 0, 0
        someone_left, progress, published = False, 0, 0
        while not self._closing.wait(_HEARTBEAT_IN_S):
            try:
                self._store.add(f"heartbeats/{self._rank}", 1)
                if progress == self.progress != published:
                    published = self._store.add(f"progress/{self._rank}", progress - published)
                progress = self.progress
                if code := self._store.add("code", 0):
                    with self._lock:  # the store may close after this acknowledgement, so `fail` must not be using it
                        if self._code is None:
                            self._code = code
                            if not self._has_announced:
                                self._acknowledge()
                    return _PeerError("another rank failed")
                if not someone_left and (someone_left := self._store.add("left", 0) > 0):
                    self._acknowledge()
                heartbeats = self._heartbeats(next_rank)
            except dist.DistError:
                if someone_left:  # and closed the store
                    return None
                raise
            # Counted in heartbeats and not in seconds, so that a job may be suspended as a whole.
            last, missed = heartbeats, missed + 1 if 0 <= heartbeats == last else 0
            if missed * _HEARTBEAT_IN_S > self._timeout_in_s:
                silent = f"rank {next_rank} has sent no heartbeat for {self._timeout_in_s:g} s. {_RESUME}"
                os._exit(self.fail(_PeerError(silent), _print_error))
        return None

    def _heartbeats(self, rank: int) -> int:
        return self._store.add(f"heartbeats/{rank}", 0)

    def _acknowledge(self) -> None:
        self._store.set(f"acknowledged/{self._rank}", "yes")

    def _wait_for_hooks(self) -> None:
        """A rank that is still in a collective learns of the failure only when this one exits, so it gets no wait."""
        self._has_announced = False
        self._store.add("in hooks", -1)
        if threading.current_thread() is not self._thread:  # which ends a rank whose time is up
            time.sleep(_SKEW_IN_S)
            _wait_until(lambda: self._store.add("in hooks", 0) == 0, _GRACE_IN_S)

    def _keep_store_for_others(self) -> None:
        """Rank 0 may host the store, so it stays until the others have acknowledged that the job is ending."""
        if self._rank == 0:
            keys = [f"acknowledged/{rank}" for rank in range(self._world_size)]
            _wait_until(lambda: self._store.check(keys), _REPLY_TIMEOUT_IN_S)


class _PeerError(drawbar.DrawbarError):
    """Another rank is the cause."""


def is_connection_error(error: Exception) -> bool:
    """gloo raises plain RuntimeErrors, which name its source files."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))


def _print_error(error: Exception, rank: int | None) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)


def _wait_until(condition: Callable[[], bool], limit_in_s: float) -> None:
    deadline = time.monotonic() + limit_in_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
