"""Time a step of examples/masked_regression. The model is so small that this measures the loop alone."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import loops, tasks
from benchmarks.measuring import Bench, Row


def rows(bench: Bench) -> Iterator[Row]:
    by_hand = {"indexing": loops.by_indexing, "DataLoader": loops.by_data_loader}
    seconds = tasks.race(bench, tasks.masked_regression(bench), {"Drawbar": loops.with_drawbar, **by_hand}, rounds=21)
    for feed in by_hand:
        yield Row(f"a step / by hand, fed by {feed}", seconds["Drawbar"], seconds[feed], "s")
