"""Shows where a stalled run is stuck."""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

import attrs

import drawbar
from drawbar_callbacks.common import log, require_positive, write_new

_STDERR = 2
_GRACE_IN_S = 2.0


@attrs.define(kw_only=True, eq=False, slots=False)
class Watchdog:
    """Dumps the stack of every thread on each rank that makes no progress for `timeout_in_s` seconds.

    The stacks go to stderr and to stalls/ in the run's directory. With `abort`, the process then exits with 1, so
    that a scheduler can start it again.
    """

    only_observes = True

    timeout_in_s: float = 300.0
    abort: bool = False

    def __attrs_post_init__(self) -> None:
        require_positive(self, "timeout_in_s")
        self._progress = 0.0, ""
        self._dumps: list[str] = []
        self._thread: threading.Thread | None = None
        self._ending = threading.Event()

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        self._mark_progress("the start")
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(run,), name="drawbar-watchdog", daemon=True)
        self._thread.start()

    @drawbar.hookimpl
    def on_step_start(self) -> None:
        self._mark_progress("the step's data arrived")

    @drawbar.hookimpl
    def on_batch_end(self) -> None:
        self._mark_progress("a backward pass")

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self._mark_progress("the end of a step")
        self._publish(run)

    @drawbar.hookimpl
    def on_eval_batch(self) -> None:
        self._mark_progress("a validation batch")

    @drawbar.hookimpl
    def on_eval(self) -> None:
        self._mark_progress("the end of an evaluation")

    @drawbar.hookimpl
    def on_train_end(self, run: drawbar.Run) -> None:
        if self._thread is not None:
            self._ending.set()
            self._thread.join(_GRACE_IN_S)
            self._thread = None
            faulthandler.cancel_dump_traceback_later()
            self._publish(run)

    def _mark_progress(self, event: str) -> None:
        self._progress = time.monotonic(), event

    def _publish(self, run: drawbar.Run) -> None:
        """The run has recovered, so the loggers can have the stacks too."""
        if self._dumps:
            dumps = [self._dumps.pop(0) for _ in range(len(self._dumps))]
            run.publish(drawbar.Text(f"watchdog/rank-{run.rank}", "\n".join(dumps)))

    def _watch(self, run: drawbar.Run) -> None:
        ending, pause, reported = self._ending, min(self.timeout_in_s, _GRACE_IN_S) / 4, None
        while not ending.is_set():
            # This fires if the stalled code holds the interpreter's lock, so that this thread cannot run either.
            faulthandler.dump_traceback_later(self.timeout_in_s + 2 * _GRACE_IN_S, file=_STDERR, exit=self.abort)
            ending.wait(pause)
            now = time.monotonic()  # first, or a delay of this thread would count against the run
            since, event = progress = self._progress
            if progress != reported and (waited := now - since) > self.timeout_in_s:
                reported = progress
                self._dump(run, f"no progress for {waited:.1f} s since {event}")

    def _dump(self, run: drawbar.Run, problem: str) -> None:
        text = f"watchdog: rank {run.rank}, with {run.step} steps done: {problem}.\n{_stacks()}"
        content = text.encode(errors="backslashreplace")
        self._dumps.append(text)
        with suppress(OSError):  # past the buffers, whose locks the stalled code may hold
            os.write(_STDERR, content)
        try:
            stalls = drawbar.Location(run.save_dir, 0) / "stalls"
            write_new(stalls, f"step-{run.step:09d}-rank-{run.rank}", ".txt", content)
        except Exception as error:
            log.warning("The stacks could not be saved: %s", error)
        if self.abort:
            time.sleep(_GRACE_IN_S if run.world_size > 1 else 0)  # the other ranks' stacks matter as much
            os._exit(1)


def _stacks() -> str:
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames and thread is not threading.current_thread()
    )
