"""The files of an inference job: parts that are committed one by one, and the record of how far they reach."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, BinaryIO, NamedTuple, cast

import attrs

from drawbar.base import lock
from drawbar.base.deletion import delete_file, delete_files
from drawbar.base.errors import ConfigError, DataError, DrawbarError
from drawbar.base.storage import Location, read_record, writing
from drawbar.components.signature import Signature
from drawbar.components.spec import ComponentSpec
from drawbar.inference.rows import Row
from drawbar.inference.writers import Writer

FORMAT_VERSION = 1
RECORD = "_inference.json"

_PART = re.compile(r"part-(\d{6,})(\..+)")
_PART_BYTES, _PART_IN_S = 256 * 2**20, 300.0
_CHUNK = 8 * 2**20


class OutputSpec(NamedTuple):
    location: Location
    is_folder: bool
    """Whether the path was written as one, with a slash at its end."""
    writer: ComponentSpec
    rows_per_part: int | None


@attrs.define(kw_only=True)
class Record:
    signature: dict[str, Any]
    position: int = 0
    """The samples before this one are done."""
    rows: int = 0
    part_bytes: list[int] = attrs.Factory(list)
    next_part_bytes: int | None = None
    """The size of the part that is being written, and 0 if none is. Release 1 did not record it."""
    writer_state: Any = None
    complete: bool = False
    joined_bytes: int | None = None


class Output:
    """Only rank 0 writes. A part counts once the record names it, so a kill loses at most the part under way."""

    def __init__(self, spec: OutputSpec, writer: Writer) -> None:
        self.location, self._rows_per_part, self._writer = spec.location, spec.rows_per_part, writer
        if not isinstance(suffix := getattr(writer, "suffix", None), str) or not re.fullmatch(r"\.[^/]+", suffix):
            raise ConfigError(f'a writer needs a `suffix` such as ".jsonl", got {suffix!r}', "output")
        self._is_file = not spec.is_folder and self.location.name.lower().endswith(suffix.lower())
        if self._is_file and not hasattr(writer, "join"):
            raise ConfigError(f"this writer makes a folder of {suffix} files, not one. Name a folder.", "output")
        self._folder = self.location
        if self._is_file:
            self._folder = Location(self.location.sibling(f".{self.location.name}.parts").url, self.location.retry_in_s)
        self._lock: lock.FileLock | lock.Lease | None = None
        self.record = Record(signature={})

    def acquire(self, lease_in_s: float) -> None:
        self._refuse_foreign_files()  # before the lock, which leaves a file
        self._lock = lock.acquire(self._folder, lease_in_s, "output")

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def begin(self, signature: Signature) -> None:
        """Resume from the record, or start over if none of its rows are left."""
        record, names = self._read_record(), self._folder.names()
        joined = self._is_file and self.location.exists()
        parts = {name: int(match[1]) for name in names if (match := _PART.fullmatch(name))}  # of any writer
        if record is not None and not record.complete and self._delete_uncommitted_part(record):
            del parts[self._part(len(record.part_bytes)).name]
        if record is None or not (joined or any(number < len(record.part_bytes) for number in parts.values())):
            record = Record(signature=signature.to_json())
        if joined and self.location.size() != record.joined_bytes:
            raise _foreign(self.location)
        if changes := signature.changes_from(record.signature):
            raise ConfigError(
                f"{self.location} holds {record.rows:,} rows of a job that computes something else:"
                + "".join(f"\n  {change}" for change in changes)
                + "\nUndo the change (--checkpoint picks the step), choose another output, or start over by removing "
                + f"{self.location if joined else self._folder}.",
                "output",
            )
        self.record = record
        if not joined:
            self._check_parts(names)
        if record.writer_state is not None and hasattr(self._writer, "load_state_dict"):
            self._writer.load_state_dict(record.writer_state)
        if not record.complete:
            for name, number in parts.items():
                if number >= len(record.part_bytes) and name == self._part(number).name:
                    raise _foreign(self._folder / name)
            record.next_part_bytes = 0
            self._commit()

    def progress(self) -> tuple[int, int, bool]:
        """The samples done, their rows, and whether that is all."""
        return self.record.position, self.record.rows, self.record.complete

    def write(self, rows: Iterator[Row]) -> None:
        for first in rows:
            with self._spool() as file:
                part = _PartRows(first, rows, file, self._rows_per_part)
                self._writer.write(part, cast(BinaryIO, file))
                if not part.ended:
                    raise DrawbarError("output: the writer returned before it had read all the rows of its part")
                self._write_part(file)
            self.record.position, self.record.rows = part.last_position + 1, self.record.rows + part.count
            self.record.writer_state = self._writer.state_dict() if hasattr(self._writer, "state_dict") else None
            self._commit()

    def finish(self, samples: int) -> None:
        """Each step of this can be taken again after a kill."""
        if not self.record.rows:
            raise DataError("inference_data: every sample was dropped. Does `map` return its result?")
        if not self.record.complete:
            self.record.position, self.record.complete = samples, True
            self._commit()
        if self._is_file:
            if not self.location.exists():
                with self._spool() as file:
                    cast(Any, self._writer).join(self._opened_parts(), file)
                    self.record.joined_bytes = file.seek(0, os.SEEK_END)
                    self._commit()  # which also finds out if another job has taken over
                    self.location.write(_Chunks(file))
            elif self.location.size() != self.record.joined_bytes:  # it appeared while the job was running
                raise _foreign(self.location)
            parts, names = [self._part(n).name for n in range(len(self.record.part_bytes))], set(self._folder.names())
            delete_files(self._folder, [name for name in parts if name in names])

    def _write_part(self, file: IO[bytes]) -> None:
        """The record announces the part, so that a resume can tell it from another program's file of that name."""
        if (part := self._part(len(self.record.part_bytes))).exists():
            raise _foreign(part)
        self.record.next_part_bytes = size = file.seek(0, os.SEEK_END)
        self._commit()
        part.write(_Chunks(file))
        self.record.part_bytes.append(size)
        self.record.next_part_bytes = 0

    def _delete_uncommitted_part(self, record: Record) -> bool:
        """Returns whether there was one. Not every store writes atomically, so it may be shorter than announced."""
        if not (part := self._part(len(record.part_bytes))).exists():
            return False
        size, announced = part.size(), record.next_part_bytes
        if announced is not None and (size > announced or (part.is_local and size < announced)):
            return False
        delete_file(part)
        return True

    def _part(self, number: int) -> Location:
        return self._folder / f"part-{number:06d}{self._writer.suffix}"

    def _commit(self) -> None:
        (self._folder / RECORD).write(json.dumps({"format": FORMAT_VERSION} | attrs.asdict(self.record)).encode())

    def _read_record(self) -> Record | None:
        if (content := read_record(file := self._folder / RECORD)) is None:
            return None
        try:
            fields = json.loads(content)
            if (version := fields.pop("format")) > FORMAT_VERSION:
                raise DataError(f"{file} has format {version}, which needs a newer Drawbar. Upgrade it.")
            return Record(**fields)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DataError(f"{file} cannot be read. Remove {self._folder} to start over.") from None

    def _refuse_foreign_files(self) -> None:
        names = self._folder.names()
        if RECORD not in names and (self.location.exists() if self._is_file else any(map(_PART.fullmatch, names))):
            raise _foreign(self.location)

    def _check_parts(self, names: list[str]) -> None:
        for number, size in enumerate(self.record.part_bytes):
            if (part := self._part(number)).name not in names or part.size() != size:
                problem = "is not as it was written" if part.name in names else "is missing"
                raise DataError(f"{part} {problem}. Put it back, or remove {self._folder} to start over.")

    def _opened_parts(self) -> Iterator[IO[bytes]]:
        for number, size in enumerate(self.record.part_bytes):
            with self._spool() as file:
                for start in range(0, size, _CHUNK):
                    file.write(self._part(number).read(start, min(start + _CHUNK, size)))
                file.seek(0)
                yield file

    @contextmanager
    def _spool(self) -> Iterator[IO[bytes]]:
        """A file without a name, which a kill cannot leave behind. /tmp may be memory, so prefer the output's disk."""
        folder = self._folder.path if self._folder.is_local else tempfile.gettempdir()
        try:
            with writing(f"a temporary file in {folder}"), tempfile.TemporaryFile(dir=folder) as file:
                yield file
        except _RowsFailed as wrapper:
            raise wrapper.error from wrapper.error.__cause__


class _RowsFailed(BaseException):
    """Carries an error of the source or of `predict` past the writer, so that it is not taken for a failed write."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _PartRows(Iterator[Mapping[str, Any]]):
    """The rows of one part: `most` of them, or by default as many as come within a size and a time."""

    def __init__(self, first: Row, rest: Iterator[Row], file: IO[bytes], most: int | None) -> None:
        self._first, self._rest, self._file, self._most = first, rest, file, most
        self._deadline = time.monotonic() + _PART_IN_S
        self.count, self.last_position, self.ended = 0, first.position, False

    def __next__(self) -> Mapping[str, Any]:
        if (row := self._next_row()) is None:
            self.ended = True
            raise StopIteration
        self.count, self.last_position = self.count + 1, row.position
        return row.fields

    def _next_row(self) -> Row | None:
        if not self.count:
            return self._first
        if self.ended or self._is_full():
            return None
        try:
            return next(self._rest, None)
        except Exception as error:
            raise _RowsFailed(error) from None

    def _is_full(self) -> bool:
        if self._most is not None:
            return self.count >= self._most
        return self._file.tell() >= _PART_BYTES or time.monotonic() >= self._deadline


class _Chunks:
    """A file's content from its start, each time that an upload is tried."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_CHUNK), b"")


def _foreign(location: Location) -> ConfigError:
    return ConfigError(
        f"{location} already holds something that this job did not write. Remove it, or choose another.", "output"
    )
