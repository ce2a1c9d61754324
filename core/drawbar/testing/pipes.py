"""A slow, plain backend over pipes, so that the checks need no other. It sees at once when ranks diverge."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

import drawbar
from drawbar.base.errors import ConfigError
from drawbar.comm.single import SingleBackend
from drawbar.testing.rules import ContractViolation

T = TypeVar("T")

_OURS = (
    str(Path(drawbar.__file__).parent / "_")[:-1],
    str(Path(torch.__file__).parent / "_")[:-1],
    contextlib.__file__,
)
_UNEVEN_HOOKS = ("on_batch_end", "on_eval_batch", "on_train_end")
_MAX_FRAMES = 4


class _Call(NamedTuple):
    name: str
    by_plugin: bool
    frames: list[tuple[str, int, str]]
    """Innermost first."""

    def __str__(self) -> str:
        frames = [frame for frame in self.frames if not frame[0].startswith(_OURS)] or self.frames
        lines = traceback.format_list([(*frame, None) for frame in reversed(frames[:_MAX_FRAMES])])
        return f"{'a plugin' if self.by_plugin else 'Drawbar'} calls {self.name}\n{''.join(lines).rstrip()}"


class PipeBackend(SingleBackend):
    """Rank 0 has a pipe to each of the others. `give_up` reports a fault past any hook that might swallow it."""

    def __init__(
        self, rank: int, world_size: int, pipes: Sequence[Connection], give_up: Callable[[Exception], NoReturn]
    ) -> None:
        self.rank, self.world_size, self._pipes, self._give_up = rank, world_size, pipes, give_up
        self._syncs = True
        self._gathers: list[tuple[Tensor, list[Tensor]]] = []

    def start(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise ConfigError(f"is required for several ranks on {device.type}")

    def wrap(self, objective: nn.Module, model: nn.Module) -> nn.Module:
        self._parameters = list(model.parameters())
        self.broadcast([*self._parameters, *model.buffers()])
        return objective

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._syncs = False
        try:
            yield
        finally:
            self._syncs = True

    def backward(self, total: Tensor) -> Collection[Tensor]:
        if total.requires_grad:
            total.backward(retain_graph=bool(self._gathers))
        while self._gathers:
            rows, copies = self._gathers.pop()
            own = [torch.zeros_like(copy) if copy.grad is None else copy.grad for copy in copies]
            gradients = [each[self.rank] for each in self.share("the backward pass of all_gather", own)]
            rows.backward(torch.stack(gradients).sum(0), retain_graph=True)
        if self._syncs:
            every = self.share("backward", [parameter.grad for parameter in self._parameters])
            for parameter, *of_ranks in zip(self._parameters, *every, strict=True):
                if found := [gradient for gradient in of_ranks if gradient is not None]:
                    parameter.grad = sum(found[1:], found[0]) / self.world_size
        return ()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        for tensor, first in zip(tensors, self.share("broadcast", [each.data for each in tensors])[0], strict=True):
            tensor.data.copy_(first)

    def all_reduce(self, values: Tensor) -> Tensor:
        return torch.stack(self.share("all_reduce", values)).sum(0)

    def all_gather(self, rows: Tensor) -> list[Tensor]:
        copies = [each.requires_grad_(rows.requires_grad) for each in self.share("all_gather", rows.detach())]
        if rows.requires_grad:
            self._gathers.append((rows, copies))
        return copies

    def agree(self, counts: Sequence[int]) -> Sequence[int]:
        return [int(max(each)) for each in zip(*self.share("agree", list(counts)), strict=True)]

    def exchange(self, payload: bytes) -> list[bytes]:
        return self.share("gather", payload)

    def share(self, name: str, value: T) -> list[T]:
        """Every rank's `value`."""
        call = _call_of(name)
        if hook := next((function for _, _, function in call.frames if function in _UNEVEN_HOOKS), None):
            advice = "Keep each rank's own sums there, and gather them in on_before_metrics or on_eval."
            self._give_up(
                ContractViolation(f"Nothing gathers in {hook}, where not every rank may get", str(call), advice)
            )
        if self.rank:
            self._pipes[0].send_bytes(pickle.dumps((call, value)))
            answer = self._pipes[0].recv_bytes()
        else:
            calls, values = zip((call, value), *(pickle.loads(pipe.recv_bytes()) for pipe in self._pipes), strict=True)
            if len({(each.name, each.by_plugin) for each in calls}) > 1:
                self._give_up(hang([f"{each}" for each in calls]))
            answer = pickle.dumps(list(values))
            for pipe in self._pipes:
                pipe.send_bytes(answer)
        shared: list[T] = pickle.loads(answer)
        return shared


def hang(places: Sequence[str], after: str = "") -> ContractViolation:
    return ContractViolation(
        "Ranks do not hang",
        "\n".join([*filter(None, [after]), *(f"On rank {rank}, {place}" for rank, place in enumerate(places))]),
        "Make every rank gather equally often: not only rank 0, and not only a rank that has samples.",
    )


def _call_of(name: str) -> _Call:
    frames = []
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__") == "drawbar.testing.running":
            break
        frames.append((frame.f_code.co_filename, line, frame.f_code.co_name))
    return _Call(name, any(not file.startswith(_OURS) for file, _, _ in frames), frames)
