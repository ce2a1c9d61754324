"""Bugs to plant in Drawbar, one for each kind of check, to show that the campaign can fail."""

import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import drawbar
import plans
from drawbar.base import rng
from drawbar.base.storage import Location
from drawbar.checkpoint.format import Checkpoint
from drawbar.data import workers
from drawbar.rundir.metrics_log import MetricsLog


def generators_are_not_restored():
    rng.TrainingRNG.load_rank_state_dicts = lambda *_: None


def metrics_are_not_taken_back():
    MetricsLog.truncate_after = lambda *_: None


def checksums_are_not_checked():
    Checkpoint.verify = lambda *_, **__: None


def failed_writes_are_ignored():
    for name in ("write", "append"):
        setattr(Location, name, _ignoring_errors(getattr(Location, name)))


def _ignoring_errors(method):
    def careless(location, content):
        with suppress(OSError):
            method(location, content)

    return careless


def a_dead_worker_is_waited_for():
    workers._Worker._cause_of_death = lambda _: threading.Event().wait()


def a_child_outlives_the_job():
    subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(120)"], start_new_session=True)
    print("A child is left.", flush=True)


class Bug(NamedTuple):
    plant: Callable[[], None]
    complaint: str
    """A pattern for the failure and the job's output. A run that fails in another way has not caught the bug."""
    kind: str = plans.SIGKILL
    """Of the one fault that brings it out."""
    needs_damage: bool = False


BUGS = {
    bug.plant.__name__: bug
    for bug in [
        Bug(generators_are_not_restored, r"metrics.jsonl: \d+ differences"),
        Bug(metrics_are_not_taken_back, r"metrics.jsonl: \d+ differences"),
        Bug(checksums_are_not_checked, r"it went on from step \d+, but the newest valid one", needs_damage=True),
        Bug(failed_writes_are_ignored, r"the exit codes are \[0\], where only \[1\]", plans.FAILED_WRITE),
        Bug(a_dead_worker_is_waited_for, r'the job hangs(?s:.*)planted.py", line \d+ in <lambda>', plans.KILLED_WORKER),
        Bug(a_child_outlives_the_job, "processes were left behind(?s:.*)A child is left"),
    ]
}


class Planter:
    def __init__(self, bug: str):
        self._plant = BUGS[bug].plant

    @drawbar.hookimpl
    def on_model_built(self):
        self._plant()
