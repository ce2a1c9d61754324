"""The process group. Trainers in one process share it, and one that the program made itself is left open."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import socket
import threading
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

import drawbar
from drawbar_distributed.failure_monitor import is_connection_error
from drawbar_distributed.placement import Placement, find_placement, started_by_srun

_LOOPBACK = ("127.0.0.1", "localhost")
_NOTICE_IN_S = 30

_log = logging.getLogger("drawbar.distributed")
_rendezvous_count = itertools.count()
_users: set[GroupHandle] = set()


class GroupHandle:
    """One trainer's use of the default process group."""

    device: torch.device
    store: Store
    cpu_group: dist.ProcessGroup | None
    """For tensors on the CPU, whose collectives do not wait for the device."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        if device.type not in ("cpu", "cuda"):
            raise drawbar.ConfigError(f"runs on cpu and cuda, not on {device.type}. Set training.device.")
        try:
            if dist.is_initialized():
                self._join(device, timeout)
            else:
                self._create(device, timeout)
        except RuntimeError as error:
            if not is_connection_error(error):
                raise
            raise drawbar.DrawbarError(
                f"gloo could not connect the ranks: {str(error).splitlines()[0]}. It listens on the address of the "
                "node's host name. Set GLOO_SOCKET_IFNAME to the network interface that connects the nodes."
            ) from None

    def close(self) -> None:
        if _users == {self} and dist.is_initialized():
            dist.destroy_process_group()
        _users.discard(self)
        self.cpu_group = None

    def _create(self, device: torch.device, timeout: timedelta) -> None:
        place = find_placement()
        if device.type == "cuda" and device.index is not None and place.local_rank:
            raise drawbar.ConfigError(f"training.device is {device} for every rank. Use cuda, and each takes its own.")
        self.device = _select_device(device, place.local_rank, place.by_srun)
        waiting = "Rank %d is waiting for all %d ranks to start, and to meet at %s:%d."
        notice = threading.Timer(_NOTICE_IN_S, _log.warning, [waiting, *place[:2], place.host, place.port])
        notice.start()
        try:
            self.store = _new_namespace(_connect(place, timeout), place.rank, place.world_size, timeout)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                store=self.store,
                rank=place.rank,
                world_size=place.world_size,
                timeout=timeout,
            )
        except (dist.DistError, OSError) as error:
            raise drawbar.DrawbarError(
                f"the {place.world_size} ranks could not meet at {place.host}:{place.port}: "
                f"{str(error).splitlines()[0]}. Check that all were started, and MASTER_ADDR and MASTER_PORT."
            ) from None
        finally:
            notice.cancel()
            notice.join()
        self.cpu_group = dist.group.WORLD
        _users.add(self)

    def _join(self, device: torch.device, timeout: timedelta) -> None:
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        self.store = _new_namespace(store, dist.get_rank(), dist.get_world_size(), timeout)
        self.cpu_group = dist.new_group(backend="gloo", timeout=timeout)
        self.device = _select_device(device, self._existing_device_index()) if device.type == "cuda" else device
        if _users:
            _users.add(self)

    def _existing_device_index(self) -> int:
        """The program's own choice, unless it left every rank on the default device."""
        highest = torch.tensor(current := torch.cuda.current_device(), device="cpu")
        dist.all_reduce(highest, dist.ReduceOp.MAX, self.cpu_group)
        if highest or (count := torch.cuda.device_count()) == 1:
            return current
        local_rank = os.environ.get("SLURM_LOCALID" if started_by_srun() else "LOCAL_RANK")
        return int(local_rank) if local_rank else dist.get_rank() % count


@functools.cache  # the port stays taken, so that a second trainer cannot reach a store that is closing
def _connect(place: Placement, timeout: timedelta) -> Store:
    if place.world_size == 1:
        return HashStore()
    hosts = place.rank == 0 and not place.launcher_hosts_store
    listener = None
    if hosts and place.host in _LOOPBACK:  # torch would listen on every interface
        listener = socket.create_server(("127.0.0.1", place.port)).detach()
    host = "127.0.0.1" if place.host in _LOOPBACK else place.host
    return TCPStore(host, place.port, is_master=hosts, timeout=timeout, master_listen_fd=listener)


def _new_namespace(store: Store, rank: int, world_size: int, timeout: timedelta) -> Store:
    """A part of `store` that is empty, and the same on all ranks.

    A launcher's store outlives a restart of the ranks, and its agents count restarts differently. So each rank posts a
    random token, and rank 0 answers tokens with a random prefix until all ranks have one. Stale tokens do no harm.
    """
    lobby, token = PrefixStore(f"drawbar/{next(_rendezvous_count)}", store), uuid.uuid4().hex
    if rank:
        lobby.set(f"token/{rank}", token)
        lobby.wait([f"prefix/{token}"], timeout)
        namespace = PrefixStore(lobby.get(f"prefix/{token}").decode(), lobby)
        namespace.add("joined", 1)
        return namespace
    namespace, deadline = PrefixStore(token, lobby), time.monotonic() + timeout.total_seconds()
    keys = [f"token/{other}" for other in range(1, world_size)]
    answered: set[bytes] = set()
    while (joined := 1 + namespace.add("joined", 0)) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {joined} joined within {timeout.total_seconds():g} s")
        for other_token in set(lobby.multi_get(keys)) - answered:
            lobby.set(f"prefix/{other_token.decode()}", token)
            answered.add(other_token)
        time.sleep(0.005)
    return namespace


def _select_device(device: torch.device, local_rank: int, by_srun: bool = False) -> torch.device:
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if device.index is not None:
        index = device.index
    elif by_srun and count == 1:  # srun --gpus-per-task shows each task only its own device
        index = 0
    else:
        index = local_rank
    if index >= count:
        raise drawbar.ConfigError(
            f"needs a GPU for each rank, but this node has {count}. Start fewer ranks, or set training.device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
