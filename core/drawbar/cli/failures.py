"""Shows a command's failure once, however many ranks it ends."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from drawbar.base.errors import DrawbarError
from drawbar.base.secret_text import printable

if TYPE_CHECKING:
    from drawbar.assembly.builder import Assembly

_HEAD_START_IN_S = 5.0


@contextmanager
def shown_once(assembly: Assembly) -> Iterator[None]:
    """Among ranks that have met, let the backend pick who reports a failure, and end all with the same code."""
    try:
        yield
    except Exception as error:
        if assembly.mesh is None or assembly.mesh.world_size == 1:
            raise
        code = assembly.mesh.backend.fail(error, show)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(code)  # an orderly exit would wait for collectives that can no longer end


def show_before_meeting(error: Exception) -> None:
    """All ranks most likely fail alike. If rank 0 does, the launcher ends the others before they repeat it."""
    if rank := launched_rank():
        time.sleep(_HEAD_START_IN_S)
    show(error, rank or None)


def launched_rank() -> int:
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or ""
    return int(rank) if rank.isdecimal() else 0


def show(error: Exception, rank: int | None = None) -> None:
    heading = "error" if rank is None else f"error on rank {rank}"
    if isinstance(error, DrawbarError):
        click.echo(printable("\n".join([f"{heading}: {error}", *getattr(error, "__notes__", [])])), err=True)
    else:
        click.echo(printable(f"{heading}:\n{''.join(traceback.format_exception(error))}"), err=True, nl=False)
    # torchrun's summary then names the right rank.
    if (path := os.environ.get("TORCHELASTIC_ERROR_FILE")) and path != os.devnull:
        from drawbar.base.storage import Location

        report = {"message": "shown above", "timestamp": int(time.time()), "exit_code": exit_code_of(error)}
        with suppress(OSError):  # whole or not at all: torchrun fails on a report that a full disk or a kill cut short
            Location(path).write(json.dumps(report).encode())


def exit_code_of(error: Exception) -> int:
    return error.exit_code if isinstance(error, DrawbarError) else 1
