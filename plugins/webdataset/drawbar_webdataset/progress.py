"""A progress bar on a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import os
import time

import rich.console
import rich.progress

_QUIET_FOR_S, _REDRAW_EVERY_IN_S, _LINE_EVERY_IN_S = 0.3, 0.1, 5.0


class Progress:
    """Shows nothing for work that finishes quickly, and only on the first rank of a machine."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._console = rich.console.Console(stderr=True, markup=False, highlight=False)
        self._console.quiet = os.environ.get("LOCAL_RANK", "0") != "0"
        self._draws = self._console.is_terminal and not self._console.is_dumb_terminal
        self._next_update = time.monotonic() + (_QUIET_FOR_S if self._draws else _LINE_EVERY_IN_S)
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Remove the bar until the next advance, so that a line can be printed."""
        if self._bar:
            self._bar.stop()
            self._bar = None

    def advance(self) -> None:
        self._done += 1
        if (now := time.monotonic()) < self._next_update:
            return
        if not self._draws:
            self._next_update = now + _LINE_EVERY_IN_S
            self._console.print(f"{self._title}: {self._done:,} of {self._total:,}")
            return
        self._next_update = now + _REDRAW_EVERY_IN_S
        if self._bar is None:
            columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), rich.progress.TimeRemainingColumn()
            self._bar = rich.progress.Progress(
                self._title, *columns, console=self._console, auto_refresh=False, transient=True
            )
            self._bar.add_task("", total=self._total, completed=self._done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, refresh=True)
