"""Reads Parquet one row group at a time, fetching only the selected columns."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import drawbar
from drawbar_tables.files import DataFile, RangeReader, store_checksum
from drawbar_tables.parts import Arrays, constant, has_null_items, is_list
from drawbar_tables.selection import Field, Selection

_ROWS_AT_ONCE = 256
_BYTES_IN_MEMORY = {"BOOLEAN": 1, "FLOAT": 4, "DOUBLE": 4}  # 8 for the rest: an int64, or the offset of a text


class ParquetFile:
    """The footer of a file."""

    def __init__(self, file: DataFile) -> None:
        self.file, reader = file, RangeReader(file)
        with self._reporting_damage():
            parquet = pq.ParquetFile(reader)
        self.download = reader if reader.is_downloaded else None
        self.metadata, self.schema = parquet.metadata, parquet.schema_arrow
        self.leaves: dict[str, list[int]] = {name: [] for name in file.partition}
        """A nested column is stored as several, and a partition's as none."""
        for leaf, path in enumerate(parquet.reader.column_paths):
            self.leaves.setdefault(path[0], []).append(leaf)

    def rows(self, columns: Collection[str] | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """As `datasets` reads them: its class labels are names, and its JSON columns are parsed."""
        features = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        classes = {
            name: dict(enumerate(feature["names"]))
            for name, feature in (features or {}).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        types = {field.name: field.type for field in self.schema}
        selected = [name for name in types if columns is None or name in columns]
        with self._reporting_damage():
            reader = self.download or RangeReader(self.file)
            parquet = pq.ParquetFile(reader, pre_buffer=False, page_checksum_verification=True)
            batches = parquet.iter_batches(_ROWS_AT_ONCE, columns=selected, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                row = {name: _python_value(row.get(name), type) for name, type in types.items()}
                yield f"row {number}", row | {name: classes[name].get(row[name]) for name in classes.keys() & row}

    def row_groups(self, selection: Selection) -> list[RowGroup]:
        names = [name for name in self.schema.names if not name.startswith("__index_level_")]
        index = [name for name in (self.schema.pandas_metadata or {}).get("index_columns", ()) if name in names]
        names += [name for name in self.file.partition if name not in names]
        fields, groups, first_row = selection.fields(names, str(self.file), index), [], 0
        for number in range(self.metadata.num_row_groups):
            groups.append(RowGroup(self, fields, number, first_row))
            first_row += groups[-1].rows
        return groups

    def chunks(self, group: int, columns: Sequence[str]) -> dict[int, pq.ColumnChunkMetaData]:
        row_group = self.metadata.row_group(group)
        return {leaf: row_group.column(leaf) for column in columns for leaf in self.leaves[column]}

    def open(self, group: int, columns: Sequence[str]) -> RangeReader:
        if self.download:
            return self.download
        now, before = self.file.stat(), self.file.info
        if not now or (now["size"], store_checksum(now)) != (before["size"], store_checksum(before)):
            raise drawbar.DataError(f"{self.file} was changed or removed while it was being read")
        reader = RangeReader(self.file)
        if not self.file.location.is_local:
            reader.prefetch([_byte_range(chunk) for chunk in self.chunks(group, columns).values()])
        return reader

    def read(self, group: int, columns: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        chunks = self.chunks(group, columns)
        # Text that repeats stays dictionary-encoded, so that it takes no more memory than the footer says.
        encoded = [
            leaf
            for leaf, chunk in chunks.items()
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and "DELTA" not in str(chunk.encodings)
        ]
        with self._reporting_damage():
            options = {"read_dictionary": encoded, "pre_buffer": False, "page_checksum_verification": True}
            parquet = pq.ParquetFile(self.open(group, columns), metadata=self.metadata, **options)
            # By number, as Arrow would take the dot in a name for nesting.
            table = parquet.reader.read_row_group(group, column_indices=list(chunks), use_threads=False)
        rows = self.metadata.row_group(group).num_rows
        return {
            name: _as_lists(table[name]) if self.leaves[name] else constant(self.file.partition[name], rows)
            for name in columns
        }

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError | drawbar.StorageError) or getattr(error, "errno", None):
                raise  # the machine or the store failed, not the file
            raise drawbar.DataError(f"{self.file} is damaged, cut short or not Parquet: {error}") from None


class RowGroup:
    def __init__(self, parquet: ParquetFile, fields: Sequence[Field], number: int, first_row: int) -> None:
        self._parquet, self._number, self._first_row = parquet, number, first_row
        self.file, self.fields, self.has_ranges = parquet.file, fields, parquet.download is None
        self.rows: int = parquet.metadata.row_group(number).num_rows

    def size(self) -> int:
        """About how many bytes the fields take in memory. The order of stored runs depends on this estimate."""
        names = [field.name for field in self.fields]
        return 8 * self.rows * len(self._partition(names)) + sum(
            chunk.num_values * _BYTES_IN_MEMORY.get(chunk.physical_type, 8)
            + (chunk.total_uncompressed_size if chunk.physical_type.endswith("BYTE_ARRAY") else 0)
            for chunk in self._chunks(names)
        )

    def may_expand(self, names: Sequence[str]) -> bool:
        """Whether `size` may be far too low: these encodings store repeated values once, and are decoded in full."""
        return any(
            "DELTA_BYTE_ARRAY" in chunk.encodings or chunk.physical_type == "FIXED_LEN_BYTE_ARRAY"
            for chunk in self._chunks(names)
        )

    def stored_size(self, names: Sequence[str]) -> int:
        return sum(chunk.total_compressed_size for chunk in self._chunks(names))

    def summary(self, names: Sequence[str]) -> bytes:
        """A digest of what the footer says of these fields' values."""
        facts: list[Any] = [self.rows, *self._partition(names)]
        for chunk in self._chunks(names):
            facts += [chunk.num_values, chunk.total_compressed_size, chunk.total_uncompressed_size]
            if (statistics := chunk.statistics) is not None and statistics.has_min_max:
                facts += [statistics.min_raw, statistics.max_raw, statistics.null_count]
        return hashlib.sha256(ascii(facts).encode()).digest()

    def checksum(self, names: Sequence[str]) -> bytes:
        """A digest of these fields' stored bytes."""
        reader, digest = self._parquet.open(self._number, self._columns(names)), hashlib.sha256()
        for chunk in self._chunks(names):
            digest.update(reader.read_range(*_byte_range(chunk)))
        return digest.digest()

    def types(self, field: Field) -> list[pa.DataType]:
        return [self._type(column) for column in field.columns]

    def has_nulls(self, field: Field, read_lists: bool) -> bool:
        return any(self._has_nulls(column, read_lists) for column in field.columns)

    def read(self, names: Sequence[str]) -> dict[str, Arrays]:
        table = self._parquet.read(self._number, self._columns(names))
        return {field.name: [table[name] for name in field.columns] for field in self.fields if field.name in names}

    def locate(self, row: int) -> str:
        return f"{self.file}, row {self._first_row + row + 1}"

    def _columns(self, names: Sequence[str]) -> list[str]:
        fields = {field.name: field for field in self.fields}
        return list(dict.fromkeys(column for name in names for column in fields[name].columns))

    def _chunks(self, names: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
        return list(self._parquet.chunks(self._number, self._columns(names)).values())

    def _partition(self, names: Sequence[str]) -> list[Any]:
        return [self.file.partition[column] for column in self._columns(names) if not self._parquet.leaves[column]]

    def _type(self, column: str) -> pa.DataType:
        if not self._parquet.leaves[column]:
            return pa.scalar(self.file.partition[column]).type
        type = self._parquet.schema.field(column).type
        return type.storage_type if _is_tensor(type) else type

    def _has_nulls(self, column: str, read_lists: bool) -> bool:
        type, chunks = self._type(column), list(self._parquet.chunks(self._number, [column]).values())
        if not chunks or pa.types.is_null(type):
            return bool(pa.types.is_null(type))
        statistics = chunks[0].statistics
        # In a list column, the footer also counts lists that are empty or missing.
        if statistics is not None and statistics.has_null_count and not (statistics.null_count and is_list(type)):
            return bool(statistics.null_count)
        may_have = read_lists if is_list(type) else self._parquet.schema.field(column).nullable
        return may_have and has_null_items(self._parquet.read(self._number, [column])[column])


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _is_tensor(type: pa.DataType) -> bool:
    """Arrow's fixed-shape tensors, and the arrays of `datasets`."""
    return isinstance(type, pa.BaseExtensionType) and is_list(type.storage_type)


def _as_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not _is_tensor(column.type):
        return column
    if not isinstance(column.type, pa.FixedShapeTensorType):
        return pa.chunked_array([chunk.storage for chunk in column.chunks])
    tensors = column.combine_chunks().to_numpy_ndarray()
    values = pa.array(tensors.ravel())
    for size in tensors.shape[:1:-1]:
        values = pa.FixedSizeListArray.from_arrays(values, size)
    mask = column.is_null().combine_chunks()
    return pa.chunked_array([pa.FixedSizeListArray.from_arrays(values, tensors.shape[1], mask=mask)])


def _python_value(value: Any, type: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(type, pa.StructType):  # a struct has the fields of all rows, with null for those that a row lacks
        return {name: _python_value(item, type[name].type) for name, item in value.items() if item is not None}
    if isinstance(type, pa.MapType):
        return {name: _python_value(item, type.item_type) for name, item in value}
    if is_list(type):
        return [_python_value(item, type.value_type) for item in value]
    return json.loads(value) if isinstance(type, pa.JsonType) else value
