"""Pictures of the loss against sigma. They leave pyplot and its global state alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import NDArray

from drawbar_diffusion.loss_cells import LOSS_BINS_PER_DECADE, Cells, Floats, sigma_at

_MAX_ROWS = 48


def heat_map(cells: Cells, title: str) -> NDArray[np.uint8]:
    """How often each loss came at each sigma; and for clips, the mean loss at each sigma and frame."""
    frames, places, (counts, totals) = cells.along("frame"), cells.along("sigma"), cells.sums[:, :2].T
    columns = np.arange(places.min(), places.max() + 2)
    sigmas = [sigma_at(place) for place in columns]
    with _panels(title, 2 if frames.max() else 1) as (figure, panels):
        losses = _loss_edges(cells)
        often = np.histogram2d((totals / counts).clip(*losses[[0, -1]]), places, [losses, columns], weights=counts)[0]
        mesh = panels[0].pcolormesh(sigmas, losses, np.ma.masked_equal(often, 0), norm=LogNorm(1, max(often.max(), 10)))
        panels[0].set(ylabel="loss", yscale="log" if losses[0] > 0 else "linear")
        figure.colorbar(mesh, label="number of frames")
        if frames.max():
            rows = np.arange(frames.max() + 2) - 0.5
            count, total = (np.histogram2d(frames, places, [rows, columns], weights=w)[0] for w in (counts, totals))
            means = np.ma.masked_array(total / count.clip(1), count == 0)
            mesh = panels[1].pcolormesh(sigmas, rows, means, norm="log" if _is_wide(means) else "linear", cmap="magma")
            panels[1].set_ylabel("frame")
            panels[1].yaxis.set_major_locator(MaxNLocator(integer=True))
            figure.colorbar(mesh, label="mean loss")
        return _pixels(figure)


def curves(cells: Cells, title: str) -> NDArray[np.uint8]:
    """The loss in each bin of sigma, over all frames; and for clips, the mean of each frame."""
    last_frame = int(cells.along("frame").max())
    with _panels(title, 2 if last_frame else 1) as (figure, panels):
        sigmas, lines = _lines(cells)
        panels[0].vlines(sigmas, lines["min"], lines["max"], color="0.8", label="lowest to highest")
        panels[0].vlines(sigmas, lines["q1"], lines["q3"], color="lightskyblue", linewidth=5, label="middle half")
        panels[0].plot(sigmas, lines["median"], ".--", color="tab:blue", label="median")
        panels[0].plot(sigmas, lines["mean"], ".-", color="black", label="mean")
        panels[0].set(ylabel="loss", yscale="log" if _is_wide(np.append(cells.lows, cells.highs)) else "linear")
        panels[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
        if last_frame:
            colours, means = ScalarMappable(Normalize(0, last_frame), colormaps["viridis"]), []
            for frame, own in cells.by("frame"):
                sigmas, lines = _lines(own)
                panels[1].plot(sigmas, lines["mean"], ".-", color=colours.cmap(frame / last_frame), linewidth=1)
                means.append(lines["mean"])
            panels[1].set(ylabel="mean loss", yscale="log" if _is_wide(np.concatenate(means)) else "linear")
            figure.colorbar(colours, ax=panels[1], label="frame", ticks=MaxNLocator(integer=True))
        return _pixels(figure)


def _lines(cells: Cells) -> tuple[list[float], dict[str, Floats]]:
    """An empty bin is NaN, and so a gap in the line."""
    summaries = {place: own.summary() for place, own in cells.by("sigma")}
    places = range(min(summaries), max(summaries) + 1)
    lines = {
        name: np.array([summaries[place][name] if place in summaries else np.nan for place in places])
        for name in summaries[places[0]]
    }
    return [sigma_at(place + 0.5) for place in places], lines


def _loss_edges(cells: Cells) -> Floats:
    low, high = cells.lows.min(), cells.highs.max()
    if low <= 0:
        return np.linspace(low, high if high > low else low + 1, _MAX_ROWS + 1)
    # Each row takes the same number of whole bins, or the picture would have stripes.
    first, last = np.floor(np.log10([low, high]) * LOSS_BINS_PER_DECADE)
    height = (last - first) // _MAX_ROWS + 1
    return 10.0 ** (np.arange(first, last + height + 1, height, dtype=np.float64) / LOSS_BINS_PER_DECADE)


def _is_wide(values: Floats) -> bool:
    """Whether they are better seen on a log scale."""
    return bool(0 < 10 * np.nanmin(values) < np.nanmax(values))


@contextmanager
def _panels(title: str, count: int) -> Iterator[tuple[Figure, list[Axes]]]:
    with matplotlib.style.context("default"):  # a user's matplotlibrc may ask for LaTeX
        figure = Figure(figsize=(6 * count, 4.5), dpi=100, layout="constrained")
        figure.suptitle(title)
        labels = {"xscale": "log", "xlabel": "noise level (sigma)"}
        yield figure, [figure.add_subplot(1, count, place + 1, **labels) for place in range(count)]


class _PlainMinorLabels(LogFormatter):
    """0.3 in place of 3e-01, at those ticks that matplotlib finds room to label."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _pixels(figure: Figure) -> NDArray[np.uint8]:
    for axis in [axis for panel in figure.axes for axis in (panel.xaxis, panel.yaxis) if axis.get_scale() == "log"]:
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(_PlainMinorLabels())
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
