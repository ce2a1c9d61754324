"""Tensors on the meta device that record what is written to them, so that the writes can be replayed later."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, nn

import drawbar
from drawbar_distributed.trees import tensors_in

_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_METADATA_SETTERS = {"requires_grad_", "share_memory_", "detach_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_COPIES = {"clone", "contiguous", "to", "type", "double", "float", "half", "bfloat16"}

_serials = itertools.count()
_histories: WeakKeyDictionary[torch.UntypedStorage, History] = WeakKeyDictionary()


class _View(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@attrs.frozen(eq=False)
class Write:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    """In both, the written tensor is `...` and a part of it is a `_View`."""
    call_site: tuple[object, int]
    replayable: bool
    serial: int = attrs.Factory(lambda: next(_serials))

    @property
    def has_tensors(self) -> bool:
        return any(True for _ in tensors_in((self.args, self.kwargs)))

    @property
    def signature(self) -> tuple[object, ...]:
        """It has the function's name, since transformers replaces the functions of `nn.init` while it builds."""
        values = [value for value in (*self.args, *self.kwargs.values()) if next(tensors_in(value), None) is None]
        return self.function.__name__, self.call_site, values

    def replay(self, target: Tensor) -> None:
        def bind(value: Any) -> Any:
            return target if value is ... else target.as_strided(*value) if isinstance(value, _View) else value

        self.function(*map(bind, self.args), **{name: bind(value) for name, value in self.kwargs.items()})


@attrs.define(eq=False)
class History:
    """What a tensor would hold: `initial`, or uninitialised memory, and then `writes`."""

    layout: _View
    initial: Tensor | None = None
    writes: tuple[Write, ...] = ()


class DeferredTensor(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is Tensor.__deepcopy__:
            copy = args[0].detach().clone()
            return nn.Parameter(copy, args[0].requires_grad) if isinstance(args[0], nn.Parameter) else copy
        if func == Tensor.data.__set__ and not args[1].is_meta and args[0].shape == args[1].shape:  # type: ignore[attr-defined]
            return _record(Tensor.copy_, args, {})
        if func == Tensor.is_meta.__get__ or (is_write(name, kwargs) and _is_in_orthogonal()):  # type: ignore[attr-defined]
            _record_skipped_initializer()
        elif is_write(name, kwargs):
            _record(func, args, kwargs)
        try:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        except (RuntimeError, TypeError) as error:
            if "meta" not in str(error).lower():
                raise
            raise _no_values(name) from error
        if not isinstance(result, DeferredTensor):
            return result
        if result.device.type != "meta":
            return result.as_subclass(Tensor)
        if name in _COPIES and (history := history_of(args[0])) and _view_of(args[0]) == history.layout:
            _histories.setdefault(result.untyped_storage(), attrs.evolve(history, layout=_view_of(result)))
        return result


def defer(values: Tensor, initialized: bool) -> Tensor:
    tensor = torch.empty_like(values, device="meta").as_subclass(DeferredTensor)
    _histories[tensor.untyped_storage()] = History(_view_of(tensor), values if initialized else None)
    return tensor


def history_of(tensor: Tensor) -> History | None:
    return _histories.get(tensor.untyped_storage()) if isinstance(tensor, DeferredTensor) else None


def take_history(tensor: Tensor) -> History | None:
    """Recording starts again from nothing. `None` for a tensor that was computed from deferred ones."""
    history = history_of(tensor)
    _histories[tensor.untyped_storage()] = History(_view_of(tensor))
    return history if history and history.layout == _view_of(tensor) else None


def is_write(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name not in _METADATA_SETTERS
    return in_place or name in _IN_PLACE_OPERATORS or kwargs.get("out") is not None


def written_by(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if kwargs.get("out") is not None:
        return list(tensors_in(kwargs["out"]))
    return list(tensors_in(args[0] if args else kwargs.get("tensor")))


def _record(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for target in written_by(args, kwargs):
        if target.device.type != "meta":  # torch would skip this write in silence
            raise _no_values(function.__name__)
        if history := history_of(target):
            write = _describe(history, function, args, kwargs)
            overwrites = function.__name__ in _OVERWRITES or getattr(function, "__module__", "") == nn.init.__name__
            own_views = [tensor for tensor in tensors_in((args, kwargs)) if history_of(tensor) is history]
            if overwrites and len(own_views) == 1 and _view_of(target) == history.layout:
                history.initial, history.writes = None, ()
            history.writes += (write,)


def _describe(history: History, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Write:
    is_contiguous = torch.empty(history.layout.size, device="meta").stride() == history.layout.stride

    def unbind(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if history_of(value) is not history:
            return value.detach().clone()
        return ... if _view_of(value) == history.layout else _view_of(value) if is_contiguous else value.detach()

    args, kwargs = list(map(unbind, args)), {name: unbind(value) for name, value in kwargs.items()}
    replayable = all(tensor.device.type != "meta" for tensor in tensors_in((args, kwargs)))
    caller = _caller()
    return Write(function, args, kwargs, (caller.f_code, caller.f_lineno), replayable)


def _record_skipped_initializer() -> None:
    """Some functions of `nn.init`, such as `orthogonal_`, only read `is_meta` and return."""
    caller = _caller()
    if caller.f_globals is vars(nn.init) and (function := getattr(nn.init, caller.f_code.co_name, None)):
        _record(function, (), {name: caller.f_locals[name] for name in inspect.signature(function).parameters})


def _is_in_orthogonal() -> bool:
    """In torch 2.11 that one goes on, and writes what it has computed on the meta device."""
    return (caller := _caller()).f_globals is vars(nn.init) and caller.f_code.co_name == "orthogonal_"


def _caller() -> FrameType:
    """The frame that called torch."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name.strip("_").endswith("torch_function")):
        frame = frame.f_back
    assert frame is not None
    return frame


def _view_of(tensor: Tensor) -> _View:
    return _View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _no_values(operation: str) -> drawbar.ConfigError:
    return drawbar.ConfigError(
        f"building the model reads a parameter's values, in {operation}(), but it has none yet. "
        "Move that into on_train_start, or turn this option off.",
        "backend.build_on_meta",
    )
