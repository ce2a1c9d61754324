"""What a writer must offer, and the built-in one."""

from __future__ import annotations

import base64
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Protocol

import numpy as np

from drawbar.base.errors import ConfigError


class Writer(Protocol):
    """A file format for the rows of inference. It only encodes.

    Drawbar cuts the rows into parts, `part-000000` onwards in source order, and commits each as a whole. So a writer
    never appends, and needs to know nothing of ranks, stores or restarts. It runs on rank 0.

    Optional members:

    - `join(parts, file)`: make one file of all parts, each a seekable binary file that is open until the next is
      taken. With it, `output` may name a single file. There is at least one part.
    - `state_dict()` and `load_state_dict(state)`: JSON values that later parts must agree with, such as a schema.
      They are saved with each part, and come back when a job goes on.
    """

    suffix: str
    """How the names of its files end, as in ".jsonl"."""

    def write(self, rows: Iterator[Mapping[str, Any]], file: BinaryIO) -> None:
        """Encode one part into `file`, a local temporary file, and leave that open.

        `rows` has at least one row, and is computed as it is read: read it to its end, and hold few rows at a time.
        A row has `__key__`, a string or an integer, and then the fields that `predict` gave. Tensors arrive as NumPy
        arrays, or as NumPy scalars if a sample has one number, with bfloat16 widened to float32. Other values are
        `None`, numbers, strings, bytes, and lists and dicts of all these. Raise `ConfigError` for a field that the
        format cannot hold.
        """


class JsonLines:
    """One JSON object a line, in UTF-8. NaN and infinity become null, and bytes become Base64 text."""

    suffix = ".jsonl"

    def write(self, rows: Iterator[Mapping[str, Any]], file: BinaryIO) -> None:
        encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_from_numpy).encode
        for row in rows:
            try:
                line = encode(row)
            except (ValueError, TypeError):  # most rows need no closer look
                line = encode({field: _plain(value, field) for field, value in row.items()})
            # Some readers also end a line at these three. A lone surrogate becomes its JSON escape.
            line = line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
            file.write(line.encode("utf-8", "backslashreplace") + b"\n")

    def join(self, parts: Iterable[BinaryIO], file: BinaryIO) -> None:
        for part in parts:
            shutil.copyfileobj(part, file)


def _from_numpy(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError
    return value.tolist()


def _plain(value: Any, field: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), field)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {key: _plain(item, field) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, field) for item in value]
    raise ConfigError(f"the field '{field}' holds a {type(value).__name__}, which JSON has no form for", "output")
