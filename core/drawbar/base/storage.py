"""Files on any fsspec URL: whole-or-nothing writes, listings that are never stale, and retries."""

from __future__ import annotations

import inspect
import logging
import math
import os
import re
import shutil
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import fsspec
import tenacity
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem

from drawbar.base.errors import ConfigError, DataError, DrawbarError, StorageError
from drawbar.base.local_files import write_atomically
from drawbar.base.url_secrets import redact, scrub

T = TypeVar("T")

MAX_RECORD_BYTES = 32 * 2**20

_CANNOT_OPEN = (ValueError, ImportError, zipfile.BadZipFile, tarfile.ReadError)
_PERMANENT = (DrawbarError, FileNotFoundError, IsADirectoryError, NotADirectoryError, TypeError, *_CANNOT_OPEN)
# Web servers may state such a file's own compression as its `Content-Encoding`, which aiohttp would undo.
_ENCODING_SUFFIXES = (".gz", ".zst", ".zstd")
_AS_STORED = {"auto_decompress": False, "skip_auto_headers": ["Accept-Encoding"]}
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")
_log = logging.getLogger("drawbar.base.storage")


class Denied(StorageError, PermissionError):
    """The store refused access."""


class Location:
    """A file or folder. On a remote store, a failed request is tried again for `retry_in_s` seconds.

    A store that stays unreachable, and any write or removal that fails, raise `StorageError`.
    No character of a path is a pattern. `url` opens the location; `str()` masks a password and the values of a query.
    """

    def __init__(self, url: str | os.PathLike[str], retry_in_s: float = 30.0) -> None:
        self.url = os.fspath(url).rstrip("/") or "/"
        self.retry_in_s = retry_in_s
        self.fs: Any = None
        self.path, self.is_local = "", False
        try:
            opening = partial(_open, self.url)  # which already reads an archive
            self.fs, self.path = self._retrying(opening) if _wraps_remote_file(self.url) else opening()
        except FileNotFoundError:
            raise ConfigError(f"cannot open {self}: not found") from None
        except _CANNOT_OPEN as error:
            raise ConfigError(f"cannot open {self}: {scrub(str(error), self.url)}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self._is_http = self.path.startswith(("http://", "https://"))
        self._query = "".join(self.path.partition("?")[1:]) if self._is_http else ""
        self._downloaded: bytes | None = None
        self._guards: list[Callable[[], None]] = []  # one list for a folder and everything in it
        if (loop := getattr(self.fs, "loop", None)) and loop.get_exception_handler() is None:
            loop.set_exception_handler(_unless_connection_lost)

    def __truediv__(self, name: str) -> Location:
        return self._at(lambda path: f"{path}/{name}")

    @property
    def parent(self) -> Location:
        if self.is_local:
            return self._at(lambda path: os.path.normpath(f"{path.removeprefix('file://')}/.."))
        return self._at(lambda path: path.rpartition("/")[0])

    def sibling(self, name: str) -> Location:
        """Another entry of the folder that this one is in."""
        return self.parent._at(lambda path: name if path == "." else f"{path}/{name}")

    def _at(self, move: Callable[[str], str]) -> Location:
        other = object.__new__(Location)
        url, path = (move(each.removesuffix(self._query)) + self._query for each in (self.url, self.path))
        vars(other).update(vars(self), url=url, path=path, _downloaded=None)
        return other

    def __str__(self) -> str:
        return redact(self.url)

    @property
    def name(self) -> str:
        return self.url.removesuffix(self._query).rpartition("/")[2]

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def names(self) -> list[str]:
        """The entries directly in this folder; nothing if there is no such folder."""
        try:
            paths = self._retrying(lambda: self.fs.ls(self.path, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.path})

    def files(self) -> list[str]:
        """Every file below this folder, as relative paths."""
        return list(self.find())

    def find(self, may_skip: Callable[[str], bool] | None = None) -> dict[str, dict[str, Any]]:
        """Every file below this folder, sorted by relative path, with what the listing says of it, such as `size`.

        A store that lists folder by folder leaves out those whose relative path `may_skip` accepts. A folder that
        cannot be read raises `StorageError`, unless it is hidden or the system's, such as `lost+found`.
        """
        if _finds_by_walking(self.fs):
            found = dict(self._walk(self.path, "", may_skip))
        else:
            found = self._retrying(lambda: self.fs.find(self.path, detail=True))
        return dict(sorted((path.removeprefix(f"{self.path}/"), info) for path, info in found.items()))

    def _walk(self, path: str, relative: str, may_skip: Callable[[str], bool] | None) -> Iterator[tuple[str, Any]]:
        folder, entries = self / relative if relative else self, []
        with explaining(f"list {folder}"), suppress(FileNotFoundError, NotADirectoryError):
            try:
                entries = folder._retrying(lambda: self.fs.ls(path, detail=True))
            except OSError as error:
                is_hidden = folder.name in _SYSTEM_FOLDERS or "/." in f"/{relative}"
                if not is_hidden or not (self.is_local or isinstance(error, Denied)):
                    raise
        for info in entries:
            child = info["name"].rstrip("/")
            if info["type"] != "directory" or child == path:
                yield info["name"], info
                continue
            below = child.removeprefix(f"{self.path}/")
            if not (may_skip and may_skip(below)):
                yield from self._walk(child, below, may_skip)

    def exists(self) -> bool:
        try:
            self.info()  # fsspec's own `exists` may answer False to any failure
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def info(self) -> dict[str, Any]:
        """What the file system says of the file: its `size`, and on many stores a version such as `ETag`."""
        return dict(self._retrying(self._info))

    def size(self) -> int:
        size = self.info()["size"]
        return len(self.read()) if size is None else int(size)  # a web server need not say

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        if self._downloaded is not None:
            return self._downloaded[start:end]
        if start is not None and start == end:
            return b""  # s3fs would answer with the whole object
        options = _AS_STORED if "http" in self.fs.protocol and self.name.lower().endswith(_ENCODING_SUFFIXES) else {}
        return bytes(self._retrying(lambda: self.fs.cat_file(self.path, start=start, end=end, **options)))

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, content: bytes | Iterable[bytes | memoryview]) -> None:
        """Replace the file, so that a reader sees the old one or all of the new. Chunks must be iterable again."""
        chunks = [content] if isinstance(content, bytes) else content
        with writing(self):
            self._changing(lambda: write_atomically(self.path, chunks) if self.is_local else self._upload(chunks))

    def append(self, content: bytes) -> None:
        """Add to a local file. Object stores cannot append."""
        if not self.is_local:
            raise ValueError(f"cannot append to {self}, which is not a local file")
        check_guards(self)
        with writing(self):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(self.path, "ab") as file:
                file.write(content)

    def remove(self, recursive: bool = True) -> None:
        """Remove the file or, if `recursive`, the folder with all that is in it. A link is never followed."""
        with explaining(f"remove {self}"), suppress(FileNotFoundError, NotADirectoryError):
            if recursive and self.is_local and os.path.isdir(self.path) and not self.is_link():
                self._changing(lambda: shutil.rmtree(self.path))
            elif recursive and not self.is_local and self.info()["type"] == "directory":
                for name in self.names():
                    (self / name).remove()
                with suppress(Exception):  # object stores have no folders
                    self.fs.rmdir(self.path)
            else:  # `rm` would read the path as a pattern
                self._changing(lambda: self.fs.rm_file(self.path))

    def _info(self) -> Any:
        info = self.fs.info(self.path)
        if self._is_http and info["size"] == 0:  # some servers give the length of their answer to HEAD
            with self.fs.open(self.path, block_size=0) as stream:
                if stream.read(1):
                    return info | {"size": None}
        return info

    def _unmasking(self, request: Callable[[], T]) -> T:
        """Over HTTP, fsspec reports any failure as a missing file, and zipfile a broken connection as a bad archive."""
        try:
            return request()
        except FileNotFoundError as error:
            cause: BaseException | None = error
            while isinstance(cause, FileNotFoundError):
                cause = cause.__cause__
            if cause and re.search("(^|::)https?://", self.url) and _http_status(cause) not in (404, 410):
                raise cause from None
            raise
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise

    def _changing(self, change: Callable[[], object]) -> None:
        def request() -> None:
            check_guards(self)  # before each try: an outage may outlast a lease
            change()

        self._retrying(request)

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
            before=self._drop_cached_listings,
            before_sleep=self._warn_of_retry,
            reraise=True,
        )
        try:
            return retrying(lambda: self._unmasking(request))
        except Exception as error:
            reason, has_secrets = scrub(str(error), self.url), str(self) != self.url
            cause = None if has_secrets else error  # a traceback would show the library's own message
            if isinstance(error, _PERMANENT):
                if not has_secrets or isinstance(error, DrawbarError):
                    raise
                raise next(kind for kind in _PERMANENT if isinstance(error, kind))(reason) from None
            if _is_transient(error):
                raise StorageError(f"{self} could not be reached for {self.retry_in_s:g} s: {reason}") from cause
            raise Denied(f"access to {self} is denied: {reason}") from cause

    def _drop_cached_listings(self, _: object) -> None:
        if self.fs is not None and "hf" not in self.fs.protocol:  # there, each refill costs two calls of a small quota
            self.fs.invalidate_cache()

    def _warn_of_retry(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        _log.warning("%s: %s. Trying again in %.1f s.", str(self), scrub(str(error), self.url), state.upcoming_sleep)


def read_record(file: Location) -> bytes | None:
    """A manifest or another small file that is parsed whole, if it is there."""
    try:
        if (size := file.size()) > MAX_RECORD_BYTES:
            raise DataError(f"{file} has {size:,} bytes, and such a file may have at most {MAX_RECORD_BYTES:,}")
        return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def address_of(location: Location) -> str:
    """The same for every spelling of a path. Unlike the URL, it has no login."""
    return os.path.realpath(location.path) if location.is_local else str(location.fs.unstrip_protocol(location.path))


def copy_in_store(file: Location, destination: Location) -> None:
    """Within one remote store, without downloading."""

    def copy() -> None:
        if "s3" not in file.fs.protocol:
            file.fs.makedirs(destination.parent.path, exist_ok=True)
        file.fs.cp_file(file.path, destination.path)

    destination._changing(copy)


def with_ranges(file: Location) -> Location:
    """`file`, for reading in ranges. From a web server that answers each range with all of it, it is read once."""
    if not file._is_http or len(content := file.read(0, 1)) <= 1:
        return file
    (copy := file._at(str))._downloaded = content
    return copy


def _open(url: str) -> tuple[Any, str]:
    """fsspec splits any path at `::`. That is right only after a file system that wraps another, such as zip."""
    if "::" in url and _wraps_another(url.partition("::")[0].partition("://")[0]):
        fs, path = fsspec.core.url_to_fs(url)
        return fs, path
    fs, path = fsspec.core.url_to_fs(url.replace("::", "\0"))
    return fs, path.replace("\0", "::")


def _wraps_remote_file(url: str) -> bool:
    return re.search(r"::(?!file:|local:)\w+://", url) is not None


def _wraps_another(protocol: str) -> bool:
    if protocol not in fsspec.available_protocols():
        return False
    constructors = [vars(base).get("__init__") for base in fsspec.get_filesystem_class(protocol).mro()]
    return any({"fo", "target_protocol"} & set(inspect.signature(each).parameters) for each in constructors if each)


def _finds_by_walking(fs: Any) -> bool:
    """fsspec's general `find` omits each folder that it fails to list. Object stores have their own, a flat listing."""
    return getattr(inspect.unwrap(fs.find), "__func__", None) in (fsspec.AbstractFileSystem.find, AsyncFileSystem._find)


def _http_status(error: BaseException) -> int:
    status = getattr(error, "status", None)
    return status if isinstance(status, int) else 0


def _is_transient(error: BaseException) -> bool:
    denied = (
        isinstance(error, PermissionError)
        or type(error).__name__ == "NoCredentialsError"
        or _http_status(error) in (401, 403)
        or str(error).startswith("Forbidden")  # gcsfs has no type for it
    )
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
    return explaining(f"write {what}")


@contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turns an `OSError` into a `StorageError` that says what could not be done."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot {action}: {error.strerror or error}") from error
