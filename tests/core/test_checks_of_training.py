"""The checks of what takes part in a step. Each passes a valid plugin, and names the rule that a faulty one breaks."""

import contextlib
import functools
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import drawbar
from contracts import breaks, breaks_only_on_ranks, faulty
from drawbar import hookimpl, testing


class Counting:
    """A valid callback, with state of all ranks, of one rank and of the clock."""

    def __init__(self):
        self.steps, self.samples, self.began = 0, 0, time.monotonic()

    @hookimpl
    def on_step_end(self, run):
        self.steps += 1
        self.samples += run.sample_count
        with run.evaluating():
            run.record("probe", run.model(torch.randn(3, 4)).mean())

    @hookimpl
    def on_before_metrics(self, run):
        run.record("samples", sum(run.gather(self.samples)))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def rank_state_dict(self):
        return {"samples": self.samples}

    def load_rank_state_dicts(self, states):
        self.samples = sum(state["samples"] for state in states)


def hooked(hook, function):
    return faulty(Counting, **{hook: hookimpl(function)})


def on_batch_end(self, run):
    """Both ranks happen to get here equally often."""
    run.gather(1)


@pytest.mark.slow
def test_a_valid_callback_passes():
    testing.check_callback({"use": Counting})


@pytest.mark.parametrize("hook", ["on_train_start", "on_eval"])
def test_a_callback_may_draw_in_a_hook_that_training_is_shielded_from(hook):
    testing.check_callback(hooked(hook, lambda self: torch.rand(1)), ranks=1)


def test_a_live_callback_is_copied_for_each_run():
    testing.check_callback(callback := Counting(), ranks=1)
    assert callback.steps == 0
    callback.lock = threading.Lock()
    with breaks("can be copied.*lock.*use"):
        testing.check_callback(callback, ranks=1)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (
            faulty(Counting, load_state_dict=lambda self, state: None),
            "State survives.*step 4.*'callbacks.checked.steps'",
        ),
        (faulty(Counting, load_rank_state_dicts=lambda *_: None), "State survives.*checked.samples"),
        (hooked("on_train_start", lambda self: setattr(self, "steps", 0)), "State survives.*on_train_start"),
        (hooked("on_step_start", lambda self: torch.rand(1)), "generators are left alone.*'torch'.*run.evaluating"),
        (hooked("on_batch_end", lambda self: np.random.rand()), "generators are left alone.*'numpy'"),
        (hooked("on_step_start", lambda self: random.seed(0)), "generators are left alone.*'random'"),
        (hooked("on_step_start", lambda self, run: run.model.eval()), "leaves the model.*training mode"),
        (hooked("on_step_start", lambda self, run: run.model[0].bias.data.mul_(0.99)), "leaves the model.*0.bias"),
        (hooked("on_step_start", lambda self, run: run.record("x", random.Random().random())), "same config.*'x'"),
        (hooked("on_checkpoint", lambda self: 1 / 0), "runs without an error.*ZeroDivisionError"),
        (faulty(Counting, on_step_end=lambda self, run: None), "runs without an error.*hookimpl"),
    ],
)
def test_a_faulty_callback(fault, told):
    with breaks(told):
        testing.check_callback(fault, ranks=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (hooked("on_eval", lambda self, run: run.rank or run.gather(1)), "do not hang.*rank 0, a plugin.*<lambda>"),
        (hooked("on_batch_end", on_batch_end), "Nothing gathers in on_batch_end"),
        (faulty(Counting, state_dict=lambda self: {"steps": self.steps, "n": self.samples}), "same on all ranks"),
    ],
)
def test_a_callback_that_is_faulty_only_on_two_ranks(fault, told):
    breaks_only_on_ranks(testing.check_callback, fault, told)


def test_a_callback_may_say_that_it_changes_training_but_must_still_resume():
    decay = hooked("on_step_start", lambda self, run: run.model[0].bias.data.mul_(torch.rand(())))
    testing.check_callback(decay, changes_training=True, ranks=1)
    with breaks("State survives"):
        testing.check_callback(faulty(decay["use"], load_state_dict=lambda *_: None), changes_training=True, ranks=1)


def test_what_follows_the_clock_can_be_ignored():
    timer = hooked("on_step_start", lambda self, run: run.record("time/now", time.time()))
    with breaks("same config.*time/now.*ignore="):
        testing.check_callback(timer, ranks=1)
    testing.check_callback(timer, ignore=["time/*"], ranks=1)


def errors_of(model, batch):
    return (model(batch["inputs"]) - batch["targets"]).square() * batch["mask"]


def summed(model, batch):
    total = errors_of(model, batch).sum()
    return drawbar.LossResult(total=total, weight=batch["mask"].sum(), metrics={"twice": 2 * total})


def noisy(model, batch):
    return summed(model, batch | {"inputs": batch["inputs"] + torch.randn_like(batch["inputs"]) / 10})


class Centred:
    couples_samples = True

    def rows(self, outputs, context):
        return context.all_gather(outputs)

    def __call__(self, model, batch, context):
        outputs = model(batch["inputs"])
        errors = outputs + self.rows(outputs, context).mean(0) - batch["targets"]
        return drawbar.LossResult(total=errors.square().sum(), weight=len(errors))


class Annealed:
    calls = 0

    def __call__(self, model, batch, context):
        self.calls += context.training
        return errors_of(model, batch).mean() / (1 + self.calls)


def mean_as_total(model, batch):
    return drawbar.LossResult(total=errors_of(model, batch).mean(), weight=len(batch["inputs"]))


def mean_as_metric(model, batch):
    errors = errors_of(model, batch)
    return drawbar.LossResult(total=errors.sum(), weight=len(errors), metrics={"error": errors.mean()})


def noisy_mean(model, batch):
    return mean_as_total(model, batch | {"inputs": batch["inputs"] + torch.randn_like(batch["inputs"])})


def divides_by_count(model, batch):
    count = batch["mask"].sum()
    return drawbar.LossResult(total=errors_of(model, batch).sum() / count * count, weight=count)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [summed, noisy, {"use": Centred}])
def test_a_valid_loss_passes(loss):
    testing.check_loss(loss)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (mean_as_total, "add up over a split batch.*The loss does not.*whole.*LossResult"),
        (mean_as_metric, "add up over a split batch.*metric 'error'"),
        (noisy_mean, "add up over a split batch.*sample by sample"),
        (faulty(Centred, couples_samples=False), "add up over a split batch.*couples_samples"),
        (divides_by_count, "fully masked.*weight 0.*not finite"),
        (lambda model, batch: errors_of(model, batch).sqrt().mean(), "finite.*the gradient of"),
        ({"use": Annealed}, "State survives.*loss.calls"),
    ],
)
def test_a_faulty_loss(fault, told):
    with breaks(told):
        testing.check_loss(fault, ranks=1)


@pytest.mark.slow
def test_a_loss_that_couples_only_its_own_ranks_samples():
    fault = faulty(Centred, rows=lambda self, outputs, context: outputs)
    breaks_only_on_ranks(testing.check_loss, fault, "result of one process.*all_gather")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = self.hold([nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2)])
        self.head = nn.Linear(6, 3)

    def hold(self, layers):
        return nn.ModuleList(layers)

    def mix(self, values):
        return values

    def forward(self, values):
        for layer in self.layers:
            values = layer(values)
        return {"logits": self.head(self.mix(values))}


def warming_up(self, values):
    self.calls = getattr(self, "calls", 0) + self.training
    return values * min(self.calls / 20, 1)


@pytest.mark.slow
def test_a_valid_model_passes():
    testing.check_model({"use": Network})


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (faulty(Network, hold=lambda self, layers: layers), "Every layer is registered.*layers.0.*ModuleList"),
        (faulty(Network, mix=lambda self, values: values.softmax(0)), "does not depend on the others in its batch"),
        (faulty(Network, mix=warming_up), "State survives.*model.calls"),
        (faulty(Network, mix=lambda self, values: values + random.Random().random() * self.training), "same config"),
    ],
)
def test_a_faulty_model(fault, told):
    with breaks(told):
        testing.check_model(fault, ranks=1)


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def rate(self, group):
        return group["lr"]

    def memory(self, parameter):
        return self.state[parameter]

    def reached(self, group):
        return [parameter for parameter in group["params"] if parameter.grad is not None]

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in self.reached(group):
                speed = self.memory(parameter).setdefault("speed", torch.zeros_like(parameter))
                parameter -= self.rate(group) * speed.mul_(0.5).add_(parameter.grad)


@pytest.mark.slow
def test_a_valid_optimizer_passes():
    testing.check_optimizer({"use": Momentum})


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (faulty(Momentum, rate=lambda self, group: 0.0), "moves the weights"),
        (faulty(Momentum, rate=lambda self, group: self.defaults["lr"]), "follows the schedule"),
        (faulty(Momentum, memory=lambda self, p: vars(self).setdefault(str(id(p)), {})), "State survives.*self.state"),
        (faulty(Momentum, reached=lambda self, group: group["params"]), "runs without an error.*NoneType"),
    ],
)
def test_a_faulty_optimizer(fault, told):
    with breaks(told):
        testing.check_optimizer(fault, ranks=1)


@pytest.mark.slow
def test_an_optimizer_whose_noise_differs_between_ranks():
    fault = faulty(Momentum, rate=lambda self, group: group["lr"] * random.random())
    breaks_only_on_ranks(testing.check_optimizer, fault, "same on all ranks.*generator of your own")


class Decaying:
    factor = 1.0

    def __call__(self, step):
        self.factor *= 0.999
        return self.factor


@pytest.mark.slow
def test_a_valid_schedule_passes():
    testing.check_schedule(lambda step: 0.999**step)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ({"use": Decaying}, "function of the step.*keep no state"),
        (lambda step: random.random(), "function of the step.*global generator of random"),
        (lambda step: 1 - step / 9000, "finite number, 0 or more.*9001"),
        (lambda step: 1 / step, "runs without an error.*ZeroDivisionError"),
    ],
)
def test_a_faulty_schedule(fault, told):
    with breaks(told):
        testing.check_schedule(fault, ranks=1)


class Scaled:
    """Bfloat16 with a loss scale that an overflow halves."""

    def __init__(self):
        self.factor = torch.tensor(1024.0)

    def active(self, device):
        return contextlib.nullcontext(self)

    def autocast(self, device):
        return torch.autocast(device.type, torch.bfloat16)

    def scale(self):
        return self.factor

    def update(self, overflowed, weight):
        self.factor = torch.where(torch.as_tensor(overflowed), self.factor / 2, self.factor)
        return overflowed

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor = state["factor"]


def leaving_a_switch_on(self, device):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return contextlib.nullcontext(self)


def dividing_again(self, run):
    for parameter in run.model.parameters():
        parameter.grad /= self.factor


@pytest.mark.slow
def test_a_valid_precision_passes():
    testing.check_precision({"use": Scaled})


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (faulty(Scaled, load_state_dict=lambda self, state: None), "State survives.*precision.factor"),
        (faulty(Scaled, active=leaving_a_switch_on), "global switches back.*cuda.matmul"),
        (faulty(Scaled, on_before_optimizer_step=hookimpl(dividing_again)), "only by rounding"),
    ],
)
def test_a_faulty_precision(fault, told, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    with breaks(told):
        testing.check_precision(fault, ranks=1)


class MeanLogit:
    def __init__(self):
        self.total = self.count = 0.0

    def reset(self):
        self.total = self.count = 0.0

    def update(self, batch, result):
        self.total += result.outputs["logits"].sum().item()
        self.count += len(batch["targets"])

    def compute(self, gather):
        totals, counts = zip(*gather([self.total, self.count]), strict=True)
        return sum(totals) / sum(counts)


def averaging_batches(self, batch, result):
    self.total, self.count = self.total + result.outputs["logits"].mean().item(), self.count + 1


@pytest.mark.slow
def test_a_valid_metric_passes():
    testing.check_metric({"use": MeanLogit})


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (faulty(MeanLogit, reset=lambda self: None), "starts anew.*reset"),
        (faulty(MeanLogit, update=averaging_batches), "batch size.*divide only in compute"),
        (faulty(MeanLogit, compute=lambda self, gather: float("nan")), "gives a value"),
    ],
)
def test_a_faulty_metric(fault, told):
    with breaks(told):
        testing.check_metric(fault, ranks=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute", "told"),
    [
        (lambda self, gather: self.total / max(self.count, 1), "number of ranks.*gather"),
        (lambda self, gather: self.count and MeanLogit.compute(self, gather), "Ranks do not hang"),
    ],
)
def test_a_metric_that_is_faulty_only_on_two_ranks(compute, told):
    breaks_only_on_ranks(testing.check_metric, faulty(MeanLogit, compute=compute), told)
