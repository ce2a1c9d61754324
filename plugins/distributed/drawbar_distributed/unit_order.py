"""Checks that all ranks run the same FSDP units in the same order.

Gathering a unit is a collective. Ranks that disagree would hang, or silently join the shards of different units.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import torch
import torch.distributed as dist

import drawbar
from drawbar_distributed.process_group import GroupHandle


class Event(enum.IntEnum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    END = enum.auto()
    ERROR = enum.auto()


class UnitOrderCheck:
    """Each rank compares with the previous one in a ring, so the cost does not grow with the number of ranks.

    A rank that sees a difference raises instead of gathering, so no rank completes a mismatched collective.
    """

    def __init__(self, names: Sequence[str], group: GroupHandle) -> None:
        self._names, self._group = names, group
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._pending: list[dist.Work | None] = []

    def check(self, event: Event, unit: int = 0, grad_flags: int = 0) -> None:
        """`grad_flags` encodes which tensors require gradients, which decides the backward pass's collectives."""
        if self._world_size == 1:
            return
        own = [int(event), unit, grad_flags]
        previous_rank = (self._rank - 1) % self._world_size
        sent = torch.tensor(own, device="cpu")
        received = torch.empty_like(sent)
        self._pending.append(dist.irecv(received, previous_rank, self._group.cpu_group))
        self._pending.append(dist.isend(sent, (self._rank + 1) % self._world_size, self._group.cpu_group))
        if event is Event.ERROR:  # report the error without waiting
            return
        while self._pending:
            if work := self._pending.pop():
                work.wait()
        other = received.tolist()
        if other != own and other[0] != Event.ERROR:
            raise drawbar.ConfigError(self._describe_mismatch(own, other, previous_rank), "backend.units")

    def _describe_mismatch(self, own: list[int], other: list[int], other_rank: int) -> str:
        if own[:2] == other[:2]:
            found = f"different tensors require gradients when ranks {self._rank} and {other_rank} {self._action(own)}"
        else:
            found = f"rank {self._rank} is about to {self._action(own)}, but rank {other_rank} to {self._action(other)}"
        return (
            f"{found}. Every rank must run the same units in the same order, also on a fully masked batch. "
            "Leave modules whose use depends on the data out of backend.units, or name a module that contains them."
        )

    def _action(self, message: list[int]) -> str:
        event, unit, _ = message
        if event == Event.END:
            return "end the forward pass"
        return f"run {self._names[unit]}" if event == Event.FORWARD else f"differentiate {self._names[unit]}"
