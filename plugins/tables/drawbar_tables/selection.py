"""Which columns of a file make which fields of a sample."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, NamedTuple

import attrs

import drawbar
from drawbar_tables.listing import natural_order

KEY = "__key__"
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")

FieldType = Literal["text", "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
Columns = Sequence[str] | Mapping[str, str | Sequence[str]]


class Field(NamedTuple):
    name: str
    columns: list[str]
    """As the file spells them."""
    grouped: bool
    """The columns are stacked into one tensor."""
    type: FieldType | None

    @property
    def needs_numbers(self) -> bool:
        return self.grouped or self.type not in (None, "text")

    def set_type(self, type: FieldType) -> str:
        """The advice for an error message."""
        return f"set `types: {{{self.name}: {type}}}`"


@attrs.frozen(slots=False)
class Selection:
    columns: Columns | None
    key: str | None
    types: Mapping[str, FieldType]

    def may_want(self, column: str) -> bool:
        """Lets a reader skip a column before it knows all of them."""
        plain = _plain(column)
        return any(plain == entry or fnmatchcase(plain, entry) for entry in self._entries)

    def fields(
        self, names: Sequence[str], file: str, index: Collection[str] = (), unnamed: Collection[str] = ()
    ) -> list[Field]:
        """The fields of a file whose columns are `names`. The key, if there is one, is the field `KEY`.

        pandas' row labels are no features: a pattern does not stack `index`, and `unnamed` must be named to be read.
        """
        header = _Header(names, file, unnamed)
        features = _Header(names, file, {*unnamed, *index, *filter(_SAVED_INDEX.fullmatch, names)})
        key = header.one(self.key, "key") if self.key else KEY if KEY in names else None
        if isinstance(self.columns, Mapping):
            fields = [self._named(name, entry, features) for name, entry in self.columns.items()]
        else:
            chosen = {name: name for name in names if name not in (key, *unnamed)} if self.columns is None else {}
            for entry in self.columns or ():
                found = header.matching(entry, "columns")
                chosen |= {name: name for name in found} if header.is_pattern(entry) else {entry: found[0]}
            fields = [Field(name, [column], False, self.types.get(name)) for name, column in chosen.items()]
        if not fields:
            raise drawbar.ConfigError(f"selects no column of {file}", "columns")
        if unknown := sorted(self.types.keys() - {field.name for field in fields}):
            advice = drawbar.suggest(unknown[0], [field.name for field in fields])
            raise drawbar.ConfigError(f"there is no such field. {advice}", f"types.{unknown[0]}")
        fields = [field for field in fields if field.name != KEY] + ([Field(KEY, [key], False, "text")] if key else [])
        header.check_unique([column for field in fields for column in field.columns])
        return fields

    def _named(self, name: str, entry: str | Sequence[str], header: _Header) -> Field:
        entries = [entry] if isinstance(entry, str) else entry
        columns = [column for part in entries for column in header.matching(part, f"columns.{name}")]
        grouped = not isinstance(entry, str) or header.is_pattern(entry)
        if not columns:
            raise drawbar.ConfigError("names no column", f"columns.{name}")
        if grouped and self.types.get(name) == "text":
            raise drawbar.ConfigError("a group of columns is a tensor, and cannot be text", f"types.{name}")
        return Field(name, columns, grouped, self.types.get(name))

    @cached_property
    def _entries(self) -> list[str]:
        listed = self.columns.values() if isinstance(self.columns, Mapping) else self.columns or ["*"]
        entries = [part for entry in listed for part in ([entry] if isinstance(entry, str) else entry)]
        return [_plain(entry) for entry in [*entries, self.key or KEY]]


def check_same_columns(fields: Sequence[Field], file: str, first_fields: Sequence[Field], first_file: str) -> None:
    here, there = (
        {(field.name, _plain(column)): column for field in side for column in field.columns}
        for side in (fields, first_fields)
    )
    for has, has_file, lacks, lacks_file in ((there, first_file, here, file), (here, file, there, first_file)):
        if odd := [column for place, column in has.items() if place not in lacks]:
            raise drawbar.DataError(
                f"{has_file} has the column '{odd[0]}', and {lacks_file} does not. Name the ones to read in `columns`."
            )


class _Header:
    """Finds a name as it is spelt, or else whatever its letter case and spacing."""

    def __init__(self, names: Sequence[str], file: str, not_in_patterns: Collection[str]) -> None:
        self._counts, self._file = Counter(names), file
        self._matchable = [name for name in self._counts if name not in not_in_patterns]
        self._plain = {name: _plain(name) for name in names}

    def is_pattern(self, entry: str) -> bool:
        return any(sign in entry for sign in "*?[") and _plain(entry) not in self._plain.values()

    def matching(self, entry: str, option: str) -> list[str]:
        if not self.is_pattern(entry):
            return [self.one(entry, option)]
        found = [name for name in self._matchable if fnmatchcase(name, entry)]
        found = found or [name for name in self._matchable if fnmatchcase(self._plain[name], _plain(entry))]
        if not found:
            advice = drawbar.suggest(entry, self._plain)
            raise drawbar.ConfigError(f"'{entry}' matches no column of {self._file}. {advice}", option)
        # Not the file's order: a validation file with reordered columns must give the same tensor.
        return sorted(found, key=natural_order)

    def one(self, entry: str, option: str) -> str:
        if entry in self._plain:
            return entry
        found = [name for name, plain in self._plain.items() if plain == _plain(entry)]
        if len(found) != 1:
            advice = drawbar.suggest(entry, found or self._plain)
            raise drawbar.ConfigError(f"{self._file} has no column '{entry}'. {advice}", option)
        return found[0]

    def check_unique(self, columns: Sequence[str]) -> None:
        if twice := [column for column in columns if self._counts[column] > 1]:
            raise drawbar.DataError(f"{self._file} has {self._counts[twice[0]]} columns named '{twice[0]}'")


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
