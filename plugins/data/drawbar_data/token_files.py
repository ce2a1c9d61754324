"""Finds token files, and reads from their headers where the tokens are and which type they have."""

from __future__ import annotations

import glob
import math
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

import drawbar
from drawbar_data.class_folders import is_hidden

_SUFFIXES = (".bin", ".npy")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_HEAD_BYTES = 128 << 10

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, dtype code, and the numbers of sequences and of documents."""
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"PK\3\4": "a zip archive, as torch.save and np.savez write. Save the tokens with np.save",
    b"\x1f\x8b\x08": "compressed with gzip, and cannot be memory-mapped. Decompress it",
}


class TokenFile(NamedTuple):
    path: str
    dtype: np.dtype[Any]
    offset: int
    rows: int
    """1, except in a two-dimensional .npy."""
    row_length: int

    @property
    def size(self) -> int:
        """Of the tokens, in bytes."""
        return self.rows * self.row_length * self.dtype.itemsize

    def memory_map(self) -> NDArray[Any]:
        try:
            # A plain array is quicker to index than a memmap.
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.rows, self.row_length)))
        except (OSError, ValueError) as error:
            raise drawbar.DataError(f"cannot map {self.path}, which may have changed meanwhile: {error}") from None


def find(patterns: str | Path | Sequence[str | Path]) -> list[str]:
    """Absolute paths. A Megatron pair is found by either file, or by their common prefix."""
    paths = []
    for pattern in [patterns] if isinstance(patterns, str | Path) else patterns:
        if not (location := drawbar.Location(pattern)).is_local:
            raise drawbar.ConfigError("must be local, to be memory-mapped. Copy the files, or mount the store.", "path")
        if not (matches := _matches(location.path)):
            raise drawbar.DataError(f"there is no token file at {location}")
        if len(splits := _splits_among(matches)) > 1:
            problem = f"{location} holds the splits {' and '.join(sorted(splits))}, which would be mixed."
            raise drawbar.ConfigError(f"{problem} Name the files of one, or give a list of files.", "path")
        paths += matches
    return paths


def describe(path: str, dtype: np.dtype[Any] | None) -> TokenFile:
    """`dtype` is for a file that does not state its own."""
    try:
        with open(path, "rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD_BYTES)
            if head.startswith(np.lib.format.MAGIC_PREFIX):
                found = _npy(path, file)
            elif path.endswith(".bin") and os.path.exists(index := path.removesuffix(".bin") + ".idx"):
                found = _megatron(path, index)
            elif head[:8] in _LLM_C_DTYPES:
                count = int.from_bytes(head[8:12], "little")
                found = TokenFile(path, np.dtype(_LLM_C_DTYPES[head[:8]]), _LLM_C_HEADER_BYTES, 1, count)
            else:
                found = _headerless(path, head, size, dtype)
    except OSError as error:
        raise drawbar.DataError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if dtype is not None and dtype.name != found.dtype.name:
        raise drawbar.ConfigError(f"is {dtype.name}, but {path} states that it holds {found.dtype.name}", "dtype")
    if (expected := found.offset + found.size) != size:
        raise drawbar.DataError(f"{path} is truncated or damaged: it has {size:,} bytes, expected {expected:,}")
    return found


def _matches(path: str) -> list[str]:
    if os.path.isdir(path):
        candidates = _glob(path, ("**", "*"))
    elif os.path.exists(path):
        return [path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else path]
    elif os.path.exists(f"{path}.bin"):
        return [f"{path}.bin"]
    else:
        folder = next(parent for parent in Path(path).parents if parent.is_dir())  # never read as a pattern
        candidates = _glob(str(folder), Path(path).relative_to(folder).parts)
        candidates = [name.removesuffix(".idx") + ".bin" if name.endswith(".idx") else name for name in candidates]
    return sorted({name for name in candidates if name.endswith(_SUFFIXES) and not os.path.isdir(name)})


def _glob(root: str, parts: Sequence[str]) -> list[str]:
    """`glob` omits the folders that it cannot read, so each that it needs is opened first."""
    for depth, part in enumerate(parts):
        above = parts[: depth + 1] if part == "**" else parts[:depth]
        for folder in glob.glob(os.path.join(glob.escape(root), *above, ""), recursive=True):
            try:
                os.stat(f"{folder}.")
                if glob.escape(part) != part:  # a plain name needs no listing
                    os.scandir(folder).close()
            except OSError as error:
                if not any(map(is_hidden, Path(folder).relative_to(root).parts)):
                    raise drawbar.DataError(f"cannot list {Path(folder)}: {error.strerror}") from None
    return glob.glob(os.path.join(glob.escape(root), *parts), recursive=True)


def _splits_among(paths: list[str]) -> set[str]:
    """The last split that each path names. nanoGPT, for one, writes train.bin and val.bin into one folder."""
    shared = os.path.commonpath(paths)
    return {split for path in paths for split in _SPLIT.findall(path.removeprefix(shared).lower())[-1:]}


def _npy(path: str, file: BinaryIO) -> TokenFile:
    file.seek(0)
    try:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except ValueError as error:
        raise drawbar.DataError(f"{path} has a damaged NumPy header: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran:
        found = f"{dtype.name} of shape {list(shape)}{' in Fortran order' if is_fortran else ''}"
        raise drawbar.DataError(f"{path} holds {found}. Expected integers in one or two dimensions, in C order.")
    return TokenFile(path, dtype, file.tell(), math.prod(shape[:-1]), shape[-1])


def _megatron(path: str, index: str) -> TokenFile:
    """Sequences are stored back to back, so the index is needed only for the dtype and the end of the last one."""
    with open(index, "rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
        magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
        if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
            raise drawbar.DataError(f"{index} is not a Megatron index of integer tokens (MMIDIDX, version 1)")
        if os.fstat(file.fileno()).st_size < len(header) + 12 * sequences + 8 * documents:
            raise drawbar.DataError(f"{index} is truncated or damaged")
        dtype, count = np.dtype(_MEGATRON_DTYPES[code]), 0
        if sequences:  # int32 lengths, and then int64 byte offsets
            (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, len(header) + 4 * (sequences - 1)))
            (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, len(header) + 12 * sequences - 8))
            count = offset // dtype.itemsize + length
    return TokenFile(path, dtype, 0, 1, count)


def _headerless(path: str, head: bytes, size: int, dtype: np.dtype[Any] | None) -> TokenFile:
    if dtype is None:
        for magic, problem in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise drawbar.DataError(f"{path} is {problem}.")
        if not path.endswith(_SUFFIXES):
            raise drawbar.ConfigError(f"is required for {path}, which is neither a .bin nor a .npy file", "dtype")
        dtype = np.dtype("<u2")
        if _has_wider_tokens(np.frombuffer(head, dtype, len(head) // 2)):
            problem = f"{path} has no header, and seems to hold tokens of 32 or 64 bits, not the default uint16."
            raise drawbar.ConfigError(f"{problem} Give their type, such as uint32.", "dtype")
    return TokenFile(path, dtype, 0, 1, -(-size // dtype.itemsize))


def _has_wider_tokens(values: NDArray[Any]) -> bool:
    """Read as uint16, every other value is then the high half of a token: 0, or below 16 for a million tokens."""
    if len(values) < 16:
        return False
    low, high = int(values[::2].max()), int(values[1::2].max())
    return high == 0 < low or (high < 16 and low >= 1024)
