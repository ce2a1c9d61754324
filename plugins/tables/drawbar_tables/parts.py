"""What `table` reads a file as: runs of rows, each decoded at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from drawbar_tables.files import DataFile
from drawbar_tables.selection import Field

Arrays = list[pa.ChunkedArray]


class Part(Protocol):
    """A text file, or one row group of a Parquet file."""

    file: DataFile
    rows: int
    fields: Sequence[Field]

    def types(self, field: Field) -> list[pa.DataType]:
        """Of each of the field's columns."""

    def has_nulls(self, field: Field, read_lists: bool) -> bool:
        """Whether a number is missing. Inside lists, only reading them may show that."""

    def read(self, names: Sequence[str]) -> dict[str, Arrays]:
        """The columns of each field that is named."""

    def locate(self, row: int) -> str:
        """The file and the place in it, for a message."""


class TextPart:
    """A part that is already in memory."""

    def __init__(
        self, file: DataFile, fields: Sequence[Field], arrays: Mapping[str, Arrays], place: Callable[[int], str]
    ) -> None:
        self.file, self.fields, self._arrays, self._place = file, fields, arrays, place
        self.rows = len(arrays[fields[0].name][0])

    def types(self, field: Field) -> list[pa.DataType]:
        return [array.type for array in self._arrays[field.name]]

    def has_nulls(self, field: Field, read_lists: bool) -> bool:
        return any(map(has_null_items, self._arrays[field.name]))

    def read(self, names: Sequence[str]) -> dict[str, Arrays]:
        return {name: self._arrays[name] for name in names}

    def locate(self, row: int) -> str:
        return f"{self.file}, {self._place(row)}"


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def has_null_items(array: pa.ChunkedArray) -> bool:
    return has_null_items(pc.list_flatten(array)) if is_list(array.type) else bool(array.null_count)


def constant(value: Any, rows: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.repeat(value, rows)])
