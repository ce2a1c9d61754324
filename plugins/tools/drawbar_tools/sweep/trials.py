"""A sweep's runs, and the search that goes through a grid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal, Protocol

import attrs

import drawbar
from drawbar_tools.scores import Curve, curves_of
from drawbar_tools.sweep.space import Point, Space, folder_name


@attrs.define(eq=False)
class Trial:
    point: Point
    run: drawbar.StoredRun
    status: Literal["waiting", "finished", "pruned", "stopped", "failed"] = "waiting"
    error: str | None = None

    def curve(self, metric: str) -> Curve:
        return curves_of(self.run.history()).get(metric, {})


class Search(Protocol):
    count: int

    def trials(self) -> Iterator[Trial]:
        """The next one is asked for when there is room to run it. One that is already pruned is not run."""

    def should_prune(self, trial: Trial) -> bool:
        """Asked now and then while it runs."""

    def ended(self, trial: Trial) -> None: ...


class Grid:
    """It keeps no record: a run's folder follows from its values, and holds how far the run has come."""

    def __init__(self, space: Space, folder: drawbar.Location) -> None:
        self._points = [
            dict(zip(space.axes, map(str, each), strict=True)) for each in itertools.product(*space.axes.values())
        ]
        self._folder, self.count = folder, len(self._points)

    def trials(self) -> Iterator[Trial]:
        for point in self._points:
            yield Trial(point, drawbar.StoredRun((self._folder / folder_name(point)).url))

    def should_prune(self, trial: Trial) -> bool:
        return False

    def ended(self, trial: Trial) -> None:
        pass
