import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset

import drawbar
import harness
import tiny
from drawbar_webdataset import TarWriter, WebDataset

RECIPE = """
import json, os, signal, torch, drawbar

def model():
    return torch.nn.Linear(1, 1)

def jitter(sample):
    return {"x": torch.rand(1) + sample["cls"]}

def loss(model, batch):
    return model(batch["x"]).square().mean()

class Recorder:
    @drawbar.hookimpl
    def on_step_end(self, run):
        with open(f"{run.save_dir}.keys", "a") as file:
            print(json.dumps([run.step, run.sample_keys]), file=file)
        if run.step == int(os.environ.get("DIE_AT", 0)):
            while not os.path.exists(f"{run.save_dir}/checkpoints/step-000000005/manifest.json"):
                os.sched_yield()
            os.killpg(0, signal.SIGKILL)
"""


def keys_by_step(save_dir):
    """A step that was done again after a kill counts as it was done last."""
    return dict(map(json.loads, Path(f"{save_dir}.keys").read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("moved_to", ["data", "s3"])
def test_a_kill_in_mid_shard_with_workers_gives_each_sample_once(write_shards, shards, request, moved_to):
    written = write_shards([70, 3, 0, 101, 66])
    shards("index", "data")
    Path("recipe.py").write_text(RECIPE)
    config = {
        "model": "recipe:model",
        "loss": "recipe:loss",
        "train_data": {"main": {"use": "webdataset", "shards": "data", "lanes": 4, "map": "recipe:jitter"}},
        "callbacks": {"recorder": {"use": "recipe:Recorder"}},
        "training": {"num_epochs": 2, "global_batch_size": 16, "checkpoint_every_n": 5, "save_dir": "killed"},
    }
    Path("run.json").write_text(json.dumps(config))
    assert "240 samples, 15 steps an epoch" in harness.drawbar("run", "run.json", "training.save_dir=whole").out
    harness.drawbar("run", "run.json", "training.num_workers=2", env={"DIE_AT": 8}, code=-signal.SIGKILL)
    if moved_to == "s3":
        moved_to = request.getfixturevalue("bucket")
        for path in Path("data").rglob("*.*"):
            if path.is_file():
                drawbar.Location(f"{moved_to}/{path.relative_to('data')}").write(path.read_bytes())
    resumed = harness.drawbar(
        "run", "run.json", "training.num_workers=3", f"train_data.main.shards={moved_to}/index.json"
    )
    assert "from step 5" in resumed.out
    steps = keys_by_step("killed")
    epochs = [[key for step in range(first, first + 15) for key in steps[step]] for first in (1, 16)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [sample["__key__"] for sample in written]
    assert epochs[0] != epochs[1]
    assert steps == keys_by_step("whole")
    harness.assert_same_run("killed", "whole")


def trainer(steps, training=None, more=None, **options):
    return tiny.trainer(
        steps,
        {"global_batch_size": 10, "train_log_every_n": 1, **(training or {})},
        model=torch.nn.Linear(1, 1),
        loss=lambda model, batch: model(batch["cls"][:, None].float()).square().mean(),
        train_data={"main": {"use": "webdataset", "shards": "a.tar", **options}},
        **(more or {}),
    )


@pytest.fixture
def three_bad(write_tar):
    write_tar("a.tar", {f"{number}.cls": b"bad" if number in (3, 50, 51) else b"%d" % number for number in range(100)})


@pytest.mark.usefixtures("three_bad")
@pytest.mark.parametrize("training", [{}, {"num_workers": 2, "gradient_accumulation": 3}])
def test_undecodable_samples_are_dropped_and_counted_up_to_the_share(training):
    seen = tiny.Seen()
    result = trainer(20, training, {"callbacks": [seen]}, on_error="skip", max_skipped=0.03).fit()
    assert result.metrics["train/dropped_samples"] == 6
    assert sorted(int(key) for keys in seen.batches[:10] for key in keys) == sorted(set(range(100)) - {3, 50, 51})
    with pytest.raises(drawbar.DataError, match=r"3 of \d+ samples could not be decoded, .* max_skipped \(0\.02\)"):
        trainer(20, training, on_error="skip", max_skipped=0.02).fit()


@pytest.mark.usefixtures("three_bad")
def test_what_a_map_drops_does_not_count_as_undecodable():
    source = {"on_error": "skip", "max_skipped": 0.03, "map": lambda sample: sample if sample["cls"] % 2 else None}
    scoring = {"use": "webdataset", "shards": "a.tar", **source}
    more = {"validation_data": {"dev": scoring}, "inference_data": scoring, "output": "rows.jsonl"}
    job = trainer(10, None, {**more, "predict": lambda model, batch: {"label": batch["cls"]}}, **source)
    metrics = job.fit().metrics
    assert (metrics["train/dropped_samples"], metrics["eval/dev/dropped_samples"], job.predict().rows) == (52, 52, 48)


def test_other_content_is_refused_on_resume_and_a_small_epoch_is_one_step(write_tar, capsys):
    write_tar("a.tar", {"a.cls": b"1", "b.cls": b"2"})
    trainer(1, {"save_dir": "run"}).fit()
    assert "2 samples, 1 step an epoch" in capsys.readouterr().out
    write_tar("a.tar", {"a.cls": b"1", "b.cls": b"3"})
    with pytest.raises(drawbar.DrawbarError, match=r"train_data\.main \(content\)"):
        trainer(2, {"save_dir": "run"}).fit()


def test_inference_writes_shards_that_join_with_its_input(write_tar):
    write_tar("a.tar", {f"x/{number}.cls": b"%d" % number for number in range(25)})
    drawbar.Trainer(
        model=torch.nn.Identity(),
        inference_data={"use": "webdataset", "shards": "a.tar"},
        predict=lambda model, batch: {"twice": 2 * batch["cls"]},
        output={"use": "tar", "path": "scores", "rows_per_part": 10},
        training={"save_dir": "run", "global_batch_size": 5},
    ).predict()
    parts = sorted(map(str, Path("scores").glob("*.tar")))
    rows = [(row["__key__"], row["twice.npy"]) for row in webdataset.WebDataset(parts, shardshuffle=False).decode()]
    assert (len(parts), rows) == (3, [(f"x/{number}", 2 * number) for number in range(25)])
    assert [(row["__key__"], row["twice.npy"]) for row in WebDataset("scores")] == rows


def written(*rows):
    with open("out.tar", "wb") as file:
        TarWriter().write(iter(rows), file)
    return list(WebDataset("out.tar", decode="rgb8"))


def test_the_writer_keeps_each_kind_of_value():
    image = np.random.default_rng(0).integers(0, 256, (3, 4, 5), np.uint8)
    values = {"Text": "猫", "raw": b"\0", "tree": {"a": [np.float32(1), None]}, "cls": np.int64(3), "_count": 2}
    (row,) = written({"__key__": 7, "score": float("nan"), "half": np.ones(2, np.float16), "out.png": image, **values})
    np.testing.assert_array_equal(row.pop("out.png"), image.transpose(1, 2, 0))
    np.testing.assert_array_equal(row.pop("half.npy"), np.ones(2, np.float16), strict=True)
    assert np.isnan(row.pop("score.npy"))
    expected = {"text.txt": "猫", "raw.bin": b"\0", "tree.json": {"a": [1, None]}, "cls": 3, "_count.json": 2}
    assert row == {"__key__": "7", **expected}


def test_the_writer_keeps_each_row_apart_whatever_its_key():
    keys = ["v1.0/a", "a.jpg", "../up", "/root", "", "__meta__/a", "same", "same", "same~2", "猫" * 200]
    rows = written(*({"__key__": key, "n": number} for number, key in enumerate(keys)))
    assert [row["n.json"] for row in rows] == list(range(len(keys)))
    assert [row["__key__"] for row in rows[:4]] == ["v1.0/a", "a%2Ejpg", "%2E%2E%2Fup", "%2Froot"]


@pytest.mark.parametrize("fields", [{"a/b": 1}, {"a": 1, "A": 2}, {"a": [b""]}, {"png": np.zeros(3)}, {}])
def test_the_writer_refuses_what_a_shard_cannot_hold(fields):
    with pytest.raises(drawbar.ConfigError, match="output: "):
        written({"__key__": "a", **fields})
