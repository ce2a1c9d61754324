"""The walk of examples/video_diffusion's README, with few digits and few steps."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import manual
import wandb_runs
from harness import ROOT, read_metrics
from manual_walk import run_command
from ranks import exported

EXAMPLE = ROOT / "examples/video_diffusion"
BASE, CONTROL = "runs/video_diffusion/base", "runs/video_diffusion/control"
SHORTER = ["training.global_batch_size=12", "training.train_log_every_n=10", "training.num_train_steps=60"]
SHORTER += ["train_data.images.global_batch_size=20"]
SHORTER += ["training.device=cpu", "vars.draw_every_n=60", "callbacks.samples.steps=2", "callbacks.samples_ema.steps=2"]


def logged(save_dir, name):
    return [row[name] for row in read_metrics(save_dir) if name in row]


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    server = wandb_runs.Server()
    yield wandb_runs.environment(tmp_path / "home", server.url)
    server.close()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_both_stages(offline_wandb):
    Path("examples").symlink_to(ROOT / "examples")
    prepare, base, control = manual.commands("examples/video_diffusion/README.md")
    run_command([*prepare, "--count=500", "--copies=1"])
    held_out = webdataset.WebDataset("runs/moving_digits/held_out/shard-000.tar", shardshuffle=False).decode()
    clips = [sample["npy"] for sample in held_out]
    assert {clip.shape for clip in clips} == {(4, 16, 16), (4, 16, 20)}
    for clip in clips:
        inks = [frame[frame > 0] for frame in clip]
        assert all(np.array_equal(ink, inks[0]) for ink in inks)  # one whole digit in every frame
        assert (clip[1:] != clip[:-1]).any((1, 2)).all()  # which moves

    run_command(base, SHORTER, limit=240)
    losses = logged(BASE, "train/loss")
    assert losses[-1] < 0.6 * losses[0]
    for name, steps, size in (("images", 36, 20), ("clips", 24, 12)):
        assert logged(BASE, f"train/source/{name}/steps")[-1] == steps
        assert logged(BASE, f"train/source/{name}/samples")[-1] == steps * size

    run_command(control, SHORTER, env=offline_wandb, limit=240)
    kept = {name.removeprefix("base."): value for name, value in exported(CONTROL).items() if name.startswith("base.")}
    torch.testing.assert_close(kept, exported(BASE, "--weights", "ema"), rtol=0, atol=0)
    assert logged(CONTROL, "eval/held_out/loss")[-1] < 0.9 * logged(BASE, "eval/held_out/loss")[-1]

    pictures = {"samples/regular/clips", "samples/ema/video", "x0/regular/images", "sigma_loss/video/heat_map"}
    for name in pictures:
        assert Path(CONTROL, "artifacts", name, "step-000000060.png").exists()
    board = EventAccumulator(f"{CONTROL}/tensorboard").Reload().Tags()
    (log,) = wandb_runs.logs(CONTROL)
    in_wandb = {name for row in log.rows for name in row}
    assert pictures <= set(board["images"]) & in_wandb
    groups = {name.partition("/")[0] for name in in_wandb.intersection(board["scalars"])}
    assert groups >= {"train", "eval", "x0", "frame_loss", "sigma_loss", "grad", "speed", "data_wait", "device"}

    printed = run_command(["python", EXAMPLE / "score.py", "--count=8"])
    lines = re.findall(r"(.+?) +frames right +([\d.]+)%.*mse ([\d.]+)", printed)
    scores = {name: (float(right), float(error)) for name, right, error in lines}
    assert scores["real"][0] >= 75
    assert scores["control, guidance 1"][1] < scores["base, guidance 1"][1]
