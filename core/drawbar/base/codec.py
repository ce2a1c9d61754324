"""State as JSON and tensors. Nothing is ever pickled."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from drawbar.base.errors import CheckpointError, DrawbarError

Reference = dict[str, Any]
"""Stands for a tensor in encoded state: its name under "$tensor", and its "shape"."""


class Encoder:
    """Turns trees into JSON values, and collects their tensors. A tensor met twice is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.references: dict[str, Reference] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Tensor) and value.layout == torch.sparse_coo:
            return {"$sparse": self._refer(value.to_dense(), path), "dimensions": value.sparse_dim()}
        if isinstance(value, Tensor):
            return self._refer(value, path)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"$array": self._refer(torch.from_numpy(np.array(value)), path)}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, list | tuple):
            items = [self.encode(item, _below(path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, Mapping):
            pairs = [(self.encode(key, path), self.encode(item, _below(path, key))) for key, item in value.items()]
            plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return dict(pairs) if plain else {"$dict": [list(pair) for pair in pairs]}
        raise DrawbarError(
            f"{path or 'the value'} is a {type(value).__name__}, but only tensors and JSON values can be stored"
        )

    def _refer(self, tensor: Tensor, path: str) -> Reference:
        if id(tensor) not in self._names:
            name = path or "value"
            while name in self.tensors or name == "__metadata__":
                name += "_"
            self._names[id(tensor)], self.tensors[name] = name, tensor
            self.references[name] = {"$tensor": name, "shape": list(tensor.shape)}
        return self.references[self._names[id(tensor)]]


def decode(value: Any, fetch: Callable[[Reference], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"$tensor": _}:
            return fetch(value)
        case {"$sparse": reference, "dimensions": dimensions}:
            return fetch(reference).to_sparse(dimensions)
        case {"$array": reference}:
            return fetch(reference).numpy()
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tuple": items}:
            return tuple(decode(items, fetch))
        case {"$dict": pairs}:
            return dict(decode(pairs, fetch))
    if tag := next((key for key in value if key.startswith("$")), None):
        raise CheckpointError(f"the stored state holds a {tag}, which needs a newer Drawbar. Upgrade it.")
    return {key: decode(item, fetch) for key, item in value.items()}


def is_reference(value: Any) -> bool:
    return isinstance(value, dict) and "$tensor" in value


def to_bytes(value: Any) -> bytes:
    encoder = Encoder()
    text = json.dumps(encoder.encode(value)).encode()
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in encoder.tensors.items()}
    return text + b"\n" + (safetensors.torch.save(tensors) if tensors else b"")


def from_bytes(payload: bytes) -> Any:
    text, _, stored = payload.partition(b"\n")
    tensors = safetensors.torch.load(stored) if stored else {}
    return decode(json.loads(text), lambda reference: tensors[reference["$tensor"]])


def _below(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)
