"""A folder of event files that can be appended to and truncated, on any store."""

from __future__ import annotations

import io
import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

import drawbar

_MAX_BYTES = {"local": 8_000_000, "remote": 256_000}  # bounds what a resume reads
_MAX_UPLOADS = 32  # a store cannot append, so a file is uploaded again for each event
_LENGTH = struct.Struct("<Q")
_HEAD, _TAIL = _LENGTH.size + 4, 4  # a checksum follows the length, and another the event


class EventFiles:
    """The files of one run. Their names end in `suffix`, and no other file in the folder is touched."""

    def __init__(self, folder: drawbar.Location, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._own_name = re.compile(rf"events\.out\.tfevents\.\d+\.drawbar\.\d+{re.escape(suffix)}")
        self._file: drawbar.Location | None = None
        self._content = bytearray()
        self._present: set[tuple[int, str]] = set()

    def truncate_after(self, step: int) -> None:
        """Remove all events after `step`, and start a new file."""
        self._present.clear()
        for name in reversed(self._names()):
            content = (file := self._folder / name).read()
            events = list(_events(content))
            kept = [(record, event) for record, event in events if event.step <= step]
            steps = [event.step for _, event in kept if event.summary.value]
            self._present |= {(step, v.tag) for _, event in kept if event.step == step for v in event.summary.value}
            if not steps:
                file.remove()
            elif sum(len(record) for record, _ in kept) != len(content):
                file.write([record for record, _ in kept])
            if steps and min(steps) < step:
                break
        self._file = None
        # For a TensorBoard that has already read what was just removed.
        self._write(Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: Sequence[Any]) -> None:
        if new := [value for value in values if (step, value.tag) not in self._present]:
            self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=new)))

    def _write(self, event: Any) -> None:
        writer = RecordWriter(records := io.BytesIO())
        if self._file is None or self._is_full():
            self._file, self._content = self._folder / self._next_name(), bytearray()
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        writer.write(event.SerializeToString())
        appends = self._folder.is_local and bool(self._content)
        self._content += records.getvalue()
        if appends:
            self._file.append(records.getvalue())
        else:
            self._file.write(bytes(self._content))

    def _is_full(self) -> bool:
        if self._folder.is_local:
            return len(self._content) > _MAX_BYTES["local"]
        return len(self._content) > _MAX_BYTES["remote"] or len(list(_events(bytes(self._content)))) > _MAX_UPLOADS

    def _names(self) -> list[str]:
        return [name for name in self._folder.names() if self._own_name.fullmatch(name)]

    def _next_name(self) -> str:
        """TensorBoard reads files in the order of their names, whatever this machine's clock says."""
        names = [self._file.name] if self._file else self._names()
        newest = max((int(name.split(".")[3]) for name in names), default=0)
        return f"events.out.tfevents.{max(int(time.time()), newest + 1)}.drawbar.{os.getpid()}{self._suffix}"


def _events(content: bytes) -> Iterator[tuple[bytes, Any]]:
    """Each record with its event, up to one that a kill left incomplete."""
    start = 0
    while start + _HEAD <= len(content):
        end = start + _HEAD + _LENGTH.unpack_from(content, start)[0] + _TAIL
        if end > len(content):
            return
        try:
            yield content[start:end], Event.FromString(content[start + _HEAD : end - _TAIL])
        except DecodeError:
            return
        start = end
