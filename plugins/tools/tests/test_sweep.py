import json
import os
import shlex
import signal
from pathlib import Path

import psutil
import pytest

import drawbar
from drawbar_tools.sweep.space import folder_name, parse_space
from harness import Command, assert_same_run, checkpoint_steps, read_metrics, wait_until


def test_values_are_split_outside_brackets_and_quotes():
    space = parse_space(["a=[1,2],[3,4]", "b='x,y',it's,{p: 1, q: 2}", "c=[5,6]", "d=${oc.env:A,1},2"])
    assert space.fixed == ["c=[5,6]"]
    assert space.axes == {"a": ["[1,2]", "[3,4]"], "b": ["'x,y'", "it's", "{p: 1, q: 2}"], "d": ["${oc.env:A,1}", "2"]}


def test_folders_are_readable_distinct_and_inside_the_sweep():
    assert folder_name({"optimizer.lr": "1e-3", "model.width": "8"}) == "model.width=8,optimizer.lr=1e-3"
    names = {folder_name({"a": value}) for value in ("../x", ".._x", "x" * 300, "x" * 301, "猫", "犬")}
    assert len(names) == 6
    assert all("/" not in name and len(name.encode()) < 200 for name in names)


@pytest.mark.slow
def test_a_grid_is_ranked_a_failure_is_reported_and_the_best_goes_on(line, cli):
    arguments = ["sweep", line, "optimizer.lr=0.001,0.05", "model.width=13,4", "--dir=grid", "--jobs=2"]
    found = json.loads(cli(*arguments, "--json", code=1).stdout)
    assert [(*run["values"].values(), run["status"]) for run in found["runs"]] == [
        ("0.05", "4", "finished"),
        ("0.001", "4", "finished"),
        ("0.001", "13", "failed"),
        ("0.05", "13", "failed"),
    ]
    assert found["runs"][-1]["error"] == "ValueError: an unlucky width"
    cli("run", line, "model.width=4")
    assert_same_run("grid/model.width=4,optimizer.lr=0.05", "runs/line")
    assert found["runs"][0]["value"] == read_metrics("runs/line")[-1]["eval/dev/loss"]
    cli(*shlex.split(found["command"])[1:])
    assert checkpoint_steps("grid/model.width=4,optimizer.lr=0.05,longer")[-1] == 24

    Path("line.py").write_text(Path("line.py").read_text().replace(".square()", ".abs()"))
    output = cli(*arguments, code=1).output
    assert output.count("computes something") == 2
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.slow
def test_after_a_kill_its_runs_save_and_only_the_rest_is_done(line, cli):
    slow = "callbacks.slow={use: 'line:Slow', seconds: 0.1}"
    arguments = ["sweep", line, "training.seed=0,1,2", "--dir=grid"]
    with Command(*arguments, slow) as sweep:
        wait_until(Path("grid/training.seed=1/metrics.jsonl").exists)
        children = psutil.Process(sweep.pid).children(recursive=True)
        os.kill(sweep.pid, signal.SIGKILL)
        wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in children), 30)
    assert "Stopped at step" in Path("grid/training.seed=1/sweep.log").read_text()
    assert not Path("grid/training.seed=2").exists()
    first = read_metrics("grid/training.seed=0", timings=True)
    cli(*arguments)
    assert read_metrics("grid/training.seed=0", timings=True) == first
    cli("run", line, "training.seed=1")
    assert_same_run("grid/training.seed=1", "runs/line")


@pytest.mark.slow
def test_optuna_prunes_and_a_restart_keeps_its_trials(line, cli):
    slow = [
        "callbacks.slow={use: 'line:Slow', seconds: 0.04}",
        "training.num_train_steps=30",
        "training.eval_every_n=2",
    ]
    arguments = ["sweep", line, "optimizer.lr=log(1e-5,0.1)", *slow, "--dir=search", "--jobs=2", "--json"]
    first = json.loads(cli(*arguments, "--trials=8").stdout)["runs"]
    pruned = [run for run in first if run["status"] == "pruned"]
    assert any(run["step"] < 30 for run in pruned)
    assert all(run["last"] > first[0]["last"] for run in pruned)
    second = json.loads(cli(*arguments, "--trials=9").stdout)["runs"]
    assert len([run for run in second if run in first]) == 8
    assert len({run["values"]["optimizer.lr"] for run in second}) == 9
    arguments[2] = "optimizer.lr=log(1e-4,0.1)"
    assert "holds a search with another space" in cli(*arguments, "--trials=9", code=2).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "the grid is empty"),
        (["optimizer.lr="], "has an empty value"),
        (["optimizer.rl=1,2"], "optimizer.rl"),
        (["optimizer.lr=0.1,fast"], "optimizer.lr: expected a number"),
        (["optimizer.lr=log(1,2)"], "needs --trials"),
        (["vars.password=hunter22,hunter33"], "cannot be swept"),
        (["optimizer.lr=0.1,0.2", "--metric=eval/dev/los"], "Did you mean 'eval/dev/loss'"),
        (["optimizer.lr=0.1,0.2", "--metric=train/grad_norm"], "--mode: is required"),
    ],
)
def test_mistakes_start_no_run(line, cli, arguments, message):
    assert message in cli("sweep", line, *arguments, "--dir=grid", code=2).output
    assert not drawbar.Location("grid").exists()
