"""Runs the command of a `pipe:` shard."""

from __future__ import annotations

import logging
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import tenacity

import drawbar
from drawbar_webdataset.urls import redacted, scrubbed

T = TypeVar("T")

_COMMAND_NOT_RUN = (126, 127)
_MIN_TIMEOUT_IN_S = 120.0
_STDERR_TAIL = 64 << 10
_log = logging.getLogger("drawbar.webdataset")


class _CommandFailed(Exception):
    """A failure that is worth a retry."""


def with_retries(attempt: Callable[[], T], url: str, retry_in_s: float) -> T:
    """Call `attempt` again while the command that it reads fails."""
    deadline = None

    def out_of_time(state: tenacity.RetryCallState) -> bool:
        nonlocal deadline
        deadline = deadline or time.monotonic() + retry_in_s  # from the first failure: a download may take longer
        return time.monotonic() + state.upcoming_sleep > deadline

    def warn(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        _log.warning("%s: %s. Trying again in %.1f s.", redacted(url), error, state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_CommandFailed),
        wait=tenacity.wait_exponential(multiplier=0.2, max=10),
        stop=out_of_time,
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except _CommandFailed as error:
        raise drawbar.StorageError(f"{redacted(url)} kept failing for {retry_in_s:g} s: {error}") from None


def output(url: str, chunk_size: int, retry_in_s: float) -> Iterator[bytes]:
    """The command's output, in chunks. Read it inside `with_retries`."""
    command, timeout = url.removeprefix("pipe:"), max(retry_in_s, _MIN_TIMEOUT_IN_S)
    has_written = False
    with tempfile.TemporaryFile() as stderr:
        with subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
        ) as process:
            assert process.stdout is not None
            try:
                while len(chunk := _read_with_timeout(process.stdout, chunk_size, timeout)) == chunk_size:
                    has_written = True
                    yield chunk
                process.wait(timeout)
            except (TimeoutError, subprocess.TimeoutExpired):
                raise _CommandFailed(f"no output for {timeout:g} s (raise retry_in_s to wait longer)") from None
            finally:
                process.kill()  # otherwise leaving the block would wait for it
        if process.returncode or not (has_written or chunk):  # `curl ... || true` hides its failure
            cause = f"exit code {process.returncode}" if process.returncode else "no output"
            if line := _last_line(stderr):
                cause += f" ({scrubbed(line, url)[:500]})"
            if process.returncode in _COMMAND_NOT_RUN:
                raise drawbar.DataError(f"{redacted(url)} cannot be run: {cause}")
            raise _CommandFailed(cause)
    yield chunk


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _STDERR_TAIL, 0))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]


def _read_with_timeout(pipe: IO[bytes], count: int, timeout_in_s: float) -> bytes:
    """Returns fewer than `count` bytes only at the end of the output."""
    poll, parts = select.poll(), []
    poll.register(pipe, select.POLLIN)
    while count:
        if not poll.poll(min(timeout_in_s * 1000, 2**31 - 1)):
            raise TimeoutError
        if not (part := os.read(pipe.fileno(), min(count, 1 << 16))):
            break
        parts.append(part)
        count -= len(part)
    return b"".join(parts)
