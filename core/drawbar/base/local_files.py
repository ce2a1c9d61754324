"""Atomic, durable writes to a local disk."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, BinaryIO

_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.partial")


def write_atomically(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # Other programs watch these folders, so the name of the unfinished file says nothing of the real one.
    partial = os.path.join(folder, f".{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.partial")
    with _opened_alone(partial) as file:
        try:
            file.writelines(chunks)
            sync_to_disk(file)
            os.replace(partial, path)
        except BaseException:
            with suppress(OSError):
                os.remove(partial)
            raise
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_temporary(name: str) -> bool:
    """Whether this is the name of a file that `write_atomically` had not finished."""
    return bool(_TEMPORARY.fullmatch(name))


def sync_to_disk(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _opened_alone(path: str) -> Iterator[BinaryIO]:
    """An empty file that no other writer has open. What a killed one left is used again, and so never piles up."""
    while True:
        with open(path, "ab") as file:
            with suppress(OSError):  # not every file system can lock
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                renamed_meanwhile = not os.path.samestat(os.fstat(file.fileno()), os.stat(path))
            except FileNotFoundError:
                continue
            if not renamed_meanwhile:
                file.truncate(0)
                yield file
                return
