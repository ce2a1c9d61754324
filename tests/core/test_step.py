"""`drawbar.Step`, through rules written here."""

import math

import pytest
import torch
from torch import nn

import drawbar
import tiny
from drawbar.testing import as_on_an_accelerator
from harness import read_metrics

GROUPS = {
    "use": "adamw",
    "lr": 0.1,
    "weight_decay": 0.5,
    "groups": {"body": {"match": "0.*"}, "head": {"match": "2.*"}},
}
IN_ORDER = drawbar.Data(drawbar.TensorSource(tiny.tensors()), shuffle=False)


def error(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def size(model, batch):
    return drawbar.LossResult.from_mean(model(batch["x"]).abs().mean(), weight=len(batch["x"]), metrics={"one": 1.0})


def fit(rule, steps=2, training=None, **keys):
    keys = {"loss": error, "optimizer": GROUPS, "train_data": IN_ORDER} | keys
    trainer = tiny.trainer(steps, {"gradient_accumulation": 2, "device": "cpu"} | (training or {}), update=rule, **keys)
    return trainer.model, trainer.fit().metrics


def test_backward_returns_the_mean_and_replaces_only_its_groups_gradient():
    def rule(step):
        batch = {name: rows[:12] for name, rows in tiny.tensors().items()}
        assert step.backward() == pytest.approx(error(step.model, batch).item())
        body, head = step.parameters("body"), step.parameters(["head"])
        expected = [*torch.autograd.grad(error(step.model, batch), body)]
        expected += torch.autograd.grad(size(step.model, batch).total / 12, head)
        step.backward("size", groups=["head"])
        torch.testing.assert_close([each.grad for each in body + head], expected)
        assert step.norm(expected) == pytest.approx(nn.utils.get_total_norm(expected).item())
        step.apply()

    model, _ = fit(rule, 1, losses={"size": size})
    assert not torch.equal(model[0].weight, tiny.network()[0].weight)


def test_a_group_that_is_not_applied_keeps_its_weights_moments_and_count():
    def rule(step):
        step.backward()
        step.apply("head")
        if step.number == 3:
            assert not any(each in step.run.optimizer.state for each in step.parameters("body"))
            assert step.run.optimizer.state[step.parameters("head")[0]]["step"] == 3

    model, _ = fit(rule, 3)
    tiny.assert_same_weights(model[0], tiny.network()[0])


def test_a_second_pass_has_the_first_ones_noise_and_data_and_leaves_no_trace():
    def build():
        return nn.Sequential(*tiny.network(), nn.BatchNorm1d(2).double(), nn.Dropout())

    def in_place(model, batch):
        batch["x"] *= 2
        return error(model, batch)

    def twice(step):
        first, gradients = step.backward(), [each.grad for each in step.parameters()]
        with torch.no_grad():
            assert sum(step.forward(drawbar.MicroBatch.loss)) / 12 == pytest.approx(first)
        assert step.backward() == first
        torch.testing.assert_close([each.grad for each in step.parameters()], gradients, rtol=0, atol=0)
        step.apply()

    tiny.assert_same_weights(*(fit(rule, 3, model=build(), loss=in_place)[0] for rule in (twice, "standard")))


@pytest.mark.parametrize("as_tensors", [False, True])
def test_a_skip_does_not_carry_over_to_the_next_apply(as_tensors):
    def build():
        return nn.Sequential(*tiny.network(), nn.BatchNorm1d(2).double())

    def only_head(step):
        step.backward(groups="head")
        step.apply("head")

    def after_a_nan(step):
        step.backward("nan", groups="body")
        step.apply("body")
        only_head(step)

    losses = {"nan": lambda model, batch: model(batch["x"] * math.nan).mean()}
    with as_on_an_accelerator() if as_tensors else torch.enable_grad():
        model, metrics = fit(after_a_nan, model=build(), losses=losses)
        tiny.assert_same_weights(model, fit(only_head, model=build())[0])
    assert metrics["train/skipped_steps"] == 2


def test_hooks_and_logs_of_a_step_with_two_losses():
    calls = []

    def rule(step):
        for loss, group in (("size", "body"), ("size", "body"), ("loss", "head")):
            calls.append(step.backward(loss, group))
            step.apply(group)

    class Listen:
        @drawbar.hookimpl
        def on_batch_end(self):
            calls.append("batch")

        @drawbar.hookimpl
        def on_before_optimizer_step(self, run):
            calls.append([name for name, each in run.parameters().items() if each.grad is not None])

        @drawbar.hookimpl
        def on_step_end(self, run):
            calls.append(run.outcome.loss)

    _, metrics = fit(rule, 1, losses={"size": size}, callbacks=[Listen()])
    first, second, third = calls[2], calls[4], calls[8]
    body, head = ["0.weight", "0.bias"], ["2.weight", "2.bias"]
    assert calls == ["batch", "batch", first, body, second, body, "batch", "batch", third, head, first]
    assert metrics["train/loss"] == metrics["train/size/loss"] == pytest.approx(first)
    assert metrics["train/size/one"] == 1


def test_a_rule_and_a_named_loss_have_state_and_are_part_of_the_signature():
    class Counting:
        def __init__(self, factor: float = 1.0):
            self.factor, self.calls = factor, 0

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    class Rule(Counting):
        def __call__(self, step):
            self.calls += 1
            step.backward("other")
            step.apply()
            step.run.record("train/calls", self.calls + step.run.losses["other"].calls)

    class Loss(Counting):
        def __call__(self, model, batch):
            self.calls += 100
            return error(model, batch)

    def trainer(rule=1, loss=1):
        keys = {"update": {"use": Rule, "factor": rule}, "losses": {"other": {"use": Loss, "factor": loss}}}
        return tiny.trainer(3, {"save_dir": "run", "train_log_every_n": 1}, loss=None, **keys)

    trainer().fit(stop_after=2)
    for changed, key in ((trainer(rule=2), "update.factor"), (trainer(loss=2), "losses.other.factor")):
        with pytest.raises(drawbar.ConfigError, match=key):
            changed.fit()
    trainer().fit()
    calls = [row["train/calls"] for row in read_metrics("run")]
    assert calls[2] - calls[1] == calls[1] - calls[0] == 101


def test_a_step_may_do_nothing():
    model, metrics = fit(lambda step: None)
    tiny.assert_same_weights(model, tiny.network())
    assert metrics["train/skipped_steps"] == 0


def claims_one_pass(step):
    step.backward()
    step.backward()


claims_one_pass.single_pass = True


@pytest.mark.parametrize(
    ("rule", "keys", "message"),
    [
        (lambda step: step.backward("sise"), {"losses": {"size": size}}, "update: .*'sise'.*Did you mean 'size'"),
        (lambda step: step.backward(), {"loss": None, "losses": {"size": size}}, "'loss', which is not defined"),
        (lambda step: step.backward(groups="haed"), {}, "update: .*'haed'.*Did you mean 'head'"),
        (lambda step: step.apply([]), {}, "empty list"),
        (lambda step: step.apply(), {}, "group 'body' without a new gradient"),
        (lambda step: (step.backward(groups="body"), step.apply()), {}, "group 'head' without a new gradient"),
        (lambda step: (step.backward(), step.apply(), step.apply("head")), {}, "'head' without a new gradient"),
        (lambda step: step.backward(groups="head"), {"loss": lambda m, b: m[0](b["x"]).mean()}, r"depend on .*head"),
        (lambda step: step.backward(forward=lambda batch: torch.zeros(())), {}, "does not call"),
        (claims_one_pass, {}, "single_pass"),
        (None, {"losses": {"size": size}}, "losses: would never run"),
        (None, {"optimizer": "torch.optim:LBFGS"}, "optimizer: LBFGS .*update: closure"),
        (lambda step: None, {"losses": {"loss": size}}, "losses.loss: is the name"),
        (lambda step: None, {"losses": {"size": nn.MSELoss()}}, "losses.size: MSELoss takes predictions"),
        (lambda step: None, {"loss": None, "losses": {"a": size}, "validation_data": IN_ORDER}, "loss: is required"),
    ],
)
def test_a_mistake_is_named(rule, keys, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        fit(rule, **keys)
