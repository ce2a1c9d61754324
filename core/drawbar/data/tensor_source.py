"""The in-memory source."""

from __future__ import annotations

import functools
import hashlib
import zipfile
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from drawbar.base.errors import ConfigError, DataError
from drawbar.base.numbers import fits_float32
from drawbar.base.storage import Location
from drawbar.base.tensor_bytes import bytes_of
from drawbar.base.tree import leaves, map_leaves


class TensorSource:
    """A tree of tensors or arrays that share their first dimension. Sample `i` is the same tree of their rows `i`."""

    draws_random = False

    def __init__(self, tree: Any) -> None:
        self.tree = map_leaves(_as_tensor, tree)
        lengths = {path: len(leaf) for path, leaf in leaves(self.tree)}
        if not lengths:
            raise DataError("a TensorSource needs at least one tensor")
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"'{path}' has {length}" for path, length in lengths.items())
            raise DataError(f"the tensors of a TensorSource must have the same number of rows, but {found}")
        self._length = next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        # A copy, so that a map that works in place cannot change the next epoch.
        return map_leaves(lambda leaf: leaf[index].clone(), self.tree)

    def read_batch(self, indices: Sequence[int]) -> Any:
        rows = torch.from_numpy(np.asarray(indices))
        return map_leaves(lambda leaf: leaf.index_select(0, rows if leaf.is_cpu else rows.to(leaf.device)), self.tree)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path, leaf in sorted(leaves(self.tree), key=lambda item: item[0]):
            digest.update(f"{path} {leaf.dtype} {list(leaf.shape)}".encode())
            digest.update(bytes_of(leaf))
        return digest.hexdigest()[:16]


def tensors(path: str | None = None, tree: Any = None, **fields: Any) -> TensorSource:
    """Tensors in memory, from one of: a .safetensors or .npz file at `path`; a `tree`; named fields.

    A field is a list of rows, or a component that builds a tensor. A `tree` is a component that builds all of them.
    """
    if [path is not None, tree is not None, bool(fields)].count(True) != 1:
        stray = next(iter(fields), "") if path is not None or tree is not None else ""
        raise ConfigError("give exactly one of `path`, `tree`, or named fields", stray)
    if path is not None:
        return TensorSource(_read(path))
    if tree is not None:
        return TensorSource(tree)
    return TensorSource({name: _from_rows(name, rows) for name, rows in fields.items()})


def _from_rows(name: str, rows: Any) -> Any:
    if isinstance(rows, str | int | float | None):
        raise ConfigError(f"expected a list of rows, got {rows!r}. A file is given as `path`.", name)
    if not isinstance(rows, list):
        return rows
    try:
        tensor = torch.tensor(rows)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"expected rows of numbers, all of one length: {error}", name) from None
    if tensor.dtype != torch.float32 or fits_float32(wide := torch.tensor(rows, dtype=torch.float64)):
        return tensor
    if any(isinstance(number, int) and float(number) != number for _, number in leaves(rows)):
        raise ConfigError("mixes floats with integers that a float cannot hold. Write them all as integers.", name)
    return wide


def _read(path: str) -> dict[str, Any]:
    content = Location(path).read()
    try:
        if not content.startswith(b"PK\x03\x04"):
            return dict(sorted(safetensors.torch.load(content).items()))
        with np.load(BytesIO(content), allow_pickle=False) as arrays:
            named = dict(arrays)
        if all(isinstance(array, np.ndarray) for array in named.values()):
            return named
        raise ValueError("it holds more than arrays")
    except (safetensors.SafetensorError, zipfile.BadZipFile, ValueError) as error:
        raise ConfigError(f"{path} is not a valid .safetensors or .npz file: {error}", "path") from None


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        leaf = torch.from_numpy(np.require(leaf, leaf.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(leaf, Tensor) or leaf.dim() == 0:
        raise DataError(f"a TensorSource holds tensors or numeric arrays with a row for each sample, not {leaf!r:.60}")
    return leaf.detach()
