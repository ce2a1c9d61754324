import hashlib
import json
import math
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import drawbar
import tiny
from drawbar.base import codec
from drawbar.checkpoint.format import write_manifest
from drawbar.cli.main import main
from harness import checkpoint_steps, read_metrics, saved_tensors

NEWEST = Path("run/checkpoints/step-000000006")


def trainer(steps=8, training=None, **keys):
    return tiny.trainer(
        steps, {"save_dir": "run", "checkpoint_every_n": 2, "train_log_every_n": 1} | (training or {}), **keys
    )


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [truncate, flip_a_bit, os.remove])
@pytest.mark.parametrize("name", ["model", "optimizer", "state", "rank", "manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(harm, name, caplog):
    unbroken = trainer(training={"save_dir": "unbroken"})
    unbroken.fit()
    trainer().fit(stop_after=6)
    harm(file := next(NEWEST.glob(f"{name}*")))
    seen = tiny.Seen()
    resumed = trainer(callbacks=[seen])
    resumed.fit()
    assert all(part in caplog.text for part in ("step-000000006", file.name, "Using step 4"))
    assert len(seen.batches) == 4
    tiny.assert_same_weights(resumed.model, unbroken.model)
    assert read_metrics("run") == read_metrics("unbroken")
    assert sorted(os.listdir(NEWEST)) == sorted(os.listdir("unbroken/checkpoints/step-000000006"))


@pytest.mark.parametrize(("harm", "name"), [(flip_a_bit, "model-00000.safetensors"), (os.remove, "manifest.json")])
def test_with_no_valid_checkpoint_the_run_stops_and_touches_nothing(harm, name):
    trainer().fit(stop_after=4)
    for folder in Path("run/checkpoints").iterdir():
        harm(folder / name)
    before = files()
    with pytest.raises(drawbar.CheckpointError, match=r"no checkpoint in .* is valid"):
        trainer().fit()
    assert files() == before


@pytest.mark.parametrize("laid_out_alike", [True, False])
def test_a_newer_format_is_not_taken_for_damage(laid_out_alike):
    trainer().fit(stop_after=6)
    manifest = json.loads((NEWEST / "manifest.json").read_text())
    del manifest["sha256"]
    write_manifest(drawbar.Location(NEWEST), manifest | {"format": 2})
    if not laid_out_alike:
        (NEWEST / "manifest.json").write_text('{"format": 2}')
    before = files()
    for use in (trainer().fit, lambda: drawbar.load_weights(tiny.network(), "run")):
        with pytest.raises(drawbar.CheckpointError, match="has format 2, which needs a newer Drawbar"):
            use()
    for command in (["inspect", "run"], ["export", "run", "out.safetensors"]):
        assert "needs a newer Drawbar" in (output := CliRunner().invoke(main, command).output)
        assert "damaged" not in output.lower()
    assert files() == before


def rewrite_state(change):
    """Edits the newest checkpoint's `state` section as JSON, and keeps the checkpoint valid."""
    manifest, file = json.loads((NEWEST / "manifest.json").read_text()), NEWEST / "state-00000.safetensors"
    with safetensors.safe_open(file, "pt") as opened:
        change(tree := json.loads(opened.metadata()["tree"]))
    file.write_bytes(content := safetensors.torch.save(safetensors.torch.load_file(file), {"tree": json.dumps(tree)}))
    manifest["files"][file.name] |= {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    del manifest["sha256"]
    write_manifest(drawbar.Location(NEWEST), manifest | {"added": 1})


def test_keys_that_a_later_version_adds_are_passed_over(caplog):
    trainer().fit(stop_after=6)
    rewrite_state(lambda tree: [part.update(added=1) for part in (tree, tree["progress"], tree["data"], tree["skips"])])
    assert trainer().fit().finished
    assert not caplog.messages


def test_a_kind_of_value_that_a_later_version_adds_is_refused():
    trainer().fit(stop_after=6)
    rewrite_state(lambda tree: tree["data"].update(carry={"$set": [1]}))
    with pytest.raises(drawbar.CheckpointError, match=r"holds a \$set, which needs a newer Drawbar"):
        trainer().fit()


def test_a_type_of_tensor_that_cannot_be_read_is_named():
    Path("new.safetensors").write_bytes(safetensors.torch.save({"w": torch.ones(1)}).replace(b"F32", b"F99"))
    with pytest.raises(drawbar.CheckpointError, match="holds tensors of type F99"):
        drawbar.load_weights(tiny.network(), "new.safetensors")


def test_a_harmed_format_number_is_not_taken_for_a_newer_format(caplog):
    trainer().fit(stop_after=6)
    manifest = NEWEST / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 3'))
    assert trainer().fit().finished
    assert "Using step 4" in caplog.text


def test_the_manifest_and_files_are_plain_json_and_safetensors(monkeypatch):
    run = trainer(6)
    run.fit()
    manifest = json.loads((NEWEST / "manifest.json").read_text())
    assert (manifest["format"], manifest["step"], manifest["finished"]) == (1, 6, True)
    assert manifest["versions"] == {"drawbar": drawbar.__version__, "torch": torch.__version__}
    assert {*manifest["files"], "manifest.json"} == set(os.listdir(NEWEST))
    torch.testing.assert_close(
        safetensors.torch.load_file(NEWEST / "model-00000.safetensors"), dict(run.model.state_dict())
    )
    assert sorted(os.listdir("run")) == [".artifacts.jsonl", ".lock", "checkpoints", "config.yaml", "metrics.jsonl"]
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.delattr(module, name)
    assert trainer(8).fit().step == 8


def test_a_finished_run_does_nothing_and_a_raised_budget_just_the_rest():
    keys = {"validation_data": drawbar.TensorSource(tiny.tensors(5))}
    first = trainer(5, **keys)
    first.fit()
    before, seen = files(), tiny.Seen()
    again = trainer(5, callbacks=[seen], **keys)
    assert again.fit().finished
    assert (files(), seen.batches) == (before, [])
    tiny.assert_same_weights(again.model, first.model)

    raised, unbroken = trainer(9, callbacks=[seen], **keys), tiny.trainer(9)
    raised.fit(), unbroken.fit()
    assert len(seen.batches) == 4
    tiny.assert_same_weights(raised.model, unbroken.model)


def test_a_budget_lowered_to_where_the_run_stopped_finishes_it():
    keys = {"validation_data": drawbar.TensorSource(tiny.tensors(5))}
    trainer(**keys).fit(stop_after=6)
    result = trainer(6, **keys).fit()
    assert result.finished
    assert "eval/main/loss" in result.metrics
    assert json.loads((NEWEST / "manifest.json").read_text())["finished"]
    assert len(os.listdir(NEWEST)) == 5


def test_elapsed_time_runs_on_over_a_resume():
    elapsed = []
    clock = tiny.on("on_step_end", lambda run: elapsed.append(run.timings.elapsed))
    for stop_after in (7, None):
        trainer(callbacks=[clock]).fit(stop_after=stop_after)
    assert elapsed == sorted(elapsed)


def test_saving_runs_in_the_background_on_a_copy(monkeypatch):
    go_on, write, weights = threading.Event(), drawbar.Location.write, {}

    def slow_write(location, content):
        assert "step-" not in location.path or go_on.wait(60)
        write(location, content)

    def look(run):
        weights[run.step] = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
        if run.step == 7:
            assert checkpoint_steps("run") == []
            go_on.set()

    monkeypatch.setattr(drawbar.Location, "write", slow_write)
    trainer(training={"checkpoint_every_n": 4}, callbacks=[tiny.on("on_step_end", look)]).fit()
    torch.testing.assert_close(saved_tensors("run", step=4), weights[4], rtol=0, atol=0)


def test_a_failed_write_fails_the_run_and_keeps_the_last_checkpoint(monkeypatch):
    write = drawbar.Location.write

    def full_disk(location, content):
        if "step-000000006/optimizer" in location.path:
            raise OSError(28, "No space left on device")
        write(location, content)

    with monkeypatch.context() as patch:
        patch.setattr(drawbar.Location, "write", full_disk)
        with pytest.raises(drawbar.DrawbarError, match=r"saving .*step-000000006 failed: .*No space left"):
            trainer(training={"checkpoint_max_to_keep": 1}).fit()
    assert checkpoint_steps("run") == [4]
    assert trainer().fit().finished


@pytest.mark.parametrize(("mode", "best"), [("min", [3, 7]), ("max", [1, 9])])
@pytest.mark.parametrize("stop_after", [None, 4])
def test_the_best_are_kept_besides_the_newest(mode, best, stop_after):
    scores = iter([8, 5, 1, 4, math.nan, 6, 2, 2, 9, 3, 3, 3])
    training = {"checkpoint_every_n": 5, "checkpoint_max_to_keep": 2, "eval_every_n": 1}
    training["keep_best"] = {"metric": "eval/dev/score", "mode": mode, "count": 2}
    for stop in (stop_after, None):
        trainer(12, training, validation_data={"dev": {"evaluate": lambda model: {"score": next(scores)}}}).fit(
            stop_after=stop
        )
    assert checkpoint_steps("run") == [*best, 10, 12]
    drawbar.load_weights(model := tiny.network(), "run", checkpoint="best")
    torch.testing.assert_close(dict(model.state_dict()), saved_tensors("run", step=3 if mode == "min" else 9))


@pytest.mark.parametrize("metric", ["eval/dve/loss", "dev/loss", "eval/dev/los"])
def test_keep_best_of_an_unknown_metric_is_an_error(metric):
    validation = {"dev": drawbar.TensorSource(tiny.tensors(5))}
    with pytest.raises(drawbar.ConfigError, match=r"training.keep_best.metric: .*Did you mean 'eval/dev/loss'"):
        trainer(training={"keep_best": {"metric": metric}}, validation_data=validation).fit()


class Average:
    """Has every kind of state."""

    def __init__(self):
        self.weights, self.steps, self.keys = {}, 0, []

    @drawbar.hookimpl
    def on_step_end(self, run):
        self.steps += 1
        self.keys += run.sample_keys
        for name, parameter in list(run.model.named_parameters())[:2]:
            self.weights[name] = self.weights.get(name, parameter).lerp(parameter, 1 / self.steps).detach()

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def rank_state_dict(self):
        return {"keys": self.keys}

    def load_rank_state_dicts(self, states):
        self.keys = [key for state in states for key in state["keys"]]

    def named_weights(self):
        return {"average": self.weights}

    def load_named_weights(self, weights):
        self.weights = weights["average"]


def test_components_keep_their_state_and_offer_weights():
    unbroken, resumed = Average(), Average()
    data = tiny.tensors(5)
    validation = {"dev": drawbar.Data(drawbar.TensorSource(data), weights="average")}
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.dev\.weights: is only for validation sets"):
        trainer(train_data=validation).fit()
    tiny.trainer(callbacks={"mean": unbroken}).fit()
    trainer(callbacks={"mean": Average()}).fit(stop_after=3)
    run = trainer(callbacks={"mean": resumed}, validation_data=validation)
    loss = run.fit().metrics["eval/dev/loss"]
    torch.testing.assert_close(vars(resumed), vars(unbroken), rtol=0, atol=0)

    assert CliRunner().invoke(main, ["export", "run", "out.safetensors", "--weights", "average"]).exit_code == 0
    (model := tiny.network()).load_state_dict(exported := safetensors.torch.load_file("out.safetensors"))
    torch.testing.assert_close(exported, dict(run.model.state_dict()) | unbroken.weights, rtol=0, atol=0)
    result = tiny.masked_loss(model, data)
    assert loss == pytest.approx((result.total / result.weight).item())
    assert not torch.equal(run.model[0].weight, model[0].weight)


def test_state_that_cannot_be_stored_fails_before_the_first_step():
    average = Average()
    average.state_dict = lambda: {"when": object()}
    with pytest.raises(drawbar.DrawbarError, match=r"callbacks.mean/state/when is a object"):
        trainer(callbacks={"mean": average}).fit()
    assert average.steps == 0


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.text() | st.integers() | st.sampled_from(["$tensor", "$float", "$dict"])
trees = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner), max_leaves=12
)


@settings(derandomize=True, deadline=None, database=None)
@given(trees)
def test_state_comes_back_as_it_was(tree):
    assert repr(codec.from_bytes(codec.to_bytes(tree))) == repr(tree)


def test_tensors_of_every_kind_come_back():
    class Holder:
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    saved, loaded = Holder(), Holder()
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float16, torch.complex64]
    saved.state = [torch.arange(6).view(2, 3).T.to(dtype) for dtype in dtypes]
    saved.state += [
        torch.tensor(3),
        torch.zeros(0, 2),
        torch.ones(1).expand(3),
        np.arange(3, dtype=np.uint32),
        math.nan,
    ]
    trainer(callbacks={"holder": saved}).fit(stop_after=1)
    trainer(callbacks={"holder": loaded}).fit()
    torch.testing.assert_close(loaded.state, saved.state, rtol=0, atol=0, equal_nan=True)
    assert len(saved_tensors("run", "state")) == 11


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.body, self.again = tiny.network(seed), tiny.network(seed)
        self.again[0].weight = self.body[0].weight
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.body(x) + self.again(x) / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_tied_weights_stay_tied_and_extra_state_is_kept():
    unbroken, resumed = Tied(), Tied(seed=5)
    tiny.trainer(model=unbroken).fit()
    trainer(model=Tied()).fit(stop_after=3)
    trainer(model=resumed).fit()
    assert resumed.again[0].weight is resumed.body[0].weight
    tiny.assert_same_weights(resumed, unbroken)
    assert len(saved_tensors("run")) == 7

    assert CliRunner().invoke(main, ["export", "run", "out.safetensors"]).exit_code == 0
    plain = nn.ModuleDict(dict(Tied(seed=6).named_children()))
    safetensors.torch.load_model(plain, "out.safetensors")
    assert drawbar.load_weights(plain, "out.safetensors").fits
    assert torch.equal(plain["again"][0].weight, unbroken.body[0].weight)


def with_wider_head():
    model = tiny.network(seed=3)
    model[2] = nn.Linear(8, 5).double()
    return model.append(nn.Linear(5, 2).double())


def warm(model, path="run", **options):
    """The weights that a warm start begins with."""
    weights = {}
    look = tiny.on(
        "on_train_start", lambda run: weights.update({k: v.clone() for k, v in run.model.state_dict().items()})
    )
    tiny.trainer(1, {"initial_checkpoint_dir": path, "warm_start": options}, model=model, callbacks=[look]).fit()
    return weights


def test_a_warm_start_reports_what_it_loaded_and_left(capsys):
    trainer(6).fit()
    saved, own = saved_tensors("run"), with_wider_head().state_dict()
    for path in ("run", "run/checkpoints", NEWEST, NEWEST / "model-00000.safetensors"):
        torch.testing.assert_close(warm(tiny.network(seed=3), path), saved)
    with pytest.raises(
        drawbar.ConfigError, match=r"initial_checkpoint_dir: .*3.weight, 3.bias; of another shape: 2.weight"
    ):
        warm(with_wider_head())
    expected = dict(own) | {name: saved[name] for name in ("0.weight", "0.bias")}
    capsys.readouterr()
    torch.testing.assert_close(warm(with_wider_head(), strict=False), expected)
    assert (
        "2 tensors loaded; not in the checkpoint: 3.weight, 3.bias; of another shape: 2.weight, 2.bias"
        in capsys.readouterr().out
    )
    torch.testing.assert_close(warm(with_wider_head(), skip=["2.*", "3.*"]), expected)
    assert "skipped: 2.weight, 2.bias, 3.weight, 3.bias" in capsys.readouterr().out
    with pytest.raises(drawbar.ConfigError, match=r"'head\.\*' matches no name"):
        warm(tiny.network(), skip=["head.*"])
    with pytest.raises(drawbar.ConfigError, match="initial_checkpoint_dir: there is no checkpoint in gone"):
        warm(tiny.network(), "gone")


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_warm_start_begins_at_step_0_with_or_without_the_optimizer(with_optimizer):
    seen, reference = tiny.Seen(), tiny.network()
    trainer(3, callbacks=[seen]).fit()
    training = {"initial_checkpoint_dir": "run", "warm_start": {"optimizer": with_optimizer}, "save_dir": "second"}
    tiny.trainer(4, training, callbacks=[seen]).fit(stop_after=2)
    shutil.rmtree("run")  # a resume has no use for it
    second = tiny.trainer(4, training, callbacks=[seen])
    second.fit()
    assert seen.batches[:3] == seen.batches[3:6]
    optimizer = torch.optim.AdamW(reference.parameters())
    tiny.plain_loop(reference, optimizer, seen.batches[:3])
    tiny.plain_loop(
        reference, optimizer if with_optimizer else torch.optim.AdamW(reference.parameters()), seen.batches[3:]
    )
    tiny.assert_same_weights(second.model, reference, atol=1e-12)


def test_load_weights_renames_and_leaves_the_model_alone_when_it_refuses():
    trainer(4).fit()
    model = nn.ModuleDict({"inner": tiny.network(seed=3)})
    with pytest.raises(drawbar.CheckpointError, match="does not fit"):
        drawbar.load_weights(model, "run")
    tiny.assert_same_weights(model["inner"], tiny.network(seed=3))
    assert len(drawbar.load_weights(model, "run", checkpoint=2, rename={"": "inner."}).loaded) == 4
    torch.testing.assert_close(dict(model["inner"].state_dict()), saved_tensors("run", step=2))
    torch.save({}, "pickled.safetensors")
    with pytest.raises(drawbar.CheckpointError, match="not a safetensors file"):
        drawbar.load_weights(model, "pickled.safetensors")


def test_a_mistyped_keep_best_on_a_resume_deletes_nothing():
    def fit(metric, stop_after):
        training = {"eval_every_n": 4, "checkpoint_max_to_keep": 1, "keep_best": {"metric": metric, "mode": "max"}}
        trainer(20, training, validation_data={"dev": drawbar.TensorSource(tiny.tensors())}).fit(stop_after=stop_after)

    fit("eval/dev/loss", 12)
    assert checkpoint_steps("run") == [4, 12]
    for _ in range(2):
        with pytest.raises(drawbar.ConfigError, match="is not logged"):
            fit("eval/dev/los", None)
        assert {4, 12} <= set(checkpoint_steps("run"))
    fit("eval/dev/loss", None)
    assert checkpoint_steps("run") == [4, 20]


def test_an_error_in_evaluation_loses_no_training():
    broken, valid = (drawbar.TensorSource(tree) for tree in ({"x": tiny.tensors()["x"]}, tiny.tensors()))
    with pytest.raises(KeyError):
        trainer(7, {"checkpoint_every_n": 100}, validation_data=broken).fit()
    seen = tiny.Seen()
    trainer(7, validation_data=valid, callbacks=[seen]).fit()
    trainer(7, {"save_dir": "unbroken"}, validation_data=valid).fit()
    assert seen.batches == []
    assert read_metrics("run") == read_metrics("unbroken")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_files_that_are_not_the_runs_own_are_never_replaced(name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    with pytest.raises(drawbar.ConfigError, match=f"holds a {name} that Drawbar did not write"):
        trainer().fit()
    assert files() == {Path("run", name): b"mine"}


def test_a_trainer_does_not_start_over_on_a_model_that_it_has_changed():
    run = trainer(
        training={"checkpoint_every_n": 100}, callbacks=[tiny.on("on_step_end", lambda run: 1 / (run.step - 3))]
    )
    with pytest.raises(ZeroDivisionError):
        run.fit()
    with pytest.raises(drawbar.DrawbarError, match="has already changed the model"):
        run.fit()


def test_buffers_that_appear_or_grow_are_restored():
    def build():
        model = tiny.network()
        model.register_buffer("first_mean", None)
        model.register_buffer("history", torch.zeros(1))
        return model

    def loss(model, batch):
        model.first_mean = batch["x"].mean(0) if model.first_mean is None else model.first_mean
        model.history = torch.cat([model.history, batch["row"][:1]])
        return tiny.masked_loss(model, batch | {"x": batch["x"] - model.first_mean})

    unbroken, resumed = build(), build()
    tiny.trainer(model=unbroken, loss=loss).fit()
    trainer(model=build(), loss=loss).fit(stop_after=3)
    trainer(model=resumed, loss=loss).fit()
    tiny.assert_same_weights(resumed, unbroken)


def test_state_that_no_callback_takes_is_warned_of(caplog):
    trainer(callbacks={"mean": Average()}).fit(stop_after=2)
    trainer(callbacks={"renamed": Average()}).fit(accept_changes=True)
    assert "state of callbacks.mean" in caplog.text


def test_state_of_another_class_is_warned_of_once(caplog):
    trainer(callbacks={"mean": Average()}).fit(stop_after=2)
    end = trainer(callbacks={"mean": (other := type("Other", (Average,), {})())}).fit(accept_changes=True).step
    assert caplog.text.count("callbacks.mean was saved by the class Average and is now Other") == 1
    assert other.steps == end - 2
