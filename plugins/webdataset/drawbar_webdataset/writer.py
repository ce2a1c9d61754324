"""The `tar` writer: the rows of inference as WebDataset shards."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

import drawbar
from drawbar_webdataset.urls import printable

_IMAGES = ("jpg", "jpeg", "png")
_KEPT_EXTENSIONS = (*_IMAGES, "bin", "flac", "gif", "json", "mp3", "mp4", "npy", "txt", "wav", "webm", "webp")
_log = logging.getLogger("drawbar.webdataset")


class TarWriter:
    """One sample a row, with a member for each field: FIELD.npy, FIELD.txt, FIELD.bin or FIELD.json by its type."""

    suffix = ".tar"

    def __init__(self) -> None:
        self._has_warned = False

    def write(self, rows: Iterator[Mapping[str, Any]], file: BinaryIO) -> None:
        import webdataset

        keys: dict[str, int] = {}
        with webdataset.TarWriter(file, encoder=False, keep_meta=True, mtime=0, compress=False) as tar:
            for row in rows:
                members = [_member(field, value) for field, value in row.items() if field != "__key__"]
                if not members or len(dict(members)) < len(members):
                    raise drawbar.ConfigError("a row needs fields whose names differ in more than case", "output")
                tar.write({"__key__": self._unused(_file_name(str(row["__key__"])), keys), **dict(members)})

    def _unused(self, key: str, uses: dict[str, int]) -> str:
        """Members with one key would be read back as one sample."""
        name = key
        while name in uses:
            uses[key] += 1
            name = f"{key}~{uses[key]}"
        uses[name] = 1
        if name != key and not self._has_warned:
            self._has_warned = True
            _log.warning("%s", printable(f"Duplicate key {key} in a shard. It is written as {name}, and so on."))
        return name


def _file_name(key: str) -> str:
    """A dot would end the key, and no member may unpack to a place outside its folder."""
    *folders, name = key.split("/")
    if not name or any(part in ("", ".", "..") for part in folders) or re.match(r"__[^/]*__/", key):
        folders, name = [], key
    return "/".join([*folders, re.sub(r"[./]", _escaped, name) or "%"]).replace("\0", "%00")


def _escaped(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def _member(field: str, value: Any) -> tuple[str, bytes]:
    from webdataset import writer

    name = str(field).lower()
    if not name or re.search(r"[/\0]", name):
        raise drawbar.ConfigError(f"the field {field!r} cannot be part of a file's name", "output")
    named = name.rpartition(".")[2]
    try:
        if isinstance(value, bytes):
            extension, content = named if named in _KEPT_EXTENSIONS else "bin", value
        elif isinstance(value, np.ndarray) and named in _IMAGES:
            extension, content = named, writer.imageencoder(_channels_last(value), "png" if named == "png" else "jpg")
        elif isinstance(value, int | np.integer) and named == "cls":
            extension, content = named, b"%d" % int(value)
        elif isinstance(value, np.ndarray | np.generic | float) and not np.asarray(value).dtype.hasobject:
            extension, content = "npy", writer.numpy_dumps(np.asarray(value))  # JSON has no NaN
        elif isinstance(value, str):
            extension, content = "txt", value.encode("utf-8", "backslashreplace")
        else:
            extension, content = "json", json.dumps(value, default=_listed).encode()
    except (AssertionError, TypeError, ValueError) as error:
        raise drawbar.ConfigError(f"the field '{field}' cannot be written: {error}", "output") from None
    return name if named == extension else f"{name}.{extension}", content


def _channels_last(image: Any) -> Any:
    if image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[2] not in (1, 3):
        image = image.transpose(1, 2, 0)
    if image.ndim != 2 and (image.ndim != 3 or image.shape[2] not in (1, 3)):
        raise ValueError(f"an image has 1 or 3 channels, and this has the shape {list(image.shape)}")
    image = image.astype(np.float32) if image.dtype.kind in "fb" else image
    return image[:, :, 0] if image.ndim == 3 and image.shape[2] == 1 else image


def _listed(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON has no form for the {type(value).__name__} inside it")
    return value.tolist()
