"""The sbatch example under SLURM's own daemons."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from harness import ROOT, checkpoint_steps, read_metrics, wait_until
from rank_recipe import write_config
from ranks import exported, on_ranks

CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2
"""


def slurm(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True).stdout.strip()


@pytest.fixture
def _cluster(start, monkeypatch):
    folder = Path.cwd()
    Path("slurm.conf").write_text(CONFIG.format(folder=folder))
    Path("munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until(Path("munge.socket").exists)
    start("slurmctld", "-D")
    start("slurmd", "-D", "-N", "localhost")
    wait_until(lambda: slurm("sinfo", "-h", "-p", "low", "-o", "%t") == "idle", 30)


@pytest.mark.usefixtures("_cluster")
def test_a_job_goes_through_a_preemption_and_its_time_limit_without_losing_a_step():
    keys = {"model": {"use": "rank_recipe:Net", "dropout": 0.2}, "training": {"num_train_steps": 40}}
    config = write_config(callbacks={"slow": {"use": "rank_recipe:Pause", "seconds": 0.25}}, **keys)
    script = (ROOT / "examples/slurm/train.sbatch").read_text()
    Path("train.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", script))
    sizes = "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1"
    job = slurm("sbatch", "--parsable", "--output=job.log", *sizes, "train.sbatch", config)

    def log():
        return Path("job.log").read_text() if Path("job.log").exists() else ""

    def trains(start):
        wait_until(lambda: "\nstep " in "".join(log().split("Drawbar 0")[start:]))

    try:
        trains(1)
        slurm("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
        trains(2)
        slurm("scancel", "--batch", "--signal=USR1", job)  # what --signal sends before the time limit
        trains(3)
        wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
    finally:
        print(log())
    assert "Restarts=2" in slurm("scontrol", "show", "job", job)
    stops = [int(step) for step in re.findall(r"Stopped at step (\d+)", log())]
    assert len(stops) == 2
    assert checkpoint_steps("run") == [*stops, 40]
    on_ranks(2, "run", config, "training.save_dir=whole", "callbacks.slow=null")
    torch.testing.assert_close(exported("run"), exported("whole"), rtol=0, atol=0)
    assert read_metrics("run") == read_metrics("whole")
