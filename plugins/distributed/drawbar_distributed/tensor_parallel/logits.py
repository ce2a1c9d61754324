"""The output of a colwise layer, gathered only if the loss needs more than its cross-entropy and argmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drawbar_distributed.tensor_parallel.group import TensorGroup

_OF_THE_SHAPE = {"shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_nested", "is_sparse"}
_OF_THE_SHAPE |= {"dim", "size", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"}
_CASTS = {"to", "float", "double", "contiguous", "detach", "clone"}
_ELEMENTWISE = {"tanh", "masked_fill", "mul", "div", "__mul__", "__rmul__", "__truediv__"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}


class SplitLogits(Tensor):
    """It has the whole shape, but holds only this rank's `columns`."""

    columns: Tensor
    group: TensorGroup
    gathered: Tensor | None
    view_of: tuple[SplitLogits, Callable[[Tensor], Tensor]] | None
    """Views share one gathered tensor, so that a write through one reaches the others."""

    def is_gathered(self) -> bool:
        return self.view_of[0].is_gathered() if self.view_of else self.gathered is not None

    def whole(self) -> Tensor:
        if self.gathered is None:
            with torch.enable_grad():  # it may be read with a graph later
                view_of = self.view_of
                self.gathered = view_of[1](view_of[0].whole()) if view_of else self.group.gather(self.columns)
        return self.gathered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _OF_THE_SHAPE:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        logits, *others = args or [None]
        if isinstance(logits, SplitLogits) and not logits.is_gathered():
            result = _without_gathering(name, func, logits, others, kwargs)
            if isinstance(result, SplitLogits) and result.columns.untyped_storage() is logits.columns.untyped_storage():
                result.view_of = logits, lambda whole: func(whole, *others, **kwargs)
            if result is not None:
                return result
        return func(*gather_all(args), **gather_all(kwargs))


def split_logits(columns: Tensor, group: TensorGroup) -> SplitLogits:
    logits: SplitLogits = _Placeholder.apply(columns, group).as_subclass(SplitLogits)  # type: ignore[no-untyped-call]
    logits.columns, logits.group, logits.gathered, logits.view_of = columns, group, None, None
    return logits


class _Placeholder(torch.autograd.Function):
    """A user's own autograd function hands its gradient to this."""

    @staticmethod
    def forward(ctx: Any, columns: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group  # NaN, so that an extension that reads the memory does not go unnoticed
        return columns.new_full((), math.nan).expand(*columns.shape[:-1], columns.shape[-1] * group.size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.own_columns(ctx.group.sum(gradient)), None


def gather_all(tree: Any) -> Any:
    if isinstance(tree, SplitLogits):
        return tree.whole()
    if type(tree) in (list, tuple):
        return type(tree)(map(gather_all, tree))
    return {key: gather_all(value) for key, value in tree.items()} if type(tree) is dict else tree


def _without_gathering(
    name: str, func: Callable[..., Any], logits: SplitLogits, args: list[Any], kwargs: Mapping[str, Any]
) -> Any:
    columns, group = logits.columns, logits.group
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(isinstance(each, SplitLogits) for each in tensors):
        return None
    if name == "requires_grad":
        return columns.requires_grad
    if columns.requires_grad and not torch.is_grad_enabled() and name not in ("detach", "argmax"):
        return None  # perhaps in a user's autograd function, whose result must be a plain tensor
    if func is functional.cross_entropy:
        return _cross_entropy(logits, *args, **kwargs)
    if name == "argmax" and [*args, *kwargs.values()] in ([-1], [columns.dim() - 1]):
        return _argmax(columns, group)
    if name in _RESHAPES:
        shape = func(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs).shape
        return (
            split_logits(columns.reshape(*shape[:-1], columns.shape[-1]), group)
            if shape[-1:] == logits.shape[-1:]
            else None
        )
    is_elementwise = name in _ELEMENTWISE and all(each.shape[-1:] in ((), (1,)) for each in tensors)
    if name in _CASTS or is_elementwise or (name == "__getitem__" and _spares_last_dim(args[0], columns.dim())):
        result = func(columns, *args, **kwargs)
        return split_logits(result, group) if result.is_floating_point() and result.device == columns.device else None
    return None


def _spares_last_dim(index: Any, dims: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if items and isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    used = sum(each.dim() if isinstance(each, Tensor) and each.dtype == torch.bool else 1 for each in items)
    return used < dims and not any(each is ... for each in items)


def _cross_entropy(
    logits: SplitLogits, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    if logits.dim() != 2 or target.is_floating_point() or any(each is not None for each in others.values()):
        return None
    group, counted, classes = logits.group, target != ignore_index, logits.shape[1]
    columns = logits.columns.to(torch.promote_types(logits.dtype, torch.float32))
    # No rank would find a class that does not exist, so an empty table raises torch's error for it.
    functional.embedding(target * counted, columns.new_zeros(1, 1).expand(classes, 1))
    shifted, own = columns - group.max(columns.amax(1, keepdim=True)), target - group.rank * columns.shape[1]
    picked = shifted.gather(1, own.clamp(0, columns.shape[1] - 1).unsqueeze(1)).squeeze(1)
    picked = torch.where((own >= 0) & (own < columns.shape[1]), picked, 0)
    if label_smoothing:
        picked = (1 - label_smoothing) * picked + label_smoothing * shifted.sum(1) / classes
    normalizer, picked = group.sum(torch.stack([shifted.exp().sum(1), picked])).unbind()
    losses = torch.where(counted, normalizer.log() - picked, 0)
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


@torch.no_grad()
def _argmax(columns: Tensor, group: TensorGroup) -> Tensor:
    """Of equal values the first, as in torch."""
    values, places = columns.max(-1)
    width = columns.shape[-1]
    return -group.max(-torch.where(values < group.max(values), width * group.size, places + group.rank * width))
