"""Tokenized documents and the samples that they form: written once to a cache, then mapped into memory."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import transformers
from numpy.typing import NDArray

import drawbar
from drawbar_hf.packing import pack
from drawbar_hf.rows import Row, Rows
from drawbar_hf.tokenizer import digest_of

_VERSION = 4  # of the files, and of what the encoders make of a row
_ARRAYS = {
    "tokens": np.int32,
    "mask": np.uint8,
    "ends": np.int64,  # of each document among the tokens, after a first 0
    "rows": np.int64,
    "labels": np.int64,
    "members": np.int64,  # the documents, sample by sample
    "sample_ends": np.int64,  # of each sample among the members, after a first 0
}
_PROGRESS_EVERY_IN_S = 10
_log = logging.getLogger("drawbar")  # every rank would log the same


class Document(NamedTuple):
    row: int
    tokens: Sequence[int] | NDArray[Any]
    mask: NDArray[Any]
    """One small number for each token."""
    label: int = -1


class RowWarnings:
    """Counts the rows that were truncated or dropped."""

    def __init__(self) -> None:
        self.counts: dict[str, tuple[int, str]] = {}

    def add(self, what: str, row: Row) -> None:
        count, first = self.counts.get(what, (0, row.place.rpartition("/")[2]))  # the files may be moved
        self.counts[what] = count + 1, first


Encoder = Callable[[Iterable[Row], Any, RowWarnings], Iterator[Document]]
"""Its repr must name all that it depends on."""


class Corpus:
    """With `pack_to`, documents share samples of up to that many tokens."""

    def __init__(
        self, rows: Rows, tokenizer: Any, encoder: Encoder, cache_dir: str | Path | None, pack_to: int | None = None
    ) -> None:
        self.tokenizer_digest = digest_of(tokenizer)
        content = rows.cache_key()
        inputs = [content, self.tokenizer_digest, tokenizer.truncation_side, repr(encoder), pack_to]
        key = hashlib.sha256(json.dumps([_VERSION, transformers.__version__, *inputs]).encode()).hexdigest()[:32]
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drawbar" / "hf"
        cache = Path(cache_dir).expanduser() if cache_dir else default
        self._folder = (cache / key).absolute()
        try:
            if not _is_complete(self._folder):
                cache.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(cache / f"{key}.lock"):  # one rank works, and the others wait for it
                    if not _is_complete(self._folder):
                        _write(self._folder, rows, content, tokenizer, encoder, pack_to)
        except OSError as error:
            if isinstance(error, drawbar.DrawbarError):
                raise
            raise drawbar.StorageError(f"cannot keep tokens in {cache}: {error}. Set another cache_dir.") from None
        self._open()
        for what, (count, first) in self._warnings.items():
            _log.warning("%s: %s of %s rows %s. The first is %s.", rows.name, f"{count:,}", self._rows, what, first)

    def __len__(self) -> int:
        return len(self._arrays["sample_ends"]) - 1

    def __getitem__(self, index: int) -> list[Document]:
        arrays, index = self._arrays, range(len(self))[index]
        documents = []
        for member in arrays["members"][slice(*arrays["sample_ends"][index : index + 2])]:
            part = slice(*arrays["ends"][member : member + 2])
            row, label = int(arrays["rows"][member]), int(arrays["labels"][member])
            documents.append(Document(row, arrays["tokens"][part], arrays["mask"][part], label))
        return documents

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned maps the files too, rather than get a copy of them."""
        return {"_folder": self._folder, "tokenizer_digest": self.tokenizer_digest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        metadata = json.loads((self._folder / "metadata.json").read_bytes())
        self.fingerprint: str = metadata["fingerprint"]
        self.longest: int = metadata["longest"]
        self.highest_token: int = metadata["highest_token"]
        self._warnings, self._rows = metadata["warnings"], f"{metadata['rows']:,}"
        self._arrays = _mapped(self._folder, _ARRAYS)


def _mapped(folder: Path, names: Iterable[str]) -> dict[str, NDArray[Any]]:
    return {name: np.asarray(np.memmap(folder / name, _ARRAYS[name], "r")) for name in names}


def _is_complete(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "metadata.json").read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _write(folder: Path, rows: Rows, content: Any, tokenizer: Any, encoder: Encoder, pack_to: int | None) -> None:
    """metadata.json comes last, so a folder that a kill left half written is not taken for a complete one."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    warnings, progress = RowWarnings(), _Progress(rows)
    try:
        if not _write_documents(folder, encoder(progress, tokenizer, warnings)):
            causes = "".join(f" {count:,} {what}." for what, (count, _) in warnings.counts.items())
            raise drawbar.DataError(f"{rows.name} gives no sample from its {progress.count:,} rows.{causes}")
        if rows.cache_key() != content:  # or these tokens would later be served for the former content
            raise drawbar.DataError(
                f"{rows.name} changed while it was being tokenized. Start again once it is complete."
            )
        lengths: NDArray[Any] = np.diff(np.fromfile(folder / "ends", np.int64))
        samples = pack(lengths, pack_to) if pack_to else np.arange(len(lengths))
        (folder / "members").write_bytes(np.argsort(samples, kind="stable").astype(np.int64).data)
        (folder / "sample_ends").write_bytes(np.append(0, np.bincount(samples).cumsum()).astype(np.int64).data)
        digest = hashlib.sha256()
        for name in _ARRAYS:
            with open(folder / name, "rb") as file:
                os.fsync(file.fileno())
                digest.update(b"" if name == "rows" else hashlib.file_digest(file, "sha256").digest())
        metadata = {
            "fingerprint": digest.hexdigest()[:16],
            "longest": int(lengths.max()),
            "highest_token": int(_mapped(folder, ["tokens"])["tokens"].max()),
            "rows": progress.count,
            "warnings": warnings.counts,
            "sizes": {name: (folder / name).stat().st_size for name in _ARRAYS},
        }
        (folder / "metadata.json").write_text(json.dumps(metadata))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_documents(folder: Path, documents: Iterable[Document]) -> int:
    with ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / name, "wb")) for name in _ARRAYS}
        files["ends"].write(np.int64(end := 0).tobytes())
        for row, tokens, mask, label in documents:
            end += len(tokens)
            for name, values in {"tokens": tokens, "mask": mask, "ends": end, "rows": row, "labels": label}.items():
                files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())
    return end


class _Progress:
    def __init__(self, rows: Rows) -> None:
        self._rows, self.count = rows, 0

    def __iter__(self) -> Iterator[Row]:
        logged_at = time.monotonic()
        for row in self._rows:
            self.count += 1
            if time.monotonic() > logged_at + _PROGRESS_EVERY_IN_S:
                _log.info("Tokenizing, once for all later runs: %s", row.place)
                logged_at = time.monotonic()
            yield row
