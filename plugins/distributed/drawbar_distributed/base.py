"""What `ddp` and `fsdp` share: the process group, the small collectives, and failure handling."""

from __future__ import annotations

import atexit
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn

import drawbar
from drawbar_distributed.collectives import (
    all_gather_single,
    all_gather_with_gradient,
    anchor,
    broadcast_coalesced,
    uncompiled,
)
from drawbar_distributed.failure_monitor import FailureMonitor, ShowError
from drawbar_distributed.layout import Layout
from drawbar_distributed.process_group import GroupHandle
from drawbar_distributed.tensor_parallel import ModelSplitter

_MAX_HEARTBEAT_TIMEOUT_IN_S = 120.0


@attrs.define(kw_only=True, eq=False, slots=False)
class Distributed:
    recompute: str | Sequence[str] = ()
    timeout_in_s: float = 1800.0
    tensor_parallel: int = 1
    """How many ranks split each layer of `tensor_plan`, and share their samples."""
    tensor_plan: Mapping[str, Literal["colwise", "rowwise"]] | None = None
    """How the layers that a pattern matches are split. By default the model's own plan."""

    def __attrs_post_init__(self) -> None:
        if not 0 < self.timeout_in_s < math.inf:
            raise drawbar.ConfigError(f"must be greater than 0, got {self.timeout_in_s}", "timeout_in_s")
        if self.tensor_parallel < 1:
            raise drawbar.ConfigError(f"must be 1 or more, got {self.tensor_parallel}", "tensor_parallel")
        self.rank, self.world_size, self.device = 0, 1, torch.device("cpu")
        self.data_size = 1
        self._monitor: FailureMonitor | None = None
        self._anchors: list[Tensor] = []
        """Tensors whose backward pass has a collective, and so must run even if this rank's loss did not use them."""

    def start(self, device: torch.device) -> None:
        self._group = GroupHandle(device, timeout := timedelta(seconds=self.timeout_in_s))
        self.rank, self.world_size, self.device = dist.get_rank(), dist.get_world_size(), self._group.device
        if self.world_size > 1:
            heartbeat_timeout = min(self.timeout_in_s, _MAX_HEARTBEAT_TIMEOUT_IN_S)
            self._monitor = FailureMonitor(self._group.store, self.rank, self.world_size, heartbeat_timeout)
        atexit.register(self.close)
        self._layout = Layout(self.device, self.tensor_parallel, getattr(self, "ranks_per_copy", None), timeout)
        self._splitter = ModelSplitter(self._layout, self.device, self.tensor_parallel, self.tensor_plan)
        self.data_size = self._layout.data_size

    def close(self) -> None:
        atexit.unregister(self.close)
        if monitor := self._monitor:
            self._monitor = None
            monitor.close()
        self._group.close()

    def announce_failure(self) -> None:
        if self._monitor is not None:
            self._monitor.announce()

    def fail(self, error: Exception, show: ShowError) -> int:
        if self._monitor is None:
            raise error
        return self._monitor.fail(error, show)

    def build_model(self, build: Callable[[], nn.Module]) -> nn.Module:
        return self._splitter.build(build)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        broadcast_coalesced(tensors)

    def shard_of(self, tensor: Tensor) -> drawbar.TensorShard | None:
        return self._layout.shard_of(tensor)

    def all_reduce(self, values: Tensor, everywhere: bool = False) -> Tensor:
        if everywhere or self.data_size > 1:
            dist.all_reduce(values, group=None if everywhere else self._layout.data_group)
        return values

    @uncompiled
    def all_gather(self, rows: Tensor) -> list[Tensor]:
        counts = self._gather_sizes(len(rows))[self._layout.tensor_rank :: self._layout.tensor_size]
        padding = rows.new_zeros(max(*counts, 1) - len(rows), *rows.shape[1:])
        deferred = self._deferred_by_gathers() if rows.requires_grad else ()
        stacked = all_gather_with_gradient(torch.cat([rows, padding]), self._layout.data_group, *deferred)
        if stacked.requires_grad:
            self._anchors.append(stacked)
        return [part[:count] for part, count in zip(stacked, counts, strict=True)]

    def all_to_all(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        received = rows.new_empty(sum(counts), *rows.shape[2:])
        sent = rows.flatten(0, 1).view(torch.uint8)  # as bytes, which every backend takes
        sizes, group = [rows.shape[1]] * self.data_size, self._layout.data_group
        dist.all_to_all_single(received.view(torch.uint8), sent, list(counts), sizes, group)
        return received

    def agree(self, counts: Sequence[int]) -> Sequence[int]:
        maxima = torch.tensor(list(map(int, counts)), dtype=torch.int64, device="cpu")
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._group.cpu_group)
        return maxima.tolist()

    def exchange(self, payload: bytes) -> list[bytes]:
        sizes = self._gather_sizes(len(payload))
        width = max(*sizes, 1)
        own = torch.frombuffer(bytearray(payload.ljust(width)), dtype=torch.uint8)
        gathered = own.new_empty(self.world_size * width)
        all_gather_single(gathered, own, self._group.cpu_group)
        return [row[:size].tobytes() for row, size in zip(gathered.view(-1, width).numpy(), sizes, strict=True)]

    def _deferred_by_gathers(self) -> Sequence[Tensor]:
        """The parameters that the backward pass may reach only after the collective of every `all_gather`."""
        return ()

    def _gather_sizes(self, own: int) -> list[int]:
        sizes = torch.empty(self.world_size, dtype=torch.int64, device="cpu")
        all_gather_single(sizes, sizes.new_tensor([own]), self._group.cpu_group)
        return sizes.tolist()

    def _backward_with_anchors(self, total: Tensor) -> None:
        roots = [total] if total.requires_grad else []
        if self._anchors:
            roots.append(anchor(*self._anchors))
            self._anchors.clear()
        if roots:
            torch.autograd.backward(roots)


class AsModule(nn.Module):
    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward
