"""Which device a rank takes, and how ranks find each other in a store that earlier ranks have used."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import repeat

import pytest
import torch
import torch.distributed as dist

import drawbar
from drawbar_distributed import process_group
from drawbar_distributed.process_group import GroupHandle
from ranks import LOOPBACK

TIMEOUT = timedelta(seconds=60)
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])


def mock_cuda(monkeypatch, count, current=0):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", (selected := []).append)
    return selected


@pytest.mark.parametrize(
    ("count", "current", "expected"), [(4, 0, 1), (4, 3, 3), (1, 0, 0)], ids=["not set", "set", "one visible"]
)
def test_the_device_in_a_group_that_the_program_made(count, current, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        selected = mock_cuda(monkeypatch, count, current)
        assert GroupHandle(CUDA, TIMEOUT).device == torch.device("cuda", expected)
        assert selected == [expected]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("count", "expected"), [(1, 0), (2, 1)])
def test_the_device_of_an_srun_task_ignores_an_exported_local_rank(count, expected, monkeypatch):
    variables = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_LOCALID": 1, "SLURM_JOB_ID": 7, "LOCAL_RANK": 0}
    for name, value in (LOOPBACK | variables).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(process_group, "_connect", lambda place, timeout: None)
    monkeypatch.setattr(process_group, "_new_namespace", lambda *arguments: None)
    monkeypatch.setattr(dist, "init_process_group", lambda *arguments, **options: None)
    mock_cuda(monkeypatch, count)
    (group := GroupHandle(CUDA, TIMEOUT)).close()
    assert group.device == torch.device("cuda", expected)


def test_a_failure_of_gloo_to_connect_names_the_interface_variable(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with pytest.raises(drawbar.DrawbarError, match=r"missing0.*Set GLOO_SOCKET_IFNAME"):
        GroupHandle(torch.device("cpu"), TIMEOUT)
    assert not dist.is_initialized()


def test_restarted_ranks_get_an_empty_part_of_the_launchers_store(monkeypatch):
    monkeypatch.setattr(process_group, "_rendezvous_count", repeat(0))  # as in new processes
    store = dist.HashStore()
    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(lambda rank: process_group._new_namespace(store, rank, 3, TIMEOUT), range(3)))
        assert [part.add("counter", 1) for part in parts] == [1, 2, 3]
