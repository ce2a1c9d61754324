"""Checks that all ranks run the same FSDP units in the same order.

Gathering a unit is a collective. Ranks that disagree would hang, or silently join the shards of different units.
"""

from __future__ import annotations

import enum
import json
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

import drawbar
from drawbar_distributed.failure_monitor import FailureMonitor

_EVENTS_PER_FORWARD = 2**32
_MAX_PREDICTIONS = 100_000


class Kind(enum.IntEnum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    END = enum.auto()
    ERROR = enum.auto()


class Event(NamedTuple):
    kind: int
    unit: int = 0
    grad_flags: int = 0
    """Encodes which tensors require gradients, which decides the collectives of the backward pass."""


class UnitOrderCheck:
    """All ranks predict the next event alike, from earlier forward passes. A predicted event sends nothing.

    A rank with any other event posts it in the store, and waits for the previous rank in a ring to post the same. If
    that one posts another, or has gone on without posting, it raises. So no rank completes a mismatched collective.
    """

    def __init__(self, names: Sequence[str], store: Store, monitor: FailureMonitor, timeout_in_s: float) -> None:
        self._names, self._store, self._monitor, self._timeout_in_s = names, store, monitor, timeout_in_s
        self._rank = dist.get_rank()
        self._previous_rank = (self._rank - 1) % dist.get_world_size()
        self._predictions: dict[int, Event] = {}
        self._path = 0
        """A hash of this forward pass's events so far."""

    def start_forward(self) -> None:
        self._monitor.progress += _EVENTS_PER_FORWARD - self._monitor.progress % _EVENTS_PER_FORWARD
        self._path = 0
        if len(self._predictions) > _MAX_PREDICTIONS:
            self._predictions.clear()

    def check(self, event: Event) -> None:
        position = self._monitor.progress + 1
        if event != self._predictions.get(self._path):
            self._store.set(f"units/{position}/{self._rank}", json.dumps(event))
            self._monitor.progress = position  # only after posting, and also if this raises
            if event.kind == Kind.ERROR:  # so that the next rank does not wait for this one
                return
            other = self._previous_ranks_event(position)
            if other != event and other.kind != Kind.ERROR:
                raise drawbar.ConfigError(self._describe_mismatch(event, other), "backend.units")
            self._predictions[self._path] = event
        self._path = hash((self._path, *event))
        self._monitor.progress = position

    def _previous_ranks_event(self, position: int) -> Event:
        key, started = f"units/{position}/{self._previous_rank}", time.monotonic()
        while (waited := time.monotonic() - started) < self._timeout_in_s:
            has_gone_on = self._monitor.progress_of(self._previous_rank) >= position  # read first, or it could race
            if self._store.check([key]):
                event = Event(*json.loads(self._store.get(key)))
                self._store.delete_key(key)
                return event
            if has_gone_on:
                return self._predictions.get(self._path, Event(Kind.END))
            time.sleep(min(waited / 4, 0.1))
        raise dist.DistStoreError(f"rank {self._previous_rank} did not reach its next unit in {self._timeout_in_s:g} s")

    def _describe_mismatch(self, own: Event, other: Event) -> str:
        ranks = self._rank, self._previous_rank
        if own[:2] == other[:2]:
            found = f"different tensors require gradients when ranks {ranks[0]} and {ranks[1]} {self._action(own)}"
        else:
            found = f"rank {ranks[0]} is about to {self._action(own)}, but rank {ranks[1]} to {self._action(other)}"
        return (
            f"{found}. Every rank must run the same units in the same order, also on a fully masked batch. "
            "Leave modules whose use depends on the data out of backend.units, or name a module that contains them."
        )

    def _action(self, event: Event) -> str:
        if event.kind == Kind.END:
            return "end the forward pass"
        return f"{'run' if event.kind == Kind.FORWARD else 'differentiate'} {self._names[event.unit]}"
