"""Which process this is, and the collectives that core builds on the backend's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from drawbar.base import errors
from drawbar.base.codec import from_bytes, to_bytes
from drawbar.base.protocols import Backend

T = TypeVar("T")


class Mesh:
    """`rank` and `world_size` count processes. `data_rank` and `data_size` count those that see different samples.

    Splitting, gradient scaling, seeds and `all_gather` use the second pair. Ranks that share samples are adjacent.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.device = backend, backend.device
        self.rank, self.world_size = backend.rank, backend.world_size
        self.data_size: int = getattr(backend, "data_size", self.world_size)
        self.tensor_size = self.world_size // self.data_size
        self.data_rank, self.tensor_rank = divmod(self.rank, self.tensor_size)

    def gather(self, value: T) -> list[T]:
        """Every rank's tree of tensors and JSON values. Tensors arrive as copies on the CPU."""
        return [from_bytes(payload) for payload in self.backend.exchange(to_bytes(value))]

    def gather_data(self, value: T) -> list[T]:
        """A value from each data rank, such as its metric sums. A single process gets its own back, uncopied."""
        return [value] if self.world_size == 1 else self.gather(value)[:: self.tensor_size]

    def all_reduce_everywhere(self, values: Tensor) -> Tensor:
        """Over all ranks, as for the parts of a sharded tensor."""
        options: dict[str, Any] = {"everywhere": True} if self.tensor_size > 1 else {}
        return self.backend.all_reduce(values, **options)

    def announce_failure(self) -> None:
        """So that the other ranks stay while this one runs its closing hooks."""
        if announce := getattr(self.backend, "announce_failure", None):
            announce()

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank gets its result, or raises its error."""
        if self.world_size == 1:
            return work()
        try:
            outcome: dict[str, Any] = {"result": work()} if self.rank == 0 else {}
        except errors.DrawbarError as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        outcome = self.gather(outcome)[0]
        if "error" in outcome:
            raise getattr(errors, outcome["error"], errors.CheckpointError)(outcome["message"])
        return cast(T, outcome["result"])

    def all_to_all(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """`rows[r]` goes to data rank r. Returns what all sent here, joined; `counts` are the rows that each sends."""
        if hasattr(self.backend, "all_to_all"):
            return cast(Tensor, self.backend.all_to_all(rows, counts))
        return torch.cat([each[:, self.data_rank] for each in self.backend.all_gather(rows.transpose(0, 1))])

    def all_gather_rows(self, rows: Tensor, dummy: bool = False) -> Tensor:
        """This rank's rows, then the others'. The rows of a dummy batch reach no other rank."""
        parts = self.backend.all_gather(rows[:0] if dummy else rows)
        own = [rows] if dummy else []
        return torch.cat([*own, *parts[self.data_rank :], *parts[: self.data_rank]])
