"""Samplers and a batch size for each source give the same run on any number of ranks."""

from pathlib import Path

import pytest
import torch

import drawbar
from harness import read_metrics, saved_tensors
from ranks import on_ranks

RECIPE = """
import torch

def model():
    return torch.nn.Linear(2, 1).double()

def sequences(size, lengths):
    return [torch.randn(lengths[index % len(lengths)], 2).double() for index in range(size)]

def length(sample):
    return len(sample)

def rising(size):
    return torch.arange(size)

def loss(model, batch):
    return (model(batch) - 1).square().mean()
"""

CONFIG = """
model: sampled_recipe:model
loss: sampled_recipe:loss
train_data:
  a:
    use: sampled_recipe:sequences
    size: 11
    lengths: [1, 2, 5]
    sampler: {use: buckets, key: {use: "sampled_recipe:length"}, batch_sizes: {5: 1}}
  b:
    use: sampled_recipe:sequences
    size: 9
    lengths: [3]
    sampler: {use: weighted, weights: {use: "sampled_recipe:rising", size: 9}}
    global_batch_size: 7
validation_data: ${train_data}
mixer: {use: weighted, weights: {a: 2, b: 1}}
optimizer: {use: sgd, lr: 0.05}
training: {save_dir: run, num_train_steps: 20, global_batch_size: 3, train_log_every_n: 4, eval_every_n: 5, device: cpu}
"""


@pytest.mark.slow
def test_a_run_that_moves_from_two_ranks_to_one_equals_one_process():
    Path("sampled_recipe.py").write_text(RECIPE)
    Path("config.yaml").write_text(CONFIG)
    drawbar.from_config("config.yaml", ["training.save_dir=one"]).fit()
    on_ranks(2, "run", "config.yaml", "training.num_workers=1", "--stop-after", 15)
    drawbar.from_config("config.yaml").fit()

    torch.testing.assert_close(saved_tensors("run"), saved_tensors("one"), rtol=0, atol=1e-10)
    for row, expected in zip(read_metrics("run"), read_metrics("one"), strict=True):
        assert row == pytest.approx(expected, rel=1e-9)
