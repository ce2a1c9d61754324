"""Parses the cells of a CSV file. An ambiguous cell is an error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

import drawbar
from drawbar_tables.options import ReadOptions
from drawbar_tables.selection import Field

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none"]
_SPACERS = " \u00a0\u202f\u2009'\u2019"  # between thousands, whatever the decimal mark
_OTHER_MARK = {".": ",", ",": "."}


def _number_pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACERS}]\d{{3}})+)"
    return rf"(?i)^[-+\x{{2212}}]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf|infinity)$"


_NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}
_PLAIN_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
_PLAIN_REAL = rf"{_PLAIN_WHOLE}|^-?(0|[1-9]\d*)(\.\d+|(\.\d+)?[eE][-+]?\d+)$"
_NUMBER_WITH_UNIT = r"^[-+(]?\p{Sc}? ?-?\d[\d.,]*[-)]?(\pZ?[%\p{Sc}]|\pZ[\pL°/²³]{1,4})?$"
_ONLY_LIKE_A_NUMBER = r"^\d+(\.\d+){2,}$"  # a date, a version or an address


class Cells:
    """The columns of one file, as text."""

    def __init__(
        self, columns: Mapping[str, pa.ChunkedArray], delimiter: str, options: ReadOptions, locate: Callable[[int], str]
    ) -> None:
        self._columns, self._delimiter, self._options, self._locate = columns, delimiter, options, locate
        self._missing = pa.array([*_MISSING, *(word.strip().lower() for word in options.missing)])

    def values(self, column: str, field: Field) -> pa.ChunkedArray:
        if field.type == "text":
            return self._columns[column]
        if (plain := self._plain_numbers(column, field)) is not None:
            return plain
        cells = self._present(column)
        if cells.null_count == len(cells):
            blank = _all(pc.equal(pc.utf8_trim_whitespace(self._columns[column]), ""))
            return pa.chunked_array([pa.nulls(len(cells), pa.null() if blank else pa.float64())])
        if _all(_matches(cells, "(?i)^(true|false)$")):
            return pc.equal(pc.utf8_lower(cells), "true")
        is_number = _matches(cells, "|".join(_NUMBER.values()))
        if _all(is_number):
            return self._numbers(cells, column, field)
        looks = pc.and_not(_matches(cells, _NUMBER_WITH_UNIT), _matches(cells, _ONLY_LIKE_A_NUMBER))
        if field.needs_numbers or pc.mean(pc.or_(is_number, looks)).as_py() >= 0.5:
            raise self._not_a_number(_first(pc.invert(is_number)), column, field)
        return pc.utf8_trim_whitespace(self._columns[column])

    def _plain_numbers(self, column: str, field: Field) -> pa.ChunkedArray | None:
        """The fast path for numbers as programs write them."""
        cells = self._columns[column]
        if _all(_matches(cells, _PLAIN_WHOLE)) and not (field.type or "").startswith("float"):
            return cells.cast(pa.int64())
        mark = self._options.decimal or ("." if self._delimiter == "," else None)
        if mark == "." and not (field.type or "").startswith("int") and _all(_matches(cells, _PLAIN_REAL)):
            return cells.cast(pa.float64())
        return None

    def _present(self, column: str) -> pa.ChunkedArray:
        cells = pc.utf8_trim_whitespace(self._columns[column])
        return pc.if_else(pc.is_in(pc.utf8_lower(cells), self._missing), None, cells)

    def _numbers(self, cells: pa.ChunkedArray, column: str, field: Field) -> pa.ChunkedArray:
        mark = self._decimal_mark(cells, column, field)
        if (row := _first(pc.invert(_matches(cells, _NUMBER[mark])))) >= 0:
            problem = f"is not a number where the decimal mark is '{mark}'. If that is wrong, set `decimal`."
            raise self._error(row, column, problem + _if_text(field))
        if not field.needs_numbers and (row := _first(_matches(cells, r"^0\d"))) >= 0:
            advice = f"To keep it, {field.set_type('text')}; if it is a number, set int64 or float32."
            raise self._error(row, column, f"would lose its leading zero. {advice}")
        plain = pc.replace_substring_regex(cells, rf"^\+|[{_OTHER_MARK[mark]}{_SPACERS}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
        if (field.type or "").startswith("int"):  # by way of a float, 5.0 would round the long ids beside it
            plain = pc.replace_substring_regex(plain, r"(\d)\.0*$", r"\1")
        if not _all(_matches(plain, r"^-?\d+$")) or (field.type or "").startswith("float"):
            return plain.cast(pa.float64())
        try:
            return plain.cast(pa.int64())
        except pa.ArrowInvalid:
            row = next(row for row, cell in enumerate(plain.to_pylist()) if cell and not -(2**63) <= int(cell) < 2**63)
            raise self._error(row, column, f"is too large for int64.{_if_text(field)}") from None

    def _decimal_mark(self, cells: pa.ChunkedArray, column: str, field: Field) -> str:
        if self._options.decimal:
            return self._options.decimal
        if self._delimiter == ",":
            # A quoted "1,5" may as well be a list, so between commas only the option makes the comma a decimal mark.
            if (row := _first(_matches(cells, ","))) < 0 or self._marks_in_file == {"."} or "." in _marks_in(cells):
                return "."
        elif (row := _first(_matches(cells, "[.,]"))) < 0:
            return "."
        elif (marks := _marks_in(cells)) or len(marks := self._marks_in_file) == 1:
            return max(marks)
        raise self._error(
            row,
            column,
            'can be read in two ways. Set `decimal: "."` or `decimal: ","` to say which is the decimal mark.'
            + _if_text(field),
        )

    @cached_property
    def _marks_in_file(self) -> set[str]:
        columns = map(self._present, self._columns)
        numeric = (cells for cells in columns if _all(_matches(cells, "|".join(_NUMBER.values()))))
        return {mark for cells in numeric for mark in _marks_in(cells)}

    def _not_a_number(self, row: int, column: str, field: Field) -> drawbar.DataError:
        advice = "Correct it, or list it in `missing` if it means no value."
        if _all(_matches(self._present(column).slice(row, 1), _NUMBER_WITH_UNIT)):
            advice = "Save the column as plain numbers, without units, and with a minus sign in front."
        elif row == 0:
            advice += " If the line holds units, remove it; if it is the real header, set `skip_lines`."
        elif row == len(self._columns[column]) - 1:
            advice += " If the line holds totals or a note, set `skip_last_rows: 1`."
        return self._error(row, column, f"is not a number. {advice}{_if_text(field)}")

    def _error(self, row: int, column: str, problem: str) -> drawbar.DataError:
        cell = self._columns[column][row].as_py()
        return drawbar.DataError(f"{self._locate(row)}, column '{column}': {cell[:60]!r} {problem}")


def _if_text(field: Field) -> str:
    return "" if field.needs_numbers else f" If the column is text, {field.set_type('text')}."


def _marks_in(cells: pa.ChunkedArray) -> set[str]:
    """The decimal marks that some cell proves: 0,5 does, and 1,500 does not."""
    fits = {mark: _matches(cells, pattern) for mark, pattern in _NUMBER.items()}
    return {
        mark
        for mark, other in _OTHER_MARK.items()
        if _first(pc.and_(pc.and_not(fits[mark], fits[other]), pc.match_substring(cells, mark))) >= 0
    }


def _matches(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    """Null for a missing cell, which then counts neither for nor against."""
    return pc.match_substring_regex(cells, pattern)


def _all(flags: pa.ChunkedArray) -> bool:
    return bool(pc.all(flags, min_count=0).as_py())


def _first(flags: pa.ChunkedArray) -> int:
    return int(pc.index(flags, True).as_py())
