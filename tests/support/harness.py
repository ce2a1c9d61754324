"""Runs the `drawbar` command in real processes, and reads back what they leave."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import safetensors.torch
import torch

ROOT = Path(__file__).parents[2]
LIMIT_IN_S = 120

# Importing torch takes seconds, so processes are forked from a server that has done that once.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch", "torch._dynamo", "drawbar.cli.main", "drawbar.jobs.trainer"])


def _main(arguments, cwd, env, out, err):
    from drawbar.cli.main import main

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    torch.set_num_threads(1)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    main(arguments, prog_name="drawbar")


class Command:
    """`drawbar ARGUMENTS` in a process group of its own. With `fresh`, in a new interpreter, as a user starts it.

    `output` is a file or named pipe that takes both streams, for a caller that reads them itself.
    """

    def __init__(self, *arguments, cwd=".", env=None, fresh=False, output=None):
        arguments, cwd = [str(argument) for argument in arguments], os.path.abspath(cwd)
        env = {**os.environ, "OMP_NUM_THREADS": "1", **{key: str(value) for key, value in (env or {}).items()}}
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (output or Path(self._folder.name) / name for name in ("out", "err"))
        self.code = None
        with self._out.open("ab") as out, self._err.open("ab") as err:
            if fresh:
                command = [sys.executable, "-m", "drawbar", *arguments]
                streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
                self._process = subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams)
            else:
                self._process = _forks.Process(target=_main, args=(arguments, cwd, env, self._out, self._err))
                self._process.start()
        self.pid = self._process.pid

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def poll(self):
        self.code = self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode
        return self.code

    def wait(self, limit=LIMIT_IN_S):
        try:
            wait_until(lambda: self.poll() is not None, limit)
        except TimeoutError:
            self.kill()
            raise TimeoutError(f"drawbar did not end within {limit} s\n{self.out}\n{self.err}") from None
        return self

    def kill(self):
        """End the process and all that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.poll() is None:
            self.kill()


def drawbar(*arguments, code=0, limit=LIMIT_IN_S, **options):
    """Run a command to its end, and require its exit `code`; a negative one is death by that signal."""
    with Command(*arguments, **options) as command:
        command.wait(limit)
    assert command.code == code, f"exit code {command.code}\n{command.out}\n{command.err}"
    return command


def wait_until(condition, limit=LIMIT_IN_S):
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {limit} s")
        time.sleep(0.02)


def read_metrics(save_dir, timings=False):
    fs, path = fsspec.url_to_fs(f"{save_dir}/metrics.jsonl")
    fs.invalidate_cache()
    rows = [json.loads(line) for line in fs.cat_file(path).splitlines()]
    return [{name: value for name, value in row.items() if timings or "per_second" not in name} for row in rows]


def checkpoint_steps(save_dir):
    fs, path = fsspec.url_to_fs(str(save_dir))
    fs.invalidate_cache()
    return sorted(int(found.split("/")[-2][5:]) for found in fs.glob(f"{path}/checkpoints/step-*/manifest.json"))


def saved_tensors(save_dir, section="model", step=None):
    """One section of a one-process checkpoint, read with the safetensors library and none of Drawbar's code."""
    fs, path = fsspec.url_to_fs(f"{save_dir}/checkpoints/step-{step or checkpoint_steps(save_dir)[-1]:09d}")
    files = json.loads(fs.cat_file(f"{path}/manifest.json"))["files"]
    (name,) = [name for name, entry in files.items() if entry["section"] == section]
    return safetensors.torch.load(fs.cat_file(f"{path}/{name}"))


def assert_same_run(save_dir, reference):
    """The same bits in weights, optimizer and generators, and the same rows in metrics.jsonl."""
    assert checkpoint_steps(save_dir)[-1] == checkpoint_steps(reference)[-1]
    for section in ("model", "optimizer", "rank"):
        torch.testing.assert_close(saved_tensors(save_dir, section), saved_tensors(reference, section), rtol=0, atol=0)
    assert read_metrics(save_dir) == read_metrics(reference)
