"""Stored results go only to code and data that compute the same, however they are named."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import drawbar
from drawbar.base.protocols import TensorShard
from drawbar.checkpoint.digests import local_checksums
from drawbar.data import checksums
from drawbar.jobs.probing.probe import Probe


def rows(count=40, shift=0.0):
    values = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return [{"x": row, "y": row.sum(0, keepdim=True) + shift} for row in values]


class Net(nn.Module):
    def __init__(self, activation=torch.relu, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1)
        self.activation, self.gain = activation, 1.0

    def forward(self, x):
        return self.last(self.drop(self.activation(self.first(x)))) * self.gain


class Renamed(Net):
    pass


def squared(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def named_like(original, function):
    """An edit keeps the name."""
    function.__qualname__ = original.__qualname__
    return function


def absolute(model, batch):
    return (model(batch["x"]) - batch["y"]).abs().mean()


EDITED = named_like(squared, lambda model, batch: absolute(model, batch))


def trainer(steps=4, training=(), **keys):
    settings = {"save_dir": "run", "num_train_steps": steps, "global_batch_size": 8, "device": "cpu"}
    keys = {"model": Net(), "loss": squared, "train_data": rows(), "optimizer": {"use": "sgd", "lr": 0.05}} | keys
    return drawbar.Trainer(training=settings | dict(training), **keys)


def scaled(factor):
    return drawbar.Data(rows(), map=lambda sample: sample | {"x": sample["x"] * factor})


def teacher(bias):
    module = Net()
    module.last.bias.data.fill_(bias)
    return {"teacher": module}


class Stream:
    def __iter__(self):
        return iter(rows())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (lambda new: {"model": Net(torch.tanh if new else torch.relu)}, r"model\.drop \(first layer to differ"),
        (lambda new: {"model": Net(nn.GELU() if new else nn.ReLU())}, r'model\.activation \(layer\): "ReLU" -> "GELU"'),
        (lambda new: {"model": Net(dropout=0.11 if new else 0.1)}, r"Dropout\(p=0\.11\)"),
        (lambda new: {"loss": EDITED if new else squared}, r"loss \(loss of a probe batch"),
        (lambda new: {"loss": EDITED if new else squared, "model": Net(dropout=0.5)}, r"loss \(loss of a probe"),
        (lambda new: {"loss": EDITED if new else squared, "train_data": Stream()}, r"loss \(loss of a probe batch"),
        (lambda new: {"train_data": scaled(2 if new else 1)}, "map or collate"),
        (lambda new: {"schedule": lambda step: 0.5 if new and step > 2 else 1.0}, r"schedule \(factor at step 3\)"),
        (lambda new: {"frozen": teacher(int(new))}, r"frozen\.teacher \(weights\): \"last\.bias"),
    ],
)
def test_an_edit_is_refused_by_name_until_it_is_accepted(keys, message):
    trainer(**keys(False)).fit(stop_after=1)
    trainer(**keys(False)).fit(stop_after=2)
    with pytest.raises(drawbar.ConfigError, match=message):
        trainer(**keys(True)).fit()
    trainer(**keys(True)).fit(stop_after=3, accept_changes=True)
    assert trainer(**keys(True)).fit().finished


def test_a_refusal_leaves_the_callers_model_as_it_was():
    trainer().fit()
    with pytest.raises(drawbar.ConfigError):
        trainer(model=(model := Net(torch.tanh))).fit()
    torch.testing.assert_close(model.state_dict(), Net().state_dict(), rtol=0, atol=0)


def test_a_finished_run_takes_a_change_only_with_more_steps():
    trainer().fit()
    with pytest.raises(drawbar.ConfigError, match="no step would be trained"):
        trainer(loss=EDITED).fit(accept_changes=True)
    assert trainer(5, loss=EDITED).fit(accept_changes=True).step == 5


def test_a_refactoring_resumes_to_the_same_bits():
    def noisy_mse(model, batch):
        print("step")
        return nn.functional.mse_loss(model(batch["x"]), batch["y"])

    def doubled(sample):
        return sample | {"x": sample["x"] + sample["x"]}

    def half(step):
        return 0.5

    old = {"train_data": scaled(2), "schedule": lambda step: 1 / 2}
    trainer(model=Net(dropout=0.2), **old).fit(stop_after=2)
    new = {"train_data": drawbar.Data(tuple(rows()), map=doubled), "schedule": half, "loss": noisy_mse}
    trainer(model=(resumed := Renamed(nn.ReLU(), 0.2)), **new).fit()
    trainer(training={"save_dir": "whole"}, model=(whole := Net(dropout=0.2)), **old).fit()
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert not Path("run/changes.jsonl").exists() or not Path("run/changes.jsonl").read_text()


class Anneal:
    @drawbar.hookimpl
    def on_step_start(self, run):
        run.model.gain = 1 + run.step / 10


class Halve:
    @drawbar.hookimpl
    def on_train_start(self, run):
        run.model.last.register_forward_hook(lambda module, inputs, output: output / 2)


@pytest.mark.parametrize("callback", [Anneal, Halve])
def test_what_a_hook_sets_is_no_edit(callback):
    for step in (2, 3, 4):
        assert trainer(callbacks=[callback()]).fit(stop_after=step).step == step


def test_an_edit_is_found_beside_a_hook_and_a_cache():
    class Cached(Net):
        ones = None

        def forward(self, x):
            if self.ones is None:
                self.ones = torch.ones(4)
            return super().forward(x * self.ones)

    trainer(model=Cached(), callbacks=[Anneal()]).fit(stop_after=2)
    with pytest.raises(drawbar.ConfigError, match="probe batch"):
        trainer(model=Cached(), callbacks=[Anneal()], loss=EDITED).fit()


def test_probing_leaves_no_trace(monkeypatch):
    class Awkward(Net):
        def __init__(self):
            super().__init__(dropout=0.3)
            self.norm, self.generator, self.calls = nn.BatchNorm1d(4), torch.Generator().manual_seed(3), 0

        def forward(self, x):
            self.calls += 1
            self.first.weight.data.mul_(0.99)
            return super().forward(self.norm(x) + torch.randn(x.shape, generator=self.generator) / self.calls)

    def fit(folder):
        def penalized(model, batch):
            sizes.append(len(batch["x"]))
            inputs = batch["x"].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return slope.square().mean() + torch.rand(())

        model, sizes = Awkward(), []
        trainer(training={"save_dir": folder, "checkpoint_every_n": 1}, model=model, loss=penalized).fit()
        return model.state_dict(), sizes, torch.get_rng_state(), model.calls

    probed = fit("probed")
    manifest = json.loads(Path("probed/checkpoints/step-000000004/manifest.json").read_text())
    assert manifest["probe"]["sources"]["train_data"]["losses"]["loss"][0]["noise"]
    monkeypatch.setattr(Probe, "measure", lambda self: None)
    torch.testing.assert_close(probed, fit("plain"), rtol=0, atol=0)


def test_weights_edited_between_jobs_are_not_overwritten():
    (run := trainer(validation_data=rows())).fit(stop_after=2)
    run.model.last.bias.data.fill_(100)
    with pytest.raises(drawbar.CheckpointError, match=r'last\.bias.*checkpoint="none"'):
        run.evaluate()
    with pytest.raises(drawbar.ConfigError, match=r"weights \(last\.bias\)"):
        run.fit()
    run.fit(stop_after=3, accept_changes=True)
    assert run.model.last.bias.item() == pytest.approx(100 - 0.05 * 2 * 100, abs=1)


def test_a_run_does_not_start_from_weights_that_were_loaded_for_evaluation():
    trainer().fit()
    (run := trainer(training={"save_dir": "new"}, validation_data=rows())).evaluate(checkpoint="run")
    with pytest.raises(drawbar.DrawbarError, match="by loading weights"):
        run.fit()


def test_one_edited_sample_is_found():
    trainer(train_data=(data := rows(300))).fit(stop_after=1)
    data[123]["y"] += 1
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.main \(content\)"):
        trainer(train_data=data).fit()


def test_a_large_source_is_sampled_and_a_slower_read_is_no_change(monkeypatch):
    class Huge:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            return {"x": torch.full((4,), index % 7 / 7), "y": torch.ones(1)}

    monkeypatch.setattr(checksums, "MAX_SAMPLES", 64)
    trainer(train_data=Huge()).fit(stop_after=1)
    monkeypatch.setattr(checksums, "MAX_TIME_IN_S", 0)
    assert trainer(train_data=Huge()).fit().finished


def test_the_file_of_a_stream_may_move_but_not_change():
    class Lines(Stream):
        def __init__(self, path: str):
            self.path = path

    Path("a.txt").write_text("one")
    trainer(train_data={"use": Lines, "path": "a.txt"}).fit(stop_after=1)
    Path("a.txt").rename("b.txt")
    trainer(train_data={"use": Lines, "path": "b.txt"}).fit(stop_after=2)
    Path("b.txt").write_text("two")
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.main\.path \(content\)"):
        trainer(train_data={"use": Lines, "path": "b.txt"}).fit()


def test_a_finished_run_is_evaluated_again_on_another_validation_set():
    trainer(validation_data=rows()).fit()
    metrics = (run := trainer(validation_data=rows(shift=3))).fit().metrics
    batch = torch.utils.data.default_collate(rows(shift=3))
    assert metrics["eval/main/loss"] == pytest.approx(squared(run.model, batch).item())


class Constant:
    def __init__(self, value):
        self.value = value

    def reset(self):
        pass

    def update(self, batch, result):
        pass

    def compute(self, gather):
        return self.value


def test_a_finished_run_is_evaluated_again_with_a_changed_metric_and_keeps_its_best():
    for value in (1, 2):
        keys = {"validation_data": rows(), "metrics": {"set": {"constant": {"use": Constant, "value": value}}}}
        result = trainer(4, {"keep_best": {"metric": "eval/main/loss"}}, **keys).fit()
        assert result.metrics["eval/main/constant"] == value


def test_scores_of_another_validation_set_do_not_count():
    def make(steps, shift):
        keeping = {"eval_every_n": 2, "keep_best": {"metric": "eval/main/loss"}}
        return trainer(steps, keeping, validation_data=rows(shift=shift))

    make(4, 0).fit()
    with pytest.raises(drawbar.ConfigError, match=r"training\.keep_best: .*\n  validation_data \(content\)"):
        make(8, 9).fit()
    make(8, 9).fit(accept_changes=True)
    losses = [make(8, 9).evaluate(checkpoint=which)["eval/main/loss"] for which in ("best", 6, 8)]
    assert losses[0] == min(losses[1:])


def test_evaluation_takes_only_the_model_that_was_trained():
    trainer(model=Net(dropout=0.2)).fit()
    expected = trainer(model=Net(dropout=0.2), validation_data=rows()).evaluate()
    assert trainer(model=Renamed(), validation_data=rows()).evaluate() == expected
    with pytest.raises(drawbar.CheckpointError, match="first layer to differ"):
        trainer(model=Net(torch.tanh), validation_data=rows()).evaluate()


@pytest.mark.parametrize("edit", [{"loss": EDITED}, {"validation_data": rows(shift=1)}])
def test_a_watcher_remembers_only_results_of_the_same_code_and_data(edit):
    def watch(**keys):
        metrics = trainer(**{"validation_data": rows()} | keys).evaluate(watch=True)
        return metrics, sorted(Path("run/eval/results").iterdir())

    trainer().fit()
    first, second = watch(), watch(**edit)
    assert first[0] != second[0]
    assert len(second[1]) == 2
    assert (watch(), watch(**edit)) == ((first[0], second[1]), second)


def test_predictions_are_kept_only_for_the_same_weights_and_output():
    def predict(function, model):
        return trainer(model=model, inference_data=rows(), predict=function, output="out.jsonl").predict()

    def scores(model, batch):
        return {"p": model(batch["x"])[:, 0]}

    predict(scores, Net())
    assert predict(lambda model, batch: {"p": model(batch["x"]).squeeze(1)}, Renamed()).rows == 40
    with pytest.raises(drawbar.ConfigError, match=r"predict \(field 'p'"):
        predict(named_like(scores, lambda model, batch: {"p": model(batch["x"])[:, 0].sigmoid()}), Net())
    flipped = Net()
    flipped.first.weight.data = flipped.first.weight.data.flip(1)
    with pytest.raises(drawbar.ConfigError, match=r"first\.weight"):
        predict(scores, flipped)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool])
@pytest.mark.parametrize("dim", [0, 1])
def test_the_checksums_of_shards_add_up(dtype, dim):
    def checksum(tensor, start=0):
        offset = (start, 0) if dim == 0 else (0, start)
        return local_checksums({"a": tensor}, lambda each: TensorShard(each, offset))["a"]

    whole = torch.arange(35.0).remainder(3).reshape(5, 7).to(dtype)
    first, second = whole.tensor_split([2], dim)
    assert (checksum(first) + checksum(second, 2) - checksum(whole)) % 2**64 == 0
    assert checksum(whole) != checksum(whole.flip(dim))
