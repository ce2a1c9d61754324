from importlib.metadata import entry_points
from pathlib import Path

import pytest
from click.testing import CliRunner

RECIPE = """
import time
import torch
import drawbar

def model(width=8):
    if width == 13:
        raise ValueError("an unlucky width")
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1))

def rows(seed=0):
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(seed))
    return drawbar.TensorSource({"x": x, "y": x.sum(1, keepdim=True)})

def loss(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()

class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    @drawbar.hookimpl
    def on_step_end(self, run):
        time.sleep(self.seconds)
"""
CONFIG = """
model: "line:model"
loss: "line:loss"
train_data: "line:rows"
validation_data: {dev: {use: "line:rows", seed: 1}}
optimizer: {use: sgd, lr: 0.05}
training: {num_train_steps: 12, global_batch_size: 64, train_log_every_n: 2, eval_every_n: 4, checkpoint_every_n: 4}
"""


@pytest.fixture
def line():
    """A config that fits a line."""
    Path("line.py").write_text(RECIPE)
    Path("line.yaml").write_text(CONFIG)
    return "line.yaml"


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    main = entry_points(group="console_scripts")["drawbar"].load()

    def run(*arguments, code=0, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        return result

    return run
