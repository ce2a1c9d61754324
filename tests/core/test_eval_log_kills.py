"""What a killed evaluation job leaves in eval/results."""

import fcntl
from pathlib import Path

import drawbar
from drawbar.rundir.eval_log import EvalLog


def test_the_next_result_removes_an_abandoned_file_but_not_one_that_is_being_written():
    (results := Path("run/eval/results")).mkdir(parents=True)
    abandoned, in_use, users = (
        results / name for name in (f".{'a' * 16}.partial", f".{'b' * 16}.partial", "notes.partial")
    )
    for path in (abandoned, in_use, users):
        path.write_text("{")
    with in_use.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        EvalLog(drawbar.Location("run")).add(4, "abc", {}, {"eval/dev/loss": 1.0})
    assert [path.exists() for path in (abandoned, in_use, users)] == [False, True, True]
