"""Whatever happens on one rank, all end soon and in the same way, and the cause is shown once."""

import signal
from pathlib import Path

import pytest

import rank_recipe as recipe
from harness import checkpoint_steps, read_metrics, wait_until
from rank_recipe import write_config
from ranks import Ranks, on_ranks

pytestmark = pytest.mark.slow

FSDP = {"use": "fsdp", "units": "Block"}
BACKENDS = pytest.mark.parametrize("backend", ["ddp", FSDP], ids=["ddp", "fsdp"])
SOON_IN_S = 60  # the collectives' own timeout is half an hour


def with_events(*events, **changes):
    callbacks = {f"event{number}": {"use": "rank_recipe:Event", **event} for number, event in enumerate(events)}
    return write_config(callbacks=callbacks, **changes)


@BACKENDS
def test_requests_and_records_of_one_rank_hold_for_all(backend):
    events = {"what": "checkpoint", "step": 1}, {"what": "record", "rank": 2, "step": 2}, {"what": "stop"}
    on_ranks(3, "run", with_events(*events, backend=backend))
    assert checkpoint_steps("run") == [1, 3]
    assert [row["train/lonely"] for row in read_metrics("run")] == [3.0]


@BACKENDS
def test_sigterm_to_one_rank_saves_and_ends_all(backend):
    on_ranks(3, "run", with_events({"what": "SIGTERM", "rank": 2}, backend=backend), code=128 + signal.SIGTERM)
    assert checkpoint_steps("run") == [3]


@BACKENDS
@pytest.mark.parametrize("rank", [0, 2])
def test_an_error_is_shown_once_with_its_rank(backend, rank):
    ranks = on_ranks(3, "run", with_events({"what": "raise", "rank": rank}, backend=backend), code=1, limit=SOON_IN_S)
    assert ranks.err.startswith(f"error on rank {rank}:\nTraceback")
    assert ranks.err.count("Traceback") == ranks.err.count("ValueError: the tape snapped") == 1
    assert ranks.err == ranks[rank].err


UPLOAD = """
import os, time, drawbar
class Upload:
    @drawbar.hookimpl
    def on_step_end(self, run):
        raise ValueError("on every rank")
    @drawbar.hookimpl
    def on_job_end(self, run):
        if run.rank == 0:
            time.sleep(2)
            os.mkdir("uploaded")
"""


def test_no_rank_exits_while_another_with_the_same_error_is_in_its_hooks():
    Path("upload.py").write_text(UPLOAD)
    with Ranks(2, "run", write_config(callbacks={"upload": "upload:Upload"})) as ranks:
        wait_until(lambda: ranks.codes != [None, None])
        assert Path("uploaded").exists()


def test_bad_input_on_one_rank_gives_all_exit_code_2():
    ranks = on_ranks(3, "run", with_events({"what": "refuse"}), code=2, limit=SOON_IN_S)
    assert ranks.err == "error on rank 1: the tape snapped\nRaised by callbacks.event0 in on_step_end.\n"


def test_an_error_on_every_rank_is_shown_once():
    config = write_config(loss={"use": "rank_recipe:nan_on", "index": 9}, training={"on_nonfinite": "stop"})
    ranks = on_ranks(3, "run", config, code=1, limit=SOON_IN_S)
    assert ranks.err.count("error") == ranks.err.count("not finite") == 1


@pytest.mark.parametrize(("backend", "rank"), [("ddp", 0), ("ddp", 2), (FSDP, 1)], ids=str)
def test_a_rank_that_dies_is_named_once(backend, rank):
    with Ranks(3, "run", with_events({"what": "SIGKILL", "rank": rank}, backend=backend)) as ranks:
        ranks.wait(SOON_IN_S)
    assert ranks.codes == [-signal.SIGKILL if each == rank else 1 for each in range(3)]
    (message,) = [line for line in ranks.err.splitlines() if line.startswith("error")]
    assert message.startswith(f"error: rank {rank} ")
    assert "died" in message
    assert "Traceback" not in ranks.err


def test_a_rank_that_leaves_early_is_named():
    with Ranks(2, "run", with_events({"what": "exit"})) as ranks:
        ranks.wait(SOON_IN_S)
    assert ranks.codes == [1, 0]
    assert "rank 1 died or left the job early" in ranks.err


def test_a_failure_ends_a_rank_that_is_busy_elsewhere():
    config = with_events({"what": "sleep", "rank": 0}, {"what": "raise"})
    assert on_ranks(2, "run", config, code=1, limit=SOON_IN_S).err.count("ValueError: the tape snapped") == 1


def test_a_rank_that_freezes_is_named():
    with Ranks(2, "run", with_events({"what": "SIGSTOP"}, backend={"use": "ddp", "timeout_in_s": 8})) as ranks:
        wait_until(Path("happened.SIGSTOP").exists)
        assert ranks[0].wait(SOON_IN_S).code == 1
    assert ranks.err.count("error: rank 1 ") == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.5", "optimizer.lr: 0.05 on rank 0, 0.5 on rank 1"),
        ("training.eval_every_n=7", "training.eval_every_n: 1000 on rank 0, 7 on rank 1"),
        ("train_data.size=41", "train_data.main"),
        ("model={use: 'rank_recipe:Net', spare: true}", "model (rare.weight): (not set) on rank 0"),
        ("backend=fsdp", 'backend: "DDP" on rank 0, "FSDP" on rank 1'),
    ],
)
def test_ranks_that_differ_are_refused_before_anything_is_written(override, message):
    ranks = on_ranks(2, "run", write_config(), per_rank={1: [override]}, code=2, limit=SOON_IN_S)
    assert ranks.err.count("rank 1 differs from rank 0") == 1
    assert message in ranks.err
    assert not Path("run").exists()


def test_ranks_may_differ_in_their_workers():
    on_ranks(2, "run", write_config(), per_rank={1: ["training.num_workers=1"]})
    assert checkpoint_steps("run") == [recipe.STEPS]


def test_a_unit_that_one_rank_skips_is_named():
    train_data = {"use": "rank_recipe:rows", "targets_every": 13}
    config = write_config(backend=FSDP, loss="rank_recipe:zero_without_the_model", train_data=train_data)
    ranks = on_ranks(3, "run", config, code=2, limit=SOON_IN_S)
    assert ranks.err.count("Every rank must run the same units") == 1
    assert "run blocks.0" in ranks.err
    assert "end the forward pass" in ranks.err


def test_ranks_that_leave_the_order_of_earlier_steps_are_stopped_before_the_update():
    loss = {"use": "rank_recipe:reversed_later", "ranks": [1, 2]}
    config = write_config(backend=FSDP, loss=loss, training={"train_log_every_n": 1})
    ranks = on_ranks(3, "run", config, code=2, limit=SOON_IN_S)
    assert ranks.err.count("rank 1 is about to run blocks.1, but rank 0 to run blocks.0") == 1
    assert [row["step"] for row in read_metrics("run")] == [1, 2]


def test_an_error_inside_a_unit_on_one_rank_is_not_taken_for_a_mismatch():
    config = write_config(backend=FSDP, loss="rank_recipe:too_narrow_on_rank_1")
    ranks = on_ranks(3, "run", config, code=1, limit=SOON_IN_S)
    assert ranks.err.startswith("error on rank 1:")
    assert ranks.err.count("cannot be multiplied") == 1


def test_a_rank_that_never_joins():
    config = write_config(backend={"use": "ddp", "timeout_in_s": 1})
    ranks = on_ranks(1, "run", config, env={"WORLD_SIZE": 2}, code=1, limit=SOON_IN_S)
    assert "error: the 2 ranks could not meet at 127.0.0.1:" in ranks.err
