"""The parameter groups that one pass or one update is about."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

GroupNames = str | Sequence[str] | None


class Selection(NamedTuple):
    """Some of the named groups, their parameters, and all other parameters."""

    names: tuple[str, ...]
    parameters: list[Tensor]
    others: list[Tensor]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Freeze the other parameters and hide their gradients for a while."""
        saved = [(each, each.grad, each.requires_grad) for each in self.others]
        for parameter in self.others:
            parameter.requires_grad_(False).grad = None
        try:
            yield
        finally:
            for parameter, gradient, requires_grad in saved:
                parameter.requires_grad_(requires_grad).grad = gradient
