"""Safetensors files on any store.

The library wants a local path or a whole file in memory. Saving must stream without a second copy, and a rank must
read only its own rows, so the header is handled here.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping

import attrs
import torch
from torch import Tensor

from drawbar.base.errors import CheckpointError, DrawbarError
from drawbar.base.storage import Location
from drawbar.base.tensor_bytes import bytes_of

_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_AS_PAIRS = "drawbar.complex"
"""The format has no complex128 or complex32. They are stored as pairs of reals, and this metadata key lists them."""
_LENGTH = struct.Struct("<Q")
_MAX_HEADER = 100_000_000  # the format's own limit
_CHUNK = 32 * 2**20


def chunks_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[bytes | memoryview]:
    """A file's content, as views of the tensors' own memory."""
    return list(LazyChunks(tensors, metadata, tensors.__getitem__))


@attrs.frozen(eq=False)
class LazyChunks:
    """A file's content, for which one tensor at a time is fetched. `layout` needs to have only shapes and types."""

    layout: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    fetch: Callable[[str], Tensor]

    def __iter__(self) -> Iterator[bytes | memoryview]:
        pairs = [name for name, each in self.layout.items() if each.is_complex() and each.dtype not in _CODES]
        layout = {**self.layout, **{name: torch.view_as_real(self.layout[name].resolve_conj()) for name in pairs}}
        metadata = {"format": "pt", **self.metadata, **({_AS_PAIRS: json.dumps(pairs)} if pairs else {})}
        header: dict[str, object] = {"__metadata__": metadata}
        offset, names = 0, sorted(layout, key=lambda name: -layout[name].element_size())  # keeps each aligned
        for name in names:
            if (dtype := layout[name].dtype) not in _CODES:
                raise DrawbarError(f"{name} is of type {dtype}, which safetensors cannot store")
            span = [offset, offset := offset + layout[name].numel() * dtype.itemsize]
            header[name] = {"dtype": _CODES[dtype], "shape": list(layout[name].shape), "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        yield _LENGTH.pack(len(text)) + text
        for name in names:
            tensor = self.fetch(name)
            content = bytes_of(torch.view_as_real(tensor.resolve_conj()) if name in pairs else tensor)
            yield from (content[start : start + _CHUNK] for start in range(0, len(content), _CHUNK))


class TensorFile:
    def __init__(self, location: Location, read_ahead: int = _CHUNK) -> None:
        self._location = location
        self._read_ahead = 0 if location.is_local else read_ahead  # a remote request for each small tensor is slow
        self._window_start, self._window = 0, b""
        try:
            (length,) = _LENGTH.unpack(self._read(0, _LENGTH.size))
            if length > _MAX_HEADER:
                raise ValueError("it has no header")
            self._data_start = _LENGTH.size + length
            header = json.loads(bytes(self._read(_LENGTH.size, self._data_start)))
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            self.shapes: dict[str, list[int]] = {name: entry["shape"] for name, entry in header.items()}
            if unknown := {entry["dtype"] for entry in header.values()} - _TYPES.keys():
                raise CheckpointError(
                    f"{location} holds tensors of type {min(unknown)}, which this Drawbar cannot read"
                )
            self.dtypes = {name: _TYPES[entry["dtype"]] for name, entry in header.items()}
            for name in json.loads(self.metadata.get(_AS_PAIRS, "[]")):
                self.shapes[name], self.dtypes[name] = self.shapes[name][:-1], self.dtypes[name].to_complex()
            self._starts = {name: entry["data_offsets"][0] for name, entry in header.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{location} is not a safetensors file: {error}") from None

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A whole tensor, or some rows of its first dimension."""
        shape, dtype = self.shapes[name], self.dtypes[name]
        start = self._data_start + self._starts[name]
        if rows is not None:
            start += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = [len(rows), *shape[1:]]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        memory = bytes_of(tensor)
        for done in range(0, len(memory), _CHUNK):
            memory[done : done + _CHUNK] = self._read(start + done, start + min(done + _CHUNK, len(memory)))
        return tensor

    def _read(self, start: int, end: int) -> memoryview:
        if not self._window_start <= start <= end <= self._window_start + len(self._window):
            self._window_start, self._window = start, self._location.read(start, max(end, start + self._read_ahead))
            if len(self._window) < end - start:
                raise CheckpointError(f"{self._location} is cut short")
        content = memoryview(self._window)[start - self._window_start : end - self._window_start]
        self._window = self._window if self._read_ahead else b""
        return content
