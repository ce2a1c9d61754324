"""Weights as they are published, for a warm start, `load_weights` and `--checkpoint`."""

import json
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn

import drawbar
import tiny


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)).double()
    model[1].weight = model[0].weight
    return model


def publish(form):
    """As `save_pretrained` does, this leaves out the second name of a tied tensor."""
    state = {name: value for name, value in tied(1).state_dict().items() if name != "1.weight"}
    Path("base").mkdir()
    Path("base/config.json").write_text("{}")
    save = safetensors.torch.save_file if "safetensors" in form else torch.save
    if form.endswith(".index.json"):
        files = {name: f"part-{name[0]}{Path(form).suffixes[0]}" for name in state}
        for file in set(files.values()):
            save({name: state[name] for name in state if files[name] == file}, f"base/{file}")
        Path("base", form).write_text(json.dumps({"weight_map": files}))
    else:
        save({"state_dict": state, "epoch": 3} if form.endswith(".ckpt") else state, f"base/{form}")
    return f"base/{form}" if form.startswith("last") else "base"


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    "form",
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json", "last.pt", "last.ckpt"],
)
def test_every_form_loads_everywhere(form, remote, tmp_path):
    path = publish(form)
    if remote:
        fsspec.filesystem("memory").put("base", f"/{tmp_path.name}/base", recursive=True)
        path = f"memory://{tmp_path.name}/{path}"
    drawbar.load_weights(loaded := tied(2), path)
    tiny.trainer(1, {"initial_checkpoint_dir": path}, model=(warm := tied(2)), optimizer={"use": "sgd", "lr": 0}).fit()
    data = drawbar.TensorSource(tiny.tensors())
    tiny.trainer(model=(evaluated := tied(2)), validation_data=data).evaluate(checkpoint=path)
    for model in (loaded, warm, evaluated):
        tiny.assert_same_weights(model, tied(1))


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_pickle_runs_no_code():
    torch.save({"model": tied(1).state_dict(), "hook": Touching()}, "last.pt")
    with pytest.raises(drawbar.CheckpointError, match="more than tensors and plain values"):
        drawbar.load_weights(tied(2), "last.pt")
    assert not Path("ran").exists()


def test_a_file_with_two_state_dicts_needs_a_choice():
    torch.save({"model": tied(1).state_dict(), "state_dict": tied(3).state_dict()}, "last.pt")
    with pytest.raises(drawbar.CheckpointError, match="Choose one of its entries with `weights`: model, state_dict"):
        drawbar.load_weights(tied(2), "last.pt")
    drawbar.load_weights(model := tied(2), "last.pt", weights="state_dict")
    tiny.assert_same_weights(model, tied(3))


def test_a_missing_shard_is_named_before_the_model_is_touched():
    path = publish("model.safetensors.index.json")
    Path("base/part-2.safetensors").unlink()
    with pytest.raises(drawbar.CheckpointError, match=r"part-2\.safetensors', which is missing"):
        drawbar.load_weights(model := tied(2), path, strict=False)
    tiny.assert_same_weights(model, tied(2))


def test_a_warm_start_that_loads_nothing_is_refused():
    torch.save({f"net.{name}": value for name, value in tied(1).state_dict().items()}, "last.pt")
    with pytest.raises(drawbar.ConfigError, match=r"nothing in last\.pt fits.*net\.0\.weight"):
        tiny.trainer(1, {"initial_checkpoint_dir": "last.pt", "warm_start": {"strict": False}}, model=tied(2)).fit()
