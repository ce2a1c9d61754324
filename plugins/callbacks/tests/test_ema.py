import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import drawbar
import tiny
from drawbar_callbacks import EMA
from drawbar_callbacks.ema import exponent_of
from harness import drawbar as command
from harness import read_metrics, saved_tensors

FAST = {"use": "adamw", "lr": 0.05}


class Path:
    """The weights before the first step, and after each."""

    def __init__(self):
        self.weights = []

    @drawbar.hookimpl
    def on_train_start(self, run):
        self.on_step_end(run)

    @drawbar.hookimpl
    def on_step_end(self, run):
        self.weights.append({name: p.detach().double().clone() for name, p in run.model.named_parameters()})

    def mixed(self, shares):
        pairs = list(zip(shares, self.weights, strict=True))
        return {name: sum(share * weights[name] for share, weights in pairs) for name in self.weights[0]}


def train(callbacks, steps=8, stop_after=None, save_dir="run", **keys):
    training = {"save_dir": save_dir} | keys.pop("training", {})
    tiny.trainer(steps, training, callbacks=callbacks, optimizer=FAST, **keys).fit(stop_after=stop_after)


def decay_shares(decay, steps):
    return [decay**steps] + [(1 - decay) * decay ** (steps - step) for step in range(1, steps + 1)]


def power_shares(exponent, steps):
    """The integral of the profile t^g over each step."""
    return [0.0] + [(t / steps) ** (exponent + 1) - ((t - 1) / steps) ** (exponent + 1) for t in range(1, steps + 1)]


def test_a_fixed_decay_weighs_the_steps_geometrically():
    train([EMA(decay=0.8), path := Path()])
    torch.testing.assert_close(saved_tensors("run", "weights.ema"), path.mixed(decay_shares(0.8, 8)))
    torch.testing.assert_close(saved_tensors("run"), path.weights[-1], rtol=0, atol=0)


@pytest.mark.parametrize(("width", "exponent"), [(0.05, 16.97), (0.10, 6.94)])
def test_exponents_are_those_of_the_paper(width, exponent):
    assert exponent_of(width) == pytest.approx(exponent, abs=0.005)


@pytest.mark.parametrize("width", [1e-4, 0.02, 0.1, 0.25, 0.2886])
def test_the_profile_has_the_width_that_was_asked_for(width):
    count = 200_000
    shares = torch.tensor(power_shares(exponent_of(width), count), dtype=torch.float64)
    times = torch.arange(count + 1, dtype=torch.float64) / count
    assert (shares @ (times - shares @ times) ** 2).sqrt().item() == pytest.approx(width, rel=1e-3)


def test_the_power_function_average_equals_its_closed_form():
    train({"ema": {}, "wide": {"use": "ema", "name": "wide", "relative_width": 0.25}, "path": (path := Path())}, 30)
    for name, width in {"ema": 0.1, "wide": 0.25}.items():
        expected = path.mixed(power_shares(exponent_of(width), 30))
        torch.testing.assert_close(saved_tensors("run", f"weights.{name}"), expected, rtol=0, atol=1e-12)


def test_a_bfloat16_model_is_averaged_in_float32_also_over_a_resume():
    def loss(model, batch):
        return (model(batch["x"].bfloat16()) - batch["y"]).square().mean()

    train([EMA(decay=0.999), path := Path()], model=tiny.network().bfloat16(), loss=loss, stop_after=4)
    path.weights.pop()
    train([EMA(decay=0.999), path], model=tiny.network().bfloat16(), loss=loss)
    expected = {name: value.float() for name, value in path.mixed(decay_shares(0.999, 8)).items()}
    torch.testing.assert_close(saved_tensors("run", "weights.ema"), expected, rtol=0, atol=1e-6)
    assert (expected["0.weight"] - path.weights[0]["0.weight"]).abs().max() > 1e-4


@pytest.mark.parametrize("options", [{}, {"decay": 0.9}])
def test_a_resume_keeps_every_bit(options):
    train({"ema": options}, save_dir="whole")
    train({"ema": options}, stop_after=3)
    train({"ema": options})
    for section in ("model", "weights.ema"):
        torch.testing.assert_close(saved_tensors("run", section), saved_tensors("whole", section), rtol=0, atol=0)


def test_an_average_added_at_a_resume_counts_its_steps_from_there(caplog):
    train([], stop_after=3)
    train({"ema": {}, "path": (path := Path())}, stop_after=5)
    path.weights.pop()
    assert "starts from the live weights" in caplog.text
    train({"ema": {}, "path": path})
    torch.testing.assert_close(saved_tensors("run", "weights.ema"), path.mixed(power_shares(exponent_of(0.1), 5)))


def test_a_skipped_step_is_a_step_at_which_the_weights_did_not_change():
    def loss(model, batch, context):
        return model(batch["x"]).square().mean() * (torch.nan if context.step == 2 else 1)

    train([EMA(decay=0.5), path := Path()], loss=loss)
    torch.testing.assert_close(path.weights[2], path.weights[3], rtol=0, atol=0)
    torch.testing.assert_close(saved_tensors("run", "weights.ema"), path.mixed(decay_shares(0.5, 8)))


def test_validation_sampling_and_evaluation_see_the_average():
    data, seen = tiny.tensors(seed=1), {}

    def look(run):
        with run.weights("ema") as model:
            seen.update(copy.deepcopy(model.state_dict()))

    def loss_of(weights):
        (model := tiny.network()).load_state_dict(weights)
        result = tiny.masked_loss(model, data)
        return pytest.approx((result.total / result.weight).item())

    source = {"use": lambda: drawbar.TensorSource(data)}
    sets = {"live": source, "smooth": source | {"weights": "ema"}}
    train([EMA(decay=0.8), path := Path(), tiny.on("on_step_end", look)], validation_data=sets)
    average, logged = path.mixed(decay_shares(0.8, 8)), {k: v for row in read_metrics("run") for k, v in row.items()}
    torch.testing.assert_close(seen, average)
    assert logged["eval/smooth/loss"] == loss_of(average)
    assert logged["eval/live/loss"] == loss_of(path.weights[-1]) != logged["eval/smooth/loss"]
    later = tiny.trainer(8, {"save_dir": "run"}, callbacks=[EMA(decay=0.8)], validation_data=sets).evaluate()
    assert later["eval/smooth/loss"] == loss_of(average)


@pytest.mark.slow
def test_export_gives_a_whole_model_with_averaged_statistics_and_frozen_tied_and_compiled_parts():
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2)).double()
        model[2].weight = model[0].weight
        model[3].bias.requires_grad_(False)
        return model

    model = build()
    model[3] = torch.compile(model[3], backend="eager")
    train([EMA(decay=0.8), path := Path()], model=model)
    command("export", "run", "ema.safetensors", "--weights", "ema")
    safetensors.torch.load_model(loaded := build(), "ema.safetensors")
    expected = {name.replace("_orig_mod.", ""): value for name, value in path.mixed(decay_shares(0.8, 8)).items()}
    torch.testing.assert_close(dict(loaded.named_parameters()), expected)
    torch.testing.assert_close(loaded[1].running_var, saved_tensors("run", "weights.ema")["1.running_var"])
    assert loaded[1].num_batches_tracked == 8
    assert "3.bias" not in saved_tensors("run", "weights.ema")


def test_one_trainer_may_stop_before_its_first_step_resume_and_evaluate():
    stops = [True]
    stop = tiny.on("on_train_start", lambda run: stops and stops.pop() and run.request_stop())
    sets = {"dev": {"use": lambda: drawbar.TensorSource(tiny.tensors()), "weights": "ema"}}
    trainer = tiny.trainer(8, {"save_dir": "run"}, callbacks=[EMA(), stop], optimizer=FAST, validation_data=sets)
    assert trainer.fit().step == 0
    trainer.fit(stop_after=3)
    assert trainer.fit().metrics["eval/dev/loss"] == trainer.evaluate()["eval/dev/loss"]
    train([EMA()], save_dir="whole")
    assert torch.equal(*(saved_tensors(name, "weights.ema")["0.weight"] for name in ("run", "whole")))


class OwnNorm(nn.Module):
    """Its mean starts as None and is replaced at each step. Its other buffers are no running statistics."""

    def __init__(self):
        super().__init__()
        self.register_buffer("moving_mean", None)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("log_variance", torch.tensor([-torch.inf, 0.0]))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.moving_mean = x.detach().mean(0)
        return x - self.moving_mean


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("momentum", [0.1, 0.3])
def test_batch_norm_gets_the_average_of_the_batches_own_statistics_also_over_a_resume(momentum, accumulation):
    passes = []

    def record(layer, inputs):
        if layer.training:
            passes.append(torch.stack([inputs[0].detach().mean(0), inputs[0].detach().var(0)]))

    for stop_after in (3, None):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=momentum), nn.Linear(4, 2)).double()
        model[1].register_forward_pre_hook(record)
        train([EMA(decay=0.95)], model=model, stop_after=stop_after, training={"gradient_accumulation": accumulation})
    within = (1 - momentum) ** torch.arange(accumulation, dtype=torch.float64).flip(0)
    steps = torch.einsum("sp...,p->s...", torch.stack(passes).unflatten(0, (8, accumulation)), within / within.sum())
    expected = sum(share * each for share, each in zip(decay_shares(0.95, 8), [steps[0], *steps], strict=True))
    saved = saved_tensors("run", "weights.ema")
    torch.testing.assert_close(torch.stack([saved["1.running_mean"], saved["1.running_var"]]), expected)


@pytest.mark.parametrize("options", [{}, {"decay": 0.98}])
def test_the_averaged_statistics_fit_the_averaged_weights(options):
    x = torch.randn(256, 4, generator=torch.manual_seed(0)) + 20  # far from 0, so that the mean follows the weights
    data = {"x": x, "y": x[:, :1] - x[:, 1:2] + 0.1 * torch.randn(256, 1)}
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    def loss(model, batch):
        return (model(batch["x"]) - batch["y"]).square().mean()

    keys = {"model": model, "loss": loss, "train_data": drawbar.TensorSource(data)}
    train([EMA(**options)], 300, training={"global_batch_size": 64}, **keys)
    drawbar.load_weights(model, "run", weights="ema")
    averaged = loss(model.eval(), data)
    torch.optim.swa_utils.update_bn([x], model)
    assert averaged < 1.3 * loss(model, data)


def test_a_hand_written_norm_is_averaged_from_its_first_value_on_and_other_buffers_stay_live():
    seen = []
    look = tiny.on("on_step_end", lambda run: seen.append(run.model[1].moving_mean))
    for stop_after in (3, None):
        model = nn.Sequential(nn.Linear(4, 4), OwnNorm(), nn.Linear(4, 2)).double()
        train([EMA(decay=0.8), look], model=model, stop_after=stop_after)
    saved = saved_tensors("run", "weights.ema")
    expected = sum(share * each for share, each in zip(decay_shares(0.8, 7), seen, strict=True))
    torch.testing.assert_close(saved["1.moving_mean"], expected)
    assert saved.keys() - dict(model.named_parameters()).keys() == {"1.moving_mean"}


def test_the_average_of_a_statistic_that_grows_starts_over():
    def grow(run):
        run.model.mean = torch.full((1 + (run.step >= 2),), float(run.step))

    (model := tiny.network()).register_buffer("mean", torch.zeros(1))
    train([tiny.on("on_step_start", grow), EMA(decay=0.5)], 4, model=model)
    assert saved_tensors("run", "weights.ema")["mean"].tolist() == [2.5, 2.5]


def test_complex_weights_are_averaged():
    def loss(model, batch):
        return (model(batch["x"].to(torch.complex64)) - 1j).abs().square().mean()

    model = nn.Linear(4, 2, dtype=torch.complex64)
    before = model.weight.detach().clone()
    train([EMA(decay=0.75)], 1, model=model, loss=loss)
    torch.testing.assert_close(saved_tensors("run", "weights.ema")["weight"], 0.75 * before + 0.25 * model.weight)


def test_a_callback_that_is_listed_first_sees_the_average_of_its_own_step():
    seen = {}

    def look(run):
        with run.weights("ema") as model:
            seen.update(copy.deepcopy(model.state_dict()))

    train([path := Path(), tiny.on("on_step_end", look), EMA(decay=0.8)])
    torch.testing.assert_close(seen, path.mixed(decay_shares(0.8, 8)))
    torch.testing.assert_close(seen, saved_tensors("run", "weights.ema"), rtol=0, atol=0)
