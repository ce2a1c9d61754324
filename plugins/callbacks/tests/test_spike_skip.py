import torch
from torch import nn

import drawbar
from drawbar_callbacks import SpikeSkip


def fit(save_dir, targets, stop_after=None, skip_steps=(), callbacks=None):
    x = torch.randn(len(targets), 3, generator=torch.Generator().manual_seed(0))
    trainer = drawbar.Trainer(
        model={"use": nn.Linear, "in_features": 3, "out_features": 1},
        loss=lambda model, batch: (model(batch["x"]).squeeze(1) - batch["y"]).square().mean(),
        train_data=drawbar.Data(drawbar.TensorSource({"x": x, "y": targets}), shuffle=False),
        callbacks=callbacks,
        training={"save_dir": save_dir, "num_epochs": 1, "global_batch_size": 16, "skip_steps": skip_steps},
    )
    return trainer.fit(stop_after=stop_after).metrics, dict(trainer.model.state_dict())


def noise(steps):
    return torch.randn(16 * steps, generator=torch.Generator().manual_seed(1))


def test_it_skips_the_spike_and_nothing_else_also_after_a_resume():
    targets = noise(80)
    targets[16 * 49] = 300
    _, expected = fit("by hand", targets, skip_steps=[50])
    fit("run", targets, stop_after=45, callbacks=[SpikeSkip()])
    metrics, weights = fit("run", targets, callbacks=[SpikeSkip()])
    assert metrics["spike_skip/skipped"] == metrics["train/skipped_steps"] == 1
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_training_goes_on_once_a_higher_loss_has_become_the_usual_one():
    targets = noise(90)
    targets[16 * 30 :] += 50
    metrics, _ = fit("run", targets, callbacks=[SpikeSkip(window=24)])
    assert 10 <= metrics["spike_skip/skipped"] <= 13
