"""The model on its device, wrapped by the backend, with the losses and the precision that run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base import rng
from drawbar.base.loss import LossContext, LossResult, Number
from drawbar.base.protocols import Precision
from drawbar.base.tree import map_leaves
from drawbar.comm.mesh import Mesh
from drawbar.comm.rank_consistency import require_same_modules, tensors_of
from drawbar.train.accumulator import without_graph
from drawbar.train.buffers import Buffers
from drawbar.train.objective import Objective, checked_result

MAIN_LOSS = "loss"


class FullPrecision:
    """No autocast and no loss scale: the model computes in the type of its parameters."""

    def active(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext()

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return nullcontext()


class ModelRunner:
    def __init__(
        self,
        model: nn.Module,
        losses: Mapping[str, Any],
        frozen: Mapping[str, nn.Module],
        mesh: Mesh,
        precision: Precision,
        compiled: bool,
    ) -> None:
        """`losses` are by config path: "loss", and "losses.NAME"."""
        self.model, self.losses, self.frozen, self.mesh, self.precision = model, losses, frozen, mesh, precision
        self.has_trained = False
        self._train_mode = TrainModeGuard(model)
        self._objective = objective = Objective(model, losses)
        if mesh.world_size > 1:
            require_same_modules(mesh, model, frozen)
            mesh.backend.broadcast([tensor for module in frozen.values() for tensor in tensors_of(module)])
        if compiled:
            objective.compile()
        self._wrapped = mesh.backend.wrap(objective, model)
        self._roots = [module for module in (model, *losses.values()) if isinstance(module, nn.Module)]
        self.buffers = Buffers(self._roots)

    def begin_step(self) -> None:
        self.has_trained = True
        self._train_mode.restore_if_changed()

    def context(
        self, size: int, step: int, training: bool, source: str | None, all_gather: Callable[..., Tensor] | None = None
    ) -> LossContext:
        """`size` is 0 for a dummy batch."""
        all_gather = all_gather or functools.partial(self.mesh.all_gather_rows, dummy=not size)
        return LossContext(step=step, training=training, source=source, frozen=self.frozen, all_gather=all_gather)

    def run_loss(
        self,
        path: str,
        data: Any,
        size: int,
        *context: Any,
        term_weights: Mapping[str, Number] | None = None,
        probing: bool = False,
    ) -> tuple[Tensor, LossResult]:
        """The sum to differentiate, and the loss's result. `context` are the other arguments of `self.context`."""
        given = self.context(size, *context) if path in self._objective.wants_context else None
        with self.precision.autocast(self.mesh.device):
            total, returned = self._wrapped(data, given, term_weights, path)
        return total * size if isinstance(returned, Tensor) else total, checked_result(returned, size, path)

    def run(self, function: Callable[[nn.Module, Any], Any], data: Any) -> Any:
        """`function(model, data)` inside the backend's wrapping, where it may call any of the model's methods."""
        with self.precision.autocast(self.mesh.device):
            return self._wrapped(data, call=function)

    @contextmanager
    def evaluating(self, *seed_parts: int | str) -> Iterator[None]:
        """Eval mode with fixed noise, leaving RNGs, buffers and each module's mode as they were."""
        guards = [TrainModeGuard(root) for root in self._roots]
        seed = rng.derive_seed("evaluation", self.mesh.data_rank, *seed_parts)
        with rng.seeded(seed, self.mesh.device), self.buffers.preserved(), torch.no_grad():
            for root in self._roots:
                root.eval()
            try:
                yield
            finally:
                for guard in guards:
                    guard.restore()


class TrainModeGuard:
    """Remembers which of a module's submodules are in train mode."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._modes = root, {module: module.training for module in root.modules()}

    def restore(self) -> None:
        self._root.train(self._modes[self._root])  # a module may do more in `train` than set the flag
        for module, training in self._modes.items():
            module.training = training

    def restore_if_changed(self) -> None:
        """Undo a `model.eval()` that a hook or a notebook left behind: a resumed run would not have it."""
        if self._root.training != self._modes[self._root]:
            self.restore()


def detached(result: LossResult) -> LossResult:
    """For hooks and metrics, which may keep what they are given."""
    trees = {name: getattr(result, name) for name in ("metrics", "outputs", "terms")}
    trees = {name: map_leaves(without_graph, tree) for name, tree in trees.items() if tree}
    return LossResult(total=result.total.detach(), weight=without_graph(result.weight), **trees)
