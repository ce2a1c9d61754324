import hashlib
import json
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

import drawbar
from drawbar_hf import NextTokenLoss, forward, grouping
from harness import Command, assert_same_run, checkpoint_steps, saved_tensors, wait_until
from tiny_transformers import completions, fine_tuning, save_model, write_rows

STALL = """
import os, pathlib, time, drawbar

class Stall:
    @drawbar.hookimpl
    def on_step_end(self, run):
        with open("steps", "a") as steps:
            print(run.step, file=steps)
        if run.step == 7 and "STALL" in os.environ:
            pathlib.Path("stalled").touch()
            time.sleep(300)
"""


@pytest.fixture
def base():
    """Large enough that checkpoints share it."""
    return save_model("base", vocab_size=12_000)


def test_the_checkpoints_of_a_lora_run_do_not_write_the_base_again(base):
    def shared():
        return {
            file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in Path("run/checkpoints/frozen").iterdir()
        }

    keys = fine_tuning(base, completions(8), model={"lora": {"r": 2}}, training={"checkpoint_every_n": 1})
    drawbar.Trainer(**keys).fit(stop_after=1)
    first = shared()
    drawbar.Trainer(**keys).fit()
    assert shared() == first
    assert checkpoint_steps("run") == [1, 2, 3, 4, 5, 6]
    assert all(".lora_" in name for step in range(1, 7) for name in saved_tensors("run", step=step))
    written = sum(file.stat().st_size for file in Path("run/checkpoints").rglob("*.*"))
    assert written < 1.5 * Path(base, "model.safetensors").stat().st_size
    (file,), original = first, safetensors.torch.load_file(f"{base}/model.safetensors")
    kept = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): tensor
        for name, tensor in safetensors.torch.load_file(file).items()
    }
    torch.testing.assert_close(kept, original, rtol=0, atol=0)


@pytest.mark.parametrize("stored_with_groups", [False, True])
def test_a_stored_run_goes_on_with_the_dropout_masks_that_it_would_have_drawn(stored_with_groups, monkeypatch):
    def trainer(name):
        keys = fine_tuning(model, completions(16), training={"save_dir": name, "global_batch_size": 8})
        return drawbar.Trainer(**keys, validation_data={"dev": keys["train_data"]})

    model = save_model("noisy", resid_pdrop=0.2)
    monkeypatch.setattr(grouping, "_CALL_ON_CPU", (0, 0))
    with monkeypatch.context() as earlier:
        if not stored_with_groups:
            earlier.setattr(forward, "groups_for", lambda *_: [grouping.WHOLE])
            earlier.delattr(NextTokenLoss, "state_dict")
            earlier.delattr(NextTokenLoss, "load_state_dict")
        trainer("unbroken").fit()
        trainer("run").fit(stop_after=2)
    if not stored_with_groups:  # such a run has no probe either
        manifest = json.loads((file := Path("run/checkpoints/step-000000002/manifest.json")).read_text())
        del manifest["probe"], manifest["sha256"]
        digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
        file.write_text(json.dumps(manifest | {"sha256": digest}))
    trainer("run").fit(stop_after=4)
    trainer("run").fit()
    trainer("run").evaluate()  # which compares the probe too
    torch.testing.assert_close(saved_tensors("run"), saved_tensors("unbroken"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_killed_run_with_lora_dropout_packing_and_workers_ends_with_the_same_bits(base):
    Path("stalling.py").write_text(STALL)
    keys = fine_tuning(
        base,
        completions(40),
        model={"lora": {"r": 4, "lora_dropout": 0.2}, "config": {"resid_pdrop": 0.1, "attn_pdrop": 0.1}},
        source={"pack": True},
        training={"num_train_steps": 12, "checkpoint_every_n": 4, "gradient_accumulation": 2, "num_workers": 1},
        callbacks={"stall": "stalling:Stall"},
    )
    Path("c.yaml").write_text(yaml.safe_dump(keys))
    with Command("run", "c.yaml", env={"STALL": 1}) as command:
        wait_until(lambda: command.poll() is not None or (Path("stalled").exists() and checkpoint_steps("run")))
        command.kill()
        assert command.wait().code == -signal.SIGKILL, command.err
    assert checkpoint_steps("run") == [4]
    drawbar.from_config("c.yaml", ["train_data.cache_dir=new_cache"]).fit()
    assert Path("steps").read_text().split() == [str(step) for step in [*range(1, 8), *range(5, 13)]]
    drawbar.from_config("c.yaml", ["training.save_dir=unbroken"]).fit()
    assert_same_run("run", "unbroken")


def test_a_resume_takes_moved_rows_and_refuses_changed_ones(gpt2):
    keys = fine_tuning(gpt2, rows := completions(8))
    drawbar.Trainer(**keys).fit(stop_after=2)
    keys["train_data"]["path"] = write_rows("moved.jsonl", rows)
    assert drawbar.Trainer(**keys).fit(stop_after=4).step == 4
    rows[5]["completion"] += " cat"
    write_rows("moved.jsonl", rows)
    with pytest.raises(drawbar.DrawbarError, match=r"train_data.* \(content\)"):
        drawbar.Trainer(**keys).fit()
