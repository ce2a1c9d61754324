"""What `compile: step` traces: the standard update, without a branch on any tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base.loss import LossContext, LossResult, Number, nonzero
from drawbar.optim.traced import State, TracedOptimizers
from drawbar.train.model_runner import MAIN_LOSS, ModelRunner

Layout = tuple[tuple[str, bool], ...]
"""The name of each pair of sum and weight that is logged, and whether it is a term of the loss."""


class StepGraph(nn.Module):
    """Holds the model and the loss, so that `functional_call` reaches the buffers of both."""

    def __init__(
        self,
        runner: ModelRunner,
        parameters: Sequence[Tensor],
        max_norm: float | None,
        find_reached: Callable[[], tuple[int, ...]],
    ) -> None:
        """`find_reached` gives the slots of the `parameters` that the loss depends on. It is called for each graph."""
        super().__init__()
        self.model, self.loss = runner.model, runner.losses[MAIN_LOSS]
        self._precision, self._device, self._max_norm = runner.precision, runner.mesh.device, max_norm
        self._wide = torch.float32 if self._device.type == "mps" else torch.float64
        self._trained = list(parameters)
        # Where each tensor is registered. A tied one has several names, but a module that is used twice has one.
        names: dict[Tensor, list[str]] = defaultdict(list)
        for prefix, module in self.named_modules():
            for own in (module.named_parameters, module.named_buffers):
                for name, tensor in own(prefix, recurse=False, remove_duplicate=False):
                    names[tensor].append(name)
        self._names = [names[each] for each in self._trained]
        self._buffer_names = [names[each] for each in self.buffers()]
        self._find_reached = torch.compiler.assume_constant_result(lambda: find_reached())

    def forward(self, data: Any, size: int, context: LossContext | None) -> LossResult:
        with self._precision.autocast(self._device):
            result = self.loss(self.model, data) if context is None else self.loss(self.model, data, context=context)
        return result if isinstance(result, LossResult) else LossResult.from_mean(result.reshape(()), weight=size)

    def call_with(
        self, weights: Mapping[int, Tensor], data: Any, size: int, context: LossContext | None
    ) -> tuple[LossResult, list[Tensor]]:
        """The loss with these weights by slot, and what it makes of copies of the buffers."""
        tensors = {name: each for slot, each in weights.items() for name in self._names[slot]}
        for names, buffer in zip(self._buffer_names, self.buffers(), strict=True):
            tensors.update(
                dict.fromkeys(names, buffer.clone())
            )  # torch.func allows writes only to what was made inside
        result = torch.func.functional_call(self, tensors, (data, size, context), tie_weights=False)
        return result, [tensors[names[0]] for names in self._buffer_names]

    def step(
        self,
        data: Any,
        size: int,
        context: LossContext | None,
        optimizers: TracedOptimizers | None,
        states: list[State],
        options: Tensor,
    ) -> tuple[Tensor, Layout, dict[int, Tensor]]:
        """Returns the numbers to log, their layout, and without `optimizers` the gradients by slot.

        The numbers are the loss's sum and weight, the gradient's norm, whether it is skipped, whether nothing moved,
        and then the pairs of the layout.
        """
        wanted = [each.requires_grad for each in self._trained]  # reading it makes a change compile a new graph
        slots, buffers = [slot for slot in self._find_reached() if wanted[slot]], list(self.buffers())
        layout: list[tuple[str, bool]] = []

        def run(weights: list[Tensor]) -> tuple[Tensor, tuple[list[Tensor], list[Tensor]]]:
            result, changed = self.call_with(dict(zip(slots, weights, strict=True)), data, size, context)
            pairs: list[tuple[Number, Number]] = [*result.terms.values()]
            pairs += [each if isinstance(each, tuple) else (each, result.weight) for each in result.metrics.values()]
            layout.extend([*((name, True) for name in result.terms), *((name, False) for name in result.metrics)])
            counted = sum(weight for _, weight in result.terms.values()) if result.terms else result.weight
            numbers = [self._number(each) for each in (result.weight, counted, *(n for pair in pairs for n in pair))]
            return result.total.reshape(()), (numbers, changed)

        weights = [self._trained[slot] for slot in slots]
        gradients, (total, (numbers, changed)) = torch.func.grad_and_value(run, has_aux=True)(weights)
        total, (weight, counted, *pairs) = self._number(total), numbers
        gradients = [each * nonzero(weight).reciprocal() for each in gradients]  # type: ignore[union-attr]
        norm = torch.stack([self._number(torch.linalg.vector_norm(each)) for each in gradients]).square().sum().sqrt()
        if self._max_norm is not None:
            gradients = [each * (self._max_norm / (norm + 1e-6)).clamp(max=1.0) for each in gradients]
        skipped = ~(total + weight + norm).isfinite()
        for before, after in zip(buffers, changed, strict=True):
            if before.is_floating_point():  # a constant mask may hold infinities
                skipped = skipped | (before.isfinite() & ~after.isfinite()).any()
        held = skipped | (counted <= 0)
        for before, after in zip(buffers, changed, strict=True):
            before.copy_(torch.where(held, before, after))
        logged = torch.stack([total, weight, norm, self._number(skipped), self._number(held), *pairs])
        if optimizers is None:
            return logged, tuple(layout), {s: g.to(w.dtype) for s, g, w in zip(slots, gradients, weights, strict=True)}
        for slot, parameter, gradient in zip(slots, weights, gradients, strict=True):
            optimizers.update(slot, parameter, gradient, states[slot], options, held)
        return logged, tuple(layout), {}

    def _number(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().reshape(()).to(self._device, self._wide)
        return torch.scalar_tensor(value, dtype=self._wide, device=self._device)
