"""`micro_batch_size` and `deterministic`, on real ranks."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import drawbar
from drawbar.base.storage import Location
from drawbar.checkpoint.weights import open_weights
from drawbar.testing.processes import on_ranks
from drawbar.testing.rules import ContractViolation
from harness import read_metrics
from same_bits_cases import CASES, STEPS, fit, language

pytestmark = pytest.mark.slow


def weights(save_dir):
    stored, _ = open_weights(Location(str(save_dir)))
    return {name: section.read(value) for name, (section, value) in stored.items()}


def rows(save_dir):
    return json.dumps(read_metrics(save_dir), sort_keys=True, indent=1)


def assert_same_bits(save_dir, reference):
    torch.testing.assert_close(
        weights(save_dir), weights(reference), rtol=0, atol=0, msg=lambda text: f"{save_dir}: {text}"
    )
    assert rows(save_dir) == rows(reference), save_dir


def two_more_steps(stop_after, workers, pipes):
    dist.init_process_group("gloo")  # once for all cases
    for name in CASES:
        fit(name, "moved", stop_after, "ddp", num_workers=workers if name == "transformer" else 0)
    if pipes.world_size == 3:  # a backend without all_to_all
        fit("state", "pipes", backend=pipes)
    if pipes.world_size == 2:
        fit("transformer", "fsdp", backend={"use": "fsdp", "units": ["1"]})


def test_a_run_ends_with_the_same_bits_however_its_ranks_and_workers_change():
    """Stops fall inside logging windows, and each number of ranks trains, logs or evaluates."""
    for name in CASES:
        fit(name, "whole")
        fit(name, "moved", stop_after=1)
    for count, stop_after, workers in [(3, 4, 0), (2, 5, 2), (4, STEPS, 1)]:
        on_ranks(functools.partial(two_more_steps, stop_after, workers), count, 250)
    for name in CASES:
        assert_same_bits(f"moved/{name}", f"whole/{name}")
    assert_same_bits("pipes/state", "whole/state")
    assert 0 < read_metrics("whole/fp16")[-2]["train/skipped_steps"] < STEPS
    losses = [[row.get("eval/live/loss", 0) for row in read_metrics(f"{run}/transformer")] for run in ("fsdp", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)  # other dropout masks would move them by percents


class Kills:
    @drawbar.hookimpl
    def on_step_end(self, run):
        if run.step == 6 and run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def train(save_dir, backend=None, callbacks=None, **training):
    keys = language(backend=backend, callbacks=callbacks)
    keys["training"] = keys["training"] | {"save_dir": save_dir, "checkpoint_every_n": 2} | training
    with drawbar.Trainer(**keys) as trainer:
        trainer.fit()
        return trainer


def test_a_run_killed_on_three_ranks_goes_on_is_forked_and_is_replayed_on_others():
    train("whole")
    with pytest.raises((ContractViolation, drawbar.DrawbarError, RuntimeError)):
        on_ranks(lambda _: train("killed", "ddp", [Kills()]) and None, 3, 120)
    assert not list(Path("killed").glob("checkpoints/*6/manifest.json"))
    shutil.copytree("killed", "as killed")
    fork = {"fork_from": {"run": "as killed", "step": 3}}
    on_ranks(lambda _: train("killed", "ddp") and train("fork", "ddp", **fork) and None, 2, 120)
    assert_same_bits("killed", "whole")
    torch.testing.assert_close(weights("fork"), weights("whole"), rtol=0, atol=0)
    keys = language(backend="fsdp")
    assert drawbar.Trainer(**keys | {"training": keys["training"] | {"save_dir": "killed"}}).replay(3).match == "same"
