"""Measures Drawbar beside its peers and hand-written loops, and prints one table."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import table
from benchmarks.measuring import Bench, cpu_time

TOPICS = [
    "step",
    "compiled_step",
    "fine_tuning",
    "peers",
    "hooks",
    "transformer",
    "ranks",
    "tensor_parallel",
    "micro_batches",
    "saving",
    "startup",
    "busy_machine",
    "flatness",
    "shards",
    "tokens",
]
_FAILURES_SHOWN = 3


def measure(topic: str, bench: Bench, markdown: bool) -> None:
    """Print the rows of one topic. What the contenders print is dropped."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    shown = sys.stdout
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / ".cache")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), bench.attempt(topic):
        for row in importlib.import_module(f"benchmarks.{topic}").rows(bench):
            print(table.line(row, markdown), file=shown, flush=True)
    for what in bench.failures:
        print(table.failure(what, markdown), flush=True)
    sys.exit(_FAILURES_SHOWN if bench.failures else 0)


def measure_in_subprocess(topic: str, options: argparse.Namespace) -> bool:
    """In a process of its own, so that what one topic allocates, or its crash, cannot affect the next."""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.tiny, options.rounds, cpu_time if options.cpu_time else time.perf_counter)
        process = multiprocessing.get_context("fork").Process(target=measure, args=(topic, bench, options.markdown))
        process.start()
        try:
            process.join(options.limit)
            code = process.exitcode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with all that it started
            process.join()
    if code not in (0, _FAILURES_SHOWN):
        why = f"no end within {options.limit:g} s" if code is None else f"exit code {code}"
        print(table.failure(f"{topic}: {why}", options.markdown), flush=True)
    return code == 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"by default all: {', '.join(TOPICS)}")
    parser.add_argument("--markdown", action="store_true", help="print the table for the docs")
    parser.add_argument("--rounds", type=int, metavar="N", help="in place of each topic's own number")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: count CPU time")
    parser.add_argument(
        "--limit", type=float, default=3600, metavar="S", help="seconds after which a topic is given up"
    )
    parser.add_argument("--tiny", action="store_true", help="only show that it runs; the results mean nothing")
    options = parser.parse_args()
    if unknown := [topic for topic in options.topics if topic not in TOPICS]:
        parser.error(f"there is no topic '{unknown[0]}'. Choose from {', '.join(TOPICS)}.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    print(table.heading(options.markdown), flush=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running topic ends too
    os.environ |= {"OMP_NUM_THREADS": "1"}
    importlib.import_module("torch._dynamo")  # once for all topics: any optimizer imports it
    if failed := [topic for topic in options.topics or TOPICS if not measure_in_subprocess(topic, options)]:
        sys.exit(f"Not measured in full: {', '.join(failed)}")


if __name__ == "__main__":
    main()
