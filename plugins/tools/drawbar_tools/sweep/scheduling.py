"""Keeps a number of trials running until the search has no more."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from pathlib import Path

import attrs

from drawbar_tools.sweep.processes import RunProcess, environment_of
from drawbar_tools.sweep.trials import Search, Trial

_LOG = "sweep.log"
_SHORTEST_WAIT_IN_S, _LONGEST_WAIT_IN_S = 0.1, 30.0


@attrs.define(eq=False)
class _Running:
    trial: Trial
    process: RunProcess
    began: float = attrs.Factory(time.monotonic)
    is_pruned: bool = False


def run_trials(
    search: Search, jobs: int, arguments_of: Callable[[Trial], Sequence[str]]
) -> Generator[Trial, None, None]:
    """Yields each trial as it ends. A finished run is started too, since only it can tell if its code changed."""
    waiting, running = search.trials(), dict[int, _Running]()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while True:
                while len(running) < jobs and (trial := next(waiting, None)):
                    if trial.status == "pruned":
                        search.ended(trial)
                        yield trial
                        continue
                    slot, save_dir = min(set(range(jobs)) - running.keys()), trial.run.save_dir
                    log = Path(save_dir.path, _LOG) if save_dir.is_local else Path(scratch, f"{slot}.log")
                    log.parent.mkdir(parents=True, exist_ok=True)
                    running[slot] = _Running(trial, RunProcess(arguments_of(trial), environment_of(slot, jobs), log))
                if not running:
                    return
                # The logs of long runs are read less often.
                age = time.monotonic() - max(each.began for each in running.values())
                timeout = min(max(age / 50, _SHORTEST_WAIT_IN_S), _LONGEST_WAIT_IN_S)
                wait([each.process.sentinel for each in running.values()], timeout)
                for slot, each in list(running.items()):
                    if each.process.exit_code is not None:
                        _note_end(running.pop(slot))
                        search.ended(each.trial)
                        yield each.trial
                    elif not each.is_pruned and search.should_prune(each.trial) and not each.trial.run.is_finished():
                        each.is_pruned = True
                        each.process.stop()
        finally:
            for each in running.values():
                each.process.stop()
            for each in running.values():
                each.process.join()


def _note_end(ended: _Running) -> None:
    trial, process = ended.trial, ended.process
    process.stop()
    is_stopped = process.exit_code in (0, 130, 143)
    if is_stopped and trial.run.is_finished():
        trial.status = "finished"
    elif ended.is_pruned and (is_stopped or (process.exit_code or 0) < 0):
        trial.status = "pruned"
    elif is_stopped:
        trial.status = "stopped"
    else:
        trial.status, trial.error = "failed", process.error()
