"""Finds the table in a CSV file: its delimiter, its header and its rows.

Python's parser is used, as Arrow's takes an unclosed quote for a long value and does not report the line of a row.
"""

from __future__ import annotations

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import drawbar
from drawbar_tables.files import DataFile
from drawbar_tables.options import ReadOptions

_DELIMITERS = "\t;|,"  # where two fit as well, the one that is rarer inside values wins
_SNIFFED_ROWS = 100
_SNIFFED_LINES = 5000
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")

_log = logging.getLogger("drawbar.tables")


class Row(NamedTuple):
    line: int
    cells: list[str]
    last_line: int = 0

    def filled(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if cell.strip()}


class Layout:
    """`names` has a name for each column that has one or holds values. `rows` can be iterated once.

    With `keep_spaces`, a space after the delimiter is part of the value, unless the header has such spaces too.
    """

    def __init__(self, file: DataFile, options: ReadOptions, keep_spaces: bool = False) -> None:
        csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document
        self._file, self._options, lines = file, options, file.lines(options.encoding)
        self._first_lines = list(islice(lines, _SNIFFED_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', "".join(self._first_lines[:1]))
        self._skipped = max(options.skip_lines or 0, 1 if declared else 0)
        candidates = _DELIMITERS if file.suffix == "tsv" else _DELIMITERS[::-1]
        self.delimiter = options.delimiter or (declared[1] if declared else max(candidates, key=self._fit))
        is_padded = f"{self.delimiter} " in "".join(self._first_lines[self._skipped :][:1]) and not options.names
        self._rows = self._parse(chain(self._first_lines, lines), self.delimiter, is_padded or not keep_spaces)
        self._head = list(islice((row for row in self._rows if row.cells), _SNIFFED_ROWS))
        self._header = Row(0, list(options.names)) if options.names else self._take_header()
        self._numeric = _numeric_places([row for row in self._head if not self._repeats_header(row)])
        used = self._header.filled().union(*(row.filled() for row in self._head))
        self.places = sorted(place for place in used if place < len(self._header.cells))
        self.names = [self._header.cells[place].strip() or f"column_{place + 1}" for place in self.places]
        first_named = min(self._header.filled(), default=0)
        self.unnamed_index = [name for name, place in zip(self.names, self.places, strict=True) if place < first_named]

    def rows(self) -> Iterator[Row]:
        width, length = max(self.places, default=0) + 1, 0
        unused = sorted(set(range(width)) - set(self.places))
        held: deque[Row] = deque()
        for latest in filter(self._holds_data, chain(self._head, self._rows)):
            held.append(latest)
            if len(held) <= (self._options.skip_last_rows or 0):
                continue
            row = held.popleft()
            cells, length = row.cells, length or len(row.cells)
            if len(cells) < width or len(cells) not in (length, len(self._header.cells)):
                raise self._misfit(row)
            if any(map(str.strip, cells[width:])) or any(cells[place].strip() for place in unused):
                raise self._misfit(row)
            if row.last_line > row.line and self._options.quoting is None:
                self._check_stray_quotes(row)
            yield row

    def _holds_data(self, row: Row) -> bool:
        if len(self.places) == 1:  # here, "" is a missing value and no empty line
            return any(map(str.strip, row.cells)) or row.cells == [""]
        if not self._repeats_header(row):
            return any(map(str.strip, row.cells))
        if self._options.skip_repeated_header is None and not self._numeric and not row.cells[0].startswith("\ufeff"):
            raise drawbar.DataError(
                f"{self._file}, line {row.line}: this row equals the header. Set `skip_repeated_header: true` if "
                "files were concatenated, or false if it is a sample."
            )
        return self._options.skip_repeated_header is False

    def _repeats_header(self, row: Row) -> bool:
        header = self._header.cells
        return row.cells[1:] == header[1:] and [row.cells[0].lstrip("\ufeff")] == header[:1]

    def _check_stray_quotes(self, row: Row) -> None:
        """In a file that was written without quoting, two stray quotes swallow the rows between them."""
        lines = [Row(0, line.split(self.delimiter)) for line in re.split(r"\r?\n", self.delimiter.join(row.cells))]
        fit = len(row.cells) > 1 and all(len(line.cells) == len(row.cells) for line in lines)
        has_numbers = self._numeric and all(self._numeric <= _numeric_places([line]) for line in lines)
        if fit and len(lines) > 1 and (self.delimiter == "\t" or has_numbers):
            raise drawbar.DataError(
                f"{self._file}, line {row.line}: a quoted value runs to line {row.last_line}, but each of these lines "
                "could be a row. Set `quoting: false` if quotes are ordinary characters, or true if it is one value."
            )

    def _parse(self, lines: Iterable[str], delimiter: str, skip_spaces: bool) -> Iterator[Row]:
        reader = csv.reader(
            islice(lines, self._skipped, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if self._options.quoting is False else csv.QUOTE_MINIMAL,
            escapechar=self._options.escape,
            skipinitialspace=skip_spaces,
            strict=True,
        )
        line = self._skipped + 1
        try:
            for cells in reader:
                yield Row(line, cells, self._skipped + reader.line_num)
                line = self._skipped + reader.line_num + 1
        except csv.Error as error:
            raise drawbar.DataError(
                f"{self._file}, line {line}: a quote is not closed where its value ends ({error}). The file may be cut "
                "short. If quotes are ordinary characters in it, set `quoting: false`; if a backslash escapes them, "
                "as in Spark's files, set `escape: '\\'`."
            ) from None

    def _fit(self, delimiter: str) -> tuple[int, int]:
        """How many of the first rows it cuts into the same number of cells."""
        widths: list[int] = []
        with suppress(drawbar.DataError):
            for row in islice(filter(Row.filled, self._parse(self._first_lines, delimiter, True)), _SNIFFED_ROWS):
                widths.append(len(row.cells))
        if not (counts := Counter(width for width in widths if width > 1)) or len(self._options.names or ()) == 1:
            return 0, 0
        width, count = counts.most_common(1)[0]
        is_rare = count < 2 or 2 * count <= len(widths) - widths.index(width)
        if widths[0] == 1 and (is_rare or self._options.skip_lines is not None):
            return 0, 0  # one column, with this character in its values
        return count, -_DELIMITERS.index(delimiter)

    def _take_header(self) -> Row:
        if not (rows := list(filter(Row.filled, self._head))):
            return Row(0, [])
        header = rows[0] if self._options.skip_lines is not None else self._find_header(rows)
        self._head = self._head[self._head.index(header) + 1 :]
        return header

    def _find_header(self, rows: list[Row]) -> Row:
        used = set[int]().union(*(row.filled() for row in rows[len(rows) // 2 :]))
        # A title is one cell and a detail of the export two. pandas leaves its index columns unnamed.
        most = 2 if len(used) > 3 else 1 if len(used) > 1 else 0
        named = [{place for place in used if place >= first} for first in (1, 2, 3)]
        header = next((row for row in rows if len(row.filled()) > most or row.filled() in named), rows[0])
        numbers = [cell for cell in header.cells if _NUMBER.fullmatch(cell.strip())]
        if numbers and header.cells != ["", *map(str, range(len(numbers)))]:  # pandas' names for an array's columns
            raise drawbar.DataError(
                f"{self._file}, line {header.line}: this should be the header, but '{numbers[0]}' is a number. If the "
                "file has no header, give `names`. Otherwise set `skip_lines` to the number of lines above the header"
                f" ({header.line - 1} if this is it), and `delimiter` if it is not {self.delimiter!r}."
            )
        if position := rows.index(header):
            title = rows[position - 1]
            is_set_apart = header.line > title.last_line + 1 or (len(title.cells) > 1 and title.filled() == {0})
            if not is_set_apart and not _numeric_places(rows[position + 1 :]):
                raise drawbar.DataError(
                    f"{self._file}, line {rows[0].line}: {self._shown(rows[0])!r} could be the header, or a title "
                    f"above line {header.line}. Set `skip_lines` to {rows[0].line - 1} or {header.line - 1}."
                )
            _log.warning(
                "%s: the header is taken to be line %d, and what is above it (%r) a title. `skip_lines` sets this.",
                *(self._file, header.line, self._shown(rows[0])),
            )
        return header

    def _misfit(self, row: Row) -> drawbar.DataError:
        named = "`names` has" if self._options.names else f"the header in line {self._header.line} names"
        advice = f"A value with {self.delimiter!r} in it needs quotes. If the header is elsewhere, set `skip_lines`."
        if len(row.cells) <= self.places[-1]:
            advice = "The line may be cut short. If it is a note below the table, set `skip_last_rows`."
        found = f"{self._shown(row)!r} has {len(row.cells)} {'cells' if row.cells[1:] else 'cell'}"
        return drawbar.DataError(f"{self._file}, line {row.line}: {found}, but {named} {len(self.names)}. {advice}")

    def _shown(self, row: Row) -> str:
        return self.delimiter.join(row.cells).rstrip(self.delimiter)[:60]


def _numeric_places(rows: list[Row]) -> set[int]:
    """The columns that hold mostly numbers, in which a name cannot be a value."""
    votes: Counter[int] = Counter()
    for row in rows:
        for place in row.filled():
            votes[place] += 1 if _NUMBER.fullmatch(row.cells[place].strip()) else -1
    return {place for place, vote in votes.items() if vote > 0}
