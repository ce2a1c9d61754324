"""The `tokens` source."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

import drawbar
from drawbar_data import token_files
from drawbar_data.fingerprints import FULL_CHECK_BYTES, evenly_spaced

_MAX_OPEN_FILES = 128  # each map holds a file descriptor
_SAMPLED_BLOCKS, _BLOCK_TOKENS = 1024, 4096


class Tokens:
    """Windows of memory-mapped token files. A sample is `inputs`, and as `targets` the same tokens shifted by one.

    Args:
        path: A .bin or .npy file, the prefix of Megatron's .bin and .idx, a folder, a glob, or a list of those.
        sequence_length: Tokens in `inputs`.
        stride: Tokens from the start of one window to the next. By default `sequence_length`.
        dtype: The type of the tokens in files without a header. By default uint16.
    """

    draws_random = False

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        sequence_length: int,
        *,
        stride: int | None = None,
        dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = None,
    ) -> None:
        self._length, self._stride = sequence_length, sequence_length if stride is None else stride
        for option, value in (("sequence_length", self._length), ("stride", self._stride)):
            if value < 1:
                raise drawbar.ConfigError(f"must be at least 1, got {value}", option)
        given = None if dtype is None else np.dtype(dtype)
        if given is not None and given.kind not in "iu":
            raise drawbar.ConfigError(f"must be an integer type, got {dtype}", "dtype")
        files = [token_files.describe(name, given) for name in token_files.find(path)]
        self._files = [file for file in files if file.rows and file.row_length > self._length]
        if not self._files:
            longest = max((file.row_length for file in files), default=0)
            problem = f"a sample takes {self._length + 1:,} tokens, but the longest file or row has {longest:,}"
            raise drawbar.ConfigError(problem, "sequence_length")
        counts = [file.rows * ((file.row_length - self._length - 1) // self._stride + 1) for file in self._files]
        self._starts = np.cumsum([0, *counts])
        self._open: dict[int, NDArray[Any]] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.read_batch([range(len(self))[index]]).items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}  # pickling a map would copy the file

    def read_batch(self, indices: Sequence[int] | NDArray[np.int64]) -> dict[str, Tensor]:
        indices = np.asarray(indices, np.int64)
        if len(self._files) == 1:
            windows = self._gather(0, indices)
        else:
            numbers = self._starts.searchsorted(indices, side="right") - 1
            windows = np.empty((len(indices), self._length + 1), np.int64)
            for number in set(numbers.tolist()):
                slots = numbers == number
                windows[slots] = self._gather(number, indices[slots] - self._starts[number])
        # Two contiguous copies, so that either can be viewed in another shape, or changed in place.
        return {
            "inputs": torch.from_numpy(windows[:, :-1].astype(np.int64)),
            "targets": torch.from_numpy(windows[:, 1:].astype(np.int64)),
        }

    def fingerprint(self) -> str:
        shapes = [(file.rows, file.row_length) for file in self._files]
        digest = hashlib.sha256(json.dumps([self._length, self._stride, shapes]).encode())
        is_small = sum(file.size for file in self._files) <= FULL_CHECK_BYTES
        for file in self._files:
            digest.update(file.dtype.str.encode())
            tokens = file.memory_map().reshape(-1)
            if is_small:
                digest.update(tokens.data)
                continue
            blocks = -(-len(tokens) // _BLOCK_TOKENS)
            for block in evenly_spaced(blocks, max(_SAMPLED_BLOCKS // len(self._files), 2)):
                digest.update(tokens[block * _BLOCK_TOKENS : (block + 1) * _BLOCK_TOKENS].data)
        return digest.hexdigest()[:16]

    def _gather(self, number: int, indices: NDArray[np.int64]) -> NDArray[Any]:
        if (windows := self._open.get(number)) is None:
            if len(self._open) >= _MAX_OPEN_FILES:
                del self._open[next(iter(self._open))]
            # A view of shape (rows, windows in a row, tokens in a window), which takes no memory.
            view = sliding_window_view(self._files[number].memory_map(), self._length + 1, axis=1)
            windows = self._open[number] = view[:, :: self._stride]
        return np.asarray(windows[np.divmod(indices, windows.shape[1])])
