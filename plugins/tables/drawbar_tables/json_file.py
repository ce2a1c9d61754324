"""Reads JSON Lines and JSON. Arrow's reader turns text into dates and long integers into floats, and has no lines."""

from __future__ import annotations

import bisect
import json
import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import drawbar
from drawbar_tables.files import DataFile
from drawbar_tables.parts import TextPart, constant
from drawbar_tables.selection import Selection

_ROWS_AT_ONCE = 4096
_PLACE = "\0"  # the column of each row's place in its file
_ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)
_SPACE = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte order marks

Record = tuple[str, dict[str, Any]]

_log = logging.getLogger("drawbar.tables")


def json_rows(file: DataFile, encoding: str | None, is_alone: bool) -> Iterator[Record]:
    """Each row with its place. `is_alone` says that the source has no other file."""
    values = _values(file, encoding)
    head = list(islice(values, 2))
    if len(head) == 1 and file.suffix == "json" and isinstance(head[0][1], dict) and not file.is_spark_part:
        head = [(head[0][0], _pandas_rows(head[0][1], file, is_alone))]
    for line, value in chain(head, values):
        for number, row in enumerate(value, 1) if isinstance(value, list) and len(head) == 1 else [(0, value)]:
            place = f"item {number} of the array in line {line}" if number else f"line {line}"
            if not isinstance(row, dict):
                raise drawbar.DataError(f"{file}, {place}: a row must be a JSON object, not {row!r:.60}")
            yield place, row


def json_parts(files: Sequence[DataFile], encoding: str | None, selection: Selection) -> Iterator[TextPart]:
    tables = [(file, *_table(file, json_rows(file, encoding, len(files) == 1), selection)) for file in files]
    # Spark leaves out nulls, so one of its files may lack a whole column.
    spark_names = [name for file, names, _ in tables if file.is_spark_part for name in names]
    for file, names, table in tables:
        if not len(places := table[_PLACE]):
            continue
        fields = selection.fields(list(dict.fromkeys([*names, *file.partition, *spark_names])), str(file))
        arrays = {
            field.name: [
                table[name] if name in names else constant(file.partition.get(name), len(places))
                for name in field.columns
            ]
            for field in fields
        }
        for field in fields:
            if not field.type and not field.grouped and _holds_quoted_numbers(arrays[field.name][0]):
                advice = f"To read them as numbers, {field.set_type('float32')} or int64; to keep them, text."
                _log.warning("%s: the numbers of '%s' are in quotes, so they are text. %s", file, field.name, advice)
        yield TextPart(file, fields, arrays, partial(_place, places))


def _values(file: DataFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """The top-level values with their lines. JSON Lines is streamed; an array or indented JSON is read whole."""
    decoder, lines = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False), file.lines(encoding)
    is_first = True
    for line, text in enumerate(lines, 1):
        if not (text := text.strip().lstrip("\ufeff")):
            continue
        if is_first and (text.startswith("[") or text.endswith(("{", "[", ","))):
            text = "".join([text, "\n", *lines]).replace("\r\n", "\n").rstrip()
        is_first, start = False, 0
        while start < len(text):
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                line += text.count("\n", start, error.pos)
                near = text[max(error.pos - 30, error.pos - error.colno + 1) : error.pos + 30]
                cause = f"{error.msg} at character {error.colno}, near {near!r}"
                raise drawbar.DataError(f"{file}, line {line}: invalid JSON: {cause}") from None
            except (ValueError, RecursionError) as error:
                raise drawbar.DataError(f"{file}, line {line}: invalid JSON: {error}") from None
            yield line, value
            end += len(space[0]) if (space := _SPACE.match(text, end)) else 0
            line, start = line + text.count("\n", start, end), end


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"duplicate key '{max(names, key=names.count)}'")
    return record


def _pandas_rows(document: dict[str, Any], file: DataFile, is_alone: bool) -> Any:
    """The rows of a file that is one object, if that is a layout of `DataFrame.to_json`. Else the object itself."""
    values, data = list(document.values()), document.get("data")
    if isinstance(data, list) and document.keys() - {"index"} == {"columns", "data"}:
        if all(isinstance(row, list) and len(row) == len(document["columns"]) for row in data):
            return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in data]
    elif isinstance(data, list) and document.keys() == {"schema", "data"}:
        unnamed = {"index"}.intersection(document["schema"].get("primaryKey", ()))
        return [{name: value for name, value in row.items() if name not in unnamed} for row in data]
    is_grid = bool(values) and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)
    if is_grid and all(map(str.isdecimal, document)) != all(map(str.isdecimal, values[0])):
        if all(map(str.isdecimal, document)):
            return values
        return [{name: column[label] for name, column in document.items()} for label in values[0]]
    is_nested = len(values) > 1 and all(isinstance(value, list | dict) for value in values)
    if is_alone and (is_grid or is_nested or isinstance(data, list)):
        raise drawbar.DataError(
            f"{file} is one JSON object, which could be one row, or hold columns or rows. If it is one row, name the "
            'file .jsonl. Otherwise save an array of rows, as pandas does with `to_json(orient="records")`.'
        )
    return document


def _table(file: DataFile, records: Iterator[Record], selection: Selection) -> tuple[list[str], pa.Table]:
    """The names of all columns, and a table of the selected ones."""
    wanted: dict[str, bool] = {}
    tables = [pa.table({_PLACE: pa.array([], pa.string())})]
    while chunk := list(islice(records, _ROWS_AT_ONCE)):
        names = dict.fromkeys(name for _, record in chunk for name in record)
        wanted |= {name: selection.may_want(name) for name in names if name not in wanted}
        columns = {name: _column(chunk, name, file) for name in names if wanted[name]}
        tables.append(pa.table({_PLACE: [place for place, _ in chunk]} | columns))
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise drawbar.DataError(f"{file}: a column changes its type partway through the file: {error}") from None
    return list(wanted), table


def _place(places: pa.ChunkedArray, row: int) -> str:
    return str(places[int(row)])


def _holds_quoted_numbers(column: pa.ChunkedArray) -> bool:
    return column.type == pa.string() and bool(pc.all(pc.match_substring_regex(column, r"^-?\d+(\.\d+)?$")).as_py())


def _column(chunk: list[Record], name: str, file: DataFile) -> pa.Array:
    values = [record.get(name) for _, record in chunk]

    def fails(count: int) -> bool:
        try:
            pa.array(values[: count + 1])
        except _ARROW_ERRORS:
            return True
        return False

    try:
        return pa.array(values)
    except _ARROW_ERRORS as error:
        row = bisect.bisect_left(range(len(values)), True, key=fails)
        raise drawbar.DataError(
            f"{file}, {chunk[row][0]}, column '{name}': {values[row]!r:.60} does not fit the column ({error}). A "
            "column has one type, and null where it has no value. Correct it, or leave it out of `columns`."
        ) from None
