"""Optimizers with modes or state of their own, master weights, Muon's split, and steps without weight."""

import numpy as np
import pytest
import torch
from torch import nn

import drawbar
import tiny
from drawbar.optim import groups
from drawbar.testing import as_on_an_accelerator
from harness import read_metrics, saved_tensors


def fit(build=tiny.network, stops=(), training=None, steps=6, **keys):
    for stop in (*stops, None):
        trainer = tiny.trainer(steps, {"save_dir": "run"} | (training or {}), model=build(), **keys)
        trainer.fit(stop_after=stop)
    return trainer.model


class Decaying(torch.optim.SGD):
    count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 / self.count * parameter.grad

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


class Interpolating(torch.optim.Optimizer):
    """Schedule-free SGD: it trains at a point between the average, which it evaluates, and the iterate z."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "k": 0, "training": False})

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _switch(self, training, share):
        (group,) = self.param_groups
        for parameter in group["params"] if group["training"] != training else ():
            parameter.lerp_(self.state[parameter].get("z", parameter), share)
        group["training"] = training

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["training"]
        group["k"] += 1
        for parameter in group["params"]:
            z = self.state[parameter].setdefault("z", parameter.clone())
            parameter.lerp_(z, 1 / group["k"]).add_(parameter.grad, alpha=group["lr"] * (0.9 - 0.9 / group["k"] - 1))
            z -= group["lr"] * parameter.grad


def test_what_an_optimizer_adds_to_its_state_dict_is_resumed():
    seen, reference = tiny.Seen(), tiny.network()
    model = fit(stops=[3], optimizer={"use": Decaying}, callbacks=[seen])
    tiny.plain_loop(reference, Decaying(reference.parameters()), seen.batches)
    tiny.assert_same_weights(model, reference, atol=1e-12)


def test_an_optimizer_with_modes_gives_its_evaluation_weights_whatever_the_intervals():
    seen, reference, validation = tiny.Seen(), tiny.network(), tiny.tensors(20, seed=1)
    keys = {"optimizer": {"use": Interpolating}, "validation_data": drawbar.TensorSource(validation)}
    model = fit(training={"save_dir": "unbroken"}, callbacks=[seen], **keys)
    (optimizer := Interpolating(reference.parameters())).train()
    tiny.plain_loop(reference, optimizer, seen.batches)
    optimizer.eval()
    tiny.assert_same_weights(model, reference, atol=1e-12)

    tiny.assert_same_weights(fit(stops=(2, 3), training={"eval_every_n": 1, "checkpoint_every_n": 1}, **keys), model)
    torch.testing.assert_close(saved_tensors("run"), dict(model.state_dict()), rtol=0, atol=0)
    expected = tiny.masked_loss(reference, validation)
    separate = tiny.trainer(6, {"save_dir": "run"}, **keys).evaluate()
    for row in (read_metrics("run")[-1], separate):
        assert row["eval/main/loss"] == pytest.approx((expected.total / expected.weight).item())


def test_an_optimizer_with_modes_refuses_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    with pytest.raises(drawbar.ConfigError, match="running statistics of the norm layer '0'"):
        tiny.trainer(model=model, optimizer={"use": Interpolating}).fit()


def in_own_type(model, batch):
    return model(batch["x"].to(model.weight.dtype)).float().square().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adagrad, {})]
)
def test_half_precision_weights_train_through_float32_copies(dtype, kind, options):
    def build():
        torch.manual_seed(0)
        return nn.Linear(4, 2).to(dtype)

    seen, reference, data = tiny.Seen(), build(), tiny.tensors()
    keys = {"loss": in_own_type, "optimizer": {"use": kind, "lr": 2e-4, **options}}
    model = fit(build, [5], {"global_batch_size": 8}, 20, callbacks=[seen], **keys)
    masters = [each.detach().float() for each in reference.parameters()]
    optimizer = kind(masters, lr=2e-4, **options)
    for rows in seen.batches:
        gradients = torch.autograd.grad(in_own_type(reference, {"x": data["x"][rows]}), reference.parameters())
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        reference.load_state_dict({"weight": masters[0], "bias": masters[1]})
    tiny.assert_same_weights(model, reference)
    assert not torch.equal(model.weight, build().weight)


def test_a_weight_that_a_hook_sets_replaces_its_float32_copy():
    reset = tiny.on("on_step_end", lambda run: run.step == 3 and run.model.bias.data.fill_(5))
    model = fit(lambda: nn.Linear(4, 2).bfloat16(), loss=in_own_type, callbacks=[reset])
    assert model.bias.tolist() == [5, 5]


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(48, 4), nn.Linear(4, 4), nn.Linear(4, 48))


MUON = {
    "optimizer": "muon",
    "loss": lambda model, batch: nn.functional.cross_entropy(model(batch["row"]), batch["row"]),
}


def trained_by_muon():
    return [name.split("/")[1] for name in saved_tensors("run", "optimizer") if name.endswith("momentum_buffer")]


def test_muon_leaves_embeddings_and_the_head_to_adamw():
    fit(language_model, [3], **MUON)
    assert trained_by_muon() == ["1.weight"]


def test_a_stored_muon_run_keeps_its_split(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(groups, "_embeddings_and_head", lambda model: [])
        unbroken = fit(language_model, training={"save_dir": "unbroken"}, **MUON)
        tiny.trainer(6, {"save_dir": "run"}, model=language_model(), **MUON).fit(stop_after=2)
    tiny.assert_same_weights(fit(language_model, [4], **MUON), unbroken)
    assert len(trained_by_muon()) == 3
    forked = fit(language_model, training={"save_dir": "fork", "fork_from": {"run": "run", "step": 1}}, **MUON)
    tiny.assert_same_weights(forked, unbroken)


@pytest.mark.parametrize("last", ["fc", "value_head"])
def test_muon_knows_heads_and_tables_wherever_they_are(last):
    model = nn.Module()
    model.pos_embed = nn.Parameter(torch.ones(3, 4))
    model.lm_head = nn.ModuleDict({"base_layer": nn.Linear(4, 9), "lora_A": nn.Linear(4, 2)})
    model.time_embed, model.score = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(count))) for count in (1, 5))
    model.blocks = nn.ModuleList([nn.ModuleDict({"attention_head": nn.Linear(4, 4)})])
    model.add_module(last, nn.Linear(4, 2))

    def loss(model, batch):
        return sum(each.square().sum() for each in model.parameters())

    tiny.trainer(1, {"save_dir": "run"}, model=model, loss=loss, optimizer="muon").fit()
    hidden = ["blocks.0.attention_head", *(f"score.{number}" for number in range(5)), "time_embed.0"]
    assert sorted(trained_by_muon()) == [f"{name}.weight" for name in hidden]


def test_an_optimizer_that_lacks_a_trainable_parameter_is_refused():
    model = tiny.network()
    with pytest.raises(drawbar.ConfigError, match=r"lacks the trainable parameters 0\.bias, 0\.weight"):
        tiny.trainer(model=model, optimizer=torch.optim.SGD(model[2].parameters())).fit()


@pytest.mark.parametrize("factor", [np.float32(0.5), torch.tensor(0.5)])
def test_a_schedule_may_give_any_scalar(factor):
    assert tiny.trainer(2, schedule=lambda step: factor).fit().metrics["train/lr"] == 5e-4


class Terms:
    def term_weights(self, batch):
        return {"only": batch["mask"].sum()}

    def __call__(self, model, batch):
        result = tiny.masked_loss(model, batch)
        return drawbar.LossResult.from_terms({"only": (result.total, result.weight)})


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("loss", [tiny.masked_loss, Terms()])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"optimizer": {"use": "sgd", "momentum": 0.9}},
        {"update": lambda step: step.apply(closure=step.backward)},
    ],
)
def test_a_step_without_weight_moves_nothing_and_is_no_skip(keys, loss, on_accelerator):
    states = []
    watch = tiny.on("on_step_end", lambda run: states.append({k: v.clone() for k, v in run.model.state_dict().items()}))
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    data = drawbar.Data(drawbar.TensorSource(tiny.tensors()), shuffle=False)
    settings = {"global_batch_size": 3, "device": "cpu"}
    trainer = tiny.trainer(3, settings, model=model, loss=loss, train_data=data, callbacks=[watch], **keys)
    result = (as_on_an_accelerator()(trainer.fit) if on_accelerator else trainer.fit)()
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    assert not torch.equal(states[2]["1.bias"], states[1]["1.bias"])
    assert result.metrics["train/skipped_steps"] == 0
