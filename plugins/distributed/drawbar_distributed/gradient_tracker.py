"""Tracks which parameters a backward pass reached."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


class GradientTracker:
    """With `fill_zeros`, a leaf that is reached without a gradient gets a `.grad` of zeros."""

    def __init__(self, fill_zeros: bool = False) -> None:
        self._fill_zeros = fill_zeros
        self._nodes: dict[Tensor, Node] = {}  # a leaf's node, and with it the hook, lives only while it is referenced
        self._had_gradient: dict[Tensor, bool] = {}

    def track(self, leaf: Tensor, parameter: Tensor) -> None:
        """`leaf` represents `parameter` in the autograd graph."""
        if leaf.requires_grad and leaf not in self._nodes:
            self._nodes[leaf] = node = get_gradient_edge(leaf).node
            node.register_prehook(functools.partial(self._record, leaf, parameter))

    def pop(self) -> dict[Tensor, bool]:
        """The parameters reached since the last call, and whether each got a gradient."""
        reached, self._had_gradient = self._had_gradient, {}
        return reached

    def _record(self, leaf: Tensor, parameter: Tensor, gradients: tuple[Tensor | None, ...]) -> None:
        self._had_gradient[parameter] = self._had_gradient.get(parameter) or gradients[0] is not None
        if self._fill_zeros and gradients[0] is None and leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf)
