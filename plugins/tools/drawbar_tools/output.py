"""How the commands print: tables that fit the terminal, or JSON. Users' text is never read as markup."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

import drawbar

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")


def takes_config(command: F) -> F:
    return click.argument("config")(click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(command))


def keeping_stdout(as_json: bool) -> AbstractContextManager[object]:
    """What a recipe prints must not end up in the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def print_json(value: Any) -> None:
    click.echo(json.dumps(_json_safe(value), indent=1, default=str))


def print_line(text: str = "", style: str = "") -> None:
    Console().print(Text(drawbar.printable(text), style))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are set flush right. Text that does not fit is folded, never cut."""
    rows, table = list(rows), Table(box=None, pad_edge=False, header_style="cyan")
    for slot, column in enumerate(columns):
        numbers = all(isinstance(row[slot], int | float | None) for row in rows)
        table.add_column(Text(drawbar.printable(column)), justify="right" if numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(drawbar.printable(shown(cell))) for cell in row))
    Console().print(table)


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else str(value)


def _json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity. They become null, as in metrics.jsonl."""
    if isinstance(value, Mapping):
        return {key: _json_safe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
