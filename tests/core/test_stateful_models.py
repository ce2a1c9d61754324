"""Models with state besides their parameters: buffers, generators, modes and extra state."""

import copy
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import drawbar
import tiny
from drawbar.checkpoint.format import Checkpoint
from drawbar.testing import as_on_an_accelerator
from drawbar.train.objective import ShapeHistory
from harness import read_metrics

VALIDATION = drawbar.TensorSource(tiny.tensors(20, seed=1))


class Base(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 2, dtype=torch.float64)
        self.setup()


class Noisy(Base):
    def setup(self):
        self.of_torch = torch.Generator().manual_seed(1)
        self.others = {"numpy": np.random.default_rng(2), "legacy": np.random.RandomState(3), "own": random.Random(4)}

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.of_torch)
        return super().forward(x + noise + sum(each.random() for each in self.others.values()))


class LateGenerator(Base):
    def setup(self):
        self.generator = None

    def forward(self, x):
        self.generator = self.generator or torch.Generator(x.device).manual_seed(5)
        return super().forward(x + torch.randn(x.shape, generator=self.generator))


class Centring(Base):
    persistent = True

    def setup(self):
        self.register_buffer("centre", None, persistent=self.persistent)

    def forward(self, x):
        self.centre = x.mean(0) if self.centre is None else self.centre.lerp(x.mean(0), 0.3)
        return super().forward(x - self.centre)


class TransientCentring(Centring):
    persistent = False


class Counter(Base):
    def setup(self):
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return super().forward(x * self.calls.add_(1).sqrt())


class Cache(Base):
    """Validation's batches are longer than training's."""

    def setup(self):
        self.length = 1
        self.register_buffer("table", torch.ones(1, 1), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.linspace(0, 1, len(x))[:, None]
        return super().forward(x + self.table[: len(x)])


class History(Base):
    def setup(self):
        pass

    def forward(self, x):
        self.register_buffer("seen", torch.cat([getattr(self, "seen", x[:0]), x[:1]]))
        return super().forward(x - self.seen.mean(0))


class ExtraState(Base):
    def setup(self):
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x / self.calls)

    def get_extra_state(self):
        return torch.ones(self.calls)

    def set_extra_state(self, state):
        self.calls = len(state)


class Merging(Base):
    def setup(self):
        self.delta = nn.Parameter(torch.randn_like(self.weight) * 3)

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.delta.data if mode else self.delta.data
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.delta.T if self.training else 0)


MODELS = [Noisy, LateGenerator, Centring, TransientCentring, Counter, Cache, History, ExtraState, Merging]


def two_passes(step):
    step.backward()
    step.backward()
    step.apply()


def fit(kind, stops=(), training=None, **keys):
    """Each stop is followed by a new model, as in a new process."""
    for stop in (*stops, None):
        trainer = tiny.trainer(6, {"save_dir": "run"} | (training or {}), model=kind(), **keys)
        trainer.fit(stop_after=stop)
    return trainer.model


def plain(model, batches):
    tiny.plain_loop(model, torch.optim.AdamW(model.parameters()), batches)
    return model


@pytest.mark.parametrize("update", [None, two_passes])
@pytest.mark.parametrize("kind", MODELS)
def test_evaluations_resumes_and_second_passes_leave_the_run_of_a_plain_loop(kind, update):
    seen = tiny.Seen()
    keys = {"update": update, "callbacks": [seen]}
    model = fit(kind, (1, 3), {"eval_every_n": 2}, validation_data=VALIDATION, **keys)
    tiny.assert_same_weights(model, plain(kind(), seen.batches), atol=1e-12)
    tiny.assert_same_weights(model, fit(kind, training={"save_dir": "unbroken"}, **keys))


@pytest.mark.parametrize("kind", [Noisy, Centring, History, ExtraState, Merging])
def test_a_separate_evaluation_equals_that_of_training(kind):
    fit(kind, validation_data=VALIDATION)
    separate = tiny.trainer(6, {"save_dir": "run"}, model=kind(), validation_data=VALIDATION).evaluate()
    assert separate["eval/main/loss"] == read_metrics("run")[-1]["eval/main/loss"]


def test_a_cache_that_an_evaluation_grew_goes_back_with_its_length():
    def sample(run):
        with run.evaluating():
            run.model(torch.zeros(30, 4, dtype=torch.float64))

    model = fit(Cache, callbacks=[tiny.on("on_step_end", sample)])
    assert (model.length, len(model.table)) == (12, 12)


@pytest.mark.parametrize("bad_step", [0, 3])
@pytest.mark.parametrize("kind", [Centring, TransientCentring, Counter])
def test_a_skipped_step_leaves_every_kind_of_buffer(kind, bad_step):
    def loss(model, batch, context):
        return tiny.masked_loss(model, batch | ({"x": batch["x"] * math.nan} if context.step == bad_step else {}))

    seen = tiny.Seen()
    model = fit(kind, loss=loss, callbacks=[seen])
    del seen.batches[bad_step]
    tiny.assert_same_weights(model, plain(kind(), seen.batches), atol=1e-12)


def test_a_generator_in_a_loss_function_resumes():
    def trainer(save_dir):
        generator = np.random.default_rng(0)

        def loss(model, batch):
            return (model(batch["x"]) - generator.random()).square().mean()

        return tiny.trainer(6, {"save_dir": save_dir}, loss=loss)

    (unbroken := trainer("unbroken")).fit()
    trainer("run").fit(stop_after=3)
    (resumed := trainer("run")).fit()
    tiny.assert_same_weights(resumed.model, unbroken.model)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 2)).double()


def test_a_part_in_eval_mode_stays_so_and_a_whole_model_trains():
    def with_frozen_norm():
        (model := normed())[1].eval()
        return model

    leave_in_eval_mode = tiny.on("on_step_end", lambda run: run.model.eval())
    keys = {"validation_data": VALIDATION, "callbacks": [leave_in_eval_mode]}
    assert fit(with_frozen_norm, [3], {"eval_every_n": 2}, **keys)[1].num_batches_tracked == 0
    assert fit(lambda: normed().eval(), training={"save_dir": "whole"})[1].num_batches_tracked == 6


@pytest.mark.parametrize(("trainable", "batches"), [(True, 6), (False, 0)])
def test_a_pretrained_backbone_leaves_eval_mode_unless_it_is_frozen(trainable, batches):
    def wrapped():
        backbone = normed()[:2].requires_grad_(trainable).eval()
        backbone.from_pretrained = None
        return nn.Sequential(backbone, nn.Linear(8, 2).double())

    assert fit(wrapped)[0][1].num_batches_tracked == batches


def test_what_hooks_freeze_and_unfreeze_is_resumed():
    class Freezing:
        @drawbar.hookimpl
        def on_train_start(self, run):
            run.model[2].requires_grad_(False)

        @drawbar.hookimpl
        def on_step_end(self, run):
            if run.step == 2:
                run.model[:2].requires_grad_(False).eval()
                run.model[2].requires_grad_(True)

    resumed = fit(normed, (3, 4), callbacks=[Freezing()])
    assert resumed[1].num_batches_tracked == 2
    tiny.assert_same_weights(resumed, fit(normed, training={"save_dir": "unbroken"}, callbacks=[Freezing()]))


def test_complex128_weights_are_saved_and_resumed():
    def build():
        torch.manual_seed(0)
        return nn.Linear(4, 2, dtype=torch.complex128)

    def loss(model, batch):
        return model(batch["x"].to(torch.complex128)).abs().mean()

    tiny.assert_same_weights(fit(build, [3], loss=loss), fit(build, training={"save_dir": "unbroken"}, loss=loss))


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_a_metric_that_views_a_parameter_has_its_value_before_the_update(on_accelerator):
    def loss(model, batch):
        return drawbar.LossResult(total=model(batch["x"]).sum(), weight=1, metrics={"bias": model[2].bias[0]})

    trainer = tiny.trainer(1, {"device": "cpu"}, loss=loss)
    metrics = (as_on_an_accelerator()(trainer.fit) if on_accelerator else trainer.fit)().metrics
    assert metrics["train/bias"] == tiny.network()[2].bias[0].item()


class Tally:
    def __init__(self):
        self.count = 0

    @drawbar.hookimpl
    def on_step_end(self, run):
        self.count = self.count + torch.ones((), device=run.device)

    def state_dict(self):
        return {"count": self.count, "on_host": torch.zeros(1)}

    def load_state_dict(self, state):
        self.count, self.loaded = state["count"], state


class Renamed(Tally):
    pass


@pytest.mark.parametrize("name", ["tally", "other"])
def test_state_is_not_lost_to_a_rename_without_consent(name):
    tiny.trainer(6, {"save_dir": "run"}, callbacks={"tally": Tally()}).fit(stop_after=2)
    trainer = tiny.trainer(6, {"save_dir": "run"}, callbacks={name: (renamed := Renamed())})
    with pytest.raises(drawbar.CheckpointError, match=r"would be lost: callbacks\.tally"):
        trainer.fit()
    trainer.fit(accept_changes=True)
    assert renamed.count == 4


def test_only_state_that_was_on_a_device_goes_back_there(monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu = False

    tally = Tally()
    monkeypatch.setattr(tally, "state_dict", lambda: {"x": [torch.ones(1).as_subclass(OnDevice)], "y": torch.ones(1)})
    tiny.trainer(1, {"save_dir": "run"}, callbacks={"tally": tally}).fit()
    checkpoint = Checkpoint(drawbar.Location("run/checkpoints/step-000000001"))
    state = checkpoint.read("state", device=torch.device("meta"))["components"]["callbacks.tally"]["state"]
    assert (state["x"][0].is_meta, state["y"].is_meta) == (True, False)


class Centered(nn.Linear):
    """Its extra state has a tensor on its own device, and one that must stay on the CPU."""

    def __init__(self):
        super().__init__(4, 2, dtype=torch.float64)
        self.center, self.noise = None, torch.Generator()

    def forward(self, x):
        self.center = x.mean(0) if self.center is None else self.center.lerp(x.mean(0), 0.5)
        return super().forward(x - self.center)

    def get_extra_state(self):
        return {"center": self.center, "noise": self.noise.get_state()}

    def set_extra_state(self, state):
        self.center = state["center"]
        self.noise.set_state(state["noise"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_extra_state_and_a_given_optimizers_state_are_on_the_models_device(device):
    def trained(save_dir, stop=None):
        torch.manual_seed(0)
        optimizer = torch.optim.Adagrad((model := Centered()).parameters())
        tiny.trainer(6, {"save_dir": save_dir, "device": device}, model=model, optimizer=optimizer).fit(stop_after=stop)
        return model

    trained("run", 2)
    assert trained("run").weight.equal(trained("unbroken").weight)


@pytest.mark.gpu
def test_component_state_comes_back_on_the_gpu():
    tiny.trainer(6, {"save_dir": "run", "device": "cuda"}, callbacks={"tally": Tally()}).fit(stop_after=2)
    tiny.trainer(6, {"save_dir": "run", "device": "cuda"}, callbacks={"tally": (tally := Tally())}).fit()
    assert (tally.loaded["count"].is_cuda, tally.loaded["on_host"].is_cuda, tally.count.item()) == (True, False, 6)


@pytest.mark.gpu
@pytest.mark.parametrize("update", [None, two_passes])
def test_cudnn_rnn_dropout_follows_neither_resumes_nor_evaluations_nor_second_passes(update):
    torch.manual_seed(0)
    initial = nn.LSTM(4, 2, num_layers=2, dropout=0.5, batch_first=True)

    def loss(model, batch):
        return (model(batch["x"].float()[:, None])[0][:, 0] - batch["y"]).square().mean()

    def build():
        return copy.deepcopy(initial)

    unbroken = fit(build, training={"save_dir": "unbroken", "device": "cuda"}, loss=loss)
    keys = {"loss": loss, "update": update, "validation_data": VALIDATION}
    tiny.assert_same_weights(fit(build, [3], {"device": "cuda", "eval_every_n": 2}, **keys), unbroken)


def test_shapes_vary_also_inside_a_batch_of_the_users_own_class():
    history, batches = ShapeHistory(), [types.SimpleNamespace(nodes=torch.ones(count)) for count in (3, 3, 4)]
    assert [history.has_varied("loss", batch) for batch in batches] == [False, False, True]


def test_a_resumed_run_goes_on_with_the_dynamic_graph(monkeypatch):
    graphs = []

    def compile_(function, dynamic=False):
        def compiled(*args, **kwargs):
            if torch.is_grad_enabled():  # a probe has no gradients, and torch runs it eagerly
                graphs.append(dynamic)
            return function(*args, **kwargs)

        return compiled

    monkeypatch.setattr(torch, "compile", compile_)
    rows = [{"x": torch.ones(1 + (index == 1), 4, dtype=torch.float64)} for index in range(6)]
    keys = {"train_data": drawbar.Data(rows, shuffle=False), "loss": lambda model, batch: model(batch["x"]).mean()}
    fit(tiny.network, [3], {"compile": True, "global_batch_size": 1}, **keys)
    assert graphs == [False, True, True, True, True, True]
