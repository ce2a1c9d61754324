import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
import manual
from manual_walk import run_command


@pytest.mark.slow
def test_a_short_run_learns_as_the_plain_loop_does_and_shows_samples():
    Path("examples").symlink_to(harness.ROOT / "examples")
    train, score = manual.commands("examples/gan/README.md")
    run_command([*train, "training.num_train_steps=200", "training.global_batch_size=32"])
    assert EventAccumulator("runs/gan/tensorboard").Reload().Tags()["images"] == ["samples"]
    table = subprocess.run([sys.executable, *score[1:]], capture_output=True, text=True, check=True).stdout
    distance = {line[:12].strip(): float(line.split()[-2]) for line in table.splitlines()[2:]}
    assert distance["real digits"] < distance["Drawbar"] < distance["untrained"] / 2
    assert 0.5 < distance["Drawbar"] / distance["plain loop"] < 2
