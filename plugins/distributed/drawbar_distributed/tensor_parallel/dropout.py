"""Dropout between split layers, with the mask that one process would draw."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from drawbar_distributed.tensor_parallel.group import TensorGroup


class SplitDropout:
    """Each rank draws the whole mask and keeps its share, so the ranks' generators also stay in step."""

    def __init__(self, module: nn.Dropout, group: TensorGroup, is_between_split_layers: Callable[[], bool]) -> None:
        self._module, self._group, self._is_between_split_layers = module, group, is_between_split_layers
        self._forward = module.forward
        self.shapes: list[torch.Size] | None = None
        """Of its inputs, while a pair is tried."""
        self._split: tuple[int, int] | None = None
        """The dimension, counted from the end, and this rank's length in it."""
        module.forward = self.forward  # type: ignore[method-assign,assignment]

    def find_split(self, whole: list[torch.Size], own: list[torch.Size]) -> bool:
        """From its inputs' shapes with and without gathering. Returns whether that is news."""
        before = self._split
        for of_whole, of_own in zip(whole, own, strict=False):
            for dim in range(-min(len(of_whole), len(of_own)), 0):
                if of_whole[dim] == of_own[dim] * self._group.size:
                    self._split = dim, of_own[dim]
        return self._split != before

    def forward(self, inputs: Tensor) -> Tensor:
        if self.shapes is not None:
            self.shapes.append(inputs.shape)
        rate, shape = self._module.p, list(inputs.shape)
        if not (self._split and self._module.training and 0 < rate < 1 and self._is_between_split_layers()):
            return self._forward(inputs)
        dim, length = self._split
        if shape[dim:][:1] != [length]:
            return self._forward(inputs)
        shape[dim] *= self._group.size
        mask = functional.dropout(inputs.new_ones(shape), rate).chunk(self._group.size, dim)[self._group.rank]
        return torch.where(mask != 0, inputs * (1 / (1 - rate)), 0)
