import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import drawbar
import tiny
from harness import read_metrics


@pytest.mark.parametrize(
    ("use", "plain", "options"),
    [
        ("adamw", torch.optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}),
        ("adam", torch.optim.Adam, {"lr": 0.01, "amsgrad": True}),
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
        ("torch.optim:RMSprop", torch.optim.RMSprop, {"lr": 0.01, "momentum": 0.5}),
        ("torch.optim:NAdam", torch.optim.NAdam, {"lr": 0.01}),
    ],
)
def test_optimizers_equal_torch_and_resume_to_the_same_bits(use, plain, options):
    seen, reference, optimizer = tiny.Seen(), tiny.network(), {"use": use, **options}
    unbroken = tiny.trainer(optimizer=optimizer, callbacks=[seen])
    unbroken.fit()
    tiny.plain_loop(reference, plain(reference.parameters(), **options), seen.batches)
    tiny.assert_same_weights(unbroken.model, reference, atol=1e-12)

    tiny.trainer(training={"save_dir": "run"}, optimizer=optimizer).fit(stop_after=3)
    resumed = tiny.trainer(training={"save_dir": "run"}, optimizer=optimizer, model=tiny.network(seed=9))
    resumed.fit()
    tiny.assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize("use", ["adamw", "adam", "sgd"])
def test_optimizers_are_fused(use):
    fused = []
    tiny.trainer(
        1, optimizer=use, callbacks=[tiny.on("on_step_end", lambda run: fused.append(run.optimizer.defaults["fused"]))]
    ).fit()
    assert fused == [True]


def test_muon_trains_matrices_and_adamw_the_rest():
    seen, reference = tiny.Seen(), tiny.network()
    trainer = tiny.trainer(4, optimizer={"use": "muon", "lr": 0.01}, callbacks=[seen])
    trainer.fit(stop_after=2)
    trainer.fit()
    matrices, vectors = ([p for p in reference.parameters() if p.dim() == dim] for dim in (2, 1))
    muon = torch.optim.Muon(matrices, 0.01, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(vectors, 0.01, weight_decay=0.1)
    adamw.register_step_post_hook(lambda *_: (muon.step(), muon.zero_grad()))
    tiny.plain_loop(reference, adamw, seen.batches)
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)


def test_groups_have_their_own_options_schedule_and_optimizer():
    groups = {
        "biases": {
            "match": "*.bias",
            "lr": 0.05,
            "weight_decay": 0,
            "schedule": {"use": "constant", "warmup_steps": 4},
        },
        "head": {"match": ["2.*"], "use": "sgd", "lr": 0.2},
    }
    seen, reference = tiny.Seen(), tiny.network()
    trainer = tiny.trainer(optimizer={"lr": 0.01, "groups": groups}, schedule="linear", callbacks=[seen])
    trainer.fit(stop_after=3)
    metrics = trainer.fit().metrics

    biases = {"params": [reference[0].bias, reference[2].bias], "lr": 0.05, "weight_decay": 0}
    adamw = torch.optim.AdamW([{"params": [reference[0].weight]}, biases], 0.01)
    sgd = torch.optim.SGD([reference[2].weight], 0.2)
    decay = lr_scheduler.LambdaLR(sgd, lambda step: 1 - step / 8)
    adamw.register_step_post_hook(lambda *_: (sgd.step(), sgd.zero_grad(), decay.step()))
    scheduler = lr_scheduler.LambdaLR(adamw, [lambda step: 1 - step / 8, lambda step: min((step + 1) / 4, 1)])
    tiny.plain_loop(reference, adamw, seen.batches, scheduler=scheduler)
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)
    rates = {name: value for name, value in metrics.items() if "/lr" in name}
    assert rates == pytest.approx({"train/lr": 0.01 / 8, "train/lr/biases": 0.05, "train/lr/head": 0.2 / 8})


def test_an_optimizer_may_be_given_live_and_gets_its_rate_back():
    model, seen, reference = tiny.network(), tiny.Seen(), tiny.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tiny.trainer(model=model, optimizer=optimizer, schedule=lambda step: 0.5, callbacks=[seen]).fit()
    tiny.plain_loop(reference, torch.optim.SGD(reference.parameters(), 0.05), seen.batches)
    tiny.assert_same_weights(model, reference, atol=1e-12)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(("schedule", "factors"), [(None, [1] * 4), ("linear", [1, 0.75, 0.5, 0.25])])
@pytest.mark.parametrize("stop_after", [2, 3])
def test_a_rate_that_a_hook_lowered_holds_under_a_schedule_and_over_a_resume(schedule, factors, stop_after):
    def halve(run):
        run.optimizer.param_groups[0]["lr"] *= 0.5 if run.step == 2 else 1

    training = {"save_dir": "run", "train_log_every_n": 1}
    for stop in (stop_after, None):
        tiny.trainer(4, training, optimizer={"lr": 1}, schedule=schedule, callbacks=[tiny.on("on_metrics", halve)]).fit(
            stop_after=stop
        )
    assert [row["train/lr"] for row in read_metrics("run")] == [*factors[:2], *(factor / 2 for factor in factors[2:])]
    changed = tiny.trainer(5, training, optimizer={"lr": 0.125}).fit(accept_changes=True)
    assert changed.metrics["train/lr"] == 0.125


@pytest.mark.parametrize("adds_group", [False, True])
def test_unfreezing_during_the_run_is_an_error_that_says_how(adds_group):
    def unfreeze(run):
        run.model[0].requires_grad_(True)
        if adds_group:
            run.optimizer.add_param_group({"params": list(run.model[0].parameters())})

    model = tiny.network()
    model[0].requires_grad_(False)
    with pytest.raises(drawbar.DrawbarError, match="a schedule that starts at 0"):
        tiny.trainer(model=model, callbacks=[tiny.on("on_step_end", unfreeze)]).fit()


def test_fused_sgd_takes_a_parameter_whose_first_gradient_comes_late():
    def loss(model, batch, context):
        return sum(part(batch["x"]).square().mean() for part in model[: 1 + (context.step > 1)])

    model = nn.ModuleList([tiny.network(), tiny.network(1)])
    tiny.trainer(model=model, loss=loss, optimizer={"use": "sgd", "momentum": 0.9}).fit()
    assert not torch.equal(model[1][0].weight, tiny.network(1)[0].weight)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"use": "constant", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"use": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"use": "linear", "total_steps": 4, "final_factor": 0.2}, [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ({"use": "cosine", "warmup_steps": 2}, [0.5, 1, 1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4]),
        ({"use": "wsd", "warmup_steps": 2, "decay_steps": 2}, [0.5, 1, 1, 1, 1, 0.5]),
        ({"use": "piecewise", "points": {"2": 0.5, 4: 0.1}, "warmup_steps": 2}, [0.5, 1, 0.5, 0.5, 0.1, 0.1]),
        ({"use": "piecewise", "points": {0: 0, 4: 2}, "interpolate": True}, [0, 0.5, 1, 1.5, 2, 2]),
    ],
)
def test_schedules(schedule, factors):
    tiny.trainer(6, {"train_log_every_n": 1, "save_dir": "run"}, optimizer={"lr": 0.01}, schedule=schedule).fit()
    assert [row["train/lr"] / 0.01 for row in read_metrics("run")] == pytest.approx(factors)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"optimizer": {"groups": {"g": {"match": "0.weigth"}}}},
            r"optimizer.groups.g.match: .*Did you mean '0.weight'",
        ),
        (
            {"optimizer": {"groups": {"a": {"match": "*"}, "b": {"match": "0.*"}}}},
            "optimizer.groups.b.match: .*earlier group",
        ),
        ({"optimizer": {"groups": {"g": {"match": "*", "lrr": 1}}}}, "optimizer.groups.g.lrr: .*Did you mean 'lr'"),
        ({"optimizer": {"groups": {"g": {"match": "*", "lr": -1}}}}, "optimizer.groups.g: Invalid learning rate"),
        ({"optimizer": {"group": {}}}, "optimizer.group: .*Did you mean 'groups'"),
        ({"optimizer": {"lr": -1}}, "optimizer: Invalid learning rate"),
        ({"optimizer": {"betas": [0.9]}}, "optimizer.betas: expected a list of 2"),
        ({"optimizer": "adamW"}, "optimizer: .*Did you mean 'adamw'"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "optimizer: .*not the model's"),
        ({"schedule": {"use": "cosine", "warmup_steps": 9}}, "schedule.warmup_steps: is longer"),
        ({"schedule": {"use": "cosine", "warmup_steps": -1}}, "schedule.warmup_steps: must be >= 0"),
        ({"optimizer": "torch.optim:LBFGS"}, "optimizer: LBFGS runs the loss several times"),
        ({"schedule": lambda step: math.nan}, "schedule: gave nan"),
        ({"model": nn.Linear(4, 2).requires_grad_(False)}, "model: has no trainable parameters"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(drawbar.ConfigError, match=f"^{message}"):
        tiny.trainer(**keys).fit()
