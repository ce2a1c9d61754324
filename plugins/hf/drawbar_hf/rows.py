"""The rows of a source before they are tokenized, from files or from a dataset."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

import attrs

import drawbar
from drawbar_tables import ReadOptions, RowReader

Paths = str | Path | Sequence[str | Path]
Columns = Mapping[str, str | None]

_HASHED_WHOLE = 100_000
_SAMPLED_ROWS = 1000


class Row(NamedTuple):
    number: int
    """From 0, through all files."""
    place: str
    fields: Mapping[str, Any]
    columns: Columns
    """The user's name for each field that a source reads, or None to ignore that field."""

    def get(self, name: str) -> Any:
        column = self.columns.get(name, None if name in self.columns.values() else name)
        return None if column is None else self.fields.get(column)

    def text(self, name: str) -> str:
        if not isinstance(value := self.require(name), str):
            raise self.error(f"'{self.columns.get(name, name)}' must be text, not {value!r:.60}")
        return self.valid_text(value)

    def require(self, name: str) -> Any:
        if (column := self.columns.get(name, name)) is None or column not in self.fields:
            advice = f"To read another field in its place, set `columns: {{{name}: NAME}}`."
            raise self.error(f"there is no '{column or name}', only {', '.join(self.fields) or 'nothing'}. {advice}")
        return self.fields[column]

    def parsed(self, value: Any, what: str) -> Any:
        """CSV and Arrow tables often hold lists and objects as JSON text."""
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise self.error(f"{what} is text, but not JSON: {error}") from None

    def valid_text(self, text: str) -> str:
        """JSON can spell half of a surrogate pair, which no tokenizer takes."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{text[error.start]!r} is half of a character, as of an emoji that was cut") from None
        return text

    def error(self, message: str) -> drawbar.DataError:
        return drawbar.DataError(f"{self.place}: {message}")


class Rows:
    """`names` are the fields that the source may read."""

    def __init__(
        self,
        path: Paths | None,
        dataset: Any,
        columns: Columns | None,
        read_options: ReadOptions | Mapping[str, Any] | None,
        names: Collection[str],
    ) -> None:
        if (path is None) == (dataset is None):
            raise drawbar.ConfigError("needs one of `path` and `dataset`")
        self.columns = dict(columns or {})
        _check_keys(self.columns, names, "columns")
        if path is None and read_options:
            raise drawbar.ConfigError("is for the files of `path`", "read_options")
        read = [column for name in names if (column := self.columns.get(name, name))]
        self._origin = _Dataset(dataset, read) if path is None else _reader(path, read_options, read)
        self.name = self._origin.name

    def cache_key(self) -> Any:
        return self._origin.cache_key(), self.columns

    def __iter__(self) -> Iterator[Row]:
        try:
            for number, (place, fields) in enumerate(self._origin):
                yield Row(number, place, fields, self.columns)
        except drawbar.DataError as error:
            if any(f"`{option}" in str(error) for option in attrs.fields_dict(ReadOptions)):
                raise drawbar.DataError(f"{error} For this source, such options go under `read_options`.") from None
            raise


def _check_keys(given: Collection[str], known: Collection[str], option: str) -> None:
    for key in given:
        if key not in known:
            raise drawbar.ConfigError(f"unknown key. {drawbar.suggest(key, known)}", f"{option}.{key}")


def _reader(path: Paths, options: ReadOptions | Mapping[str, Any] | None, columns: list[str]) -> RowReader:
    try:
        if isinstance(options, Mapping):
            _check_keys(options, attrs.fields_dict(ReadOptions), "read_options")
            options = ReadOptions(**options)
        return RowReader(path, options, columns)
    except drawbar.ConfigError as error:
        raise error.under("read_options") if error.key in attrs.fields_dict(ReadOptions) else error from None


class _Dataset:
    name = "the dataset"

    def __init__(self, dataset: Any, columns: Sequence[str]) -> None:
        if isinstance(dataset, Mapping):
            message = f"expected rows, got the splits {', '.join(map(str, dataset))}. Choose one, as with `split`."
            raise drawbar.ConfigError(message, "dataset")
        if isinstance(dataset, str):
            message = 'must be rows, not a name. Try {use: "datasets:load_dataset", path: NAME, split: train}.'
            raise drawbar.ConfigError(message, "dataset")
        if not isinstance(dataset, Sized):
            raise drawbar.ConfigError("must have a length; a stream or a generator has none", "dataset")
        self._dataset: Any = dataset
        self._columns, self._features = columns, getattr(dataset, "features", None) or {}

    def cache_key(self) -> str:
        rows, digest = self._dataset, hashlib.sha256()
        # `datasets` has no public name for the key of its own cache.
        if len(rows) > _HASHED_WHOLE and (fingerprint := getattr(rows, "_fingerprint", None)):
            digest.update(f"{fingerprint} {len(rows)}".encode())
            rows = (rows[index] for index in range(0, len(rows), len(rows) // _SAMPLED_ROWS))
        for _, fields in self._decoded(rows):
            digest.update(json.dumps([fields.get(column) for column in self._columns], default=repr).encode())
        return digest.hexdigest()

    def __iter__(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        return self._decoded(self._dataset)

    def _decoded(self, rows: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
        features = {column: self._features[column] for column in self._columns if column in self._features}
        for index, fields in zip(range(len(self._dataset)), rows, strict=False):
            place = f"row {index} of the dataset"
            if not isinstance(fields, Mapping):
                raise drawbar.DataError(f"{place}: a row must be one object with named fields, not {fields!r:.60}")
            yield place, {column: _decode(value, features.get(column)) for column, value in fields.items()}


def _decode(value: Any, feature: Any) -> Any:
    """Undoes how `datasets` stores a value: a class as its number, and an object with the keys of all rows."""
    if hasattr(feature, "int2str") and not isinstance(value, str):
        return feature.names[value] if value in range(len(feature.names)) else None
    if isinstance(value, Mapping) and isinstance(feature, Mapping):
        return {key: _decode(item, feature.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_decode(item, feature.feature) for item in value]
    return value
