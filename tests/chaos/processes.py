"""Starts a job, and keeps track of every process that comes of it."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from pathlib import Path

import psutil

import disks
from harness import Command
from ranks import Ranks

_SET_CHILD_SUBREAPER = 36
_ours = set()


def prepare():
    """Adopt orphans, so that nothing that a job starts can leave this process's descendants."""
    if ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot adopt orphaned processes")
    disks.prepare()
    here, inherited = Path(__file__).parent, filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(here), str(here.parent / "support"), *inherited])
    multiprocessing.set_forkserver_preload(["preloaded"])
    multiprocessing.forkserver.ensure_running()
    _ours.update(psutil.Process().children())


class Job:
    """One start of the command. Its output goes through a pipe, which a full disk leaves alone."""

    def __init__(self, arguments, ranks, launcher, folder, env):
        os.mkfifo(pipe := folder / "output")
        self.pipe, self.output = os.open(pipe, os.O_RDWR | os.O_NONBLOCK), ""
        options = {"cwd": folder, "env": env, "output": pipe}
        if launcher:
            self.commands = [Command(*arguments, "--nproc", ranks, fresh=ranks == 1, **options)]
        else:
            self.commands = (
                Ranks(ranks, *arguments, **options).commands if ranks > 1 else [Command(*arguments, **options)]
            )
        self._pipe_path = pipe

    @property
    def codes(self):
        return [command.poll() for command in self.commands]

    def read_output(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.output += os.read(self.pipe, 65536).decode(errors="replace")

    def signal(self, number, whole_groups):
        """To each process that was started, as `kill` does it; or with their workers, as a scheduler or shell does."""
        for command in self.commands:
            if command.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    leads = os.getpgid(command.pid) == command.pid
                    (os.killpg if whole_groups and leads else os.kill)(command.pid, number)

    def close(self):
        while left := alive():
            for process in left:
                send(process.pid, signal.SIGKILL)
            psutil.wait_procs(left, 1)
        os.close(self.pipe)
        self._pipe_path.unlink()


def alive(parent=None):
    """The living processes of the job, or the children of one of them."""
    living = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(parent).children(recursive=parent is None):
            with contextlib.suppress(psutil.NoSuchProcess, ChildProcessError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living += [process] * (process not in _ours)
                elif process.ppid() == os.getpid():
                    os.waitpid(process.pid, os.WNOHANG)
    return living


def send(pid, number):
    """Whether the process was still there to get the signal."""
    if pid not in [process.pid for process in alive()]:
        return False
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
        return True
    return False
