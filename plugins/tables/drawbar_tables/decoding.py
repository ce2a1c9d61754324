"""From Arrow columns to the values of fields: one type for each field, whichever file a row is in."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import drawbar
from drawbar_tables.blocks import Block, Ragged, Values
from drawbar_tables.parts import Arrays, Part, is_list
from drawbar_tables.selection import Field, check_same_columns

Locate = Callable[[int], str]
Columns = dict[pa.DataType, str]
"""The types of a field's columns, each with an example for messages."""

_EXACT_IN_FLOAT64 = 2**53


class Decoder:
    """With `fits_in_memory`, all lists are read to see whether they hold nulls; otherwise only the first part's."""

    def __init__(self, parts: Sequence[Part], fits_in_memory: bool) -> None:
        first = parts[0]
        columns: dict[str, Columns] = {field.name: {} for field in first.fields}
        for part in {part.file: part for part in parts}.values():
            check_same_columns(part.fields, str(part.file), first.fields, str(first.file))
            for field in part.fields:
                for name, type in zip(field.columns, part.types(field), strict=True):
                    columns[field.name].setdefault(type, f"'{name}' of {part.file}")
        self.types = {field.name: _type_of(field, columns[field.name]) for field in first.fields}
        """For each field a NumPy type, "text", or "other" for Python values."""
        for part in parts:
            for field in part.fields:
                is_inferred = not field.type and self.types[field.name] in ("bool", "int64")
                if is_inferred and part.has_nulls(field, read_lists=fits_in_memory or part is first):
                    self.types[field.name] = "float32"

    def decode(self, part: Part, names: Sequence[str]) -> Block:
        fields = {field.name: field for field in part.fields}
        return {name: self._values(fields[name], arrays, part.locate) for name, arrays in part.read(names).items()}

    def _values(self, field: Field, arrays: Arrays, locate: Locate) -> Values:
        type = self.types[field.name]
        if type not in ("text", "other"):
            values: list[Any] = [
                _numbers(array, field, np.dtype(type), partial(_locate_column, locate, column))
                for array, column in zip(arrays, field.columns, strict=True)
            ]
            return np.stack(values, axis=1) if field.grouped else values[0]
        (array,) = arrays
        if type == "text" or _kind(array.type) == "text":
            return _as_text(array).combine_chunks()
        return (_widened(array, pa.large_binary()) if _kind(array.type) == "bytes" else array).combine_chunks()


def _locate_column(locate: Locate, column: str, row: int) -> str:
    return f"{locate(row)}, column '{column}'"


def _widened(array: pa.ChunkedArray, type: pa.DataType) -> pa.ChunkedArray:
    return array.cast(pa.dictionary(pa.int32(), type) if pa.types.is_dictionary(array.type) else type)


def _as_text(array: pa.ChunkedArray) -> pa.ChunkedArray:
    text = _widened(array, pa.large_string())
    if not pa.types.is_float64(array.type):
        return text
    # pandas stores ids with missing values as floats, and Arrow would write the long ones with an exponent.
    whole = pc.and_(pc.equal(pc.floor(array), array), pc.less_equal(pc.abs(array), float(_EXACT_IN_FLOAT64)))
    return pc.if_else(whole, pc.if_else(whole, array, 0.0).cast(pa.int64()).cast(pa.large_string()), text)


def _type_of(field: Field, columns: Columns) -> str:
    kinds = {_kind(type): where for type, where in reversed(columns.items())}
    kinds.pop("nothing", None)
    if field.type == "text":
        allowed, wanted = {"numbers", "text"}, "text"
    elif field.grouped:
        allowed, wanted = {"numbers", *(["text"] if field.type else [])}, "single numbers"
    else:
        allowed, wanted = {"numbers", "text", "lists of numbers"} if field.type else set(kinds), "numbers"
    for kind in sorted(kinds.keys() - allowed):
        advice = f" To read that text as numbers, {field.set_type('float32')}." if kind == "text" else ""
        raise drawbar.DataError(f"'{field.name}' takes {wanted}, but the column {kinds[kind]} holds {kind}.{advice}")
    if field.type:
        return field.type
    if len(kinds) > 1:
        found = ", and ".join(f"the column {where} holds {kind}" for kind, where in reversed(kinds.items()))
        advice = f" To read both alike, {field.set_type('text')} or float32."
        raise drawbar.DataError(f"{found}.{advice if kinds.keys() == {'numbers', 'text'} else ''}")
    if not kinds.keys() <= {"numbers", "lists of numbers"}:
        return "text" if "text" in kinds else "other"
    leaves = [leaf for type in columns if not pa.types.is_null(leaf := _leaf(type))]
    if not leaves:
        return "float32"
    if all(map(pa.types.is_boolean, leaves)):
        return "bool"
    return "int64" if all(pa.types.is_boolean(leaf) or pa.types.is_integer(leaf) for leaf in leaves) else "float32"


def _leaf(type: pa.DataType) -> pa.DataType:
    return _leaf(type.value_type) if is_list(type) or pa.types.is_dictionary(type) else type


def _kind(type: pa.DataType) -> str:
    leaf, is_a = _leaf(type), pa.types
    if is_a.is_null(leaf):
        return "nothing"
    if is_a.is_boolean(leaf) or is_a.is_integer(leaf) or is_a.is_floating(leaf) or is_a.is_decimal(leaf):
        return "lists of numbers" if is_list(type) else "numbers"
    if is_list(type):
        return "lists"
    if is_a.is_string(leaf) or is_a.is_large_string(leaf) or is_a.is_string_view(leaf) or is_a.is_temporal(leaf):
        return "text"
    return "bytes" if is_a.is_binary(leaf) or is_a.is_large_binary(leaf) else "records"


def _numbers(array: pa.ChunkedArray, field: Field, type: np.dtype[Any], locate: Locate) -> NDArray[Any] | Ragged:
    """A column of numbers, or of lists of them."""
    if not is_list(array.type):
        return _cast(array, field, type, locate)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    items = _numbers(pc.list_flatten(array), field, type, lambda item: locate(bisect_right(offsets, item) - 1))
    if isinstance(items, Ragged) or array.null_count or (lengths != lengths[:1]).any():
        return Ragged(items, offsets, array.is_null().to_numpy())
    return items.reshape(len(array), lengths.max(initial=0), *items.shape[1:])


def _cast(array: pa.ChunkedArray, field: Field, type: np.dtype[Any], locate: Locate) -> NDArray[Any]:
    """Floats may be rounded to a narrower float. Nothing else may change."""

    def refuse(wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            item = int(wrong.argmax())
            value = array[item].as_py()
            raise drawbar.DataError(f"{locate(item)}: {'a missing value' if value is None else repr(value)} {problem}")

    source = array.cast(_leaf(array.type))
    if type.kind != "f":
        refuse(source.is_null().to_numpy(), f"does not fit {type}. To read it as NaN, {field.set_type('float32')}.")
    if _kind(source.type) == "text":
        source = _parse(source.cast(pa.large_string()), locate)
    elif pa.types.is_decimal(source.type) and type.kind != "f":
        # Databases store ids so, and a float would round the long ones.
        exact = source.cast(pa.int64(), safe=False)
        refuse(exact.to_numpy() != source.to_numpy(), f"does not fit {type}")
        source = exact
    elif pa.types.is_integer(source.type) and type == np.float64:
        whole = source.fill_null(0).to_numpy()
        with np.errstate(invalid="ignore"):
            refuse(whole.astype(type).astype(whole.dtype) != whole, f"does not fit {type}. Read it as int64 or text.")
        source = source.cast(pa.float64(), safe=False)
    elif pa.types.is_decimal(source.type) or source.null_count or pa.types.is_null(source.type):
        source = source.cast(pa.float64(), safe=False)
    given = source.to_numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        values: NDArray[Any] = given.astype(type)
    if type.kind != "f":
        refuse(values != given, f"does not fit {type}")
    elif given.dtype != type:
        refuse(
            np.isinf(values) & ~np.isinf(given), f"is too large for {type}. To keep it, {field.set_type('float64')}."
        )
        if not field.type and (_is_distorted(given, values) or (not field.grouped and _is_whole(given))):
            advice = f"To keep it, {field.set_type('float64')}, or int64 for whole numbers; to accept that, float32."
            refuse((values != given) & ~np.isnan(given), f"would be rounded in float32. {advice}")
    return values


def _is_whole(numbers: NDArray[Any]) -> bool:
    """Ids are often stored as floats, and rounding them is no small error."""
    return np.array_equal(numbers, np.rint(numbers), equal_nan=True)


def _is_distorted(given: NDArray[Any], rounded: NDArray[Any]) -> bool:
    """Whether rounding loses what the values differ by, as with timestamps, which are close together far from 0."""
    if not (kept := np.isfinite(given) & (given != 0)).any():
        return False
    numbers = given[kept].astype(np.float64)
    error, sizes = np.abs(rounded[kept] - numbers).max(), np.abs(numbers)
    blurs_spread = error > 1e-3 and error > np.ptp(numbers) / 100 > 0
    shifts_whole_part = error >= 1 and sizes.max() < min(2 * sizes.min(), 2.0**64)
    return bool(blurs_spread or shifts_whole_part or not rounded[kept].any())


def _parse(text: pa.ChunkedArray, locate: Locate) -> pa.ChunkedArray:
    try:
        whole = pc.all(pc.match_substring_regex(text, r"^-?\d{1,19}$")).as_py() and not text.null_count
        return text.cast(pa.int64() if whole else pa.float64())
    except pa.ArrowInvalid as error:
        values = text.to_pylist()
        item = next((item for item, value in enumerate(values) if f"'{value}'" in str(error)), 0)
        raise drawbar.DataError(f"{locate(item)}: {values[item]!r} is not a number") from None
