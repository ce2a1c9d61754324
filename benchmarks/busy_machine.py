"""What torch's threads cost on a busy machine, and that they still serve a large model on an idle one."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.measuring import ROOT, Bench, Row
from benchmarks.startup import DRAWBAR, run

_OPENMP_DEFAULT = {"GOMP_SPINCOUNT": "300000"}


def at_once(bench: Bench, count: int, *arguments: str, **variables: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    commands = [
        [DRAWBAR, "run", *arguments, "training.device=cpu", f"training.save_dir={tempfile.mkdtemp(dir=bench.folder)}"]
        for _ in range(count)
    ]
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) for command in commands]
    if {each.wait() for each in runs} != {0}:
        raise RuntimeError(f"{' '.join(commands[0])} failed")


def rows(bench: Bench) -> Iterator[Row]:
    run(DRAWBAR, "init", str(bench.folder / "first"))
    first = partial(at_once, bench, bench.size(3, 1), str(bench.folder / "first/config.yaml"))
    contenders = {"default": bench.timed(first), "one": bench.timed(partial(first, OMP_NUM_THREADS="1"))}
    yield Row("three first runs at once: default threads / one each", *bench.take_turns(contenders, 5).values(), "s")
    if not bench.tiny:
        alone = partial(at_once, bench, 1, str(ROOT / "examples/byte_lm/byte_lm.yaml"), "--stop-after=150")
        contenders = {"ours": bench.timed(alone), "OpenMP's": bench.timed(partial(alone, **_OPENMP_DEFAULT))}
        seconds = bench.take_turns(contenders, 3, warm_up=0)
        yield Row("150 steps of byte_lm, idle machine / with OpenMP's own waiting", *seconds.values(), "s")
