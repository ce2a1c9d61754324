"""How the commands print: tables that fit the terminal, or JSON. Users' text is never read as markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, TypeVar

import click
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

import drawbar

F = TypeVar("F", bound=Callable[..., Any])

_MAX_UNFOLDED = 30

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")


def takes_config(command: F) -> F:
    return click.argument("config")(click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(command))


def keeping_stdout(as_json: bool) -> AbstractContextManager[object]:
    """What a recipe prints must not end up in the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def print_json(value: Any) -> None:
    click.echo(json.dumps(drawbar.json_safe(value), indent=1, default=str))


def print_line(text: str = "", style: str = "", wrap: bool = True) -> None:
    Console().print(Text(drawbar.printable(text), style), soft_wrap=not wrap)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that do not fit go into a further table, which repeats the first. Long text is folded, never cut."""
    console, rows = Console(), list(rows)
    texts = [[drawbar.printable(shown(cell)) for cell in line] for line in (columns, *rows)]
    widths = [min(max(map(cell_len, column)), _MAX_UNFOLDED) + 2 for column in zip(*texts, strict=True)]
    parts = [[0]]
    for slot in range(1, len(columns)):
        if len(parts[-1]) > 1 and sum(widths[each] for each in [*parts[-1], slot]) - 2 > console.width:
            parts.append([0])
        parts[-1].append(slot)
    for slots in parts:
        table = Table(box=None, pad_edge=False, header_style="cyan")
        for slot in slots:
            numbers = all(isinstance(row[slot], int | float | None) for row in rows)
            justify: JustifyMethod = "right" if numbers else "left"
            table.add_column(Text(texts[0][slot]), justify=justify, overflow="fold", no_wrap=numbers)
        for line in texts[1:]:
            table.add_row(*(Text(line[slot]) for slot in slots))
        console.print(*([] if slots is parts[0] else [""]), table)


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else str(value)
