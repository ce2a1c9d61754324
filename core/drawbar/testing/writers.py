"""The check of a writer."""

from __future__ import annotations

import copy
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from drawbar.assembly.specs import output_spec
from drawbar.inference.writers import Writer
from drawbar.jobs.trainer import Trainer
from drawbar.testing.defaults import network, tiny
from drawbar.testing.rules import ContractViolation, checking, reporting, require_same
from drawbar.testing.snapshots import flat

Row = Mapping[str, Any]

_READING = "If the same rows may rightly give other bytes, give the check a function read(path) that returns the rows."


@reporting
def check_writer(
    writer: Any, *, rows: Sequence[Row] | None = None, read: Callable[[Path], Iterable[Any]] | None = None
) -> None:
    """A writer writes every row, and gives the same for any size of part and after a restart.

    `rows` are three or more, as `drawbar.Writer.write` describes them. `read` gives the rows of a file; without it,
    bytes are compared.
    """
    rows = _some_rows() if rows is None else rows
    if len(rows) < 3:
        raise ValueError(f"rows must be three or more, got {len(rows)}")
    advice = "If its format cannot hold the default rows, give the check rows= of your own."
    with tempfile.TemporaryDirectory() as folder, checking("writer", advice):
        files, first = _Files(Path(folder), read), _built(writer)
        if not isinstance(suffix := getattr(first, "suffix", None), str) or not suffix.startswith("."):
            raise ContractViolation("A writer has a suffix", f"It is {suffix!r}.", 'Set it as in suffix = ".jsonl".')
        whole = files.content(files.write(_built(writer), rows))
        _check_every_row(writer, files, rows, whole)
        parts = [files.write(first, rows[:1])]
        restarted = _built(writer)
        if hasattr(first, "state_dict") and hasattr(restarted, "load_state_dict"):
            restarted.load_state_dict(json.loads(json.dumps(first.state_dict())))
        parts += [files.write(first, rows[1:-1]), files.write(first, rows[-1:])]
        require_same(
            "A part is the same after a restart",
            f"Write each part as a whole file. Put what later parts must agree with in state_dict(). {_READING}",
            {
                "in an uninterrupted job": flat(files.content(parts[1]), "the second part"),
                "after a restart": flat(files.content(files.write(restarted, rows[1:-1])), "the second part"),
            },
        )
        cut = {"in three parts": [row for part in parts for row in files.content(part)]} if read else {}
        if hasattr(first, "join"):
            cut["in three parts that are joined"] = files.content(files.join(first, parts))
        for side, content in cut.items():
            require_same(
                "The output does not depend on the size of the parts",
                f"Number no rows within a part, and let join() keep one header. {_READING}",
                {"in one part": flat(whole, "row"), side: flat(content, "row")},
            )


class _Files:
    def __init__(self, folder: Path, read: Callable[[Path], Iterable[Any]] | None) -> None:
        self._stems, self.read = (folder / f"part-{number:06d}" for number in itertools.count()), read

    def content(self, path: Path) -> list[Any]:
        return list(self.read(path)) if self.read else path.read_bytes().splitlines(keepends=True)

    def write(self, writer: Writer, rows: Sequence[Row]) -> Path:
        stream = iter(copy.deepcopy(list(rows)))
        path = self._filled(writer, lambda file: writer.write(stream, file))
        if left := len(list(stream)):
            raise ContractViolation(
                "A writer writes every row", f"It left {left} of {len(rows)} unread.", "Read them to the end."
            )
        return path

    def join(self, writer: Any, parts: list[Path]) -> Path:
        def opened() -> Iterator[BinaryIO]:
            for part in parts:
                with part.open("rb") as file:
                    yield file

        return self._filled(writer, lambda file: writer.join(opened(), file))

    def _filled(self, writer: Writer, fill: Callable[[BinaryIO], None]) -> Path:
        with (path := Path(f"{next(self._stems)}{writer.suffix}")).open("w+b") as file:
            fill(file)
            if file.closed:
                advice = "Do not close it, and detach() an io.TextIOWrapper around it."
                raise ContractViolation("A writer leaves its file open", "The file is closed.", advice)
        return path


def _check_every_row(writer: Any, files: _Files, rows: Sequence[Row], whole: list[Any]) -> None:
    rule, advice = "A writer writes every row", "Write the row that you looked at first, and flush the last ones."
    if files.read and len(whole) != len(rows):
        raise ContractViolation(rule, f"Of {len(rows)} rows, {len(whole)} were read back.", advice)
    for slot in (0, len(rows) - 1):
        changed = [*rows[:slot], {**rows[1], "__key__": rows[1]["__key__"] * 2}, *rows[slot + 1 :]]
        if not files.read and files.content(files.write(_built(writer), changed)) == whole:
            raise ContractViolation(rule, f"The file is the same with another row {slot} of {len(rows)}.", advice)


def _built(writer: Any) -> Any:
    entry = copy.deepcopy(writer if isinstance(writer, dict) else {"use": writer})
    assembly = Trainer(model=tiny(network), output={"path": "unused/"} | entry)._assembly
    return assembly.build(output_spec(assembly.spec).writer, Writer)


def _some_rows() -> list[Row]:
    texts = ["plain", 'a "quote", and\na line', "naïve ☃", "", "007"]
    return [
        {
            "__key__": f"sample-{number}",
            "score": np.float32(number / 3),
            "label": np.int64(number % 2),
            "text": text,
            "vector": np.arange(3, dtype=np.float32) + number,
        }
        for number, text in enumerate(texts)
    ]
