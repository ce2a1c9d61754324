"""A worker that does not return is named, and does not keep a signal from saving the job."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import drawbar
import tiny
from drawbar.base.storage import Location
from drawbar.checkpoint.store import CheckpointStore
from drawbar.data import workers

pytestmark = pytest.mark.slow

ROWS = [{name: values[row] for name, values in tiny.tensors().items()} for row in range(24)]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(workers, "_POLL_IN_S", 0.01)
    monkeypatch.setattr(workers, "_SLOW_AFTER_IN_S", 0.05)


def stalling():
    """The first read of row 13 does not return. The trainer gets SIGTERM once it has warned of that."""

    def stall(sample):
        if sample["row"] == 13 and not Path("stalled").exists():
            Path("stalled").touch()
            time.sleep(600)
        return sample

    return drawbar.Data(ROWS, map=stall, shuffle=False)


@pytest.fixture
def terminated_when_named(caplog):
    def terminate(record):
        if "samples 12, 13" in record.getMessage() and not (sent := Path("sent")).exists():
            sent.touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return True

    caplog.handler.addFilter(terminate)
    yield
    caplog.handler.removeFilter(terminate)


@pytest.mark.parametrize("key", ["train_data", "validation_data"])
def test_training_saves_and_resumes_exactly(key, terminated_when_named, caplog):
    def trainer(save_dir):
        training = {"global_batch_size": 4, "num_workers": 1, "eval_every_n": 3, "save_dir": save_dir}
        return tiny.trainer(6, training, **{key: stalling()})

    with pytest.raises(SystemExit, match="143"):
        trainer("cut").fit()
    assert f"has been reading {key}, samples 12, 13, 14, 15 for" in caplog.text
    assert CheckpointStore(Location("cut")).resumable_steps() == [3]
    cut, whole = trainer("cut"), trainer("whole")
    assert cut.fit().step == whole.fit().step == 6
    assert all(map(torch.equal, cut.model.parameters(), whole.model.parameters()))


def test_inference_saves_its_rows(terminated_when_named):
    def predict():
        keys = {"inference_data": stalling(), "predict": lambda model, batch: {"row": batch["row"]}}
        trainer = tiny.trainer(1, {"global_batch_size": 4, "num_workers": 1}, output="out.jsonl", **keys)
        trainer.predict(checkpoint="none")

    with pytest.raises(SystemExit, match="143"):
        predict()
    predict()
    assert [json.loads(line)["row"] for line in Path("out.jsonl").read_text().splitlines()] == list(range(24))


def test_a_slow_read_is_named_and_waited_for(caplog):
    data = drawbar.Data(ROWS, map=lambda sample: time.sleep(0.3 if sample["row"] == 5 else 0) or sample, shuffle=False)
    assert tiny.trainer(2, {"global_batch_size": 4, "num_workers": 1}, train_data=data).fit().finished
    assert "Data worker 0" in caplog.text
