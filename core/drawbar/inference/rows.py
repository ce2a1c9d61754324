"""Cuts what `predict` returns into one row for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drawbar.base.errors import ConfigError, join_key
from drawbar.base.tree import FieldList, FieldTuple

KEY = "__key__"


class Row(NamedTuple):
    position: int
    """The sample's place in the source."""
    fields: dict[str, Any]


def to_rows(positions: list[int], columns: dict[str, Any]) -> list[Row]:
    return list(map(Row, positions, _split(columns, len(positions))))


def to_columns(returned: Any, keys: Any) -> dict[str, Any]:
    """Only tensors on the CPU and JSON values, which can pass between ranks."""
    if not isinstance(returned, Mapping):
        found = "None" if returned is None else f"a {type(returned).__name__}"
        raise ConfigError(f'must return a dict of per-sample values, as in {{"score": scores}}; got {found}', "predict")
    columns: dict[str, Any] = _portable({KEY: keys, **returned}, "")
    _check_lengths(columns, len(keys), "")
    own = columns[KEY].tolist() if isinstance(columns[KEY], Tensor) else columns[KEY]
    return columns | {KEY: list(map(_plain_key, own))}


def _plain_key(key: Any) -> str | int:
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    key = key.tolist() if isinstance(key, Tensor) else key
    return key if isinstance(key, str | int) else str(key)


def _portable(value: Any, field: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf":
            return _portable(value.tolist(), field)
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, Tensor):
        narrow = value.is_floating_point() and value.element_size() <= 2 and value.dtype != torch.float16
        dense = value.detach().to_dense().resolve_conj()
        return dense.to("cpu", torch.float32 if narrow else value.dtype, copy=True)  # NumPy lacks the narrow types
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): _portable(item, join_key(field, name)) for name, item in value.items()}
    if isinstance(value, FieldList | FieldTuple):  # back to a list for each sample
        return [list(items) for items in zip(*(_by_sample(_portable(item, field)) for item in value), strict=True)]
    if isinstance(value, list | tuple):
        return [_portable(item, field) for item in value]
    raise ConfigError(
        f"the field '{field}' holds a {type(value).__name__}. Return tensors, arrays, numbers, strings or bytes.",
        "predict",
    )


def _by_sample(column: Any) -> list[Any]:
    if isinstance(column, dict):
        return [dict(zip(column, row, strict=True)) for row in zip(*map(_by_sample, column.values()), strict=True)]
    return list(column)


def _check_lengths(column: Any, size: int, field: str) -> None:
    if isinstance(column, dict):
        for name, inner in column.items():
            _check_lengths(inner, size, join_key(field, name))
        return
    if isinstance(column, Tensor):
        fits, found = column.shape[:1] == (size,), f"a tensor of shape {list(column.shape)}"
    elif isinstance(column, list):
        fits, found = len(column) == size, f"a list of {len(column)}"
    else:
        fits, found = False, f"a single {type(column).__name__}"
    if not fits:
        raise ConfigError(
            f"the field '{field}' must have one value for each of the batch's {size} samples, but is {found}. "
            "If a `collate` drops or repeats samples, drop them in `map` or join the repeats in `predict`.",
            "predict",
        )


def _split(column: Any, size: int) -> list[Any]:
    if isinstance(column, dict):
        inner = {name: _split(values, size) for name, values in column.items()}
        return [{name: values[number] for name, values in inner.items()} for number in range(size)]
    return list(_as_numpy(column))


def _as_numpy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy()[()]  # a scalar if it has no dimensions
    if isinstance(value, dict):
        return {name: _as_numpy(item) for name, item in value.items()}
    return [_as_numpy(item) for item in value] if isinstance(value, list) else value
