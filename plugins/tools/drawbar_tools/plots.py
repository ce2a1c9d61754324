"""Draws curves into a file."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

import drawbar

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = ("png", "svg", "pdf")
_MARK = "Drawbar plot"
_MAX_NAMED = 10

Lines = Mapping[str, Mapping[int, float] | Mapping[float, float]]
"""For each label, y by x."""

plot_option = click.option("--plot", metavar="FILE", help="Draw the curves into a .png, .svg or .pdf file.")


def plot_file(path: str | None) -> drawbar.Location | None:
    """Call this before any long work. Only an earlier plot may be replaced."""
    if path is None:
        return None
    file = drawbar.Location(path)
    if file.name.rpartition(".")[2] not in _FORMATS:
        raise drawbar.ConfigError(f"must end in .png, .svg or .pdf, which {file} does not", "--plot")
    if file.names() not in ([], [file.name]) or (file.exists() and _MARK.encode() not in file.read()):
        raise drawbar.ConfigError(f"{file} exists, and is not an earlier plot. Choose another name.", "--plot")
    return file


def draw(file: drawbar.Location, panels: Mapping[str, Lines], x_label: str, marked_x: float | None = None) -> None:
    """A panel for each metric. The first lines get colours and names, and the others are grey."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # names are not markup
        figure = Figure(figsize=(8, 1 + 3.2 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (metric, lines) in zip(column, panels.items(), strict=True):
            _draw_panel(axes, metric, lines, is_rate=x_label != "step")
            if marked_x is not None:
                axes.axvline(marked_x, color="black", linestyle="--", linewidth=1)
        column[-1].set_xlabel(x_label)
        if len(labels := list(next(iter(panels.values())))) > 1:
            names = [drawbar.printable(label) for label in labels[:_MAX_NAMED]]
            columns = 2 if max(map(len, names)) < 45 else 1
            figure.legend(
                column[0].lines[: len(names)], names, loc="outside lower center", ncols=columns, frameon=False
            )
        content = io.BytesIO()
        figure.savefig(content, format=file.name.rpartition(".")[2], dpi=130, metadata={"Creator": _MARK})
    file.write(content.getvalue())


def _draw_panel(axes: Axes, metric: str, lines: Lines, is_rate: bool) -> None:
    from matplotlib.ticker import LogFormatter, StrMethodFormatter

    for number, line in enumerate(lines.values()):
        color, layer = (f"C{number}", 3) if number < _MAX_NAMED else ("0.8", 2)
        axes.plot(list(line), list(line.values()), color=color, zorder=layer, marker="." if len(line) < 30 else "")
    values = [value for line in lines.values() for value in line.values() if value == value]
    is_wide = bool(values) and min(values) > 0 and max(values) > 50 * min(values)
    axes.set(
        ylabel=drawbar.printable(metric), xscale="log" if is_rate else "linear", yscale="log" if is_wide else "linear"
    )
    for axis in [axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"]:
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))  # the default one writes markup
        axis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3)
