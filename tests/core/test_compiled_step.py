"""`compile: step`, against the eager step and a plain loop. Most tests run the traced graph without generating code."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import drawbar
import tiny
from harness import assert_same_run, read_metrics, saved_tensors


@pytest.fixture
def graphs(monkeypatch):
    traced, compile = [], torch.compile

    def as_traced(graph, _, **options):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(compile, backend=as_traced))
    return traced


def trainer(save_dir, compile="step", steps=8, training=None, **keys):
    settings = {"save_dir": save_dir, "compile": compile, "train_log_every_n": 1}
    return tiny.trainer(steps, settings | (training or {}), **keys)


def assert_same_as_eager(keys_of, **training):
    compiled, eager = (
        trainer(name, how, training=training, **keys_of()) for name, how in [("a", "step"), ("b", False)]
    )
    compiled.fit()
    eager.fit()
    tiny.assert_same_weights(compiled.model, eager.model, atol=1e-12)
    assert read_metrics("a") == [pytest.approx(row, abs=1e-12, nan_ok=True) for row in read_metrics("b")]
    return compiled


def test_a_schedule_and_clipping_follow_a_plain_loop_in_one_graph(graphs):
    seen, reference = tiny.Seen(), tiny.network()
    keys = {"schedule": lambda step: 1 / (1 + step), "optimizer": {"lr": 0.1}, "callbacks": [seen]}
    (ours := trainer("run", training={"max_grad_norm": 0.5}, **keys)).fit()
    optimizer = torch.optim.AdamW(reference.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, keys["schedule"])
    tiny.plain_loop(reference, optimizer, seen.batches, max_norm=0.5, scheduler=scheduler)
    tiny.assert_same_weights(ours.model, reference, atol=1e-12)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": {"use": "adam", "weight_decay": 0.1, "amsgrad": True}},
        {"optimizer": {"use": "sgd", "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}},
        {"optimizer": {"lr": 0.01, "groups": {"head": {"match": "2.*", "lr": 0.1, "weight_decay": 0.5}}}},
        {"schedule": {"use": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.1}},
        {"optimizer": {"use": "torch.optim:RMSprop", "lr": 0.01}},
    ],
    ids=["adam", "sgd", "groups", "one cycle", "stepped after the graph"],
)
def test_optimizers_and_groups_step_as_they_do_eagerly(graphs, keys):
    assert_same_as_eager(lambda: copy.deepcopy(keys))
    assert len(graphs) == 1


class WithStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.unused = tiny.network(), nn.BatchNorm1d(2).double(), nn.Linear(2, 2).double()
        self.body[2].bias = None  # its gradient would be all rounding

    def forward(self, x):
        return self.norm(self.body(x))


def test_skipped_and_weightless_steps_and_unused_layers_stay_as_they_were(graphs):
    def keys():
        data = tiny.tensors()
        data["x"][13] = math.nan
        data["mask"][24:36] = False
        return {"model": WithStatistics(), "train_data": drawbar.Data(drawbar.TensorSource(data), shuffle=False)}

    compiled = assert_same_as_eager(keys)
    assert read_metrics("a")[-1]["train/skipped_steps"] == 2
    assert compiled.model.norm.num_batches_tracked == 4
    tiny.assert_same_weights(compiled.model.unused, WithStatistics().unused)


def test_a_short_batch_compiles_nothing(graphs):
    def keys():
        sampler = torch.utils.data.BatchSampler(range(27), 12, drop_last=False)
        return {"train_data": drawbar.Data(drawbar.TensorSource(tiny.tensors()), sampler=sampler)}

    assert_same_as_eager(keys)
    assert len(graphs) == 1


class Distilling:
    def term_weights(self, batch):
        return {"labels": batch["mask"].sum(), "teacher": len(batch["x"])}

    def __call__(self, model, batch, context):
        labels, gap = (
            tiny.masked_loss(model, batch),
            (model(batch["x"]) - context.frozen["teacher"](batch["x"])).square(),
        )
        terms = {"labels": (labels.total, labels.weight), "teacher": (gap.sum() * (context.step + 1), len(gap))}
        return drawbar.LossResult.from_terms(terms, metrics={"largest": (gap.detach().max(), 1)})


def test_terms_metrics_and_a_frozen_module_are_in_the_graph(graphs):
    assert_same_as_eager(
        lambda: {"loss": Distilling(), "frozen": {"teacher": nn.Sequential(tiny.network(1), nn.ELU())}}
    )
    assert 1 <= len(graphs) <= 3
    assert all("elu" in graph.code for graph in graphs)


def test_a_layer_that_a_hook_freezes_stops_moving(graphs):
    def freeze(run):
        run.model[0].requires_grad_(run.step not in (2, 3))

    assert_same_as_eager(lambda: {"callbacks": [tiny.on("on_step_start", freeze)]})


def test_shared_modules_and_tied_weights_stay_the_models_own(graphs):
    def keys():
        (model := tiny.network()).insert(1, shared := nn.Linear(8, 8).double()).insert(3, shared).insert(
            4, nn.Linear(8, 8).double()
        )
        model[4].weight = shared.weight
        return {"model": model}

    assert all(type(each) is nn.Parameter for each in assert_same_as_eager(keys).model.parameters())
    assert len(graphs) == 1


def test_hooks_that_come_later_take_effect(graphs):
    def add(run):
        if run.step == 2:
            run.model[0].register_forward_hook(lambda _, __, output: output / 2)
        if run.step == 4:
            run.optimizer.register_step_post_hook(lambda *_: run.model[0].bias.data.zero_() is None or None)

    assert_same_as_eager(lambda: {"callbacks": [tiny.on("on_step_start", add)]})


def test_it_may_be_switched_on_and_off_at_a_stop(graphs):
    (eager := trainer("eager", False)).fit()
    for how, stop in [("step", 2), (False, 4), ("step", None)]:
        (switched := trainer("switched", how)).fit(stop_after=stop)
    tiny.assert_same_weights(switched.model, eager.model, atol=1e-12)
    torch.testing.assert_close(*(saved_tensors(name, "optimizer") for name in ("switched", "eager")))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generated_code_learns_and_resumes_with_the_same_bits(device):
    def noisy(name):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)).double()
        return trainer(
            name, steps=40, training={"train_log_every_n": 20, "device": device}, model=model, optimizer={"lr": 0.03}
        )

    noisy("whole").fit()
    for stop in (3, None):
        noisy("stopped").fit(stop_after=stop)
    assert_same_run("stopped", "whole")
    first, second = (row["train/loss"] for row in read_metrics("whole"))
    assert second < 0.9 * first


def two_passes(step):
    step.backward()
    step.apply()


def with_gradient_hook():
    (model := tiny.network())[0].weight.register_hook(torch.zeros_like)
    return model


def with_penalty():
    kept = []

    def loss(model, batch):
        kept[:] = kept or [model[0].weight]
        return model(batch["x"]).square().mean() + kept[0].abs().sum()

    return loss


def branching(model, batch):
    return model(batch["x"]).sum() if batch["x"].sum() > 0 else model(batch["x"]).mean()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"update": two_passes}, "other than `standard`"),
        ({"callbacks": {"look": tiny.on("on_batch_end", lambda: None)}}, "callbacks.look, whose hook on_batch_end"),
        ({"training": {"gradient_accumulation": 2}}, "with gradient_accumulation"),
        ({"model": {"use": with_gradient_hook}}, "a gradient hook"),
        ({"loss": with_penalty()}, "keeps a parameter in a list"),
        (
            {"loss": lambda model, batch: checkpoint(model, batch["x"], use_reentrant=False).mean()},
            "cannot be one graph",
        ),
        ({"loss": branching}, "cannot be one graph: .*branching.*test_compiled_step.py"),
    ],
)
def test_what_one_graph_cannot_do_is_refused_by_name(graphs, keys, cause):
    with pytest.raises(drawbar.ConfigError, match=rf"training\.compile: .*{cause}"):
        trainer("run", **keys).fit()


def test_an_error_of_the_loss_is_its_own(graphs):
    with pytest.raises(KeyError, match="inputs"):
        trainer("run", loss=lambda model, batch: model(batch["inputs"]).mean()).fit()
