"""The reader of rows that `table` and other plugins' sources share."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

import drawbar
from drawbar_tables.csv_file import csv_part, csv_rows
from drawbar_tables.files import CHECKED_WHOLE, DataFile, RangeReader, store_checksum
from drawbar_tables.json_file import json_parts, json_rows
from drawbar_tables.listing import Paths, find_files, in_threads
from drawbar_tables.options import Format, ReadOptions
from drawbar_tables.parquet import ParquetFile
from drawbar_tables.parts import Part
from drawbar_tables.selection import Selection

_BLOCK = 2**20
_SAMPLED_BLOCKS = 128


class RowReader:
    """Streams the rows of Parquet, CSV and JSON files as Python values, each with its place for messages.

    `path` is a file, a folder, a pattern or a list of those, on any fsspec URL. A file whose name gives no format is
    JSON Lines. The cells of CSV stay text. With `columns`, Parquet's other columns are not fetched, and are None.
    """

    def __init__(self, path: Paths, options: ReadOptions | None = None, columns: Collection[str] | None = None) -> None:
        self._options, self._columns = options or ReadOptions(), columns
        self._formats = _formats(path, self._options, streaming=True)
        first, *others = self._formats
        self.name = f"{first} and {len(others)} more" if others else str(first)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for file, format in self._formats.items():
            if format == "parquet":
                rows = ParquetFile(file).rows(self._columns)
            elif format == "csv":
                rows = csv_rows(file, self._options)
            else:
                rows = json_rows(file, self._options.encoding, is_alone=len(self._formats) == 1)
            for place, row in rows:
                yield f"{file}, {place}", {**file.partition, **row}

    def cache_key(self) -> str:
        """Changes with the rows. It covers all bytes up to 1 GB; beyond that, samples and each file's version."""
        files = list(self._formats)
        infos = in_threads(DataFile.stat, files, str(files[0]))
        total = sum(info.get("size") or 0 for info in infos)
        digest, offset = hashlib.sha256(repr(self._options).encode()), 0
        for file, info in zip(files, infos, strict=True):
            file.info = info
            reader = RangeReader(file)
            facts = [reader.size, file.suffix, file.compression, file.partition]
            if total > CHECKED_WHOLE:
                facts.append(store_checksum(info) or info.get("mtime"))
                stride = total // _SAMPLED_BLOCKS
                starts, length = range(-offset % stride, reader.size, stride), _BLOCK
            else:
                starts, length = range(0, reader.size, 16 * _BLOCK), 16 * _BLOCK
            digest.update(ascii(facts).encode())
            for start in starts:
                digest.update(reader.read_range(start, min(start + length, reader.size)))
            offset += reader.size
        return digest.hexdigest()


def read_parts(path: Paths, options: ReadOptions, selection: Selection) -> list[Part]:
    """The same files as typed columns. Text files are read now; of Parquet, only the footers."""
    formats = _formats(path, options, streaming=False)
    files, examples = list(formats), {format: str(file) for file, format in reversed(formats.items())}
    if len(examples) > 1:
        found = " and ".join(sorted(examples.values()))
        raise drawbar.ConfigError(f"names files of several formats: {found}. Narrow it, as in 'data/*.csv'.", "path")
    parts: list[Part] = []
    if "parquet" in examples:
        footers = in_threads(ParquetFile, files, str(files[0]))
        parts += (group for file in footers for group in file.row_groups(selection))
    elif empty := [file for file in files if file.info.get("size") == 0 and not file.is_spark_part]:
        raise drawbar.DataError(f"{empty[0]} is empty")
    elif "csv" in examples:
        parts += filter(None, (csv_part(file, options, selection) for file in files))
    else:
        parts += json_parts(files, options.encoding, selection)
    if not (parts := [part for part in parts if part.rows]):
        raise drawbar.DataError(f"{files[0]} has no rows" + (", nor have the other files" if files[1:] else ""))
    return parts


def _formats(path: Paths, options: ReadOptions, streaming: bool) -> dict[DataFile, Format]:
    formats: dict[DataFile, Format] = {}
    for file in find_files(path, options.format, shell_patterns=streaming):
        if file.suffix in ("xlsx", "xlsm", "xls", "ods"):
            raise drawbar.ConfigError(f"{file} is a spreadsheet workbook. Save its sheet as CSV UTF-8.", "path")
        if not (options.format or file.format or streaming):
            raise drawbar.ConfigError(f"the name {file} does not show it. Set it to parquet, csv or jsonl.", "format")
        formats[file] = options.format or file.format or "jsonl"
    options.check_used(set(formats.values()))
    return formats
