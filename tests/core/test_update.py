import copy
import math
import time

import pytest
import torch
from torch import nn

import drawbar
import tiny
from drawbar.testing import as_on_an_accelerator
from harness import read_metrics, saved_tensors


@pytest.mark.parametrize("accumulation", [1, 3, 4])
@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_and_logged_loss_equal_a_plain_loop(accumulation, shuffle):
    seen = tiny.Seen()
    training = {"gradient_accumulation": accumulation, "max_grad_norm": 0.7, "train_log_every_n": 5, "save_dir": "run"}
    data = drawbar.Data(drawbar.TensorSource(tiny.tensors()), shuffle=shuffle)
    trainer = tiny.trainer(10, training, train_data=data, optimizer={"lr": 0.01}, callbacks=[seen])
    trainer.fit()

    reference = tiny.network()
    sums = tiny.plain_loop(reference, torch.optim.AdamW(reference.parameters(), 0.01), seen.batches, max_norm=0.7)
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)
    for row, window in zip(read_metrics("run"), [sums[:5], sums[5:]], strict=True):
        assert row["train/loss"] == pytest.approx(sum(t for t, _ in window) / sum(w for _, w in window), abs=1e-12)


def test_the_unshuffled_case_has_a_fully_masked_micro_batch():
    weights = []
    data = drawbar.Data(drawbar.TensorSource(tiny.tensors()), shuffle=False)
    watch = tiny.on("on_batch_end", lambda result: weights.append(int(result.weight)))
    tiny.trainer(1, {"gradient_accumulation": 4}, train_data=data, callbacks=[watch]).fit()
    assert weights[1] == 0
    assert len(set(weights)) > 2


@pytest.mark.parametrize("plain_zero", [False, True])
def test_a_fully_masked_step_makes_no_update(plain_zero):
    def loss(model, batch):
        if plain_zero and not batch["mask"].any():
            return drawbar.LossResult(total=torch.tensor(0.0), weight=0)
        return tiny.masked_loss(model, batch)

    data = drawbar.Data(drawbar.TensorSource(tiny.tensors()), shuffle=False)
    trainer = tiny.trainer(4, {"global_batch_size": 3}, train_data=data, loss=loss)
    assert trainer.fit().metrics["train/skipped_steps"] == 0
    reference = tiny.network()
    tiny.plain_loop(reference, torch.optim.AdamW(reference.parameters()), torch.arange(12).view(4, 3))
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)


def test_a_bare_scalar_and_from_mean_are_means_over_the_samples():
    def mean(model, batch):
        return (model(batch["x"]) - batch["y"]).square().mean()

    def from_mean(model, batch):
        return drawbar.LossResult.from_mean(mean(model, batch), weight=len(batch["x"]))

    seen, data, reference = tiny.Seen(), tiny.tensors(), tiny.network()
    trainers = [
        tiny.trainer(5, {"gradient_accumulation": 5}, loss=loss, callbacks=[seen]) for loss in (mean, from_mean)
    ]
    for trainer in trainers:
        trainer.fit()
    data["mask"][:] = True
    tiny.plain_loop(reference, torch.optim.AdamW(reference.parameters()), seen.batches[:5], data)
    for trainer in trainers:
        tiny.assert_same_weights(trainer.model, reference, atol=1e-12)


class TwoTerms:
    def term_weights(self, batch):
        return {"first": batch["mask"][:, 0].sum(), "second": batch["mask"][:, 1].sum()}

    def __call__(self, model, batch):
        sums = ((model(batch["x"]) - batch["y"]).square() * batch["mask"]).sum(0)
        weights = self.term_weights(batch)
        return drawbar.LossResult.from_terms({name: (sums[i], weights[name]) for i, name in enumerate(weights)})


@pytest.mark.parametrize("accumulation", [1, 4])
def test_terms_keep_their_own_denominators(accumulation):
    seen, data, reference = tiny.Seen(), tiny.tensors(), tiny.network()
    trainer = tiny.trainer(5, {"gradient_accumulation": accumulation}, loss=TwoTerms(), callbacks=[seen])
    metrics = trainer.fit().metrics
    optimizer = torch.optim.AdamW(reference.parameters())
    for rows in seen.batches:
        optimizer.zero_grad()
        squares = (reference(data["x"][rows]) - data["y"][rows]).square() * data["mask"][rows]
        (squares.sum(0) / data["mask"][rows].sum(0).clamp(min=1)).sum().backward()
        optimizer.step()
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)
    assert metrics["train/loss"] == pytest.approx(metrics["train/loss/first"] + metrics["train/loss/second"])


def test_metrics_are_sums_over_the_weight_or_pairs():
    def loss(model, batch):
        result = tiny.masked_loss(model, batch)
        metrics = {"two": 2 * result.weight, "row": (batch["row"].sum(), len(batch["row"]))}
        return drawbar.LossResult(total=result.total, weight=result.weight, metrics=metrics)

    metrics = tiny.trainer(4, {"gradient_accumulation": 5}, loss=loss).fit().metrics
    assert (metrics["train/two"], metrics["train/row"]) == (2, 23.5)
    assert {"train/lr", "train/grad_norm", "train/steps_per_second", "train/samples_per_second"} < metrics.keys()


def test_the_gradient_hook_sees_normalised_unclipped_gradients():
    seen, gradients = tiny.Seen(), []
    watch = tiny.on(
        "on_before_optimizer_step", lambda run: gradients.extend(p.grad.clone() for p in run.model.parameters())
    )
    result = tiny.trainer(1, {"gradient_accumulation": 3, "max_grad_norm": 1e-3}, callbacks=[seen, watch]).fit()
    reference = tiny.network()
    tiny.plain_loop(reference, torch.optim.SGD(reference.parameters(), 0), seen.batches)
    torch.testing.assert_close(gradients, [p.grad for p in reference.parameters()], rtol=0, atol=1e-14)
    assert result.metrics["train/grad_norm"] == pytest.approx(nn.utils.get_total_norm(gradients).item())


def normed_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 2)).double()


def poisoned(steps, how="input"):
    def loss(model, batch, context):
        if context.step + 1 not in steps:
            return tiny.masked_loss(model, batch)
        result = tiny.masked_loss(model, batch | ({"x": batch["x"] * math.nan} if how == "input" else {}))
        if how == "buffer":
            model[1].running_var = model[1].running_var * math.inf
        extra = {"loss": math.inf, "gradient": (model[0].weight.sum() * 0).sqrt()}.get(how, 0)
        return drawbar.LossResult(total=result.total + extra, weight=result.weight)

    return loss


@pytest.mark.parametrize("how", ["input", "loss", "gradient", "buffer"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_skipped_step_leaves_weights_buffers_and_optimizer_alone_but_is_a_step(how, optimizer, caplog):
    seen, options = tiny.Seen(), {"momentum": 0.9} if optimizer == "sgd" else {}
    trainer = tiny.trainer(
        5, model=normed_network(), loss=poisoned({1, 3}, how), optimizer={"use": optimizer, **options}, callbacks=[seen]
    )
    result = trainer.fit()
    reference = normed_network()
    plain = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](reference.parameters(), **options)
    sums = tiny.plain_loop(reference, plain, [seen.batches[index] for index in (1, 3, 4)])
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)
    assert (result.step, result.metrics["train/skipped_steps"]) == (5, 2)
    assert result.metrics["train/loss"] == pytest.approx(sum(t for t, _ in sums) / sum(w for _, w in sums))
    assert "step 3" in caplog.text


def test_ten_skips_in_a_row_stop_the_run_even_across_a_resume():
    assert tiny.trainer(20, loss=poisoned({*range(1, 10), *range(11, 20)})).fit().finished
    trainer = tiny.trainer(20, loss=poisoned(range(3, 20)))
    trainer.fit(stop_after=7)
    with pytest.raises(drawbar.DrawbarError, match=r"step 12 .* 10 in a row"):
        trainer.fit()


def test_on_nonfinite_stop_ends_the_run_with_clean_weights():
    trainer = tiny.trainer(9, {"on_nonfinite": "stop"}, loss=poisoned({4}))
    with pytest.raises(drawbar.DrawbarError, match="step 4"):
        trainer.fit()
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_weights_that_overflow_are_never_saved():
    model = tiny.network().float()
    data = drawbar.TensorSource({k: v.float() if v.is_floating_point() else v for k, v in tiny.tensors().items()})
    explode = tiny.on("on_step_end", lambda run: run.step == 2 and run.model[0].bias.data.fill_(math.inf))
    trainer = tiny.trainer(
        2, {"checkpoint_every_n": 1, "save_dir": "run"}, model=model, train_data=data, callbacks=[explode]
    )
    with pytest.raises(drawbar.DrawbarError, match=r"0\.bias in the model is not finite"):
        trainer.fit()
    assert all(tensor.isfinite().all() for tensor in saved_tensors("run").values())


def test_frozen_modules_are_in_eval_mode_untrained_and_unsaved():
    teacher = nn.Sequential(normed_network(), nn.Dropout(0.5))
    before, contexts = copy.deepcopy(teacher), []

    def distil(model, batch, context):
        contexts.append((context.step, context.training, context.source, context.frozen["teacher"].training))
        return (model(batch["x"]) - context.frozen["teacher"](batch["x"])).square().mean()

    validation = {"dev": drawbar.TensorSource(tiny.tensors(5))}
    tiny.trainer(2, {"save_dir": "run"}, loss=distil, frozen={"teacher": teacher}, validation_data=validation).fit()
    assert contexts == [(0, True, "main", False), (1, True, "main", False), (2, False, "dev", False)]
    tiny.assert_same_weights(teacher, before)
    assert saved_tensors("run").keys() == tiny.network().state_dict().keys()
    assert not saved_tensors("run", "state")


def test_a_loss_may_call_any_method_of_the_model():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny.network()

        def encode(self, x):
            return self.inner(x)

    encoder, plain = Encoder(), tiny.trainer()
    tiny.trainer(model=encoder, loss=lambda model, batch: tiny.masked_loss(model.encode, batch)).fit()
    plain.fit()
    tiny.assert_same_weights(encoder.inner, plain.model)


def test_sparse_gradients_are_clipped_and_applied():
    def build(sparse):
        torch.manual_seed(0)
        return nn.Embedding(48, 2, sparse=sparse).double()

    def loss(model, batch):
        return (model(batch["row"] // 2) - batch["y"]).square().mean()

    models = [build(True), build(False)]
    for model in models:
        tiny.trainer(training={"max_grad_norm": 0.1}, model=model, loss=loss, optimizer={"use": "sgd", "lr": 0.5}).fit()
    tiny.assert_same_weights(*models, atol=1e-12)
    assert not torch.equal(models[0].weight, build(True).weight)


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))


def result_with(**fields):
    return lambda model, batch: drawbar.LossResult(**{"total": model(batch["x"]).sum(), "weight": 1, **fields})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: None, "must return a drawbar.LossResult.*got None"),
        (lambda model, batch: 0.5, "got a float"),
        (lambda model, batch: {"loss": 1}, "got a dict"),
        (lambda model, batch: model(batch["x"]), r"shape \[12, 2\]"),
        (lambda model, batch: model(batch["x"]).sum().detach(), "does not depend on"),
        (result_with(total=torch.ones(3)), r"`total`.*shape \[3\]"),
        (result_with(weight=torch.ones(3)), "`weight`"),
        (result_with(weight=-1), "negative"),
        (result_with(metrics={"accuracy": torch.ones(3)}), "metric 'accuracy'"),
        (lambda batch: 0, r"must take \(model, batch\)"),
        (nn.MSELoss(), "MSELoss takes predictions"),
        (Learning(), "trainable parameter 'temperature'"),
        (TwoTerms().__call__, "term_weights"),
    ],
)
def test_a_wrong_loss_gets_one_message_and_no_checkpoint(loss, message, tmp_path):
    with pytest.raises(drawbar.ConfigError, match=f"^loss: .*{message}"):
        tiny.trainer(training={"checkpoint_every_n": 1}, loss=loss).fit()
    assert not list(tmp_path.rglob("step-*"))


def test_a_loss_that_couples_samples_refuses_accumulation():
    def contrastive(model, batch, context):
        return context.all_gather(model(batch["x"])).var()

    contrastive.couples_samples = True
    assert tiny.trainer(2, loss=contrastive).fit().finished
    with pytest.raises(drawbar.ConfigError, match=r"training\.gradient_accumulation: must be 1"):
        tiny.trainer(2, {"gradient_accumulation": 2}, loss=contrastive).fit()


def test_from_mean_takes_its_metrics_as_means():
    def loss(model, batch):
        metrics = {"accuracy": torch.tensor(0.5), "pair": (3, 4)}
        return drawbar.LossResult.from_mean(model(batch["x"]).mean(), weight=len(batch["x"]), metrics=metrics)

    metrics = tiny.trainer(2, {"gradient_accumulation": 5}, loss=loss).fit().metrics
    assert (metrics["train/accuracy"], metrics["train/pair"]) == (0.5, 0.75)


def test_a_window_without_any_weight_is_warned_of(caplog):
    tiny.trainer(2, loss=result_with(weight=0)).fit()
    assert "nothing was learnt" in caplog.text


def test_the_wait_for_a_device_counts_as_the_steps_time(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: waits.append(time.sleep(0.25)))
    with as_on_an_accelerator():
        result = tiny.trainer(8, {"train_log_every_n": 4, "device": "cpu"}).fit()
    assert len(waits) == 2
    assert result.metrics["train/steps_per_second"] <= 4 / 0.25
