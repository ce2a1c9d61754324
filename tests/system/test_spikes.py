"""Does what docs/spikes.md says."""

import json
from pathlib import Path

import pytest

import manual
from harness import read_metrics
from manual_walk import run_command

PAGE = "docs/spikes.md"


@pytest.mark.slow
def test_a_replay_finds_the_sample_and_a_fork_without_it_ends_better():
    Path("spike").mkdir()
    for name, language in (("recipe.py", "python"), ("config.yaml", "yaml")):
        Path("spike", name).write_text(manual.code(PAGE, language)[0])
    train, replay, samples, fork = manual.commands(PAGE)
    step, key = int(replay[replay.index("--step") + 1]), samples[-1]

    run_command(train)
    losses = [row["train/loss"] for row in read_metrics("runs/spike") if "train/loss" in row]
    assert losses[step - 1] > 3 * max(losses[step - 21 : step - 1])
    printed = run_command(replay)
    assert "It matches the log to the bit" in printed
    assert next(line for line in printed.splitlines() if line.startswith("main")).split()[1] == key
    assert [json.loads(line)["step"] for line in run_command(samples).splitlines()] == [step]
    run_command(fork)
    repaired, spiked = (read_metrics(f"runs/{name}")[-1]["eval/main/loss"] for name in ("repaired", "spike"))
    assert repaired < 0.9 * spiked
