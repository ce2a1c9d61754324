"""`--nproc`, a user's own torchrun on two nodes, and srun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import drawbar as api
import rank_recipe as recipe
from drawbar_distributed.placement import Placement, find_placement, first_host
from harness import LIMIT_IN_S, ROOT, Command, checkpoint_steps, drawbar, read_metrics, wait_until
from rank_recipe import assert_near, mean_of, plain_loop, seen, write_config
from ranks import exported, free_port, on_nodes, on_ranks

FSDP = {"use": "fsdp", "units": "Block"}
SLURM = {
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[007-008]",
}


def event(what):
    return {"event": {"use": "rank_recipe:Event", "what": what}}


@pytest.mark.slow
def test_nproc_saves_on_sigterm_and_goes_on():
    config = write_config(training={"num_train_steps": 10**6})
    with Command("run", config, "--nproc", 2) as command:
        wait_until(lambda: "step" in command.out.partition("train  loss")[2] or command.poll() is not None)
        os.kill(command.pid, signal.SIGTERM)
        command.wait()
    assert command.code == 128 + signal.SIGTERM, command.err
    assert "Traceback" not in command.err
    (step,) = checkpoint_steps("run")
    command = drawbar("run", config, f"training.num_train_steps={step + 2}", "--nproc=3")
    assert command.out.count("Finished") == 1
    assert command.err == ""
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen()), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "code", "message"),
    [("refuse", 2, "error on rank 1: the tape snapped"), ("SIGKILL", 1, "error: rank 1 ")],
)
def test_nproc_shows_a_failure_once(what, code, message):
    command = drawbar("run", write_config(callbacks=event(what)), "--nproc", 2, code=code)
    assert command.err.count(message) == command.err.count("error") == 1
    assert "Traceback" not in command.err


@pytest.mark.slow
def test_nproc_explains_a_disk_that_is_too_full_for_the_report_to_torchrun():
    callbacks = {"full": {"use": "scoring_recipe:FullDisk", "most_bytes": 20}}
    command = [sys.executable, "-m", "drawbar", "run", write_config(callbacks=callbacks), "--nproc=2"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/support")}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=LIMIT_IN_S)  # pipes never fill
    assert ended.returncode == 1
    assert "cannot write run/.rank-check: File too large" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.slow
def test_nproc_shows_a_mistake_from_before_the_rendezvous_once():
    command = drawbar("run", write_config(), "model=rank_recipe:Nett", "--nproc", 2, code=2)
    assert command.err.count("error") == command.err.count("Nett") == 1


@pytest.mark.slow
def test_ranks_do_not_outlive_a_killed_command():
    with Command("run", write_config(callbacks=event("sleep")), "--nproc", 2) as command:
        wait_until(lambda: Path("happened.sleep").exists() and Path("happened.sleep").read_text())
        os.kill(command.pid, signal.SIGKILL)
    status = Path(f"/proc/{Path('happened.sleep').read_text()}/stat")

    def gone():
        try:
            return status.read_text().rpartition(") ")[2][0] == "Z"
        except OSError:
            return True

    wait_until(gone, 30)
    drawbar("run", "run.json")  # the lock is free as well


@pytest.mark.slow
def test_nproc_inside_another_launcher_is_refused():
    command = drawbar("run", write_config(), "--nproc", 3, env={"WORLD_SIZE": 2, "RANK": 0}, code=2)
    assert "already started 2 ranks" in command.err


@pytest.mark.slow
def test_two_nodes_on_s3_never_offer_a_checkpoint_that_one_rank_failed_to_upload(bucket):
    callbacks = {"seen": {"use": "rank_recipe:Seen"}, "outage": {"use": "rank_recipe:Outage", "rank": 2, "step": 4}}
    training = {"save_dir": f"{bucket}/run", "checkpoint_every_n": 2, "storage_retry_in_s": 1, "lock_lease_in_s": 5}
    config = write_config(backend=FSDP, callbacks=callbacks, training=training)
    codes, output = on_nodes([2, 1], "run", config)
    assert codes == [1, 1], output
    assert output.count("step-000000004 failed on rank 2") == 1, output
    assert checkpoint_steps(f"{bucket}/run") == [2]
    assert "model-00001.safetensors" in api.Location(f"{bucket}/run/checkpoints/step-000000004").names()
    first = seen()[:2]
    assert_near(exported(f"{bucket}/run"), plain_loop(mean_of(recipe.masked), first))

    for path in Path().glob("run.seen.*"):
        path.unlink()
    codes, output = on_nodes([1, 1], "run", config)
    assert codes == [0, 0], output
    assert "from step 2" in output
    assert_near(exported(f"{bucket}/run"), plain_loop(mean_of(recipe.masked), first + seen()))
    assert [row["step"] for row in read_metrics(f"{bucket}/run")] == [2, 4, 6]


@pytest.mark.slow
def test_ranks_started_as_srun_does():
    env = SLURM | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": free_port()}
    env |= {"WORLD_SIZE": "", "MASTER_ADDR": ""}

    def own(rank):
        return {"RANK": "", "LOCAL_RANK": "", "SLURM_PROCID": rank, "SLURM_LOCALID": rank}

    on_ranks(2, "run", write_config(), env=env, env_of=own)
    assert len(list(Path().glob("run.seen.*"))) == 2
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen()))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[007-012,015],login1", "gpu007"), ("x,n[1-2]", "x"), ("r[2-3]n[04,09]", "r2n04")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_host(nodes) == first


def test_placement_under_slurm():
    place = find_placement(SLURM)
    assert place[:4] == (9, 16, 1, "gpu007")
    assert place.port != find_placement(SLURM | {"SLURM_STEP_ID": "1"}).port
    assert find_placement({"SLURM_NTASKS": "16", "SLURM_PROCID": "0"}) == Placement()  # the batch script itself
    torchrun = {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
    assert find_placement(SLURM | torchrun) == Placement(3, 4, 1, "head", 29500)


@pytest.mark.parametrize("exported", [{"WORLD_SIZE": "16"}, {"WORLD_SIZE": "16", "RANK": "0", "LOCAL_RANK": "0"}])
def test_variables_that_the_batch_script_exported_do_not_hide_sruns(exported):
    assert find_placement(SLURM | exported) == find_placement(SLURM)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (SLURM | {"WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but srun started 16 tasks"),
        (SLURM | {"WORLD_SIZE": "4", "RANK": "0"}, "WORLD_SIZE is 4, but srun started 16 tasks"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "only 2 ranks"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "a", "MASTER_PORT": "http"}, "MASTER_PORT must be a whole"),
    ],
)
def test_a_broken_environment_is_named(environment, message):
    with pytest.raises(api.ConfigError, match=message):
        find_placement(environment)
