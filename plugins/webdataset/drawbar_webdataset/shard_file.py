"""The raw bytes of a shard: a local file, a remote object, or the output of a command."""

from __future__ import annotations

import io
import lzma
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import filetype
import fsspec.compression

import drawbar
from drawbar_webdataset import pipe
from drawbar_webdataset.urls import is_pipe, reading_errors, redacted

T = TypeVar("T")

CHUNK_SIZE = 8 << 20

_HEADER_SIZE = 512
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd"}


class Stat(NamedTuple):
    """Changes when the file does. A command's output has neither a size nor a version."""

    size: int | None
    version: str


class ShardFile:
    """Belongs to one process, since a remote file system does not survive a fork."""

    def __init__(self, url: str, retry_in_s: float) -> None:
        self.url, self._retry_in_s = url, retry_in_s
        self.name = redacted(url)
        with reading_errors(url):
            self._location = None if is_pipe(url) else drawbar.Location(url, retry_in_s)
        self.path: str | None = self._location.path if self._location and self._location.is_local else None
        self.ignores_ranges = False
        """Some web servers answer any range request with the whole file."""

    @cached_property
    def stat(self) -> Stat:
        if self._location is None:
            return Stat(None, "")
        with reading_errors(self.url):
            if self.path:
                status = os.stat(self.path)
                return Stat(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
            info = {name.lower(): value for name, value in self._location.info().items()}
        keys = ("etag", "md5hash", "sha256", "blob_id", "mtime", "lastmodified", "last-modified", "created")
        return Stat(info.get("size"), next((str(info[key]) for key in keys if info.get(key)), ""))

    def read(self, start: int, end: int) -> bytes:
        """Only for a file whose size is known."""
        return self._read_at_least(start, end)[: end - start]

    def head(self, count: int) -> bytes:
        if self.path:
            with reading_errors(self.url), open(self.path, "rb", buffering=0) as file:
                return file.read(count)

        def take() -> bytes:
            with closing(self._chunks(count)) as chunks:
                return next(chunks, b"")[:count]

        return self.retrying(take)

    def is_compressed(self) -> bool:
        return _compression_of(self.head(_HEADER_SIZE)) is not None

    def unpack(self, write: Callable[[bytes], None]) -> None:
        """Pass the tar to `write`, decompressed. Call this through `retrying`."""
        with closing(self._chunks(CHUNK_SIZE)) as chunks:
            stream: Any = io.BufferedReader(_ChunkReader(chunks))
            if kind := _compression_of(stream.peek(_HEADER_SIZE)[:_HEADER_SIZE]):
                if kind not in fsspec.compression.compr:
                    raise drawbar.DataError(f"{self.name} is compressed with {kind}. Run: pip install backports.zstd")
                stream = fsspec.compression.compr[kind](stream, mode="rb")
            while chunk := self._decompressed(stream):
                write(chunk)

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Retry `attempt` while a command fails. `Location` retries the requests to a store by itself."""
        return pipe.with_retries(attempt, self.url, self._retry_in_s)

    def _decompressed(self, stream: Any) -> bytes:
        try:
            return bytes(stream.read(CHUNK_SIZE))
        except drawbar.StorageError:
            raise
        except EOFError:
            raise drawbar.DataError(f"{self.name} is truncated: its compressed data ends early") from None
        except Exception as error:
            if isinstance(error, OSError | zlib.error | lzma.LZMAError) or type(error).__name__ == "ZstdError":
                raise drawbar.DataError(f"{self.name} is damaged: {error}") from None
            raise

    def _read_at_least(self, start: int, end: int) -> bytes:
        assert self._location is not None
        with reading_errors(self.url):
            content = self._location.read(start, end)
        if len(content) == self.stat.size:
            self.ignores_ranges = self.ignores_ranges or len(content) != end - start
            return content[start:]
        if len(content) != end - start:
            raise drawbar.DataError(f"{self.name} was changed while it was being read")
        return content

    def _chunks(self, chunk_size: int) -> Generator[bytes, None, None]:
        if self._location is None:
            yield from pipe.output(self.url, chunk_size, self._retry_in_s)
        elif (size := self.stat.size) is None:
            with reading_errors(self.url):
                content = self._location.read()
            yield content
        else:
            start = 0
            while start < size:
                yield (chunk := self._read_at_least(start, min(start + chunk_size, size)))
                start += len(chunk)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _compression_of(head: bytes) -> str | None:
    """By content, since the output of a command has no file name."""
    kind = filetype.archive_match(head)
    return _COMPRESSIONS.get(kind.extension) if kind else None
