"""The built-in backend, and choosing a device."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from drawbar.base.errors import ConfigError


class SingleBackend:
    """One process on one device."""

    rank = 0
    world_size = 1
    device = torch.device("cpu")

    def start(self, device: torch.device) -> None:
        if (count := launched_processes()) > 1:
            raise ConfigError(f"'single' is for one process, but {count} were launched. Use ddp or fsdp.")
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            torch.cuda.set_device(device)
        self.device = device

    def close(self) -> None:
        pass

    def fail(self, error: Exception, show: Callable[[Exception, int | None], None]) -> int:
        raise error

    def build_model(self, build: Callable[[], nn.Module]) -> nn.Module:
        return build()

    def wrap(self, objective: nn.Module, model: nn.Module) -> nn.Module:
        model.to(self.device)
        return objective

    def accumulating(self) -> AbstractContextManager[object]:
        return nullcontext()

    def backward(self, total: Tensor) -> Collection[Tensor]:
        if total.requires_grad:
            total.backward()
        return ()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        pass

    def all_reduce(self, values: Tensor) -> Tensor:
        return values

    def all_gather(self, rows: Tensor) -> list[Tensor]:
        return [rows]

    def agree(self, counts: Sequence[int]) -> Sequence[int]:
        return counts

    def exchange(self, payload: bytes) -> list[bytes]:
        return [payload]

    def shard_of(self, tensor: Tensor) -> None:
        return None


def launched_processes() -> int:
    """How many processes torchrun or srun started for this job."""
    names = ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
    if not os.environ.get("RANK"):  # then no launcher set WORLD_SIZE, but an sbatch script may have exported one
        names.reverse()
    return int(next(filter(None, map(os.environ.get, names)), 1))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        count = torch.get_device_module(device).device_count()
    except RuntimeError:
        raise ConfigError(f"'{name}' is not a device. Try auto, cpu, cuda, cuda:1 or mps.", "training.device") from None
    if (device.index or 0) >= count:
        raise ConfigError(f"'{name}' is not available: torch sees {count} {device.type} devices", "training.device")
    return device
