"""The `parquet` writer for inference."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import drawbar

_ROW_GROUP_BYTES = 32 * 2**20
_BYTES_A_PYTHON_VALUE = 64

Row = Mapping[str, Any]


class ParquetWriter:
    """Parquet, with a column for each field. A tensor keeps its number type, and its dimensions become nested lists.

    The first rows set the columns' types for all parts. `types` sets those that they leave open, by Arrow's names:
    `{note: string, spans: "int64[]"}`. `compression` applies to every column.
    """

    suffix = ".parquet"

    def __init__(
        self,
        compression: Literal["zstd", "snappy", "gzip", "none"] = "zstd",
        types: Mapping[str, str] | None = None,
    ) -> None:
        self._compression = compression
        self._types = {field: _parse_type(name, field) for field, name in (types or {}).items()}
        self._schema: pa.Schema | None = None

    def write(self, rows: Iterator[Row], file: BinaryIO) -> None:
        self._write_tables(map(self._table, _row_groups(rows)), file)

    def join(self, parts: Iterable[BinaryIO], file: BinaryIO) -> None:
        self._write_tables(chain.from_iterable(map(_read_row_groups, parts)), file)

    def state_dict(self) -> dict[str, Any]:
        schema = None if self._schema is None else base64.b64encode(self._schema.serialize()).decode()
        return {"format": 1, "schema": schema}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._schema = state["schema"] and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(state["schema"])))

    def _write_tables(self, tables: Iterator[pa.Table], file: BinaryIO) -> None:
        first = next(tables)
        try:
            writer = pq.ParquetWriter(file, first.schema, compression=self._compression, write_page_checksum=True)
        except pa.ArrowNotImplementedError as error:
            raise drawbar.ConfigError(f"Parquet cannot hold these fields: {error}", "output") from None
        with writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def _table(self, rows: list[Row]) -> pa.Table:
        names = list(dict.fromkeys(name for row in rows for name in row))
        if self._schema is None:
            if unknown := [name for name in self._types if name not in names]:
                advice = drawbar.suggest(unknown[0], names)
                raise drawbar.ConfigError(f"the rows have no such field. {advice}", f"output.types.{unknown[0]}")
            table = pa.table({name: _column(rows, name, self._types.get(name)) for name in names})
            self._schema = table.schema
            return table
        if new := [name for name in names if name not in self._schema.names]:
            raise drawbar.ConfigError(f"the field '{new[0]}' is not in the first rows, which set the columns", "output")
        return pa.table([self._conformed(rows, field) for field in self._schema], schema=self._schema)

    def _conformed(self, rows: list[Row], field: pa.Field) -> pa.Array:
        column = _column(rows, field.name, self._types.get(field.name))
        try:
            # A cast alone would drop the new keys of a dict, and turn numbers into text.
            schemas = [pa.schema([field]), pa.schema([field.with_type(column.type)])]
            if pa.unify_schemas(schemas, promote_options="permissive") == schemas[0]:
                return column.cast(field.type)
        except pa.ArrowException:
            pass
        raise drawbar.ConfigError(
            f"the field '{field.name}' was {field.type} in the first rows, and is {column.type} from about the row "
            f"{rows[0]['__key__']!r} on. Have `predict` give one type, or set it in `output.types`, and start again.",
            "output",
        )


def _parse_type(name: str, field: str) -> pa.DataType:
    if name.endswith("[]"):
        return pa.list_(_parse_type(name.removesuffix("[]"), field))
    try:
        return pa.type_for_alias(name)
    except ValueError:
        advice = "Some are string, binary, bool, int64, float32 and float32[]."
        raise drawbar.ConfigError(f"'{name}' is not a type of Arrow's. {advice}", f"types.{field}") from None


def _row_groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += _size(row)
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return _BYTES_A_PYTHON_VALUE + sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    return _BYTES_A_PYTHON_VALUE + (len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0))


def _column(rows: list[Row], name: str, type: pa.DataType | None) -> pa.Array:
    try:
        column = pa.array([_nested(row.get(name)) for row in rows])
        return column if type is None else column.cast(type)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise drawbar.ConfigError(f"the field '{name}' does not fit one Parquet column: {error}", "output") from None


def _nested(value: Any) -> Any:
    """Arrow takes arrays of one dimension only."""
    if isinstance(value, np.ndarray) and value.ndim < 2:
        return value[()]
    if isinstance(value, np.ndarray | list | tuple):
        return [_nested(item) for item in value]
    return {key: _nested(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _read_row_groups(part: BinaryIO) -> Iterator[pa.Table]:
    file = pq.ParquetFile(part, pre_buffer=False)
    for number in range(file.num_row_groups):
        yield file.read_row_group(number, use_threads=False)
