import math
from pathlib import Path

import pytest

import harness
import manual
from manual_walk import run_command


@pytest.mark.slow
def test_balanced_classes_beat_a_plain_shuffle():
    Path("examples").symlink_to(harness.ROOT / "examples")
    for command in manual.commands("examples/image_classifier/README.md"):
        run_command(command)
    balanced, plain = (
        {row["step"]: row["eval/val/accuracy"] for row in harness.read_metrics(folder) if "eval/val/accuracy" in row}
        for folder in ("runs/image_classifier", "runs/unbalanced")
    )
    assert list(balanced) == [math.ceil(epoch * 765 / 50) for epoch in range(1, 9)]
    assert balanced[123] >= max(0.93, plain[123] + 0.02)
