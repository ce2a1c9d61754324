"""Undoes what a call such as `eval()` does to tensors, without copying those that it never touches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from drawbar.base.tree import leaves


class CopyOnUse(TorchFunctionMode):
    """While it is entered, each of `tensors` is copied before the first operation on it. It may be entered again."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._untouched = {id(tensor) for tensor in tensors}
        self._copies: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, leaf in leaves([args, kwargs]):
            if id(leaf) in self._untouched:
                self._untouched.remove(id(leaf))
                self._copies.append((leaf, leaf.detach().clone()))
        return func(*args, **kwargs or {})

    def restore(self) -> None:
        for tensor, values in self._copies:
            tensor.detach().copy_(values)
