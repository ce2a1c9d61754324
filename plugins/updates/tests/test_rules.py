import math

import pytest
import torch
from torch import nn

import drawbar
import update_cases as cases
from drawbar.testing import as_on_an_accelerator, tiny_run
from update_cases import CASES

EACH = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_equals_plain_loop(run, case):
    torch.testing.assert_close(run.weights, case.expected(), rtol=0, atol=1e-10)


@EACH
@pytest.mark.parametrize("accumulation", [1, 3])
def test_it_equals_a_plain_loop(case, accumulation):
    assert_equals_plain_loop(tiny_run(**case.config(training={"gradient_accumulation": accumulation})), case)


@EACH
def test_it_equals_a_plain_loop_when_a_steps_numbers_are_tensors(case):
    with as_on_an_accelerator():
        assert_equals_plain_loop(tiny_run(**case.config()), case)


@pytest.mark.gpu
@EACH
def test_it_equals_a_plain_loop_on_cuda(case):
    assert_equals_plain_loop(tiny_run(**case.config(training={"device": "cuda"})), case)


@EACH
def test_it_resumes_to_the_same_bits(case):
    tiny_run(**case.config(training={"save_dir": "run"}), stop_after=3)
    resumed, whole = tiny_run(**case.config(training={"save_dir": "run"})), tiny_run(**case.config())
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@EACH
def test_a_step_with_a_nan_is_skipped_whole(case):
    rows = cases.data()
    rows["x"][cases.BATCH * (cases.STEPS - 1)] = math.nan
    config = case.config(train_data=drawbar.Data(drawbar.TensorSource(rows), shuffle=False))
    skipped, before = tiny_run(**config), tiny_run(**case.config(), stop_after=cases.STEPS - 1)
    assert skipped.metrics["train/skipped_steps"] == 1
    torch.testing.assert_close(skipped.weights, before.weights, rtol=0, atol=0)


def test_lbfgs_is_undone_when_a_later_evaluation_is_not_finite():
    def fit(save_dir, steps, bad_call):
        calls = iter(range(100))

        def loss(model, batch, context):
            mean = cases.regression(model, batch)
            return mean * math.nan if context.step == 1 and next(calls) == bad_call else mean

        training = {"save_dir": save_dir, "num_train_steps": steps, "gradient_accumulation": 1}
        return tiny_run(**CASES["closure"].config(loss=loss, training=training))

    at_once, later = fit("at_once", 4, bad_call=0), fit("later", 4, bad_call=2)
    assert later.metrics["train/skipped_steps"] == 1
    torch.testing.assert_close(later.weights, at_once.weights, rtol=0, atol=0)


def test_grad_cache_replays_dropout_and_counts_batch_norm_once():
    def build():
        model = cases.Pair()
        model.first = nn.Sequential(model.first, nn.BatchNorm1d(3), nn.Dropout(0.5))
        return model.double()

    class KeepSeed:
        @drawbar.hookimpl
        def on_step_start(self):
            torch.manual_seed(5)

    training = {"num_train_steps": 1, "global_batch_size": 12, "max_grad_norm": None}
    keys = {"model": build(), "optimizer": {"use": "sgd", "lr": 1.0}, "callbacks": [KeepSeed()]}
    run = tiny_run(**CASES["grad_cache"].config(training=training, **keys))

    model, rows = build(), cases.data()
    torch.manual_seed(5)
    queries, keys = torch.cat([model.first(part) for part in rows["x"][:12].split(4)]), model.second(rows["y"][:12])
    logits = queries @ keys.T * model.scale
    sum(nn.functional.cross_entropy(each, torch.arange(12)) for each in (logits, logits.T)).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    torch.testing.assert_close(run.weights, dict(model.state_dict()), rtol=0, atol=1e-10)


def test_grad_cache_holds_the_activations_of_one_micro_batch():
    def peak(accumulation):
        live = largest = 0

        class Saved:
            def __init__(self, tensor):
                nonlocal live, largest
                self.tensor = tensor.detach()
                live += tensor.numel()
                largest = max(largest, live)

            def __del__(self):
                nonlocal live
                live -= self.tensor.numel()

        model = cases.Pair()
        model.first = nn.Sequential(nn.Linear(3, 500), *(nn.Tanh() for _ in range(20)), nn.Linear(500, 3))
        training = {"num_train_steps": 1, "global_batch_size": 40, "gradient_accumulation": accumulation}
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            tiny_run(**CASES["grad_cache"].config(model=model.double(), training=training))
        return largest

    assert peak(8) < peak(1) / 6


def test_grad_cache_validates_on_the_whole_batch():
    rows = cases.data()
    config = CASES["grad_cache"].config(validation_data=drawbar.TensorSource(rows), training={"global_batch_size": 44})
    run = tiny_run(**config)
    assert run.metrics["eval/main/loss"] == pytest.approx(cases.info_nce(config["model"], rows).item(), abs=1e-10)


def chained(model, batch, context):
    first = context.all_gather(model.first(batch["x"]))
    return context.all_gather(model.second(batch["y"]) + first.mean(0)).square().mean() * model.scale


@pytest.mark.parametrize(
    ("loss", "message"),
    [(cases.regression, "never calls context.all_gather"), (chained, "computed from gathered rows")],
)
def test_grad_cache_refuses_a_loss_that_it_cannot_join(loss, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        tiny_run(**CASES["grad_cache"].config(loss=loss))


def test_players_default_to_the_named_losses_and_are_logged_by_name():
    run = tiny_run(**CASES["alternating"].config(update="alternating", training={"num_train_steps": 1}))
    model, batch = cases.Pair(1).double(), {name: rows[: cases.BATCH] for name, rows in cases.data().items()}
    assert run.metrics["train/critic/loss"] == pytest.approx(cases.critic(model, batch).item())
    assert run.metrics["train/loss"] == run.metrics["train/critic/loss"] != run.metrics["train/generator/loss"]


@pytest.mark.parametrize(
    ("players", "message"),
    [
        ({"critic": {}, "generator": {"loss": "genrator", "every_n": 99}}, "generator.loss: .*mean 'generator'"),
        ({"critic": {}, "generator": {"groups": "genrator", "every_n": 99}}, "group 'genrator'.*mean 'generator'"),
        ({"critic": {}}, "none runs losses.generator"),
        ({"critic": {}, "generator": {"groups": "critic"}}, "none trains scale"),
        ({"critic": {"every_n": 0}}, "update.players.critic.every_n"),
    ],
)
def test_a_mistake_in_the_players_is_found_at_the_first_step(players, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        tiny_run(**CASES["alternating"].config(update={"use": "alternating", "players": players}))
