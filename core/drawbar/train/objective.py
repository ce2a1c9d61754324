"""The module that backends wrap and compile: its forward is `loss(model, batch)`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from drawbar.base.errors import ConfigError, join_key
from drawbar.base.loss import BUILT_IN_METRICS, LazyOutputs, LossContext, LossResult, Number
from drawbar.base.tree import children_of


class Objective(nn.Module):
    def __init__(self, model: nn.Module, losses: Mapping[str, Any], compiled: bool) -> None:
        super().__init__()
        self.model = model
        self._losses = dict(losses)  # a plain dict, so that a loss that is a module is not wrapped with the model
        for path, loss in losses.items():
            _check_loss(loss, model, path)
        self.wants_context = {path for path, loss in losses.items() if takes_context(loss, path)}
        self._static = torch.compile(self._compute) if compiled else self._compute
        self._dynamic = torch.compile(self._compute, dynamic=True) if compiled else self._compute

    def forward(self, *args: Any, dynamic: bool = False, **kwargs: Any) -> Any:
        return (self._dynamic if dynamic else self._static)(*args, **kwargs)

    def _compute(
        self,
        batch: Any,
        context: LossContext | None = None,
        term_weights: Mapping[str, Number] | None = None,
        path: str = "",
        call: Callable[[nn.Module, Any], Any] | None = None,
        with_outputs: bool = True,
    ) -> Any:
        """The tensor to differentiate, where wrappers can see it, and the loss's result; or `call(model, batch)`."""
        if call is not None:
            return call(self.model, batch)
        loss = self._losses[path]
        result = loss(self.model, batch) if context is None else loss(self.model, batch, context=context)
        if not isinstance(result, LossResult):
            expected = "a drawbar.LossResult, or a tensor with one number, the mean over the samples"
            return _scalar(result, f"must return {expected}", path), result
        if isinstance(result.outputs, LazyOutputs):  # now, while a sharded model is gathered and autocast is on
            with torch.no_grad():
                result = dataclasses.replace(result, outputs=dict(result.outputs) if with_outputs else {})
        if result.terms and term_weights is not None:
            if result.terms.keys() != term_weights.keys():
                raise ConfigError(
                    f"has the terms {list(result.terms)}, but term_weights gave {list(term_weights)}", path
                )
            return sum(total / term_weights[name] for name, (total, _) in result.terms.items()), result
        return _scalar(result.total, "must give as `total` a tensor with one number, the sum", path), result


class ShapeHistory:
    """Says when batches have begun to vary in shape, and so need the dynamic graph, which rounds differently.

    Left to itself, torch would start a resumed run on a static graph again.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, list[list[int]] | None] = {}  # the only shapes so far, or None once they have varied

    def has_varied(self, use: str, batch: Any, unless_short: bool = False) -> bool | None:
        """With `unless_short`, a batch that only has fewer rows does not count, and gives `None`."""
        if use in self._shapes and self._shapes[use] is None:
            return True
        usual = self._shapes.setdefault(use, shapes := _shapes_of(batch))
        if usual == shapes:
            return False
        if unless_short and usual and len(usual) == len(shapes) and all(map(_is_shorter, shapes, usual)):
            return None
        self._shapes[use] = None
        return True

    def rank_state_dict(self) -> dict[str, Any]:
        return dict(self._shapes)

    def load_rank_state_dicts(self, states: list[Mapping[str, Any]]) -> None:
        self._shapes = dict(states[0]) if states else {}


def _shapes_of(batch: Any, depth: int = 2) -> list[list[int]]:
    """Also inside a user's own class, such as a batch of graphs, to that `depth` of objects."""
    if isinstance(batch, Tensor):
        return [list(batch.shape)]
    if (children := children_of(batch)) is None:
        children, depth = getattr(batch, "__dict__", {}) if depth else {}, depth - 1
    return [shape for child in children.values() for shape in _shapes_of(child, depth)]


def _is_shorter(shape: list[int], usual: list[int]) -> bool:
    return shape[1:] == usual[1:] and shape[:1] <= usual[:1]


def takes_context(function: Any, path: str) -> bool:
    """Refuse what cannot be called with `(model, batch)`, and say whether it also names `context`."""
    if not callable(function):
        raise ConfigError(f"expected a function of (model, batch), got a {type(function).__name__}", path)
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    context = {"context": None} if "context" in signature.parameters else {}
    try:
        signature.bind(None, None, **context)
    except TypeError:
        raise ConfigError(f"must take (model, batch) or (model, batch, context), not {signature}", path) from None
    return bool(context)


def _check_loss(loss: Any, model: nn.Module, path: str) -> None:
    if getattr(loss, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional"):
        name = getattr(loss, "__name__", type(loss).__name__)
        raise ConfigError(f"{name} takes predictions. A loss takes (model, batch), and calls the model itself.", path)
    of_model = set(model.parameters())
    for name, parameter in _parameters_in(loss):
        if parameter.requires_grad and parameter not in of_model:
            advice = "Move it into the model, or its module under `frozen`."
            raise ConfigError(f"has the trainable parameter '{name}'. {advice}", path)


def _parameters_in(value: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """Those that a loss holds in its attributes or as a partial's arguments."""
    if isinstance(value, nn.Parameter):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(path)
    elif depth and not inspect.ismodule(value) and not inspect.isclass(value):
        members: dict[Any, Any]
        if isinstance(value, functools.partial):
            members = {"": value.func, **dict(enumerate(value.args)), **value.keywords}
        elif isinstance(value, dict | list | tuple):
            members = value if isinstance(value, dict) else dict(enumerate(value))
        else:
            members = attrs.asdict(value, recurse=False) if attrs.has(type(value)) else getattr(value, "__dict__", {})
        for name, member in members.items():
            yield from _parameters_in(member, join_key(path, name), depth - 1)


def checked_result(result: LossResult | Tensor, size: int, path: str) -> LossResult:
    if isinstance(result, Tensor):
        return LossResult.from_mean(result.reshape(()), weight=size)
    _number(result.weight, "must give as `weight` one number, the count that `total` sums over", path)
    if not isinstance(result.metrics, Mapping):
        raise ConfigError(f"must give `metrics` as a dict, got {_what(result.metrics)}", path)
    for name, value in result.metrics.items():
        if not isinstance(name, str):
            raise ConfigError(f"cannot name a metric {name!r}", path)
        if name in BUILT_IN_METRICS:
            raise ConfigError(f"cannot name a metric {name!r}: Drawbar logs a metric of that name itself", path)
        for number in value if isinstance(value, tuple) and len(value) == 2 else [value]:
            _number(number, f"must give the metric '{name}' as one number, a sum, or as a (sum, weight) pair", path)
        if result.terms and not isinstance(value, tuple):
            raise ConfigError(f"has several terms, so the metric '{name}' must be a (sum, weight) pair", path)
    return result


def _scalar(value: Any, requirement: str, path: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise ConfigError(f"{requirement}; got {_what(value)}", path)
    return value.reshape(()) if value.dim() else value


def _number(value: Any, requirement: str, path: str) -> None:
    if not (
        value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "real") and not getattr(value, "ndim", 0)
    ):
        raise ConfigError(f"{requirement}; got {_what(value)}", path)


def _what(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
