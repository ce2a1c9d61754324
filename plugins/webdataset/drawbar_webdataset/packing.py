"""Packs a folder of files, or of class folders, into shards."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

import drawbar
from drawbar_webdataset import index, tar
from drawbar_webdataset.documents import documents
from drawbar_webdataset.manifest import Manifest
from drawbar_webdataset.progress import Progress
from drawbar_webdataset.shard_file import CHUNK_SIZE
from drawbar_webdataset.urls import printable, reading_errors

_MAX_QUALIFIERS = 16
_HEADER_BYTES = 768  # with the mean padding


class Sample(NamedTuple):
    key: str
    files: dict[str, Path]
    label: int | None = None


class Contents(NamedTuple):
    samples: list[Sample]
    left_out: list[str]
    """Files without an extension, which no field could be named after."""
    documents: list[str]


def gather(folder: Path) -> Contents:
    names = sorted(_walk(folder, "", {os.path.realpath(folder)}))
    parts = [(name, *name.rpartition("/")[::2]) for name in names]
    usable = [part for part in parts if "." in part[2].rstrip(".")]
    # In `7.depth.png` the first dot ends the key, as is the convention. In `cat.7.jpg` only the last one can.
    qualifiers = {base.partition(".")[2].rpartition(".")[0].lower() for _, _, base in usable} - {""}
    at_first_dot = len(qualifiers) <= _MAX_QUALIFIERS and all(qualifier[0].isalpha() for qualifier in qualifiers)
    samples: dict[str, Sample] = {}
    stems: dict[str, str] = {}
    for name, parent, base in usable:
        stem, _, field = base.partition(".") if at_first_dot else base.rpartition(".")
        key = f"{parent}/{stem.replace('.', '_')}".lstrip("/")
        files = samples.setdefault(key, Sample(key, {})).files
        if field.lower() in files or stems.setdefault(key, stem) != stem:
            other = files.get(field.lower()) or next(iter(files.values()))
            raise drawbar.DataError(printable(f"{other} and {folder / name} would both be sample {key}. Rename one."))
        files[field.lower()] = folder / name
    if not samples:
        raise drawbar.DataError(f"there is no file with an extension in {folder}")
    found = documents({key: sample.files for key, sample in samples.items()})
    return Contents(
        samples=[sample for key, sample in samples.items() if key not in found],
        left_out=[name for name, _, base in parts if "." not in base.rstrip(".")],
        documents=[f"{key}.{field}" for key in sorted(found) for field in samples[key].files],
    )


def class_folders(samples: Sequence[Sample]) -> list[str]:
    return sorted({sample.key.partition("/")[0] for sample in samples if "/" in sample.key})


def labelled(samples: Sequence[Sample], classes: list[str]) -> list[Sample]:
    labels = {name: label for label, name in enumerate(classes)}
    result = []
    for sample in samples:
        name, file = sample.key.rpartition("/")[0].partition("/")[0], next(iter(sample.files.values()))
        if "cls" in sample.files:
            raise drawbar.DataError(printable(f"{sample.files['cls']} is a label already. Pack with --no-classes."))
        if name not in labels:
            advice = drawbar.suggest(name, classes) if name else "Move it, or pack with --no-classes."
            raise drawbar.DataError(printable(f"{file} is not in the folder of a known class. {advice}"))
        result.append(sample._replace(label=labels[name]))
    return result


def shuffled(samples: Sequence[Sample]) -> list[Sample]:
    return [samples[place] for place in drawbar.permute(np.arange(len(samples)), len(samples), seed=0)]


def pack(samples: Sequence[Sample], manifest: Manifest, max_samples: int, max_bytes: int) -> list[dict[str, Any]]:
    """Write the shards and their indexes beside `manifest`, and return its rows."""
    import webdataset

    rows: list[dict[str, Any]] = []
    with Progress("Packing samples", len(samples)) as progress:
        for group in _groups(samples, max_samples, max_bytes):
            url = f"{manifest.url.rpartition('/')[0]}/shard-{len(rows):06d}.tar"
            with _temporary_file() as file:
                with webdataset.TarWriter(file, encoder=False, keep_meta=True, mtime=0, compress=False) as writer:
                    for sample in group:
                        writer.write(_members(sample))
                        progress.advance()
                file.flush()
                size = file.tell()
                members = tar.scan(functools.partial(os.pread, file.fileno()), size)
                with reading_errors(url):
                    drawbar.Location(url).write(_Chunks(file))
            rows.append(manifest.add(url, size, index.from_members(members, size, False)))
    return rows


@contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except drawbar.StorageError:
        raise
    except OSError as error:
        raise drawbar.StorageError(f"cannot write a shard in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from None


class _Chunks:
    """Can be iterated again, for an upload that is retried."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(CHUNK_SIZE), b"")


def _walk(folder: Path, prefix: str, above: set[str]) -> Iterator[str]:
    with reading_errors(str(folder)):
        entries = list(os.scandir(folder))
    for entry in entries:
        if index.is_ignored(os.fsencode(prefix + entry.name)):
            continue
        if not entry.is_dir():
            yield prefix + entry.name
        elif (real := os.path.realpath(entry.path)) not in above:  # a link may lead back up
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})


def _groups(samples: Sequence[Sample], max_samples: int, max_bytes: int) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    used = 0
    for sample in samples:
        size = 0 if sample.label is None else _HEADER_BYTES
        for path in sample.files.values():
            with reading_errors(str(path)):
                size += path.stat().st_size + _HEADER_BYTES
        if group and (len(group) == max_samples or used + size > max_bytes):
            yield group
            group, used = [], 0
        group.append(sample)
        used += size
    yield group


def _members(sample: Sample) -> dict[str, str | bytes]:
    members: dict[str, str | bytes] = {"__key__": sample.key}
    for field, path in sample.files.items():
        with reading_errors(str(path)):
            members[field] = path.read_bytes()
    return members if sample.label is None else members | {"cls": b"%d" % sample.label}
