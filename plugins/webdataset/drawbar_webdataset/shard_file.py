"""A shard's bytes where they lie: in a file, on a remote store, or in the output of a command."""

from __future__ import annotations

import io
import logging
import lzma
import os
import re
import select
import subprocess
import tempfile
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import IO, Any, NamedTuple, TypeVar

import fsspec.compression

import drawbar

T = TypeVar("T")

PIECE = 8 << 20

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
}
_COMMAND_NOT_RUN = (126, 127)
_LEAST_PATIENCE_IN_S = 120.0
_log = logging.getLogger("drawbar.webdataset")


class _CommandFailed(Exception):
    """Worth another try."""


class Stamp(NamedTuple):
    """Changes when the file does. A command's output has neither part."""

    size: int | None
    version: str


class Origin:
    """Belongs to one process, since a remote file system does not survive a fork."""

    def __init__(self, url: str, retry_in_s: float) -> None:
        self.url, self._retry_in_s = url, retry_in_s
        self._location = None if is_pipe(url) else drawbar.Location(url, retry_in_s)
        self.path: str | None = self._location.path if self._location and self._location.is_local else None
        self.identity = self.path or url
        self.ignores_ranges = False
        """Some web servers turn out to answer any range with the whole file."""

    @cached_property
    def stamp(self) -> Stamp:
        if self._location is None:
            return Stamp(None, "")
        with naming(self.url):
            if self.path:
                status = os.stat(self.path)
                return Stamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
            info = {name.lower(): value for name, value in self._location.info().items()}
        marks = ("etag", "md5hash", "sha256", "blob_id", "mtime", "lastmodified", "last-modified", "created")
        return Stamp(info.get("size"), next((str(info[mark]) for mark in marks if info.get(mark)), ""))

    def read(self, start: int, end: int) -> bytes:
        """Only for an origin whose size is known."""
        return self._read_at_least(start, end)[: end - start]

    def head(self, count: int) -> bytes:
        if self.path:
            with naming(self.url), open(self.path, "rb", buffering=0) as file:
                return file.read(count)

        def take() -> bytes:
            with closing(self._pieces(count)) as pieces:
                return next(pieces, b"")[:count]

        return self.retrying(take)

    def unpack(self, write: Callable[[bytes], None]) -> None:
        """Pass the tar to `write`, decompressed. Call this through `retrying`."""
        with closing(self._pieces(PIECE)) as pieces:
            stream: Any = io.BufferedReader(_Joined(pieces))
            if kind := compression_of(stream.peek(16)):
                if kind not in fsspec.compression.compr:
                    raise drawbar.DataError(f"{self.url} is compressed with {kind}. Run: pip install backports.zstd")
                stream = fsspec.compression.compr[kind](stream, mode="rb")
            while piece := self._decompressed(stream):
                write(piece)

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Run `attempt` again while a command fails. Requests to a store are tried again one by one."""
        deadline, pause = None, 0.2
        while True:
            try:
                return attempt()
            except _CommandFailed as error:
                deadline = deadline or time.monotonic() + self._retry_in_s  # one download alone may take longer
                if time.monotonic() + pause > deadline:
                    raise drawbar.StorageError(f"{self.url} kept failing for {self._retry_in_s:g} s: {error}") from None
                _log.warning("%s: %s. Trying again in %.1f s.", self.url, error, pause)
                time.sleep(pause)
                pause = min(2 * pause, 10.0)

    def _decompressed(self, stream: Any) -> bytes:
        try:
            return bytes(stream.read(PIECE))
        except drawbar.StorageError:
            raise
        except EOFError:
            raise drawbar.DataError(f"{self.url} is truncated: its compressed data ends early") from None
        except Exception as error:
            if isinstance(error, OSError | zlib.error | lzma.LZMAError) or type(error).__name__ == "ZstdError":
                raise drawbar.DataError(f"{self.url} is damaged: {error}") from None
            raise

    def _read_at_least(self, start: int, end: int) -> bytes:
        assert self._location is not None
        with naming(self.url):
            content = self._location.read(start, end)
        if len(content) == self.stamp.size:
            self.ignores_ranges = self.ignores_ranges or len(content) != end - start
            return content[start:]
        if len(content) != end - start:
            raise drawbar.DataError(f"{self.url} was changed while it was being read")
        return content

    def _pieces(self, piece_size: int) -> Generator[bytes, None, None]:
        if self._location is None:
            yield from self._output(piece_size)
        elif (size := self.stamp.size) is None:
            with naming(self.url):
                content = self._location.read()
            yield content
        else:
            start = 0
            while start < size:
                yield (piece := self._read_at_least(start, min(start + piece_size, size)))
                start += len(piece)

    def _output(self, piece_size: int) -> Iterator[bytes]:
        command, patience = self.url.removeprefix("pipe:"), max(self._retry_in_s, _LEAST_PATIENCE_IN_S)
        has_written = False
        with tempfile.TemporaryFile() as errors:
            with subprocess.Popen(
                command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
            ) as process:
                assert process.stdout is not None
                try:
                    while len(piece := _read_unless_silent(process.stdout, piece_size, patience)) == piece_size:
                        has_written = True
                        yield piece
                    process.wait(patience)
                except (TimeoutError, subprocess.TimeoutExpired):
                    raise _CommandFailed(f"no output for {patience:g} s (raise retry_in_s to wait longer)") from None
                finally:
                    process.kill()  # or leaving would wait for it
            if process.returncode or not (has_written or piece):  # `curl ... || true` hides its failure
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                cause = f"exit code {process.returncode}" if process.returncode else "no output"
                cause += f" ({said})" * bool(said)
                if process.returncode in _COMMAND_NOT_RUN:
                    raise drawbar.DataError(f"{self.url} cannot be run: {cause}")
                raise _CommandFailed(cause)
        yield piece


def _read_unless_silent(pipe: IO[bytes], count: int, patience_in_s: float) -> bytes:
    """Gives fewer bytes only at the end."""
    poll, parts = select.poll(), []
    poll.register(pipe, select.POLLIN)
    while count:
        if not poll.poll(min(patience_in_s * 1000, 2**31 - 1)):
            raise TimeoutError
        if not (part := os.read(pipe.fileno(), min(count, 1 << 16))):
            break
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


@contextmanager
def naming(url: str) -> Iterator[None]:
    """Turn a failure to read `url` into a message that names it."""
    try:
        yield
    except drawbar.StorageError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise drawbar.DataError(f"{url} does not exist") from None
    except (PermissionError, IsADirectoryError) as error:
        raise drawbar.DataError(f"cannot open {url}: {error.strerror or error}") from None
    except OSError as error:
        raise drawbar.StorageError(f"cannot read {url}: {error}") from None


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_plain_file(url: str) -> bool:
    """Whether, going by its name, it can be read in place."""
    is_local = url.startswith("file://") or ("://" not in url and not is_pipe(url))
    return is_local and not url.lower().endswith(("gz", "bz2", "xz", "zst", "zstd"))
