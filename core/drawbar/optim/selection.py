"""The parameter groups that one pass or one update is about."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

GroupNames = str | Sequence[str] | None


T = TypeVar("T")


class Selection(NamedTuple):
    """Some of the named groups, their parameters, and all other parameters."""

    names: tuple[str, ...]
    parameters: list[Tensor]
    others: list[Tensor]

    def alone(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with the other parameters frozen, and their gradients hidden."""
        if not self.others:
            return function(*arguments)
        saved = [(each, each.grad, each.requires_grad) for each in self.others]
        for parameter in self.others:
            parameter.requires_grad_(False).grad = None
        try:
            return function(*arguments)
        finally:
            for parameter, gradient, requires_grad in saved:
                parameter.requires_grad_(requires_grad).grad = gradient
