"""Norms of the gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

import drawbar
from drawbar_callbacks.common import fetch, has_named_losses, require_positive


class _Measured(NamedTuple):
    """The gradient before one optimizer step. An update rule may take several in a training step."""

    step: int
    update: int
    source: str | None
    modules: list[str]
    squares: Tensor
    skipped: Tensor | bool


@attrs.define(kw_only=True, eq=False, slots=False)
class GradStats:
    """Logs the gradient's norm before clipping: in all, for each module, and for each source.

    A module is the first `depth` parts of a parameter's name. `every_n` measures only every Nth step.
    """

    depth: int = 1
    every_n: int = 1

    def __attrs_post_init__(self) -> None:
        require_positive(self, "depth", "every_n")
        self._updates: list[tuple[list[str], Tensor]] = []
        """Of the current step: the modules of each update, and their squared norms."""
        self._on_device: list[_Measured] = []
        self._shares: list[dict[str, Any]] = []
        """This rank's share of each update's squared norms. The ranks add theirs up only at a logging step."""

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        # Shares that were saved under another tensor_parallel have reached several ranks or none.
        self._layout = run.world_size // run.data_size
        self._shares = [share for share in self._shares if share.get("layout", 1) == self._layout]
        self._parameters: dict[str, list[Tensor]] = defaultdict(list)
        for name, parameter in run.parameters().items():
            self._parameters[".".join((name.rpartition(".")[0] or name).split(".")[: self.depth])].append(parameter)
        wide = any(each.dtype in (torch.float64, torch.complex128) for each in run.parameters().values())
        self._zero = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=run.device)

    @drawbar.hookimpl
    def on_before_optimizer_step(self, run: drawbar.Run) -> None:
        if (run.step + 1) % self.every_n:
            return
        norms = {}
        for module, parameters in self._parameters.items():
            if gradients := [each.grad for each in parameters if each.grad is not None]:
                norms[module] = self._norm([part for each in gradients if (part := _own_part(run, each)) is not None])
            elif not has_named_losses(run) and any(each.requires_grad for each in parameters):
                norms[module] = self._zero  # the loss did not use it. With named losses, it belongs to another update.
        if norms:
            self._updates.append((list(norms), torch.stack(list(norms.values())).square()))

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        updates, self._updates = self._updates, []
        if run.outcome:
            source = run.source if run.config.mixer is not None else None
            for number, (modules, squares) in enumerate(updates):
                self._on_device.append(_Measured(run.step, number, source, modules, squares, run.outcome.skipped))

    @drawbar.hookimpl
    def on_before_metrics(self, run: drawbar.Run) -> None:
        shares = [share for state in run.gather(self.rank_state_dict()) for share in state["shares"]]
        self._shares = []
        if run.rank == 0:
            _record(run, shares)

    @drawbar.hookimpl
    def on_job_end(self) -> None:
        self._updates, self._on_device, self._shares = [], [], []

    def rank_state_dict(self) -> dict[str, Any]:
        measured, self._on_device = self._on_device, []
        values = iter(torch.cat([each.squares for each in measured]).tolist() if measured else ())
        for each, skipped in zip(measured, fetch([each.skipped for each in measured]), strict=True):
            squares = {module: next(values) for module in each.modules}
            if not skipped:
                self._shares.append(
                    {
                        "step": each.step,
                        "update": each.update,
                        "source": each.source,
                        "squares": squares,
                        "layout": self._layout,
                    }
                )
        return {"shares": self._shares}

    def load_rank_state_dicts(self, states: Iterable[Mapping[str, Any]]) -> None:
        self._shares = [{"update": 0, **share} for state in states for share in state["shares"]]

    def _norm(self, parts: list[Tensor]) -> Tensor:
        """A norm that is taken in half precision would round or overflow."""
        dtype = self._zero.dtype
        wide = [each if each.dtype == dtype else torch.linalg.vector_norm(each, dtype=dtype) for each in parts]
        return get_total_norm(wide) if wide else self._zero


def _own_part(run: drawbar.Run, gradient: Tensor) -> Tensor | None:
    """A replicated gradient counts on one rank only."""
    part, _, counts = run.shard_of(gradient) or (gradient, (), run.rank == 0)
    if not counts:
        return None
    part = part.coalesce().values() if part.is_sparse else part
    return torch.view_as_real(part.resolve_conj()) if part.is_complex() else part


def _record(run: drawbar.Run, shares: Iterable[Mapping[str, Any]]) -> None:
    updates: dict[tuple[int, int, str | None], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for share in shares:
        for module, square in share["squares"].items():
            updates[share["step"], share["update"], share["source"]][module] += square
    limit, greatest = run.config.training.max_grad_norm, dict[str, float]()
    for (*_, source), squares in sorted(updates.items(), key=lambda entry: entry[0][:2]):
        norm = math.sqrt(sum(squares.values()))
        for prefix in ["grad"] if source is None else ["grad", f"grad/source/{source}"]:
            greatest[prefix] = max(greatest.get(prefix, 0.0), norm)
            run.record(f"{prefix}/norm", norm)
            if limit is not None:
                run.record(f"{prefix}/clipped", norm > limit)
            for module, square in squares.items():
                run.record(f"{prefix}/module/{module}/norm", math.sqrt(square))
    for prefix, norm in greatest.items():
        run.record(f"{prefix}/max_norm", norm)
