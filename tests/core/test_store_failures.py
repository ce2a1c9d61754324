"""A store that goes away, a disk that is full, and the lease that stands in for a lock on an object store."""

import errno
import functools
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import drawbar
import harness
from flaky_proxy import FlakyProxy
from harness import Command, assert_same_run, checkpoint_steps, wait_until
from scoring_recipe import assert_scores, files_of, held_at, model_at, read_output, write_config

pytestmark = pytest.mark.slow

RUN = ["run", "job.yaml"]
GATE = "callbacks.gate={use: 'scoring_recipe:Gate', at: [6]}"


@pytest.fixture
def proxy(s3_server):
    proxy = FlakyProxy(s3_server.port)
    # The client's own retries would only make these tests slow.
    proxy.env = s3_server.environment(proxy.endpoint) | {"AWS_MAX_ATTEMPTS": 1}
    yield proxy
    proxy.stop()


@pytest.fixture
def unbroken():
    drawbar.from_config(write_config(), ["training.save_dir=unbroken"]).fit()
    return "unbroken"


@pytest.fixture
def save_dir(bucket, unbroken):
    write_config(training={"save_dir": f"{bucket}/run", "lock_lease_in_s": 1})
    return f"{bucket}/run"


def assert_one_clear_error(command, text):
    assert "Traceback" not in command.err
    (error,) = [line for line in command.err.splitlines() if line.startswith("error")]
    assert text in error


def test_training_outlasts_a_store_that_goes_away_for_a_while(save_dir, proxy, unbroken):
    # With a fresh lease and the first save tidied up, the request that meets the outage is a checkpoint's.
    with Command(*RUN, GATE, "training.lock_lease_in_s=600", env=proxy.env) as trainer:
        with held_at(6):
            assert checkpoint_steps(save_dir) == [4]
            proxy.go_away()
        wait_until(lambda: any("checkpoints/" in line and "Trying again" in line for line in trainer.err.splitlines()))
        proxy.come_back()
        assert trainer.wait().code == 0, trainer.err
    assert_same_run(save_dir, unbroken)
    assert ".lease" not in files_of(save_dir)


def test_a_store_that_stays_away_fails_the_run_and_leaves_the_last_checkpoint_valid(save_dir, proxy, unbroken):
    with Command(*RUN, GATE, "training.storage_retry_in_s=0.5", env=proxy.env) as trainer:
        with held_at(6):
            wait_until(lambda: checkpoint_steps(save_dir) == [4])
            proxy.go_away()
        assert trainer.wait().code == 1
    assert_one_clear_error(trainer, "could not be reached for 0.5 s")
    resumed = harness.drawbar(*RUN)
    assert "holds a lease" in resumed.err
    assert "from step 4" in resumed.out
    assert_same_run(save_dir, unbroken)


@pytest.mark.parametrize("mode", ["train", "evaluate", "inference"])
def test_a_store_that_is_away_from_the_start_is_no_mistake_in_the_config(bucket, proxy, mode):
    write_config(training={"save_dir": f"{bucket}/run", "storage_retry_in_s": 0})
    proxy.go_away()
    assert_one_clear_error(harness.drawbar(*RUN, "--mode", mode, env=proxy.env, code=1), "could not be reached")


def test_a_bucket_that_does_not_exist_is_a_mistake_in_the_config(bucket):
    write_config(training={"save_dir": f"{bucket}-missing/run"})
    assert_one_clear_error(harness.drawbar(*RUN, code=2), "training.save_dir: cannot write to s3://")


def test_a_watcher_outlasts_a_store_that_goes_away(save_dir, proxy):
    harness.drawbar(*RUN, "--stop-after", 4)
    with Command(*RUN, "--mode", "evaluate", "--watch", "--set", "dev", env=proxy.env) as watcher:
        wait_until(lambda: "Step 4" in watcher.out)
        proxy.go_away()
        harness.drawbar(*RUN)
        wait_until(lambda: "Trying again" in watcher.err)
        proxy.come_back()
        assert watcher.wait().code == 0, watcher.err
    assert [row["step"] for row in harness.read_metrics(f"{save_dir}/eval")] == [4, 12]


@pytest.mark.parametrize("name", ["scores", "scores.jsonl"])
def test_inference_into_a_bucket_goes_on_after_the_store_stayed_away(bucket, proxy, unbroken, name):
    write_config(training={"save_dir": unbroken, "lock_lease_in_s": 1})
    command = [*RUN, "--mode", "inference", f"output={{path: '{bucket}/{name}', rows_per_part: 25}}"]
    with Command(*command, "training.storage_retry_in_s=0.5", env=proxy.env | {"HOLD_AT": 60}) as job:
        with held_at(60):
            proxy.go_away()
        assert job.wait().code == 1
    assert_one_clear_error(job, "could not be reached")
    assert "after 50 rows" in harness.drawbar(*command).out
    assert_scores(read_output(f"{bucket}/{name}"), model_at(12, unbroken))


def test_a_second_trainer_is_refused_while_the_lease_is_renewed(save_dir, unbroken):
    with Command(*RUN, GATE, "training.lock_lease_in_s=6") as first:
        with held_at(6):
            assert_one_clear_error(harness.drawbar(*RUN, code=2), f"is in use by process {first.pid}")
        assert first.wait().code == 0
    assert_same_run(save_dir, unbroken)


def test_a_stalled_trainer_loses_its_lease_and_harms_nothing_when_it_wakes(save_dir, unbroken):
    with Command(*RUN, GATE) as stalled:
        with held_at(6):
            wait_until(lambda: checkpoint_steps(save_dir) == [4])
            os.kill(stalled.pid, signal.SIGSTOP)
            harness.drawbar(*RUN)
            successors = files_of(save_dir)
            os.kill(stalled.pid, signal.SIGCONT)
        assert stalled.wait().code == 1
    assert_one_clear_error(stalled, "took over")
    assert files_of(save_dir) | {".lease": None} == successors | {".lease": None}  # a renewal may have been under way
    assert_same_run(save_dir, unbroken)


def test_a_disk_that_is_too_full_for_a_checkpoint_fails_the_run_and_leaves_the_last_one_valid(unbroken):
    full = "callbacks.full={use: 'scoring_recipe:FullDisk', after_step: 4, most_bytes: 4000}"
    assert_one_clear_error(harness.drawbar(*RUN, full, code=1), "step-000000008 failed: cannot write")
    assert not list(Path("run").rglob("*.partial"))
    assert "from step 4" in harness.drawbar(*RUN).out
    assert_same_run("run", unbroken)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_disk_that_is_too_full_for_a_row_of_metrics_does_too(unbroken):
    with Command(*RUN, GATE) as trainer:
        with held_at(6):
            wait_until(lambda: checkpoint_steps("run") == [4])
            os.rename("run/metrics.jsonl", "metrics.jsonl")
            os.symlink("/dev/full", "run/metrics.jsonl")
        assert trainer.wait().code == 1
    assert_one_clear_error(trainer, "cannot write run/metrics.jsonl: No space left on device")
    os.replace("metrics.jsonl", "run/metrics.jsonl")
    assert "from step 4" in harness.drawbar(*RUN).out
    assert_same_run("run", unbroken)


@pytest.mark.parametrize(("mode", "what"), [("evaluate", "eval/results"), ("inference", "a temporary file in")])
def test_a_full_disk_fails_the_other_modes_clearly(unbroken, mode, what):
    command = [*RUN, "--mode", mode, "training.save_dir=unbroken"]
    full = f"callbacks.full={{use: 'scoring_recipe:FullDisk', most_bytes: {200 if mode == 'evaluate' else 3000}}}"
    assert_one_clear_error(failed := harness.drawbar(*command, full, code=1), what)
    assert mode == "inference" or "loss" in failed.out  # the table is shown all the same
    harness.drawbar(*command)


def test_a_removal_that_fails_in_a_resume_is_explained(unbroken, monkeypatch):
    trainer = functools.partial(drawbar.from_config, write_config())
    trainer().fit(stop_after=4)
    Path("run/checkpoints/step-000000008").mkdir()  # a save that was cut off

    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", fail)
        with pytest.raises(drawbar.DrawbarError, match=r"cannot remove .*step-000000008: Input/output error"):
            trainer().fit()
    trainer().fit()
    assert_same_run("run", unbroken)


def test_a_store_that_refuses_access_is_not_asked_again(monkeypatch):
    def refuse(*arguments, **options):
        asked.append(arguments)
        raise PermissionError("Access Denied")

    asked, file = [], drawbar.Location("memory://refusing/file")
    monkeypatch.setattr(file.fs, "cat_file", refuse)
    with pytest.raises(drawbar.StorageError, match="access to memory://refusing/file is denied"):
        file.read()
    assert len(asked) == 1


def test_two_writers_of_one_local_file_never_mix():
    def slowly(byte):
        for _ in range(5):
            yield byte * 10_000
            time.sleep(0.001)

    def write(byte):
        for _ in range(10):
            drawbar.Location("file").write(slowly(byte))
            seen.append(Path("file").read_bytes())

    seen, threads = [], [threading.Thread(target=write, args=(byte,)) for byte in (b"a", b"b", b"c")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(seen) == 30
    assert all(content == content[:1] * 50_000 for content in seen)
    assert os.listdir() == ["file"]


def test_a_request_that_fails_slowly_is_still_tried_again(monkeypatch):
    location, tries = drawbar.Location("memory://slow", retry_in_s=0.3), []

    def slow_to_fail(*_, **__):
        tries.append(len(tries) or time.sleep(0.4))
        if len(tries) == 1:
            raise ConnectionError
        return b"content"

    monkeypatch.setattr(location.fs, "cat_file", slow_to_fail)
    assert location.read() == b"content"
