"""The module hooks that keep FSDP's collectives the same on every rank, whatever the loss does with the units."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.utils.module_tracker import ModuleTracker

from drawbar_distributed.collectives import anchor, uncompiled
from drawbar_distributed.gradient_tracker import GradientTracker
from drawbar_distributed.trees import tensors_in
from drawbar_distributed.unit_order import Event, Kind, UnitOrderCheck
from drawbar_distributed.units import Unit

_Slot = tuple[nn.Module, str, nn.Parameter]


class UnitHooks:
    """Appends to `anchors` what makes the backward pass visit every unit that ran, and each of its parameters."""

    def __init__(
        self, root: Unit, order: UnitOrderCheck | None, anchors: list[Tensor], reshard_after_forward: bool
    ) -> None:
        self.gradients = GradientTracker(fill_zeros=True)  # FSDP reduces only the parameters that have a gradient
        self._root, self._anchors, self._reshard_after_forward = root, anchors, reshard_after_forward
        self._units = list(root.walk())
        self._order = order
        self._autograd = ModuleTracker()
        self._in_forward = self._training = self._last_output_needs_grad = False
        self._running: list[tuple[Unit, Tensor | None]] = []
        """The units that are inside their forward, outermost first, each with the anchor of its parameters."""
        self._kept_gathered: list[Unit] = []
        for index, unit in enumerate(self._units):
            module = unit.module
            slots = [(m, name, p) for m in unit.modules.values() for name, p in m.named_parameters(recurse=False)]
            if unit is not root:
                check = functools.partial(self._before_gather, index)
                module.register_forward_pre_hook(check, prepend=True, with_kwargs=True)
            module.register_forward_pre_hook(functools.partial(self._after_gather, unit, slots), with_kwargs=True)
            module.register_forward_hook(functools.partial(self._before_reshard, index), prepend=True)

    @contextmanager
    def forward(self, training: bool) -> Iterator[None]:
        """Surrounds the root's forward. `training` means that a backward pass is expected."""
        if self._training:  # the last one never came, and the parameters may have changed since
            self.reshard()
        self.gradients.pop()
        if self._order:
            self._order.start_forward()
        self._in_forward, self._training, self._last_output_needs_grad = True, training, False
        try:
            yield
            self._check(Event(Kind.END, grad_flags=int(self._last_output_needs_grad)))
        except BaseException:  # the caller may catch the error and go on
            with suppress(RuntimeError):  # the connection may be what failed
                self._abort_forward()
            raise
        finally:
            self._in_forward = False
            self._running.clear()
        if not training:  # no backward pass will put the shards back, and hooks and saves need them
            self.reshard()
        elif self._kept_gathered:
            _fsdp(self._root).unshard()

    def after_backward(self) -> None:
        self._training = False
        if self._kept_gathered:
            self.reshard()

    def reshard(self) -> None:
        self._training = False
        while self._kept_gathered:
            self._allow_resharding(self._kept_gathered.pop(), True)
        for unit in self._units:
            _fsdp(unit).reshard()

    @property
    def _active(self) -> bool:
        """False while `recompute` runs units again."""
        return self._in_forward and not self._autograd.is_bw

    @uncompiled
    def _before_gather(self, index: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._order and self._active:
            with_grad = self._training and torch.is_grad_enabled()
            inputs_need_grad = with_grad and bool(_needing_grad((args, kwargs)))
            self._check(Event(Kind.FORWARD, index, inputs_need_grad << 1 | self._last_output_needs_grad))

    @uncompiled
    def _after_gather(self, unit: Unit, slots: list[_Slot], module: nn.Module, args: Any, kwargs: Any) -> None:
        """The gathered parameters are other objects than the sharded ones, and exist from the first forward on."""
        if not self._active:
            return
        needed: list[Tensor] = []
        if self._training and torch.is_grad_enabled():
            needed = _needing_grad((args, kwargs))
            if needed and (node := needed[0].grad_fn):
                node.register_hook(_keep_gradients_undefined)
            for owner, name, sharded in slots:
                if (gathered := getattr(owner, name)).requires_grad:
                    self.gradients.track(gathered, sharded)
                    needed.append(gathered)
        # Autograd runs nodes in reverse order of creation: this one after the unit's own, just before FSDP reduces.
        self._running.append((unit, anchor(*needed) if needed else None))

    @uncompiled
    def _before_reshard(self, index: int, module: nn.Module, args: Any, output: Any) -> None:
        if not self._active:
            return
        _, inputs_anchor = self._running.pop()
        outputs = _needing_grad(output) if torch.is_grad_enabled() else []
        if self._units[index] is not self._root:
            self._last_output_needs_grad = self._training and bool(outputs)
            for tensor in outputs:
                if tensor.grad_fn:
                    tensor.register_hook(functools.partial(self._before_unit_backward, index))
        if self._training and outputs:
            self._anchors.append(anchor(*outputs))
            if inputs_anchor is not None:
                self._anchors.append(inputs_anchor)

    @uncompiled
    def _before_unit_backward(self, index: int, gradient: Tensor | None) -> None:
        """The loss may differentiate through a unit itself, as a gradient penalty does.

        The graph that this builds reads the unit's parameters, and FSDP has no hook in it to gather them again.
        """
        if not self._in_forward or self._units[index] in self._kept_gathered:
            return
        self._check(Event(Kind.BACKWARD, index))
        for unit in (self._units[index], *(running for running, _ in self._running)):
            if unit not in self._kept_gathered:
                self._kept_gathered.append(unit)
                self._allow_resharding(unit, False)

    def _allow_resharding(self, unit: Unit, allowed: bool) -> None:
        _fsdp(unit).set_reshard_after_backward(allowed, recurse=False)
        if unit is not self._root:
            _fsdp(unit).set_reshard_after_forward(allowed and self._reshard_after_forward, recurse=False)

    def _check(self, event: Event) -> None:
        if self._order:
            self._order.check(event)

    @torch.no_grad()
    def _abort_forward(self) -> None:
        """An empty forward of each interrupted unit makes FSDP run the post-forward logic that the error skipped."""
        interrupted = [unit.module for unit, _ in reversed(self._running)]
        for module in interrupted:
            vars(module)["empty_forward"] = lambda _: None
            register_fsdp_forward_method(module, "empty_forward")
            vars(module).pop("empty_forward")(None)
        self.reshard()
        if interrupted:
            self._check(Event(Kind.ERROR))


def _fsdp(unit: Unit) -> FSDPModule:
    return cast(FSDPModule, unit.module)


def _needing_grad(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def _keep_gradients_undefined(
    computed: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...] | None:
    """FSDP's identity node on a unit's inputs turns no gradient into zeros, so unused layers would count as used."""
    if len(computed) != len(received) or any(gradient is not None for gradient in received):
        return None
    return received
