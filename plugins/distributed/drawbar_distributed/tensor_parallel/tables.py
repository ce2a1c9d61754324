"""Embedding tables whose initialization is put off, so that each rank can compute its own part of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, nn

from drawbar_distributed.meta import swap_values
from drawbar_distributed.tensor_parallel.plan import TABLES
from drawbar_distributed.trees import tensors_in

_CHUNK = 2**20  # elements
_DRAWS = {"normal_", "uniform_"}
_WRITES = _DRAWS | {"fill_", "zero_", "constant_", "mul_", "div_", "add_", "clamp_"}
_CASTS = {"to", "float", "double", "half", "bfloat16"}
_READING_NO_VALUES = {"__get__", "__set__", "__hash__", "__len__", "dim", "size", "numel", "stride", "detach"}
_READING_NO_VALUES |= {"is_floating_point", "is_complex", "is_contiguous", "element_size", "storage_offset"}
_READING_NO_VALUES |= {"requires_grad_", "untyped_storage", "_has_compatible_shallow_copy_type"}


class _Write(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    rows: range | None = None
    """`None` for all, in which case `apply` may give a new tensor."""
    noise: Tensor | None = None
    """The generator's state before it."""


@attrs.frozen
class _History:
    """Memory that was never written takes no room, so the table as it was allocated costs nothing."""

    allocated: Tensor
    writes: tuple[_Write, ...] = ()

    def chunks(self) -> Iterator[tuple[range, Tensor]]:
        noise = [write.noise for write in self.writes]
        for rows in _chunks(self.allocated):
            values = self.allocated[rows.start : rows.stop].clone()
            for slot, write in enumerate(self.writes):
                with torch.random.fork_rng([], enabled=write.noise is not None):
                    if (state := noise[slot]) is not None:
                        torch.set_rng_state(state)
                    if write.rows is None:
                        values = write.apply(values)
                    else:
                        write.apply(
                            values[max(write.rows.start - rows.start, 0) : max(write.rows.stop - rows.start, 0)]
                        )
                    noise[slot] = None if state is None else torch.get_rng_state()
            yield rows, values


_histories: WeakKeyDictionary[torch.UntypedStorage, _History] = WeakKeyDictionary()


class LazyTable(Tensor):
    """It records simple writes. Anything else first fills the whole table, so the values are right in any case."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__setitem__" and isinstance(args[1], int | slice) and isinstance(args[2], int | float):
            return args[0][args[1]].fill_(args[2])
        if name == "__deepcopy__":
            _fill(table := args[0])
            return (
                nn.Parameter(_plain(table).clone(), table.requires_grad)
                if isinstance(table, nn.Parameter)
                else _plain(table).clone()
            )
        is_view = name == "__getitem__" and isinstance(args[1], int | slice)
        if name in _READING_NO_VALUES or is_view:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        tensors = list(tensors_in((args, kwargs)))
        if len(tensors) == 1 and (result := _record(name, func, tensors[0], args, kwargs)) is not None:
            return result
        for tensor in tensors:
            if isinstance(tensor, LazyTable):
                _fill(tensor)
        return Tensor.__torch_function__(func, (Tensor,), args, kwargs)  # type: ignore[no-untyped-call]


@contextmanager
def lazy_tables() -> Iterator[None]:
    def defer(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_contiguous()
        if isinstance(module, TABLES) and name == "weight" and is_plain and parameter.numel():
            swap_values(parameter, _lazy(_History(parameter.detach()), parameter.dtype))

    with nn.modules.module.register_module_parameter_registration_hook(defer):
        yield


def part_of(table: Tensor, dim: int, rank: int, size: int) -> Tensor | None:
    """This rank's share of it, with the values that one process would have. `None` if it is filled already."""
    if not isinstance(table, LazyTable) or (history := _histories.pop(table.untyped_storage(), None)) is None:
        return None
    part = torch.empty(torch.empty(table.shape, device="meta").chunk(size, dim)[rank].shape, dtype=table.dtype)
    first = rank * len(part) if dim == 0 else 0
    for rows, values in history.chunks():
        start, stop = max(rows.start, first), min(rows.stop, first + len(part))
        if start < stop:
            own = values[start - rows.start : stop - rows.start]
            part[start - first : stop - first] = own.chunk(size, 1)[rank] if dim else own
    return part


def make_plain(table: Tensor) -> None:
    if isinstance(table, LazyTable):
        _fill(table)
        swap_values(table, _plain(table))


def _record(name: str, func: Any, table: Tensor, args: Any, kwargs: Any) -> Tensor | None:
    if (history := _histories.get(table.untyped_storage())) is None or kwargs.get("generator") is not None:
        return None

    # It must not hold the table itself.
    args, kwargs = [... if a is table else a for a in args], {k: ... if v is table else v for k, v in kwargs.items()}

    def apply(values: Tensor) -> Tensor:
        named = {key: values if each is ... else each for key, each in kwargs.items()}
        result: Tensor = func(*(values if each is ... else each for each in args), **named)
        return result

    (count, width), start = history.allocated.shape, int(table.storage_offset())
    is_whole = table.shape == (count, width) and table.is_contiguous()
    if name in _CASTS and is_whole and (example := apply(torch.empty(0, dtype=table.dtype))).is_cpu:
        cast = attrs.evolve(history, writes=(*history.writes, _Write(apply)))
        return table if example.dtype == table.dtype else _lazy(cast, example.dtype)
    if name not in (_WRITES if is_whole else _WRITES - _DRAWS) or not table.is_contiguous():
        return None
    if start % width or table.numel() % width:
        return None
    rows = None if is_whole else range(start // width, (start + table.numel()) // width)
    write = _Write(apply, rows, torch.get_rng_state() if name in _DRAWS else None)
    for chunk in _chunks(table) if name in _DRAWS else ():  # later layers get the draws that follow the table's
        apply(torch.empty(len(chunk), width, dtype=table.dtype))
    _histories[table.untyped_storage()] = attrs.evolve(history, writes=(*history.writes, write))
    return table


def _lazy(history: _History, dtype: torch.dtype) -> Tensor:
    table = torch.empty(history.allocated.shape, dtype=dtype).as_subclass(LazyTable)
    _histories[table.untyped_storage()] = history
    return table


def _fill(tensor: Tensor) -> None:
    if (history := _histories.pop(tensor.untyped_storage(), None)) is not None:
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).view(history.allocated.shape)
        for rows, values in history.chunks():
            whole[rows.start : rows.stop] = values


def _plain(table: Tensor) -> Tensor:
    return torch.empty(0, dtype=table.dtype).set_(table.untyped_storage()).view(table.shape)


def _chunks(table: Tensor) -> Iterator[range]:
    """torch draws normal values in blocks of 16, so chunks of whole blocks give the values of one large draw."""
    size = 16 * max(_CHUNK // (16 * table.shape[1]), 1)
    starts = range(0, max(len(table) - 15, 1), size)
    return map(range, starts, [*starts[1:], len(table)])
