"""The model on its device, wrapped by the backend, with the losses and the precision that run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base import rng
from drawbar.base.errors import ConfigError
from drawbar.base.loss import LossContext, LossResult, Number
from drawbar.base.protocols import Precision
from drawbar.base.tree import map_leaves
from drawbar.comm.mesh import Mesh
from drawbar.comm.rank_consistency import require_same_modules, tensors_of
from drawbar.config.schema import TrainingConfig
from drawbar.train.accumulator import without_graph
from drawbar.train.buffers import Buffers
from drawbar.train.generators import Generators
from drawbar.train.modes import TrainModeGuard, eval_mode
from drawbar.train.objective import Objective, ShapeHistory, checked_result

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
        training: TrainingConfig,
    ) -> None:
        """`losses` are by config path: "loss", and "losses.NAME"."""
        self.model, self.losses, self.frozen, self.mesh, self.precision = model, losses, frozen, mesh, precision
        self.modes = TrainModeGuard(model)
        self.shapes = ShapeHistory()
        self._steps_begun, self._training = 0, training
        if training.micro_batch_size and any(isinstance(each, nn.SyncBatchNorm) for each in model.modules()):
            message = "cannot be combined with SyncBatchNorm, whose statistics would depend on the number of ranks"
            raise ConfigError(message, "training.micro_batch_size")
        self._objective = objective = Objective(model, losses, training.compile is True)
        if mesh.world_size > 1:
            require_same_modules(mesh, model, frozen)
            mesh.backend.broadcast([tensor for module in frozen.values() for tensor in tensors_of(module)])
        self._wrapped: Callable[..., Any] = mesh.backend.wrap(objective, model)
        self.is_wrapped = self._wrapped is not objective
        if not self.is_wrapped:  # it has no hooks, so the checks of a module call can be spared
            self._wrapped = objective.forward
        self.roots = {"model": model, **losses, **{f"frozen.{name}": module for name, module in frozen.items()}}
        self._modules = {path: each for path, each in {"model": model, **losses}.items() if isinstance(each, nn.Module)}
        self.buffers = Buffers(self._modules, mesh)
        self.generators = Generators(self.roots, mesh.device)
        self._has_cudnn_dropout = mesh.device.type == "cuda" and any(
            isinstance(module, nn.RNNBase) and module.dropout for module in model.modules()
        )

    @property
    def has_trained(self) -> bool:
        return self._steps_begun > 0

    def begin_step(self, number: int, has_passes: bool = True) -> None:
        if self._steps_begun == 1:  # the first step has shown what the modules create and change as they run
            self.buffers.find_changes()
            self.generators.find()
        self._steps_begun += has_passes
        self.modes.check()
        if self._training.micro_batch_size:  # what hooks and optimizers draw is then the same on all ranks
            self.generators.seed(rng.derive_seed(self._training.seed, "step", number))

    def seed_micro_batch(self, *identity: int | str) -> None:
        """With `micro_batch_size`, a micro-batch's noise depends on nothing but the config and its `identity`."""
        if self._training.micro_batch_size:
            self.generators.seed(rng.derive_seed(self._training.seed, "micro-batch", *identity))

    def context_for(self, path: str, size: int, *context: Any) -> LossContext | None:
        """`None` if that loss takes none."""
        return self.context(size, *context) if path in self._objective.wants_context else None

    def context(
        self, size: int, step: int, training: bool, source: str | None, all_gather: Callable[..., Tensor] | None = None
    ) -> LossContext:
        """`size` is 0 for a dummy batch."""
        if all_gather is None:  # with `micro_batch_size`, what the other ranks run at this moment must not matter
            alone = self._training.micro_batch_size is not None
            all_gather = _own_rows if alone else functools.partial(self.mesh.all_gather_rows, dummy=not size)
        return LossContext(step=step, training=training, source=source, frozen=self.frozen, all_gather=all_gather)

    def run_loss(
        self,
        path: str,
        data: Any,
        size: int,
        *context: Any,
        term_weights: Mapping[str, Number] | None = None,
        probing: bool = False,
        with_outputs: bool = False,
    ) -> tuple[Tensor, LossResult]:
        """The sum to differentiate, and the loss's result. `context` are the other arguments of `self.context`.

        With `probing`, the batch does not count for the choice of a compiled graph. `with_outputs` is for lazy ones.
        """
        given, dynamic = self.context_for(path, size, *context), False
        if (
            self._training.compile is True and not probing
        ):  # which shapes a rank has seen depends on the number of ranks
            use = f"{path} {self.model.training}"
            dynamic = self._training.sums_in_order or bool(self.shapes.has_varied(use, data))
        if self._has_cudnn_dropout:  # cuDNN has a generator of its own, which it seeds anew when torch's is set
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(self.mesh.device), self.mesh.device)
        with self.precision.autocast(self.mesh.device):
            total, returned = self._wrapped(data, given, term_weights, path, dynamic=dynamic, with_outputs=with_outputs)
        return total * size if isinstance(returned, Tensor) else total, checked_result(returned, size, path)

    def run(self, function: Callable[[nn.Module, Any], Any], data: Any) -> Any:
        """`function(model, data)` inside the backend's wrapping, where it may call any of the model's methods."""
        with self.precision.autocast(self.mesh.device):
            return self._wrapped(data, call=function)

    def without_backward(self) -> AbstractContextManager[object]:
        """Around a forward pass with gradients that no backward pass follows, which DDP would go on waiting for."""
        return self.mesh.backend.accumulating()

    def abandon_backward(self) -> None:
        """After a forward pass with gradients, a sharded model stays gathered until its next pass of either kind."""
        with torch.no_grad():
            self.run(lambda model, data: None, None)

    @contextmanager
    def evaluating(self, *seed_parts: int | str) -> Iterator[None]:
        """Eval mode with fixed noise, leaving RNGs, buffers, weights and each module's mode as they were."""
        seed = rng.derive_seed("evaluation", self.mesh.data_rank, *seed_parts)
        self.buffers.find()
        self.generators.find()
        with (
            self.generators.seeded(seed),
            self.buffers.preserved(),
            torch.no_grad(),
            self.embeddings_preserved(),
            eval_mode(list(self._modules.values())),
        ):
            yield

    @contextmanager
    def embeddings_preserved(self) -> Iterator[None]:
        """One with `max_norm` rescales the rows that it looks up, in place."""
        embeddings = [m for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm]
        rescaled = {each.weight: each.weight.detach().clone() for each in embeddings}
        try:
            yield
        finally:
            for weight, values in rescaled.items():
                weight.detach().copy_(values)


def _own_rows(rows: Tensor) -> Tensor:
    return rows


def detached(result: LossResult) -> LossResult:
    """For hooks and metrics, which may keep what they are given."""
    trees = {name: getattr(result, name) for name in ("metrics", "outputs", "terms")}
    trees = {name: map_leaves(without_graph, tree) for name, tree in trees.items() if tree}
    return LossResult(total=result.total.detach(), weight=without_graph(result.weight), **trees)
