"""Waiting for workers in such a way that a signal can end the wait, on all ranks at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from drawbar.comm.mesh import Mesh
from drawbar.data.workers import are_done, name_unfinished


class ReadInterrupted(Exception):
    def __init__(self, signal: int) -> None:
        self.signal = signal


def wait_for_reads(reads: Sequence[Callable[[], Any]], mesh: Mesh, received: Callable[[], int]) -> None:
    """Return once every rank has its reads. A rank that went on alone would block in the model's collectives."""
    while True:
        waiting, signal = mesh.backend.agree([not are_done(reads, wait=True), received()])
        if not waiting:
            return
        if signal:
            name_unfinished(reads)
            raise ReadInterrupted(signal)
