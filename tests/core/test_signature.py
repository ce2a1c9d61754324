import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import drawbar
import tiny
from harness import ROOT, read_metrics

TOY = ROOT / "tests/support/toy/toy.yaml"


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("override", "change"),
    [
        ("model.width=9", "model.width: 8 -> 9"),
        ("optimizer.lr=0.5", "optimizer.lr: 0.01 -> 0.5"),
        ("optimizer.eps=0.5", "optimizer.eps: 1e-08 -> 0.5"),
        ("optimizer=sgd", 'optimizer: "adamw" -> "sgd"'),
        ("optimizer.groups={b: {match: '*.bias'}}", 'optimizer.groups.b.match: (not set) -> ["*.bias"]'),
        ("schedule.total_steps=40", "schedule.total_steps: 30 -> 40"),
        ("schedule=null", 'schedule: "cosine" -> (not set)'),
        ("train_data.main.seed=3", "train_data.main (content): "),
        ("train_data.main.size=81", "train_data.main (samples): 80 -> 81"),
        ("train_data.main.map=null", 'train_data.main.map: "toy_recipe:augment" -> (not set)'),
        ("train_data.main.shuffle=false", "train_data.main.shuffle: true -> false"),
        ("training.seed=1", "training.seed: 0 -> 1"),
        ("training.model_seed=1", "training.model_seed: (not set) -> 1"),
        ("training.global_batch_size=6", "training.global_batch_size: 8 -> 6"),
        ("training.max_grad_norm=null", "training.max_grad_norm: 1.0 -> null"),
        ("signature.tokenizer=v2", 'signature.tokenizer: (not set) -> "v2"'),
    ],
)
def test_a_change_in_what_is_computed_is_refused_until_accepted(override, change):
    drawbar.from_config(TOY).fit(stop_after=4)
    before = everything_in("run")
    with pytest.raises(drawbar.ConfigError, match="accept_changes=True") as caught:
        drawbar.from_config(TOY, [override]).fit()
    assert f"\n  {change}" in str(caught.value)
    assert everything_in("run") == before

    drawbar.from_config(TOY, [override]).fit(accept_changes=True, stop_after=6)
    logged = [json.loads(line) for line in Path("run/changes.jsonl").read_text().splitlines()]
    assert (5, change.partition(":")[0]) in [(row["step"], row["key"]) for row in logged]
    assert drawbar.from_config(TOY, [override]).fit(stop_after=7).step == 7


def test_an_accepted_change_applies_and_the_data_goes_on():
    drawbar.from_config(TOY, ["schedule=null"]).fit(stop_after=4)
    changes = ["schedule=null", "optimizer.lr=0.5", "training.global_batch_size=6"]
    drawbar.from_config(TOY, changes).fit(accept_changes=True, stop_after=6)
    row = read_metrics("run")[1]
    assert (row["train/lr"], row["train/samples"]) == (0.5, 4 * 8 + 2 * 6)


def test_the_rest_may_change_freely():
    drawbar.from_config(TOY).fit(stop_after=4)
    free = [
        "num_train_steps=6",
        "train_log_every_n=1",
        "eval_every_n=2",
        "checkpoint_every_n=1",
        "gradient_accumulation=1",
    ]
    others = [
        "callbacks=null",
        "validation_data=null",
        "precision=full",
        "backend=single",
        "optimizer.weight_decay=0.01",
    ]
    assert drawbar.from_config(TOY, [*(f"training.{each}" for each in free), *others]).fit().step == 6


def test_a_horizon_that_follows_the_budget_counts():
    tiny.trainer(4, {"save_dir": "run"}, schedule="cosine").fit()
    with pytest.raises(drawbar.ConfigError, match=r"schedule.total_steps: 4 -> 8\n.*follows the budget"):
        tiny.trainer(8, {"save_dir": "run"}, schedule="cosine").fit()
    assert tiny.trainer(8, {"save_dir": "run"}, schedule={"use": "cosine", "total_steps": 4}).fit().step == 8


def rows_of(path: str):
    arrays = np.load(path)
    return [{name: arrays[name][row] for name in arrays} for row in range(len(arrays["x"]))]


@pytest.mark.parametrize("use", ["tensors", rows_of])
def test_data_may_move_but_not_change(use):
    def fit(path, stop_after):
        return tiny.trainer(training={"save_dir": "run"}, train_data={"use": use, "path": path}).fit(
            stop_after=stop_after
        )

    np.savez("here.npz", **tiny.tensors())
    fit("here.npz", 2)
    shutil.move("here.npz", "there.npz")
    assert fit("there.npz", 4).step == 4
    np.savez("there.npz", **tiny.tensors(seed=1))
    with pytest.raises(drawbar.ConfigError, match=r"train_data.main \(content\)"):
        fit("there.npz", 6)


def test_live_objects_are_compared_as_far_as_they_can_be():
    tiny.trainer(training={"save_dir": "run"}).fit(stop_after=2)
    partly_frozen = tiny.network()
    partly_frozen[0].requires_grad_(False)
    with pytest.raises(drawbar.ConfigError, match=r"model \(trainable\): \"58 .* -> \"18 "):
        tiny.trainer(training={"save_dir": "run"}, model=partly_frozen).fit()
    with pytest.raises(drawbar.ConfigError, match='loss: "tiny:masked_loss" -> '):
        tiny.trainer(training={"save_dir": "run"}, loss=lambda model, batch: None).fit()


def test_an_option_that_a_new_version_adds_is_no_change():
    def build():
        return tiny.network()

    tiny.trainer(training={"save_dir": "run"}, model={"use": build}).fit(stop_after=2)

    def build(gain: float = 1.0):
        return tiny.network()

    with pytest.raises(drawbar.ConfigError, match=r"model\.gain"):
        tiny.trainer(training={"save_dir": "run"}, model={"use": build, "gain": 2}).fit()
    assert tiny.trainer(training={"save_dir": "run"}, model={"use": build}).fit().finished


def test_secrets_are_stored_nowhere_and_may_rotate(monkeypatch):
    overrides = [
        "vars.token=${oc.env:MY_TOKEN}",
        "signature.header='Bearer ${vars.token}'",
        "signature.size=${oc.env:SIZE}",
    ]
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setenv("SIZE", "small")
    drawbar.from_config(TOY, overrides).fit(stop_after=2)
    assert not any(b"hunter2" in content for content in everything_in("run").values())
    monkeypatch.setenv("MY_TOKEN", "hunter3")
    assert drawbar.from_config(TOY, overrides).fit(stop_after=3).step == 3
    monkeypatch.setenv("SIZE", "large")
    with pytest.raises(drawbar.ConfigError, match=r"signature\.size"):
        drawbar.from_config(TOY, overrides).fit()


@pytest.mark.parametrize("batch_size", [6, 24])
def test_num_epochs_holds_when_the_batch_size_changes(batch_size):
    training = {"save_dir": "run", "num_epochs": 10}
    tiny.trainer(None, training).fit(stop_after=20)
    for _ in range(2):
        result = tiny.trainer(None, training | {"global_batch_size": batch_size}).fit(accept_changes=True)
        assert (result.finished, result.metrics["train/epochs"]) == (True, 10)


@pytest.mark.parametrize(
    ("before", "after"), [(np.int64(1), np.int64(2)), ({"a"}, {"b"}), (torch.zeros(99), torch.ones(99))]
)
def test_arrays_and_sets_are_compared_by_value(before, after):
    for stop_after in (2, 3):
        tiny.trainer(training={"save_dir": "run"}, signature={"fact": before}).fit(stop_after=stop_after)
    with pytest.raises(drawbar.ConfigError, match=r"signature\.fact"):
        tiny.trainer(training={"save_dir": "run"}, signature={"fact": after}).fit()


def test_only_secrets_may_change_in_the_environment(monkeypatch):
    monkeypatch.setenv("TOKENIZER", "openai/gpt2")
    drawbar.from_config(TOY, ["signature.words=${oc.env:TOKENIZER}"]).fit(stop_after=1)
    monkeypatch.setenv("TOKENIZER", "google/bert")
    with pytest.raises(drawbar.ConfigError, match=r"signature\.words"):
        drawbar.from_config(TOY, ["signature.words=${oc.env:TOKENIZER}"]).fit()
