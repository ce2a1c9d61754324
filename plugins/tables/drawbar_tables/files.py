"""One data file on any fsspec URL, as bytes or as lines of text."""

from __future__ import annotations

import codecs
import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import fsspec.compression
import fsspec.utils
import webencodings

import drawbar
from drawbar_tables.options import Format

CHECKED_WHOLE = 10**9
"""Bytes. Larger data is checked by samples and by the store's checksums."""
HIDDEN = re.compile(r"(^|/)([._]|~\$)")
"""What Spark, editors and unfinished writes leave beside the data."""

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
}
_BUFFER = 2**24
_GAP_WORTH_A_REQUEST = 2**20
_NOT_TEXT = re.compile("[\udc80-\udcff]|^.?\0")


class DataFile:
    """It holds no connection, which would not survive the fork of a worker. Its `str` has no secret of the URL."""

    def __init__(self, url: str) -> None:
        self._url, self.is_http = url, bool(re.search("(^|::)https?://", url))
        location = self.location  # the `path` of `zip://a.csv::b.zip` is a.csv
        self.name, path = (each.partition("?")[0] if self.is_http else each for each in (str(location), location.path))
        self.partition: Mapping[str, Any] = {}
        """The columns that folders such as `day=3` give each row."""
        base = path.rpartition("/")[2].lower().replace(".zstd", ".zst")
        self.compression: str | None = fsspec.utils.infer_compression(base)
        self.suffix = (base.rpartition(".")[0] if self.compression else base).rpartition(".")[2]
        self.format = _FORMATS.get(self.suffix)
        self.is_spark_part = base.startswith("part-")

    def __str__(self) -> str:
        return self.name

    @property
    def location(self) -> drawbar.Location:
        return drawbar.Location(self._url)

    @cached_property
    def info(self) -> dict[str, Any]:
        """What the store said when it was first asked."""
        return self.stat()

    def stat(self) -> dict[str, Any]:
        """Empty if there is no such file or folder."""
        try:
            try:
                return self.location.info()
            except FileNotFoundError:
                if not self.is_http:
                    raise
            # Over HTTP, fsspec's `info` reports any failure as a missing file. A read tells them apart, and is retried.
            self.location.read(0, 1)
            return self.location.info()
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def lines(self, encoding: str | None) -> Iterator[str]:
        """Decompressed and decoded, with their line ends as they are."""
        fallback = webencodings.Encoding("fallback", codecs.lookup(encoding or "utf-8"))
        try:
            stream = io.BufferedReader(self._decompressed())
            # webencodings would take the byte order mark of UTF-32 for that of UTF-16.
            start = b"" if fallback.codec_info.name.startswith("utf-32") else stream.peek(3)[:3]
            codec = webencodings.decode(start, fallback)[1].codec_info.name
            for number, line in enumerate(io.TextIOWrapper(stream, codec, "surrogateescape", newline=""), 1):
                if (number == 1 or not line.isascii()) and _NOT_TEXT.search(line):
                    raise drawbar.DataError(
                        f"{self}, line {number}: this is not {codec.upper()} text. Save it as UTF-8, or set `encoding`:"
                        " Excel's plain CSV is often cp1252, and UTF-16 without a byte order mark is utf-16-le. A "
                        "compressed file needs its suffix, such as .gz, and Parquet needs `format: parquet`."
                    )
                yield line.removeprefix("\ufeff") if number == 1 else line
        except (drawbar.DrawbarError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise drawbar.DataError(f"cannot read {self}; it may be damaged or cut short: {error}") from None

    def _decompressed(self) -> Any:
        raw = io.BufferedReader(RangeReader(self), _BUFFER)
        if self.compression != "zip":
            return fsspec.compression.compr[self.compression](raw, mode="rb")
        archive = zipfile.ZipFile(raw)  # fsspec would read the first member and drop the others
        names = [name for name in archive.namelist() if not HIDDEN.search(name) and not name.endswith("/")]
        if len(names) != 1:
            raise drawbar.DataError(f"{self} holds {len(names)} files. Extract it, and name the ones to read.")
        return archive.open(names[0])


def store_checksum(info: Mapping[str, Any]) -> str | None:
    """As S3, GCS, Azure, web servers and the Hugging Face Hub report it."""
    return next((str(info[key]) for key in ("crc32c", "ETag", "etag", "blob_id") if info.get(key)), None)


class RangeReader(io.RawIOBase):
    """A seekable file whose reads are retried. From a server without ranges or lengths, it is downloaded whole."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._location, self._position = file, file.location, 0
        self._fetched: dict[int, bytes] = {}
        if not file.info:
            raise drawbar.DataError(f"cannot open {file}: not found")
        self.is_downloaded = not file.info["size"]
        self.size: int = file.info["size"] or len(self._fetched.setdefault(0, self._location.read()))

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        """Fetch neighbouring ranges in one request."""
        merged: list[list[int]] = []
        for start, end in sorted(ranges):
            if merged and start - merged[-1][1] < _GAP_WORTH_A_REQUEST:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        for start, end in merged:
            content = self.read_range(start, end)
            self._fetched.setdefault(start, content)

    def read_range(self, start: int, end: int) -> bytes:
        for first, content in self._fetched.items():
            if first <= start and end <= first + len(content):
                return content[start - first : end - first]
        try:
            content = self._location.read() if end - start == self.size else self._location.read(start, end)
        except FileNotFoundError:
            content = b""
        if len(content) == self.size > end - start:  # the server ignored the range
            self._fetched, self.is_downloaded = {0: content}, True
            return content[start:end]
        if len(content) != end - start:
            raise drawbar.DataError(f"{self._file} was changed or removed while it was being read")
        return content

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self.size)
        self._position = self.size if size < 0 else min(start + size, self.size)
        return self.read_range(start, self._position)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence])
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
