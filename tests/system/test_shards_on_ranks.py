"""Remote shards on real ranks with workers, each rank with a cache of its own as on separate machines."""

import json
from pathlib import Path

import pytest
import torch
import webdataset

import drawbar
import harness
from counting_relay import CountingRelay
from ranks import exported, on_ranks

RECIPE = """
import json, torch, drawbar

def model():
    return torch.nn.Linear(1, 1).double()

def loss(model, batch):
    return (model(batch["cls"][:, None].double() / 100) - 1).square().mean()

class Recorder:
    @drawbar.hookimpl
    def on_step_end(self, run):
        with open(f"{run.save_dir}-{run.rank}.keys", "a") as file:
            print(json.dumps(run.sample_keys), file=file)
"""
COUNTS, BAD = [700, 1100, 0, 13, 587], {5, 1000, 1001, 2399}


def keys_by_step(save_dir):
    by_rank = [map(json.loads, path.read_text().splitlines()) for path in Path().glob(f"{save_dir}-*.keys")]
    return [sorted(int(key) for keys in step for key in keys) for step in zip(*by_rank, strict=True)]


@pytest.mark.slow
def test_three_ranks_fetch_an_epoch_about_once_and_train_as_one_does(bucket, s3_server):
    Path("data").mkdir()
    numbers = iter(range(sum(COUNTS)))
    for shard, count in enumerate(COUNTS):
        with webdataset.TarWriter(f"data/{shard}.tar", mtime=0) as writer:
            for number in (next(numbers) for _ in range(count)):
                writer.write({"__key__": str(number), "cls": "bad" if number in BAD else number, "bin": bytes(2000)})
    harness.drawbar("shards", "index", "data")
    for path in filter(Path.is_file, Path("data").rglob("*")):
        drawbar.Location(f"{bucket}/{path}").write(path.read_bytes())
    Path("recipe.py").write_text(RECIPE)
    config = {
        "model": "recipe:model",
        "loss": "recipe:loss",
        "train_data": {"main": {"use": "webdataset", "shards": "data", "on_error": "skip", "cache_size": "2MB"}},
        "callbacks": {"recorder": {"use": "recipe:Recorder"}},
        "training": {"num_epochs": 1, "global_batch_size": 100, "save_dir": "one"},
    }
    Path("run.json").write_text(json.dumps(config))
    harness.drawbar("run", "run.json")
    changes = f"train_data.main.shards={bucket}/data/index.json", "training.num_workers=2", "training.save_dir=three"
    with CountingRelay(s3_server) as relay:
        ranks = on_ranks(
            3,
            "run",
            "run.json",
            *changes,
            env=relay.environment,
            env_of=lambda rank: {"XDG_CACHE_HOME": f"cache{rank}"},
        )

    steps = keys_by_step("three")
    assert steps == keys_by_step("one")
    assert sorted(key for keys in steps for key in keys) == sorted(set(range(sum(COUNTS))) - BAD)
    assert [harness.read_metrics(run)[-1]["train/dropped_samples"] for run in ("one", "three")] == [4, 4]
    assert all(f".tar: sample {key} has a 'cls' that cannot be decoded" in ranks.err for key in BAD)
    torch.testing.assert_close(exported("three"), exported("one"), rtol=0, atol=1e-10)
    assert 0.9 < relay.fetched / sum(path.stat().st_size for path in Path("data").glob("*.tar")) <= 1.2
    assert len(relay.answers) < sum(COUNTS) / 8
