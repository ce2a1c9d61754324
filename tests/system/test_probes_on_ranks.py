"""A probe that was taken on sharded ranks holds in one process, in another precision, and finds an edit there."""

import subprocess
import sys
from pathlib import Path

import pytest

import drawbar

RECIPE = """
import os
import torch
from torch import nn

def net():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 3))

def rows():
    return [{"x": row} for row in torch.randn(24, 4, generator=torch.Generator().manual_seed(0))]

def loss(model, batch, context):
    inputs = batch["x"].requires_grad_()
    outputs = model(inputs)
    (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    similarity = outputs @ context.all_gather(outputs).T
    return similarity.float().logsumexp(1).mean() + float(os.environ["PENALTY"]) * slope.square().mean()

loss.couples_samples = True
"""
CONFIG = """
model: "probed_recipe:net"
loss: "probed_recipe:loss"
train_data: "probed_recipe:rows"
training: {save_dir: run, num_train_steps: 6, global_batch_size: 8, checkpoint_every_n: 1, device: cpu}
"""


@pytest.mark.slow
def test_a_probe_holds_across_backends_ranks_and_precisions(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PENALTY", "1")
    Path("probed_recipe.py").write_text(RECIPE)
    Path("job.yaml").write_text(CONFIG)
    drawbar.from_config("job.yaml").fit(stop_after=1)
    sharded = ["backend={use: fsdp, units: Linear}", "--nproc", "2", "--stop-after", "3"]
    subprocess.run([sys.executable, "-m", "drawbar", "run", "job.yaml", *sharded], check=True, timeout=200)

    monkeypatch.setenv("PENALTY", "2")
    with pytest.raises(drawbar.ConfigError, match=r"step-000000003 .*\n  loss \(loss of a probe batch"):
        drawbar.from_config("job.yaml").fit()
    monkeypatch.setenv("PENALTY", "1")
    assert drawbar.from_config("job.yaml", ["precision=bf16"]).fit().finished
