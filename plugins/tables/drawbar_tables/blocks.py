"""Decoded rows in memory, field by field."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_HASHED_AT_ONCE = 64


@attrs.frozen
class Ragged:
    """Lists of numbers that differ in length or are missing, at this depth or further in."""

    items: NDArray[Any] | Ragged
    offsets: Indices
    missing: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Any:
        """A new array; a list where the inner lists form none; or None."""
        start, end = self.offsets[row : row + 2]
        if self.missing[row]:
            return None
        if isinstance(self.items, np.ndarray):
            return self.items[start:end].copy()
        inner = [self.items[item] for item in range(start, end)]
        return np.stack(inner) if can_stack(inner) else inner


Values: TypeAlias = NDArray[Any] | Ragged | pa.Array
Block = dict[str, Values]
Taken = NDArray[Any] | list[Any]


def take(values: Values, rows: Indices) -> Taken:
    """Copies, so that a `map` that works in place cannot change the next epoch."""
    if isinstance(values, np.ndarray):
        return values[rows]
    if isinstance(values, Ragged):
        return [values[row] for row in rows]
    return _python_values(values.take(rows))


def can_stack(values: Sequence[Any]) -> bool:
    return all(isinstance(value, np.ndarray) for value in values) and len({value.shape for value in values}) == 1


def join(pieces: Sequence[Taken], order: Indices) -> Taken:
    """The rows of all pieces, picked by `order`."""
    if all(isinstance(piece, np.ndarray) for piece in pieces) and len({np.shape(p)[1:] for p in pieces}) == 1:
        return np.concatenate(pieces)[order]
    rows = [row for piece in pieces for row in piece]
    return [rows[place] for place in order]


def merged(blocks: Sequence[Block]) -> Block | None:
    """One block with the rows of all, from which a batch is taken much faster; `None` if their forms differ."""
    fields: dict[str, list[Any]] = {name: [block[name] for block in blocks] for name in blocks[0]}
    if any(isinstance(pieces[0], Ragged) or len(set(map(_form, pieces))) > 1 for pieces in fields.values()):
        return None
    return {
        name: np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else pa.concat_arrays(pieces)
        for name, pieces in fields.items()
    }


def digest(blocks: Sequence[Block], name: str) -> str:
    """Of one field's values, wherever the blocks divide them."""
    content, shapes = hashlib.sha256(), hashlib.sha256()
    for block in blocks:
        values = block[name]
        if isinstance(values, np.ndarray):
            content.update(np.ascontiguousarray(values).data)
            shapes.update(np.full(len(values), np.prod(values.shape[1:]), np.int64).data)
        elif not isinstance(values, Ragged):
            for start in range(0, len(values), _HASHED_AT_ONCE):
                for value in _python_values(values[start : start + _HASHED_AT_ONCE]):
                    content.update(ascii(value).encode())
        elif isinstance(values.items, Ragged) or values.missing.any():
            content.update(digest([{name: values.items}], name).encode())
            shapes.update(np.where(values.missing, -1, np.diff(values.offsets)).data)
        else:
            content.update(np.ascontiguousarray(values.items).data)
            shapes.update((np.diff(values.offsets) * np.prod(values.items.shape[1:], dtype=np.int64)).data)
    return hashlib.sha256(content.digest() + shapes.digest()).hexdigest()


def _form(values: Values) -> object:
    return values.shape[1:] if isinstance(values, np.ndarray) else getattr(values, "type", None)


def _python_values(array: pa.Array) -> list[Any]:
    return list((array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array).to_pylist())
