"""A short slice of `make chaos`, and the proof that it can fail. docs/chaos.md has the method."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from harness import ROOT

LIMIT_IN_S = 840

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(LIMIT_IN_S + 60),
    pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux"),
]


def campaign(*arguments):
    command = [sys.executable, ROOT / "tests/chaos", *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = process.communicate(timeout=LIMIT_IN_S)[0]
        except subprocess.TimeoutExpired:
            for each in [process, *process.children(recursive=True)]:
                each.kill()
            raise
    assert process.returncode == os.EX_OK, output
    return output


def test_a_run_on_several_ranks_ends_as_the_unbroken_one():
    assert re.search(
        r"^run +0 +[23] x \w+ +on disk +[1-9]\d* faults +ok", campaign("--jobs=1", "--run=0"), re.MULTILINE
    )


def test_runs_on_one_to_three_ranks_and_both_stores_end_as_the_unbroken_ones():
    output = campaign("--jobs=2", "--run=0", "--run=1", "--run=2")
    struck = re.findall(r"^run +\d+ +(\d) x \w+ +on (\w+) +(\d+) faults +ok", output, re.MULTILINE)
    assert {(ranks, store) for ranks, store, _ in struck} == {("1", "S3"), ("2", "disk"), ("3", "disk")}
    assert sum(int(faults) for *_, faults in struck) >= 20, output


def test_planted_bugs_are_caught():
    assert len(re.findall("^caught", campaign("--jobs=1", "--plant-bugs"), re.MULTILINE)) == 6
