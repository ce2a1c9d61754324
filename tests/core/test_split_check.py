"""A run whose batch is split finds a loss that does not add up, and leaves every other run as it was."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drawbar
import tiny
from drawbar.jobs import resume, split_check
from harness import assert_same_run

SPLIT = {"gradient_accumulation": 3}


def errors(model, batch):
    return (model(batch["x"]) - batch["y"]).square()


def masked_mean(model, batch):
    return (errors(model, batch) * batch["mask"]).sum() / batch["mask"].sum().clamp(min=1)


def with_noise(loss):
    return lambda model, batch: loss(model, batch | {"x": batch["x"] + torch.randn_like(batch["x"]) / 4})


def info_nce(model, batch):
    return F.cross_entropy(model(batch["x"]) @ model(batch["x"].flip(1)).T, torch.arange(len(batch["x"])))


def bare_sum(model, batch):
    return errors(model, batch).sum()


def only_the_value_adds_up(model, batch):
    wrong = masked_mean(model, batch)
    return errors(model, batch).mean().detach() + wrong - wrong.detach()


def only_in_train_mode(model, batch):
    assert model.training
    return masked_mean(model, batch)


def gathering(model, batch, context):
    return context.all_gather(model(batch["x"])).var()


WRONG = [masked_mean, info_nce, bare_sum, only_the_value_adds_up, only_in_train_mode, gathering]


@pytest.mark.parametrize("loss", [*WRONG, *map(with_noise, WRONG[:3])])
def test_a_loss_that_does_not_add_up_is_refused_before_the_first_update(loss):
    trainer = tiny.trainer(2, SPLIT, loss=loss)
    with pytest.raises(drawbar.ConfigError, match=r"^loss: does not add up over a split batch"):
        trainer.fit()
    tiny.assert_same_weights(trainer.model, tiny.network())
    assert tiny.trainer(1, loss=loss).fit().finished


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        data = tiny.tensors()
        return ({name: column[row] for name, column in data.items()} for row in range(48))


def padding(samples):
    batch = torch.utils.data.default_collate(samples)
    return batch | {"x": batch["x"] + torch.randn_like(batch["x"]), "names": ["a"] * len(samples), "task": "fit"}


def only_the_critic(step):
    step.backward("critic")
    step.apply()


@pytest.mark.parametrize(
    ("training", "keys"),
    [
        ({"gradient_accumulation": 12}, {}),
        (SPLIT, {"train_data": Stream()}),
        (SPLIT, {"train_data": drawbar.Data(list(Stream()), collate=padding)}),
    ],
)
def test_any_source_and_micro_batch_size_is_checked(training, keys):
    with pytest.raises(drawbar.ConfigError, match="does not add up"):
        tiny.trainer(1, training, loss=masked_mean, **keys).fit()
    assert tiny.trainer(1, training, **keys).fit().finished


def test_named_losses_are_checked_and_one_that_only_validates_is_not():
    with pytest.raises(drawbar.ConfigError, match=r"^losses\.critic: does not add up"):
        tiny.trainer(1, SPLIT, losses={"critic": masked_mean}, update=only_the_critic).fit()
    assert tiny.trainer(1, SPLIT, loss=masked_mean, losses={"critic": tiny.masked_loss}, update=only_the_critic).fit()


def test_a_constant_weight_is_refused_only_if_micro_batches_differ_in_size():
    def loss(model, batch):
        return drawbar.LossResult(total=errors(model, batch).mean(), weight=1)

    assert tiny.trainer(1, SPLIT, loss=loss).fit().finished
    with pytest.raises(drawbar.ConfigError, match="smaller micro-batches"):
        tiny.trainer(1, {"gradient_accumulation": 5}, loss=loss).fit()


def test_a_loss_may_say_that_it_works_per_micro_batch():
    def loss(model, batch):
        return info_nce(model, batch)

    loss.per_micro_batch = True
    assert tiny.trainer(1, SPLIT, loss=loss).fit().finished


def stratified_diffusion(model, batch):
    size = len(batch["x"])
    times, noise = (torch.rand(()) + torch.arange(size)[:, None] / size) % 1, torch.randn_like(batch["x"])
    return (model(batch["x"] * times + noise) - noise[:, :2]).square().mean()


def masked_noise(model, batch):
    chosen = errors(model, batch)[batch["mask"]]
    return drawbar.LossResult(total=(chosen * torch.rand_like(chosen)).sum(), weight=len(chosen))


def gradient_penalty(model, batch):
    (slope,) = torch.autograd.grad(model(x := batch["x"].requires_grad_()).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def mixup(model, batch):
    return errors(model, batch | {"x": batch["x"].lerp(batch["x"][torch.randperm(len(batch["x"]))], 0.3)}).mean()


def within_fours(model, batch):
    return model(batch["x"])[:, 0].view(-1, 4).logsumexp(1).mean()


class Normalizing:
    def __init__(self):
        self.scale, self.calls, self.history, self.total = 1.0, 0, [], torch.zeros(())

    def __call__(self, model, batch):
        loss = errors(model, batch).mean()
        self.scale, self.calls = (self.scale + loss.item()) / 2, self.calls + 1
        self.history.append(self.total.add_(1).item())
        return loss / self.scale / (self.calls + len(self.history) + self.total)


def noisy_network():
    torch.manual_seed(0)
    norms = nn.BatchNorm1d(8), nn.BatchNorm1d(8, track_running_stats=False)
    return nn.Sequential(nn.Linear(4, 8), *norms, nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 2)).double()


@pytest.mark.parametrize(
    "loss", [tiny.masked_loss, stratified_diffusion, masked_noise, gradient_penalty, mixup, within_fours, Normalizing]
)
def test_a_right_run_is_neither_refused_nor_changed(loss, monkeypatch):
    def fit(save_dir):
        batches = []
        watch = tiny.on("on_batch_end", lambda batch: batches.append(batch["row"].tolist()))
        keys = {"model": noisy_network(), "loss": loss() if loss is Normalizing else loss, "callbacks": [watch]}
        tiny.trainer(2, SPLIT | {"save_dir": save_dir}, **keys).fit()
        return batches

    checked = fit("checked")
    monkeypatch.setattr(resume, "check_before_first_step", lambda *_: None)
    assert fit("unchecked") == checked
    assert_same_run("checked", "unchecked")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_in_16_bits_is_told_from_a_wrong_loss(dtype):
    def narrow(loss):
        def inner(model, batch):
            with torch.autocast("cpu", dtype):
                return loss(model, batch | {"x": batch["x"].float()})

        return inner

    assert tiny.trainer(1, SPLIT, model=tiny.network().float(), loss=narrow(tiny.masked_loss)).fit().finished
    with pytest.raises(drawbar.ConfigError, match="does not add up"):
        tiny.trainer(1, SPLIT, model=tiny.network().float(), loss=narrow(masked_mean)).fit()


def test_a_resume_is_checked_again_only_with_another_split(monkeypatch):
    checked, refusals = [], split_check._refusals
    monkeypatch.setattr(split_check, "_refusals", lambda loop: checked.append(loop.job.progress.step) or refusals(loop))
    for stop_after, accumulation in [(1, 2), (2, 2), (3, 2), (4, 3)]:
        tiny.trainer(4, {"save_dir": "run", "gradient_accumulation": accumulation}).fit(stop_after=stop_after)
    assert checked == [0, 3]
