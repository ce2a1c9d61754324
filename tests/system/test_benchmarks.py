"""Every topic of `make bench` runs at a tiny size. Its figures are not judged here."""

import copy
import importlib.util
import math
import os
import subprocess
import sys

import pytest

from harness import LIMIT_IN_S, ROOT

sys.path.append(str(ROOT))

from benchmarks import loops, table, tasks
from benchmarks.__main__ import TOPICS
from benchmarks.measuring import Bench, Row

NEEDS = {"peers": ["accelerate", "ignite", "lightning", "transformers"], "shards": ["webdataset"]}
NEEDS["fine_tuning"] = ["trl"]


def run(*arguments):
    """The ended process, and the cells of its table's rows."""
    command = [sys.executable, *arguments, "--tiny", "--markdown"]
    env = os.environ | {"PYTHONUTF8": "1"}
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, encoding="utf-8", timeout=2 * LIMIT_IN_S)
    lines = [line.split("|")[1:-1] for line in ended.stdout.splitlines() if line.startswith("|")]
    assert {len(cells) for cells in lines} == {len(table.HEAD)}, ended.stderr
    return ended, [[cell.strip() for cell in cells] for cells in lines[2:]]


@pytest.mark.slow
def test_every_topic_prints_its_rows():
    ended, rows = run("-m", "benchmarks", *(topic for topic in TOPICS if topic not in NEEDS))
    assert ended.returncode == 0, ended.stdout + ended.stderr
    measured = "\n".join(row[0] for row in rows if math.isfinite(float(row[3])))
    for what in ("by hand", "callbacks", "bf16", "two ranks", "GiB", "--help", "first step", "resident memory", "10⁹"):
        assert what in measured


@pytest.mark.slow
@pytest.mark.parametrize("topic", [topic for topic in TOPICS if topic in NEEDS])
def test_a_topic_with_peers_prints_its_rows(topic):
    if missing := [name for name in NEEDS[topic] if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    ended, rows = run("-m", "benchmarks", topic)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert min(float(row[3]) for row in rows) > 0


FAILING = """
import os, sys, time, types
from benchmarks import __main__ as command
from benchmarks.measuring import Row

def partly(bench):
    with bench.attempt("one row"):
        raise ValueError("the tape snapped")
    yield Row("the next row", [1], [2], "s")

topics = {"dies": lambda bench: os._exit(9), "hangs": lambda bench: time.sleep(600), "partly": partly}
sys.modules |= {f"benchmarks.{name}": types.SimpleNamespace(rows=rows) for name, rows in topics.items()}
command.TOPICS[:] = topics
command.main()
"""


@pytest.mark.slow
def test_a_failure_costs_only_its_own_rows():
    ended, rows = run("-c", FAILING, "--limit=2")
    assert [(row[0], row[-1]) for row in rows] == [
        ("dies: exit code 9", "FAILED"),
        ("hangs: no end within 2 s", "FAILED"),
        ("the next row", ""),
        ("one row: ValueError", "FAILED"),
    ]
    assert ended.returncode == 1
    assert "the tape snapped" in ended.stderr


def on_other_batches(task, model, stopwatch):
    task = copy.copy(task)
    task.order = task.order.flip(0)
    loops.by_indexing(task, model, stopwatch)


def with_a_step_less(task, model, stopwatch):
    task = copy.copy(task)
    task.order = task.order[:-1]
    loops.by_indexing(task, model, stopwatch)


@pytest.mark.parametrize(
    ("loop", "complaint"), [(on_other_batches, "did not do the work"), (with_a_step_less, "12 steps were taken")]
)
def test_a_contender_that_does_other_work_is_refused(tmp_path, loop, complaint):
    bench = Bench(tmp_path, tiny=True)
    with pytest.raises(RuntimeError, match=complaint):
        tasks.race(bench, tasks.masked_regression(bench), {"Drawbar": loops.with_drawbar, "other": loop}, rounds=1)


def test_a_row_has_the_median_of_the_rounds_ratios():
    row = Row("a / b", [4e-4, 1e-4, 9e-4], [2e-4, 1e-4, 1e-4], "s")
    assert table.line(row, markdown=True) == "| a / b | 400 µs | 100 µs | 2.00 | 1.50-5.50 |"
