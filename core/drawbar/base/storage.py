"""Files on any fsspec URL: whole-or-nothing writes, listings that are never stale, and retries."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, BinaryIO, TypeVar

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from drawbar.base.errors import ConfigError, DrawbarError, StorageError

T = TypeVar("T")

_PERMANENT = (DrawbarError, FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, TypeError)
_log = logging.getLogger("drawbar.base.storage")


class Denied(StorageError, PermissionError):
    """The store refused access."""


class Location:
    """A file or folder. On a remote store, a failed request is tried again for `retry_in_s` seconds.

    A store that stays unreachable, and any write or removal that fails, raise `StorageError`.
    """

    def __init__(self, url: str | os.PathLike[str], retry_in_s: float = 30.0) -> None:
        self.url = os.fspath(url).rstrip("/") or "/"
        self.retry_in_s = retry_in_s
        try:
            self.fs, self.path = fsspec.core.url_to_fs(self.url)
        except (ValueError, ImportError) as error:
            raise ConfigError(f"cannot open {self.url}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self._guards: list[Callable[[], None]] = []  # one list for a folder and everything in it
        if (loop := getattr(self.fs, "loop", None)) and loop.get_exception_handler() is None:
            loop.set_exception_handler(_unless_connection_lost)

    def __truediv__(self, name: str) -> Location:
        child = object.__new__(Location)
        vars(child).update(vars(self), url=f"{self.url}/{name}", path=f"{self.path}/{name}")
        return child

    def sibling(self, name: str) -> Location:
        """Another entry of the folder that this one is in."""
        other = self / name
        if self.is_local:
            other.url = os.path.normpath(f"{self.url.removeprefix('file://')}/../{name}")
            other.path = os.path.normpath(f"{self.path}/../{name}")
        else:
            other.url, other.path = (f"{each.rpartition('/')[0]}/{name}" for each in (self.url, self.path))
        return other

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def names(self) -> list[str]:
        """The entries directly in this folder; nothing if there is no such folder."""
        try:
            paths = self._retrying(lambda: self.fs.ls(self.path, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.path})

    def files(self) -> list[str]:
        """Every file below this folder, as relative paths."""
        paths = self._retrying(lambda: self.fs.find(self.path))
        return sorted(path.removeprefix(f"{self.path}/") for path in paths)

    def exists(self) -> bool:
        try:
            self.size()  # fsspec's own `exists` may answer False to any failure
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def info(self) -> dict[str, Any]:
        """What the file system says of the file: its `size`, and on many stores a version such as `ETag`."""
        return dict(self._retrying(lambda: self.fs.info(self.path)))

    def size(self) -> int:
        return int(self.info()["size"])

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        if start is not None and start == end:
            return b""  # s3fs would answer with the whole object
        return bytes(self._retrying(lambda: self.fs.cat_file(self.path, start=start, end=end)))

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, content: bytes | Iterable[bytes | memoryview]) -> None:
        """Replace the file, so that a reader sees the old one or all of the new. Chunks must be iterable again."""
        chunks = [content] if isinstance(content, bytes) else content
        with writing(self):
            self._changing(lambda: self._write_local(chunks) if self.is_local else self._upload(chunks))

    def append(self, content: bytes) -> None:
        """Add to a local file. Object stores cannot append."""
        if not self.is_local:
            raise ValueError(f"cannot append to {self.url}, which is not a local file")
        check_guards(self)
        with writing(self):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(self.path, "ab") as file:
                file.write(content)

    def remove(self) -> None:
        with _explaining(f"remove {self}"), suppress(FileNotFoundError):
            self._changing(lambda: self.fs.rm(self.path, recursive=True))

    def _changing(self, change: Callable[[], object]) -> None:
        def request() -> None:
            check_guards(self)  # before each try: an outage may outlast a lease
            change()

        self._retrying(request)

    def _write_local(self, chunks: Iterable[bytes | memoryview]) -> None:
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        # Other programs watch these folders, so the name of the unfinished file says nothing of the real one.
        partial = os.path.join(folder, f".{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]}.partial")
        with _opened_alone(partial) as file:
            try:
                file.writelines(chunks)
                sync_to_disk(file)
                os.replace(partial, self.path)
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

    def _upload(self, chunks: Iterable[bytes | memoryview]) -> None:
        with suppress(OSError):  # object stores have no folders, and may refuse to make a bucket
            if "s3" not in self.fs.protocol:
                self.fs.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        file = self.fs.open(self.path, "wb")
        try:
            for chunk in chunks:
                file.write(chunk)
        except BaseException:
            with suppress(Exception):
                file.discard()  # closing would publish what was written so far
            file.closed = True
            raise
        file.close()

    def _retrying(self, request: Callable[[], T]) -> T:
        if self.is_local:
            return request()
        first_failure = math.inf

        def is_out_of_time(_: object) -> bool:
            nonlocal first_failure
            first_failure = min(first_failure, time.monotonic())  # however long that request took
            return time.monotonic() - first_failure >= self.retry_in_s

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=is_out_of_time,
            wait=tenacity.wait_exponential(0.2, max=min(10.0, self.retry_in_s / 4)),
            before=lambda _: self.fs.invalidate_cache(),
            before_sleep=self._warn_of_retry,
            reraise=True,
        )
        try:
            return retrying(request)
        except _PERMANENT:
            raise
        except Exception as error:
            if _is_transient(error):
                raise StorageError(f"{self.url} could not be reached for {self.retry_in_s:g} s: {error}") from error
            raise Denied(f"access to {self.url} is denied: {error}") from error

    def _warn_of_retry(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        _log.warning("%s: %s. Trying again in %.1f s.", self.url, error, state.upcoming_sleep)


def _is_transient(error: BaseException) -> bool:
    denied = isinstance(error, PermissionError) or type(error).__name__ == "NoCredentialsError"
    return isinstance(error, Exception) and not isinstance(error, _PERMANENT) and not denied


def _unless_connection_lost(loop: Any, context: dict[str, Any]) -> None:
    """aiohttp leaves a task behind when a connection breaks, and asyncio would print its traceback beside our error."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


def set_guard(folder: Location, guard: Callable[[], None] | None) -> None:
    """`guard` runs before each change in `folder`, and raises to forbid it."""
    folder._guards[:] = [guard] if guard else []


def check_guards(location: Location) -> None:
    for guard in list(location._guards):
        guard()


def writing(what: object) -> AbstractContextManager[None]:
    """Turns a failed write, such as to a full disk, into one message."""
    return _explaining(f"write {what}")


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot {action}: {error.strerror or error}") from error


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


def sync_to_disk(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())
