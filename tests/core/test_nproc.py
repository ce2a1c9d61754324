"""Whether `--nproc` starts ranks, by the variables that it finds."""

import click
import pytest

import drawbar
from drawbar.cli import launching


@pytest.mark.parametrize(
    ("variables", "outcome"),
    [
        ({"WORLD_SIZE": "2"}, "started"),
        ({"WORLD_SIZE": "2", "RANK": "0", "SLURM_JOB_ID": "7"}, "Unset RANK"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, "already started 2 ranks"),
        ({"SLURM_STEP_NUM_TASKS": "1", "WORLD_SIZE": "2"}, "started"),
    ],
)
def test_nproc_tells_a_launcher_from_exported_variables(variables, outcome, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launching, "_run_ranks", lambda *_: "started")
    (context := click.Context(click.Command("run"))).meta[launching.ARGUMENTS] = []
    with context, pytest.raises((SystemExit, drawbar.ConfigError)) as ending:
        launching.launch(2)
    assert outcome in str(ending.value)
    assert (ending.type is SystemExit) == (outcome == "started")
