"""torch's schedulers as `schedule`, against a plain loop."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lr

import drawbar
import tiny
from harness import assert_same_run

STEPS, STEPS_AN_EPOCH = 12, 4


def decay(epoch):
    return 0.9**epoch


def named(name, **options):
    return {"use": f"torch.optim.lr_scheduler:{name}", **options}


def in_sequence(optimizer):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=3), lr.MultiStepLR(optimizer, [2, 5])]
    return lr.SequentialLR(optimizer, parts, [3])


OPTIONS = {
    "ConstantLR": {"factor": 0.5, "total_iters": 2},
    "CosineAnnealingLR": {"T_max": 9},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": {"gamma": 0.8},
    "LambdaLR": {"lr_lambda": decay},
    "LinearLR": {},
    "MultiStepLR": {"milestones": [1, 7]},
    "MultiplicativeLR": {"lr_lambda": decay},
    "OneCycleLR": {"max_lr": 0.3, "total_steps": STEPS},
    "PolynomialLR": {"total_iters": 10, "power": 2.0},
    "StepLR": {"step_size": 2},
}
PARTS = [named("LinearLR", start_factor=0.1, total_iters=3), named("MultiStepLR", milestones=[2, 5])]
CASES = {name: (named(name, **each), partial(getattr(lr, name), **each)) for name, each in OPTIONS.items()} | {
    "SequentialLR": (named("SequentialLR", schedulers=PARTS, milestones=[3]), in_sequence),
    "ChainedScheduler": (
        named("ChainedScheduler", schedulers=PARTS),
        lambda each: lr.ChainedScheduler([lr.LinearLR(each, 0.1, total_iters=3), lr.MultiStepLR(each, [2, 5])]),
    ),
    "a function": ({"use": in_sequence}, in_sequence),
}


class Rates:
    def __init__(self):
        self.seen = []

    @drawbar.hookimpl
    def on_step_end(self, run):
        self.seen.append([(g["lr"], g.get("momentum"), g.get("betas")) for g in run.optimizer.param_groups])


def fit(schedule, stops=(), training=(), optimizer=None, **keys):
    rates, optimizer = Rates(), optimizer or {"use": "sgd", "lr": 0.1, "momentum": 0.9}
    training = {"save_dir": "run", "train_log_every_n": 1} | dict(training)
    for stop_after in [*stops, None]:
        trainer = tiny.trainer(STEPS, training, schedule=schedule, optimizer=optimizer, callbacks=[rates], **keys)
        trainer.fit(stop_after=stop_after)
    return rates.seen, trainer


def plain(build, every=1, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(tiny.network().parameters(), 0.1, momentum=0.9)
    scheduler, seen = build(optimizer), []
    for step in range(1, STEPS + 1):
        seen.append([(g["lr"], g.get("momentum"), g.get("betas")) for g in optimizer.param_groups])
        optimizer.step()
        if step % every == 0:
            scheduler.step()
    return seen


def test_every_class_is_covered():
    assert set(lr.__all__) - set(CASES) == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize(("interval", "every"), [("step", 1), ("epoch", STEPS_AN_EPOCH)])
@pytest.mark.parametrize("name", CASES)
def test_the_rates_are_a_plain_loops_also_over_resumes(name, interval, every):
    entry, build = CASES[name]
    assert fit(entry | {"interval": interval}, stops=[2, 4])[0] == plain(build, every)


def test_one_cycle_takes_the_budget_and_trains_as_a_plain_loop_does():
    seen, adam = tiny.Seen(), {"use": "adam", "lr": 0.1}
    trainer = tiny.trainer(STEPS, optimizer=adam, schedule=named("OneCycleLR", max_lr=0.3), callbacks=[seen])
    trainer.fit()
    optimizer = torch.optim.Adam((model := tiny.network()).parameters(), 0.1)
    tiny.plain_loop(model, optimizer, seen.batches, scheduler=lr.OneCycleLR(optimizer, 0.3, STEPS))
    tiny.assert_same_weights(trainer.model, model, atol=1e-12)


@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_a_scheduler_object_serves_again_and_leaves_its_optimizer_as_it_was():
    optimizer = torch.optim.SGD((model := tiny.network()).parameters(), 0.1, momentum=0.9)
    scheduler = CASES["OneCycleLR"][1](optimizer)
    before = dict(optimizer.param_groups[0])
    assert fit(scheduler, [5], optimizer=optimizer, model=model)[0] == plain(CASES["OneCycleLR"][1])
    assert optimizer.param_groups[0] == before


def test_a_group_has_its_own():
    groups = {"head": {"match": "2.*", "schedule": named("StepLR", step_size=2)}}
    seen, _ = fit(CASES["OneCycleLR"][0], [5], optimizer={"use": "sgd", "lr": 0.1, "momentum": 0.9, "groups": groups})
    assert seen == [a + b for a, b in zip(plain(CASES["OneCycleLR"][1]), plain(CASES["StepLR"][1]), strict=True)]


def test_plateau_follows_the_metric_over_resumes_and_in_a_fork():
    options = {"patience": 0, "factor": 0.5, "threshold": 0.2, "cooldown": 1}
    entry = named("ReduceLROnPlateau", metric="eval/main/loss", **options)
    keys = {"validation_data": drawbar.TensorSource(tiny.tensors(seed=1))}
    seen, trainer = fit(entry, training={"eval_every_n": 2, "save_dir": "whole"}, **keys)
    scheduler = lr.ReduceLROnPlateau(optimizer := torch.optim.SGD([torch.zeros(1)], 0.1), **options)
    expected = []
    for row in [row for row in trainer.history() if "eval/main/loss" in row]:
        expected += [optimizer.param_groups[0]["lr"]] * 2
        scheduler.step(row["eval/main/loss"])
    assert [groups[0][0] for groups in seen] == expected
    assert len(set(expected)) > 2
    fit(entry, [3, 4, 6], {"eval_every_n": 2}, **keys)
    assert_same_run("run", "whole")
    assert tiny.trainer(STEPS, {"save_dir": "whole"}, schedule=entry, **keys).replay(11).match == "same"
    sgd = {"optimizer": {"use": "sgd", "lr": 0.1, "momentum": 0.9}, "schedule": entry}
    tiny.trainer(5, {"eval_every_n": 2, "save_dir": "raised"}, **sgd, **keys).fit()
    tiny.assert_same_weights(
        fit(entry, training={"eval_every_n": 2, "save_dir": "raised"}, **keys)[1].model, trainer.model
    )
    fork = {"eval_every_n": 2, "save_dir": "fork", "fork_from": {"run": "run", "step": 9}}
    tiny.assert_same_weights(fit(entry, training=fork, **keys)[1].model, trainer.model)


def test_an_edit_is_refused_and_an_accepted_one_catches_up():
    def trainer(schedule, **keys):
        return tiny.trainer(STEPS, {"save_dir": "run"}, schedule=schedule, optimizer={"use": "sgd", "lr": 0.1}, **keys)

    trainer(named("LambdaLR", lr_lambda=lambda step: 0.5**step)).fit(stop_after=4)
    with pytest.raises(drawbar.ConfigError, match=r"schedule \(factor at step 1\): 0.5 -> 0.9"):
        trainer(named("LambdaLR", lr_lambda=lambda step: 0.9**step)).fit()
    trainer(CASES["StepLR"][0], callbacks=[rates := Rates()]).fit(accept_changes=True)
    assert [each[0][0] for each in rates.seen] == [each[0][0] for each in plain(CASES["StepLR"][1])[4:]]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (named("StepLR"), r"schedule\.step_size: is required"),
        (named("StepLR", step_size=1, intervall="epoch"), "Did you mean 'interval'"),
        (named("StepLR", step_size=1, metric="train/loss"), "only for ReduceLROnPlateau"),
        (named("ReduceLROnPlateau"), r"schedule\.metric: is required"),
        (named("ReduceLROnPlateau", metric="val_loss"), "is not a metric of training or a validation set"),
        (named("ReduceLROnPlateau", metric="train/los"), "Did you mean 'train/loss'"),
        (named("OneCycleLR", max_lr=1, total_steps=5), "ends after 5 steps, and the run has 12"),
        (lr.StepLR(torch.optim.SGD([torch.zeros(1)]), 1), "belongs to another optimizer"),
    ],
)
def test_mistakes(entry, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        fit(entry)
