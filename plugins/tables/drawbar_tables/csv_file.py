"""Reads CSV, as programs and spreadsheets save it."""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import drawbar
from drawbar_tables.csv_cells import Cells
from drawbar_tables.csv_layout import Layout, Row
from drawbar_tables.files import DataFile
from drawbar_tables.options import ReadOptions
from drawbar_tables.parts import TextPart, constant
from drawbar_tables.selection import Selection

_CELLS_AT_ONCE = 2**15
_TOTAL = re.compile(
    r"(grand |sub)?(total[es]?|totaal|sum|summe|somme|suma|gesamt|итого|合计|合計|합계):?", re.IGNORECASE
)
_MEAN = re.compile(r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|media|среднее|平均", re.IGNORECASE)


def csv_rows(file: DataFile, options: ReadOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place. The cells stay text, as they are written."""
    layout = Layout(file, options, keep_spaces=True)
    if duplicates := [name for name, count in Counter(layout.names).items() if count > 1]:
        raise drawbar.DataError(f"{file} has several columns named '{duplicates[0]}'")
    for row in layout.rows():
        yield (
            f"line {row.line}",
            {name: row.cells[place] for name, place in zip(layout.names, layout.places, strict=True)},
        )


def csv_part(file: DataFile, options: ReadOptions, selection: Selection) -> TextPart | None:
    lines, last, layout = array("q"), None, Layout(file, options)
    if not (places := dict(zip(layout.names, layout.places, strict=True))):
        return None
    partition = {name: value for name, value in file.partition.items() if name not in places}
    fields = selection.fields([*layout.names, *partition], str(file), unnamed=layout.unnamed_index)
    chunks: dict[str, list[pa.Array]] = {name: [] for field in fields for name in field.columns if name in places}
    rows = layout.rows()
    while chunk := list(islice(rows, _CELLS_AT_ONCE // len(places) + 1)):
        lines.extend(row.line for row in chunk)
        by_place, last = list(zip(*(row.cells for row in chunk), strict=False)), chunk[-1]
        for name, arrays in chunks.items():
            arrays.append(pa.array(by_place[places[name]], pa.large_string()))
    texts = {name: pa.chunked_array(arrays, pa.large_string()) for name, arrays in chunks.items()}
    cells = Cells(texts, layout.delimiter, options, lambda row: f"{file}, line {lines[row]}")
    values = {
        field.name: [
            cells.values(name, field) if name in places else constant(partition[name], len(lines))
            for name in field.columns
        ]
        for field in fields
    }
    columns = (column for arrays in values.values() for column in arrays)
    if last and options.skip_last_rows is None and _holds_totals(last, layout.places, columns):
        raise drawbar.DataError(
            f"{file}, line {last.line}: the last row holds the totals or means of the rows above. Set "
            "`skip_last_rows: 1` to leave it out, or 0 if it is a sample."
        )
    return TextPart(file, fields, values, lambda row: f"line {lines[row]}")


def _holds_totals(last: Row, places: list[int], columns: Iterable[pa.ChunkedArray]) -> bool:
    """It has such a label and a matching number or an empty cell, or it has empty cells and only sums."""
    numbers = [column for column in columns if column.type in (pa.int64(), pa.float64()) and column[-1].is_valid]
    sums = [_ends_in(pc.sum, column) for column in numbers]
    cells = [last.cells[place].strip() for place in places]
    first_word = re.split(r"[\s:.(]", next(filter(None, cells), ""))[0]  # as in "Total 2024"
    if any(map(_TOTAL.fullmatch, [*cells, first_word])) and any(sums):
        return True
    if any(map(_MEAN.fullmatch, cells)) and any(_ends_in(pc.mean, column) for column in numbers):
        return True
    return "" in cells and (any(map(_TOTAL.fullmatch, cells)) or (len(sums) > 1 and all(sums)))


def _ends_in(summary: Callable[[pa.ChunkedArray], pa.Scalar], column: pa.ChunkedArray) -> bool:
    column = column.cast(pa.float64(), safe=False)
    above, last = column.slice(0, len(column) - 1), column[-1].as_py()
    if pc.count_distinct(column).as_py() == 1:  # a constant is its own mean
        return False
    # With one value above it that is not 0, as in a column of rare labels, the sum proves nothing.
    several = (pc.sum(pc.not_equal(above, 0)).as_py() or 0) > 1
    return several and last != 0 and math.isclose(summary(above).as_py(), last, rel_tol=1e-3)
