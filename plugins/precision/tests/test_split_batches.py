import pytest
import torch
from torch import nn

import drawbar


@pytest.mark.parametrize("accumulation", [1, 2, 8])
def test_fp16_skips_the_same_steps_however_the_batch_is_split(accumulation, tmp_path):
    """The weights' gradient is 3, which overflows at the scales 2**16 and 2**15."""
    settings = {"num_train_steps": 6, "global_batch_size": 8, "gradient_accumulation": accumulation, "device": "cpu"}
    trainer = drawbar.Trainer(
        model=nn.Linear(4, 1),
        loss=lambda model, batch: model(batch).float().mean(),
        train_data=[torch.full((4,), 3.0)] * 8,
        precision="fp16",
        training=settings | {"save_dir": str(tmp_path / "run")},
    )
    assert trainer.fit().metrics["train/skipped_steps"] == 2
