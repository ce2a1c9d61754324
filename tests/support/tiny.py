"""A small float64 regression for tests in this process, and the plain torch loop to compare it with."""

import itertools

import torch
from torch import nn

import drawbar

_run_numbers = itertools.count()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()


def tensors(size=48, seed=0):
    """Rows differ widely in how much of them counts, and every fourth block of three does not count at all."""
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(size, width, generator=generator, dtype=torch.float64) for width in (4, 2))
    mask = torch.rand(size, 2, generator=generator) < torch.rand(size, 1, generator=generator)
    mask[torch.arange(size) // 3 % 4 == 1] = False
    return {"x": x, "y": y, "mask": mask, "row": torch.arange(size)}


def masked_loss(model, batch):
    errors = torch.where(batch["mask"], model(batch["x"]) - batch["y"], 0.0)
    return drawbar.LossResult(total=errors.square().sum(), weight=batch["mask"].sum())


def trainer(steps=8, training=None, **keys):
    """Each gets a save_dir of its own unless `training` names one."""
    defaults = {"loss": masked_loss, "train_data": drawbar.TensorSource(tensors())}
    settings = {"num_train_steps": steps, "global_batch_size": 12, "save_dir": f"run{next(_run_numbers)}"}
    model = keys.pop("model") if "model" in keys else network()
    return drawbar.Trainer(model=model, **(defaults | keys), training=settings | (training or {}))


def plain_loop(model, optimizer, batches, data=None, max_norm=None, scheduler=None):
    """`batches` are lists of rows. Returns each step's summed loss and weight."""
    data, sums = data or tensors(), []
    for rows in batches:
        x, y, mask = (data[name][rows] for name in ("x", "y", "mask"))
        total = ((model(x) - y) ** 2 * mask).sum()
        optimizer.zero_grad()
        (total / mask.sum().clamp(min=1)).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        if mask.any():
            optimizer.step()
        if scheduler:
            scheduler.step()
        sums.append((total.item(), mask.sum().item()))
    return sums


class Seen:
    """The samples of each step."""

    def __init__(self):
        self.batches = []

    @drawbar.hookimpl
    def on_step_end(self, run):
        self.batches.append(run.sample_keys)


def on(hook, function):
    """A callback that implements one hook with `function`."""
    return type("Callback", (), {hook: staticmethod(drawbar.hookimpl(function))})()


def assert_same_weights(model, reference, atol=0.0):
    torch.testing.assert_close(dict(model.state_dict()), dict(reference.state_dict()), rtol=0, atol=atol)
