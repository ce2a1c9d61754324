"""Every version resumes, inspects and exports the runs that the first release wrote."""

import os
import re
import shutil

import pytest

import drawbar
from format_1 import JOB, SAVED, assert_exports, assert_went_on, command, copy_run


@pytest.fixture(params=["one_rank", "two_ranks"])
def steps(request):
    return copy_run(request.param)


@pytest.mark.parametrize("base_is_lost", [False, True])
def test_it_resumes(steps, base_is_lost, caplog):
    shared = os.listdir("run/checkpoints/frozen")
    if base_is_lost:
        shutil.rmtree("run/checkpoints/frozen")
    assert drawbar.from_config(JOB).fit().finished
    assert_went_on(steps)
    assert os.listdir("run/checkpoints/frozen") == shared
    assert ["written it anew" in message for message in caplog.messages] == [True] * base_is_lost


def test_a_change_is_still_refused(steps):
    with pytest.raises(drawbar.ConfigError, match=r"optimizer.lr: 0.05 -> 0.5\n"):
        drawbar.from_config(JOB, ["optimizer.lr=0.5"]).fit()


def test_it_is_inspected(steps):
    output = command("inspect", "run")
    assert re.findall(r"step-0+(\d) +valid, .* in frozen/, weights: summed(, best)?", output) == [
        ("4", ", best"),
        ("5", ""),
    ]
    shown = [(float(loss), int(step)) for loss, step in re.findall(r"eval/dev/loss +(\S+) +step (\d)", output)]
    assert shown == [(pytest.approx(steps[step]["dev"], rel=1e-3), step) for step in (4, SAVED)]


def test_it_is_exported_and_evaluated(steps):
    assert_exports(steps[SAVED]["weights"])
    assert_exports(steps[4]["weights"], "--checkpoint", "best")
    assert_exports(steps[SAVED]["weights"] | {"shift": [15] * 3}, "--weights", "summed")
    metrics = drawbar.from_config(JOB).evaluate(checkpoint="best")
    assert metrics["eval/dev/loss"] == pytest.approx(steps[4]["dev"], abs=1e-5)
