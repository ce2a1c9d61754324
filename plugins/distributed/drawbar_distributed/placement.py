"""Which rank this process is and where the rendezvous is, from the variables of torchrun or SLURM's srun."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import drawbar

_SLURM_PORTS = range(15000, 30000)  # below the ports that the kernel hands out


class Placement(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    host: str = ""
    port: int = 0
    launcher_hosts_store: bool = False
    by_srun: bool = False


def find_placement(environment: Mapping[str, str] = os.environ) -> Placement:
    def read(name: str, default: str | None = None) -> str:
        if (value := environment.get(name) or default) is None:
            advice = "Start the ranks with --nproc, torchrun or srun, or unset WORLD_SIZE for one process."
            raise drawbar.ConfigError(f"{name} is not set. {advice}")
        return value

    def number(name: str, default: int | None = None) -> int:
        if not (value := read(name, None if default is None else str(default))).isdecimal():
            raise drawbar.ConfigError(f"{name} must be a whole number, got '{value}'")
        return int(value)

    by_torchrun = not started_by_srun(environment)
    if (world_size := number("WORLD_SIZE" if by_torchrun else "SLURM_STEP_NUM_TASKS", 1)) <= 1:
        return Placement()
    if (rank := number("RANK" if by_torchrun else "SLURM_PROCID")) >= world_size:
        raise drawbar.ConfigError(f"this process is rank {rank}, but there are only {world_size} ranks")
    if by_torchrun:
        shared = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return Placement(
            rank, world_size, number("LOCAL_RANK", rank), read("MASTER_ADDR"), number("MASTER_PORT"), shared
        )
    host = environment.get("MASTER_ADDR") or first_host(read("SLURM_STEP_NODELIST"))
    # Jobs and steps that share a node need different ports.
    port = _SLURM_PORTS[(number("SLURM_JOB_ID") * 101 + number("SLURM_STEP_ID", 0)) % len(_SLURM_PORTS)]
    return Placement(rank, world_size, number("SLURM_LOCALID"), host, number("MASTER_PORT", port), by_srun=True)


def started_by_srun(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether this process is a task of srun itself, and not of a launcher that srun started.

    An sbatch script may export WORLD_SIZE, RANK or LOCAL_RANK. They are then the same for all tasks, so SLURM's count.
    """
    tasks = environment.get("SLURM_STEP_NUM_TASKS")
    if not tasks or environment.get("TORCHELASTIC_RUN_ID"):
        return False
    world_size = environment.get("WORLD_SIZE") or tasks
    # A launcher inside a later task would not start rank 0.
    rank, is_later_task = environment.get("RANK"), environment.get("SLURM_PROCID", "0") != "0"
    if world_size != tasks and (not rank or (rank == "0" and is_later_task and world_size != "1")):
        raise drawbar.ConfigError(f"WORLD_SIZE is {world_size}, but srun started {tasks} tasks. Unset WORLD_SIZE.")
    return world_size == tasks


def first_host(node_list: str) -> str:
    """Of a list such as `gpu[007-012,015],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
