import argparse
import json
import pickle
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import drawbar
import tiny
from harness import saved_tensors

BASE = tiny.network(seed=5).state_dict()
OTHER = tiny.network(seed=6).state_dict()


def extended():
    return nn.Sequential(OrderedDict(base=tiny.network(), head=nn.Linear(2, 2).double()))


def start_of(options, model=None, stop_after=None, **training):
    """The weights that the first step sees."""
    seen = []
    look = tiny.on("on_step_start", lambda run: seen.append({k: v.clone() for k, v in run.model.state_dict().items()}))
    callbacks = {"load_base_model": options, "look": look}
    trainer = tiny.trainer(4, {"save_dir": "run"} | training, model=model or tiny.network(), callbacks=callbacks)
    trainer.fit(stop_after=stop_after)
    return seen[0]


def same(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)


def reported():
    return dict(json.loads(Path("run/artifacts/load_base_model/step-000000000.json").read_text())["rows"])


@pytest.fixture
def base():
    safetensors.torch.save_file(BASE, "base.safetensors")
    return "base.safetensors"


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("flat.pt", BASE, {}, BASE),
        ("lightning.ckpt", {"state_dict": BASE, "epoch": 3}, {}, BASE),
        ("both.pth", {"model": BASE, "ema": OTHER}, {}, BASE),
        ("both.pth", {"model": BASE, "ema": {"0.bias": OTHER["0.bias"]}}, {"weights": "ema"}, None),
        ("ddp.bin", {f"module.{k}": v for k, v in BASE.items()}, {"rename": {"module.": ""}}, BASE),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files(name, content, options, expected, zipped):
    torch.save(content, name, _use_new_zipfile_serialization=zipped)
    try:
        torch.load(name, weights_only=True)
    except pickle.UnpicklingError:  # the newest releases read the old format only in a way that may run code
        with pytest.raises(drawbar.ConfigError, match=r"in the format of torch before 1\.6"):
            start_of({"path": name} | options)
        return
    same(start_of({"path": name, "strict": True} | options), expected or BASE | {"0.bias": OTHER["0.bias"]})


def test_a_torch_file_on_a_store():
    torch.save(BASE, "base.pt")
    drawbar.Location("memory://models/base.pt").write(Path("base.pt").read_bytes())
    same(start_of({"path": "memory://models/base.pt"}), BASE)


@pytest.mark.parametrize(
    ("options", "section", "step"),
    [({}, "model", 8), ({"weights": "ema"}, "weights.ema", 8), ({"checkpoint": 4}, "model", 4)],
)
def test_another_runs_checkpoint_goes_into_a_submodule_and_stays_frozen(options, section, step):
    tiny.trainer(8, {"save_dir": "first", "checkpoint_every_n": 4}, callbacks={"ema": {}}).fit()
    start_of({"path": "first", "into": "base", "freeze": "base", "strict": True} | options, model := extended())
    same(model.base.state_dict(), saved_tensors("first", section, step))
    assert not torch.equal(model.head.weight, extended().head.weight)
    assert reported() == {f"base.{name}": "loaded" for name in BASE}


def test_every_name_is_reported(caplog):
    caplog.set_level("INFO")
    stored = {"net.0.weight": BASE["0.weight"], "net.0.bias": BASE["0.bias"], "net.2.weight": torch.zeros(3, 8)}
    safetensors.torch.save_file(stored | {"vae.scale": torch.ones(1)}, "base.safetensors")
    start = start_of({"path": "base.safetensors", "rename": {"net.": ""}, "skip": "0.b*"})
    same(start, tiny.network().state_dict() | {"0.weight": BASE["0.weight"]})
    outcomes = {"0.weight": "loaded", "0.bias": "skipped", "2.weight": "mismatched", "2.bias": "missing"}
    assert reported() == outcomes | {"vae.scale": "unexpected"}
    assert "1 tensor loaded; skipped: 0.bias; not in the checkpoint: 2.bias" in caplog.text
    assert "shapes differ: 2.weight" in caplog.text


def test_a_resume_and_an_evaluation_neither_read_nor_need_the_base(base):
    options = {"path": base, "into": "base", "freeze": ["base.0.*"]}
    start_of(options, extended(), save_dir="whole")
    start_of(options, extended(), stop_after=2)
    Path(base).unlink()
    same(start_of(options, extended()), saved_tensors("run", step=2))
    same(saved_tensors("run"), saved_tensors("whole"))
    keys = {"callbacks": {"load_base_model": options}, "validation_data": drawbar.TensorSource(tiny.tensors())}
    tiny.trainer(4, {"save_dir": "run"}, model=(model := extended()), **keys).evaluate()
    same(model.state_dict(), saved_tensors("whole"))


def test_the_models_own_method_is_called_and_never_undoes_a_resume():
    class Model(nn.Sequential):
        def load_base_model(self):
            self[0].requires_grad_(False)
            return self.load_state_dict({name: BASE[name] for name in ("0.weight", "2.weight")}, strict=False)

    start = start_of({}, Model(*tiny.network()), stop_after=2)
    assert torch.equal(start["2.weight"], BASE["2.weight"])
    assert reported() == {"0.weight": "loaded", "2.weight": "loaded", "0.bias": "missing", "2.bias": "missing"}
    same(start_of({}, Model(*tiny.network())), saved_tensors("run", step=2))
    assert torch.equal(saved_tensors("run")["0.weight"], BASE["0.weight"])


@pytest.mark.parametrize("assign", [False, True])
def test_a_method_that_loads_one_submodule_reports_no_other_as_loaded(assign):
    model, stored = extended(), {name: value.clone() for name, value in BASE.items() if name != "2.bias"}
    model.load_base_model = lambda: model.base.load_state_dict(stored, strict=False, assign=assign)
    start_of({}, model)
    assert reported() == {f"base.{name}": "loaded" for name in stored} | {"2.bias": "missing"}


@pytest.mark.parametrize("order", [["ema", "load_base_model"], ["load_base_model", "ema"]])
def test_the_average_starts_from_the_base(base, order):
    options = {"ema": {"decay": 0.75}, "load_base_model": {"path": base}}
    tiny.trainer(1, {"save_dir": "run"}, callbacks={name: options[name] for name in order}).fit()
    expected = {name: 0.75 * BASE[name] + 0.25 * live for name, live in saved_tensors("run").items()}
    torch.testing.assert_close(saved_tensors("run", "weights.ema"), expected)


def test_regular_weights_never_pass_for_an_average_with_other_names():
    torch.save({"model": BASE, "ema": {f"module.{name}": value for name, value in OTHER.items()}}, "both.pt")
    with pytest.raises(drawbar.ConfigError, match=r"nothing in both\.pt fits"):
        start_of({"path": "both.pt", "weights": "ema"})
    same(start_of({"path": "both.pt", "weights": "ema", "rename": {"module.": ""}}), OTHER)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "path: is required, since Sequential has no load_base_model"),
        ({"weights": "ema"}, "weights: has no effect without path"),
        ({"path": "gone.safetensors"}, "path: gone.safetensors does not exist"),
        ({"path": "gone.pt"}, "path: gone.pt does not exist"),
        ({"path": "base.safetensors"}, "path: nothing in base.safetensors fits.*`into` or `rename`"),
        ({"path": "base.safetensors", "into": "bsae"}, "into: .*Did you mean 'base'"),
        ({"path": "base.safetensors", "into": "base", "rename": {"net.": ""}}, "path: no name .* starts with 'net.'"),
        ({"path": "base.safetensors", "into": "base", "freeze": "bas"}, "freeze: 'bas' matches no parameter"),
        ({"path": "base.safetensors", "rename": {"": "base."}, "strict": True}, "strict: .*checkpoint: head.weight"),
        ({"path": "base.safetensors", "weights": "ema"}, "path: .*none to choose"),
        ({"path": "objects.pt"}, "path: .*more than tensors and plain values"),
        ({"path": "cut.pt"}, "path: cut.pt is damaged"),
        ({"path": "renamed.pt"}, "path: renamed.pt"),
        ({"path": "tensor.pt"}, "path: tensor.pt holds a Tensor"),
        ({"path": "nested.pt"}, "path: .*`weights`: generator, ema"),
        ({"path": "nested.pt", "weights": "emma"}, "path: .*Did you mean 'ema'"),
        ({"path": "nested.pt", "checkpoint": 3}, "path: .*holds one set of weights"),
    ],
)
def test_mistakes_are_named(base, options, message):
    torch.save({"model": BASE, "arguments": argparse.Namespace()}, "objects.pt")
    torch.save({"generator": BASE, "ema": BASE}, "nested.pt")
    torch.save(torch.ones(1), "tensor.pt")
    Path("cut.pt").write_bytes(Path("nested.pt").read_bytes()[:-100])
    shutil.copy(base, "renamed.pt")
    with pytest.raises(drawbar.ConfigError, match=f"^callbacks.load_base_model.{message}"):
        start_of(options, extended())
    assert not Path("run").exists()


def test_a_method_that_loads_nothing_is_refused():
    model = extended()
    model.load_base_model = lambda: model.load_state_dict(BASE, strict=False)
    with pytest.raises(drawbar.ConfigError, match=r"load_base_model\(\) loaded no weights"):
        start_of({}, model)


@pytest.mark.parametrize("affine", [True, False])
def test_frozen_batch_norm_keeps_its_statistics(affine):
    base = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, affine=affine))
    model = nn.Sequential(OrderedDict(base=base, head=nn.BatchNorm1d(2))).double()
    model.load_base_model = lambda: None
    keys = {
        "callbacks": {"load_base_model": {"freeze": "base"}},
        "validation_data": drawbar.TensorSource(tiny.tensors()),
    }
    tiny.trainer(4, {"eval_every_n": 2}, model=model, **keys).fit()
    assert (base[1].running_mean.tolist(), base[1].running_var.tolist()) == ([0, 0], [1, 1])
    assert model.head.num_batches_tracked == 4
