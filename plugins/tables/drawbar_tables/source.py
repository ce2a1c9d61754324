"""The `table` source."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import drawbar
from drawbar_tables.blocks import Indices, Taken, can_stack
from drawbar_tables.decoding import Decoder
from drawbar_tables.options import Format, ReadOptions
from drawbar_tables.parquet import RowGroup
from drawbar_tables.reader import read_parts
from drawbar_tables.rows import RowGroups, Rows
from drawbar_tables.selection import KEY, Columns, FieldType, Selection


class TableSource:
    """The rows of Parquet, CSV or JSON files. A sample is a dict of tensors and text.

    `path` is a file, a folder, a pattern or a list of those, on any fsspec URL. `columns` is a list of names, or maps
    each field to a column, or to a list or pattern of columns that become one tensor. `key` is the column that names
    a sample. `types` sets the type of a field. Parquet beyond `memory_in_mb` is read by row group.

    The options from `delimiter` on are for CSV. Left out, they are inferred from the file, unless it is ambiguous.

    Args:
        format: By default inferred from the file's name.
        encoding: Of CSV and JSON. By default that of the byte order mark, else UTF-8.
        decimal: The decimal mark.
        quoting: False makes quotes ordinary characters.
        escape: The character that escapes a quote, where quotes are not doubled.
        names: The columns of a file without a header.
        skip_lines: The number of lines above the header.
        skip_last_rows: The number of rows to leave out at the end, such as totals.
        skip_repeated_header: Whether a row that equals the header is left out.
        missing: Further words that mean no value.
    """

    draws_random = False

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        *,
        columns: Columns | None = None,
        key: str | None = None,
        types: Mapping[str, FieldType] | None = None,
        format: Format | None = None,
        memory_in_mb: float = 1024,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        quoting: bool | None = None,
        escape: str | None = None,
        names: Sequence[str] | None = None,
        skip_lines: int | None = None,
        skip_last_rows: int | None = None,
        skip_repeated_header: bool | None = None,
        missing: Sequence[str] = (),
    ) -> None:
        if not memory_in_mb > 0:
            raise drawbar.ConfigError(f"must be above 0, not {memory_in_mb:g}", "memory_in_mb")
        options = ReadOptions(
            format=format,
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            quoting=quoting,
            escape=escape,
            names=names,
            skip_lines=skip_lines,
            skip_last_rows=skip_last_rows,
            skip_repeated_header=skip_repeated_header,
            missing=missing,
        )
        parts, memory = read_parts(path, options, Selection(columns, key, types or {})), round(memory_in_mb * 1e6, 0)
        groups = [part for part in parts if isinstance(part, RowGroup)]
        fits = sum(group.size() for group in groups) <= memory
        decoder = Decoder(parts, fits)

        def load(fields: list[str]) -> Rows:
            return Rows(parts, decoder, fields, memory) if fits else RowGroups(groups, decoder, fields, memory)

        self._rows = load([name for name in decoder.types if name != KEY])
        self._text_fields = {name for name, type in decoder.types.items() if type == "text"}
        self.lanes = self._rows.lanes
        # Drawbar looks for these two by name, so a table that cannot serve them must not have them.
        if "other" not in decoder.types.values():
            self.read_batch = self._read_batch
        if KEY in decoder.types:
            self._keys = load([KEY])
            self.sample_key = self._sample_key

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        fields = {name: _each(values) for name, values in self._rows.take(self._checked(indices)).items()}
        return [dict(zip(fields, sample, strict=True)) for sample in zip(*fields.values(), strict=True)]

    def shuffled(self, offsets: Indices, seed: int, epoch: int) -> Indices:
        return self._rows.shuffled(offsets, seed, epoch)

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._rows.fingerprint()

    @functools.cached_property
    def checksum(self) -> str | None:
        return self._rows.checksum()

    def _read_batch(self, indices: Sequence[int]) -> dict[str, Any]:
        fields = self._rows.take(self._checked(indices)).items()
        return {name: values if name in self._text_fields else _stacked(values, name) for name, values in fields}

    def _sample_key(self, index: int) -> str:
        return self._keys.text(KEY, index)

    def _checked(self, indices: Sequence[int]) -> Indices:
        rows = np.asarray(indices, np.int64)
        if not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"the table has {len(self)} rows")
        return rows % len(self)


def _tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return [_tensors(item) for item in value] if isinstance(value, list) else value


def _each(values: Taken) -> Sequence[Any]:
    return torch.from_numpy(values).unbind() if isinstance(values, np.ndarray) else list(map(_tensors, values))


def _stacked(values: Taken, name: str) -> torch.Tensor:
    if isinstance(values, np.ndarray):
        return torch.from_numpy(values)
    if can_stack(values):
        return torch.from_numpy(np.stack(values))
    problem = "a list is missing, or its inner lists differ in length"
    if len(shapes := sorted({value.shape for value in values if isinstance(value, np.ndarray)})) > 1:
        problem = f"its lists have the shapes {list(shapes[0])} and {list(shapes[-1])}"
    raise drawbar.DataError(
        f"cannot stack the field '{name}': {problem}. Make them alike with `map`, or give the source a `collate`."
    )
