"""The index of a shard: the key of each sample, and the offsets of its members."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from drawbar_webdataset import documents
from drawbar_webdataset.tar import Member, TarError, text

FORMAT_VERSION = 1

_METADATA = rb"__[^/\0]*__(?![^/\0])"  # the library keeps `__NAME__` for that
_OS_METADATA = rb"\.|(?i:thumbs\.db|desktop\.ini)(?![^\0])"  # what file managers leave behind
_FOLDERS = rb"(?>[^\0]*/|)"
_IGNORED = re.compile(rb"%b|%b(?:%b)" % (_METADATA, _FOLDERS, _OS_METADATA))
_KEY_AND_EXTENSION = re.compile(
    rb"\0(?>(?:\.?/)*)(?!%b)(%b(?!%b)[^.\0]+)\.([^\0]*)|\0" % (_METADATA, _FOLDERS, _OS_METADATA)
)
"""Splits all of a tar's names in one call, given a NUL before each. It drops a leading `./` or `/`.

A file that belongs to no sample gives `None` for both.
"""
_DOCUMENT_NAME = re.compile(rb"/(?:%b)\." % documents.NAMES.encode())
_PARSE_ERRORS = (safetensors.SafetensorError, ValueError, KeyError, TypeError)

Array = NDArray[Any]


class Summary(NamedTuple):
    samples: int
    digest: str
    """Follows the samples' keys, fields and content, and not the tar's format, times or compression."""
    fields: list[str]
    length: int
    """Of the tar, uncompressed."""
    compressed: bool


class Index(NamedTuple):
    """Sample `n` has the members from `first_member[n]` up to `first_member[n + 1]`."""

    summary: Summary
    key_bytes: Array
    key_start: Array
    first_member: Array
    field: Array
    offset: Array
    size: Array
    check: Array

    def keys(self) -> list[str]:
        joined = self.key_bytes.tobytes()
        return [text(joined[start:end]) for start, end in itertools.pairwise(self.key_start.tolist())]

    def in_order_of(self, other: Index, places: Array) -> Index:
        """This index with the keys of `other`, which are at `places` in this one."""
        counts = np.diff(self.first_member)[places]
        first = _starts(counts)
        members = np.repeat(self.first_member[places] - first[:-1], counts) + np.arange(first[-1])
        columns = (column[members] for column in (self.field, self.offset, self.size, self.check))
        return Index(self.summary, other.key_bytes, other.key_start, first, *columns)

    def to_bytes(self) -> bytes:
        arrays = dict(zip(self._fields[1:], self[1:], strict=True))
        header = json.dumps({"version": FORMAT_VERSION, "crc32": _crc(self), "facts": self.summary._asdict()})
        return safetensors.numpy.save({**arrays, "header": np.frombuffer(header.encode(), np.uint8)})


def from_bytes(content: bytes) -> Index | None:
    """`None` if it is damaged or of another version."""
    try:
        arrays = safetensors.numpy.load(content)
        header = json.loads(arrays.pop("header").tobytes())
        index = Index(Summary(**header["facts"]), **arrays)
        return index if (header["version"], header["crc32"]) == (FORMAT_VERSION, _crc(index)) else None
    except _PARSE_ERRORS:
        return None


def from_members(members: Sequence[Member], length: int, compressed: bool, keep_documents: bool = False) -> Index:
    """Group files as the webdataset library does, also where those of a sample are not adjacent."""
    names, *columns = zip(*members, strict=True) if members else [()] * 5
    parts = _KEY_AND_EXTENSION.split(b"\0".join([b"", *names]))
    keys, extensions = parts[1::3], parts[2::3]
    if not keep_documents and _DOCUMENT_NAME.search(b"/".join([b"", *names]).lower()):
        keys = _without_documents(keys, extensions)
    table = np.array([np.frombuffer(struct.pack(f"{len(names)}q", *column), np.int64) for column in columns])
    if not all(keys):
        kept = [number for number, key in enumerate(keys) if key]
        keys, extensions, table = [keys[n] for n in kept], [extensions[n] for n in kept], table[:, kept]
    if (broken := np.flatnonzero(table[0] < 0)).size:
        name = text(keys[broken[0]] + b"." + extensions[broken[0]])
        raise TarError(f"holds {name} as a link to a file outside it. Make it again with tar's --dereference")
    (keys, sample), (extensions, extension) = _numbered(keys), _numbered(extensions)
    lowered = [text(name).lower() for name in extensions]
    fields = sorted(set(lowered))
    numbers = {name: number for number, name in enumerate(fields)}
    field = np.array([numbers[name] for name in lowered], np.int64)[extension]
    order = np.argsort(sample * len(fields) + field, kind="stable")
    sample, field, (offsets, sizes, checks, contents) = sample[order], field[order], table.take(order, axis=1)
    if (duplicates := np.flatnonzero((sample[1:] == sample[:-1]) & (field[1:] == field[:-1]))).size:
        key = text(keys[sample[duplicates[0]]])
        raise TarError(f"has a duplicate member: sample {key} has two files for '{fields[field[duplicates[0]]]}'")
    key_bytes, key_start = np.frombuffer(b"".join(keys), np.uint8), _starts(np.fromiter(map(len, keys), np.int64))
    first_member = _starts(np.bincount(sample))
    digest = hashlib.sha256(json.dumps(fields).encode() + key_bytes.tobytes())
    for column in (key_start, first_member, field, sizes, contents):
        digest.update(column.astype("<i8").tobytes())
    summary = Summary(len(keys), digest.hexdigest()[:24], fields, length, compressed)
    return Index(
        summary, key_bytes, key_start, first_member, field.astype(np.uint32), offsets, sizes, checks.astype(np.uint32)
    )


def is_ignored(name: bytes) -> bool:
    return bool(_IGNORED.match(name))


def _without_documents(keys: list[bytes], extensions: list[bytes]) -> list[bytes]:
    """`keys`, with an empty one for each member that is a document."""
    fields: dict[str, set[str]] = {}
    for key, extension in zip(keys, extensions, strict=True):
        if key:
            fields.setdefault(text(key), set()).add(text(extension).lower())
    found = documents.documents(fields)
    return [b"" if key and text(key) in found else key for key in keys]


def _numbered(values: list[bytes]) -> tuple[list[bytes], Array]:
    """The distinct values in order of appearance, and the place of each value among them."""
    firsts: dict[bytes, int] = {}
    first = np.fromiter(map(firsts.setdefault, values, itertools.count()), np.int64, len(values))
    return list(firsts), np.cumsum(first == np.arange(len(values)))[first] - 1


def _starts(counts: Array) -> Array:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _crc(index: Index) -> int:
    crc = zlib.crc32(json.dumps(index.summary).encode())
    for array in index[1:]:
        crc = zlib.crc32(array.data, crc)
    return crc
