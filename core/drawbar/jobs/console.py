"""What a person sees: a progress bar on a terminal, plain lines anywhere else. No text is read as markup."""

from __future__ import annotations

import importlib
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import rich.console
from rich.text import Text

from drawbar.base.secret_text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from drawbar.train.progress import StepOutcome

_REDRAW_EVERY_IN_S = 0.2
_MAX_METRICS = 12
_QUIET = ("samples", "epochs", "samples_per_second")


class _RichConsole(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """rich would end the program, but a reader that went away is no reason to lose the run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def print_plain(self, line: str) -> None:
        """Rendering a line takes as long as a few steps of a small model, and a file has no use for it."""
        try:
            self.file.write(f"{line}\n")
            self.file.flush()
        except BrokenPipeError:
            self.on_broken_pipe()


def rich_console(stderr: bool = False) -> _RichConsole:
    return _RichConsole(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)


class Console:
    """Only rank 0 prints, apart from warnings that are a rank's own."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._out, self._err = rich_console(), rich_console(stderr=True)
        self._bar: Progress | None = None
        self._in_notebook: Any = None
        """IPython's handle of the output that shows the bar."""
        self._total_steps = 0
        self._next_redraw = 0.0
        self._loss = math.nan
        self._last: tuple[int, float | None] = 0, None

    @contextmanager
    def showing_logs(self) -> Iterator[None]:
        """Show what Drawbar and its plugins log under "drawbar", unless the program has set up logging itself."""
        logger, handler = logging.getLogger("drawbar"), _Handler(self)
        level = logger.level
        for name in list(logging.root.manager.loggerDict):  # a filter does not apply to a logger's children
            if name.startswith("drawbar"):
                logging.getLogger(name).addFilter(_make_printable)
        if not logger.hasHandlers():
            logger.addHandler(handler)
            logger.setLevel(level or logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    @contextmanager
    def progress(self, step: int, total_steps: int) -> Iterator[None]:
        self._total_steps = total_steps
        # A notebook or a CI log may force colours, which rich takes for a terminal.
        on_terminal = self._out.file.isatty() and not self._out.is_dumb_terminal
        if self._rank == 0 and (on_terminal or rich.get_console().is_jupyter):
            self._bar, self._last = _progress_bar(self._out), (step, None)
            self._bar.add_task("", total=total_steps, completed=step, metrics="")
            if on_terminal:
                self._bar.start()
            else:  # rich's own way needs ipywidgets
                display = importlib.import_module("IPython.display").display
                self._in_notebook = display(self._bar.make_tasks_table(self._bar.tasks), display_id=True)
        try:
            yield
        finally:
            if self._in_notebook:  # there the bar stays
                self._redraw(*self._last)
            elif self._bar:
                self._bar.stop()
            self._bar = self._in_notebook = None

    def step_done(self, step: int, outcome: StepOutcome | None, epochs: float | None) -> None:
        self._last = step, epochs
        if self._bar is None or time.monotonic() < self._next_redraw:
            return
        self._next_redraw = time.monotonic() + _REDRAW_EVERY_IN_S
        if outcome and isinstance(outcome.loss, float):  # one on a device would have to be waited for
            self._loss = outcome.loss
        self._redraw(step, epochs)

    def _redraw(self, step: int, epochs: float | None) -> None:
        assert self._bar is not None
        task = self._bar.tasks[0]
        self._bar.update(task.id, completed=step)
        metrics = [] if math.isnan(self._loss) else [f"loss {format_number(self._loss)}"]
        if epochs is not None:
            metrics.insert(0, f"epoch {epochs:,.2f}")
        if task.speed:
            rate = f"{task.speed:,.1f} steps/s" if task.speed >= 1 else f"{1 / task.speed:,.1f} s/step"
            metrics += [rate, f"{duration((self._total_steps - step) / task.speed)} left"]
        self._bar.update(task.id, metrics="  ".join(metrics), refresh=True)
        if self._in_notebook:
            self._in_notebook.update(self._bar.make_tasks_table(self._bar.tasks))

    def row(self, step: int, kind: str, row: Mapping[str, float]) -> None:
        values = {name.removeprefix(f"{kind}/"): value for name, value in row.items() if name.startswith(f"{kind}/")}
        if kind == "train":
            self._loss = values["loss"]
            if self._bar:
                return
            shown = {name: value for name, value in values.items() if "/" not in name and name not in _QUIET}
            values = {name: value for name, value in shown.items() if value or name != "skipped_steps"}
        values, left_out = headline(values)
        place = (
            f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}" if self._total_steps else f"step {step}"
        )
        self.line(
            "  ".join([place, kind, *(f"{name} {format_number(value)}" for name, value in values.items()), *left_out])
        )

    def table(self, title: str, lines: Iterable[tuple[str, str]]) -> None:
        listed = list(lines)
        width = max((len(label) for label, _ in listed), default=0)
        self.line(title, "bold")
        for label, text in listed:
            self._print(self._out, Text.assemble((f"  {printable(label):<{width}}  ", "cyan"), printable(text)))

    def line(self, text: str, style: str = "") -> None:
        self._print(self._out, Text(printable(text), style))

    def log(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.line(record.getMessage())
        elif self._rank == 0 or record.name != "drawbar":  # all ranks log alike under the bare name
            text = f"warning{f' (rank {self._rank})' if self._rank else ''}: {printable(record.getMessage())}"
            self._print(self._out if self._bar and self._err.is_terminal else self._err, Text(text, "yellow"), True)

    def _print(self, console: _RichConsole, text: Text, on_any_rank: bool = False) -> None:
        if self._rank == 0 or on_any_rank:
            text.plain = text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
            with suppress(OSError):  # a closed terminal is no reason to lose the run
                if console.is_terminal:
                    console.print(text)
                else:
                    console.print_plain(text.plain)


class _Handler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.log(record)


def _make_printable(record: logging.LogRecord) -> bool:
    """For the program's own handlers, too."""
    if (text := printable(record.getMessage())) != record.getMessage():
        record.msg, record.args = text, ()
    return True


def aligned(lines: Iterable[tuple[str, str]]) -> list[str]:
    listed = list(lines)
    width = max((len(label) for label, _ in listed), default=0)
    return [printable(f"  {label:<{width}}  {text}") for label, text in listed]


def headline(values: Mapping[str, float]) -> tuple[dict[str, float], list[str]]:
    """Of many metrics, those that are no breakdown of another, such as `auroc` but not `auroc/click`, and a note."""
    whole = {name: value for name, value in values.items() if not any(name.startswith(f"{other}/") for other in values)}
    if len(values) <= _MAX_METRICS or len(whole) == len(values):
        return dict(values), []
    return whole, [f"and {len(values) - len(whole)} more in metrics.jsonl"]


def format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{seconds:.1f}s" if seconds < 10 else f"{rest}s"
    return f"{minutes}m {rest:02d}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02d}m"


def _progress_bar(console: rich.console.Console) -> Progress:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.fields[metrics]}", markup=False)
    # Redrawn by the loop: a thread of its own would contend with training for the interpreter.
    return Progress(*columns, console=console, auto_refresh=False, transient=True)
