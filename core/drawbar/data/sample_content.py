"""Copies and digests of samples."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import os
import re
import sys
from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drawbar.base import tree
from drawbar.base.tensor_bytes import bytes_of

_PATH = re.compile(r"(/|\w+://).*|[^\s/]*/\S*")
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def private_copy(sample: Any, objects: bool = True) -> Any:
    """A copy that `map`, `collate` and the loss may change in place, although the source keeps the original.

    Of any other object, the attributes that hold data are copied. Objects that it refers to, such as a tokenizer, are
    shared, and so is what cannot be copied, such as an open file.
    """
    kind = type(sample)
    if kind in _IMMUTABLE:
        return sample
    if kind is dict:
        return {key: private_copy(value, objects) for key, value in sample.items()}
    if isinstance(sample, Tensor):
        return sample.clone()
    if isinstance(sample, np.ndarray):  # a read-only one may be a large mapped file, of which `map` wants a window
        return copy.deepcopy(sample) if sample.flags.writeable else sample
    if kind in (list, tuple, set, bytearray) and _IMMUTABLE.issuperset(map(type, sample)):
        return kind(sample)
    is_record = dataclasses.is_dataclass(sample) and not isinstance(sample, type)
    if is_record or isinstance(sample, dict | UserDict | list | tuple):  # other mappings may be lazy, or be a file
        children = {key: private_copy(child, objects) for key, child in (tree.children_of(sample) or {}).items()}
        with suppress(TypeError):  # a subclass with a constructor of its own
            return tree.rebuild(sample, children)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(sample, pillow.Image):
        return _copy_image(sample, pillow)
    return _copy_object(sample) if objects or isinstance(sample, Mapping) else sample


def _copy_image(image: Any, pillow: Any) -> Any:
    if getattr(image, "fp", None) is None:
        return copy.copy(image) if image.format else image.copy()  # Image.copy() forgets the format
    # It is still tied to its file. Decoding it here would take `draft` and `seek` away from `map`.
    if os.path.isfile(image.filename):
        opened = pillow.open(image.filename)
        if (opened.size, opened.mode, opened.tile) == (image.size, image.mode, image.tile):
            return opened
        opened.close()
    return image


def _copy_object(value: Any) -> Any:
    if callable(value) or hasattr(value, "__del__") or not hasattr(value, "__dict__"):
        return value  # with `__del__`, a copy would release what the original still uses
    try:
        copied = copy.copy(value)
        if copied is not value:
            vars(copied).update(private_copy(vars(copied), objects=False))
    except Exception:
        return value
    return copied


def looks_like_path(leaf: Any) -> bool:
    """Such text may change when the data is moved."""
    return isinstance(leaf, str) and _PATH.fullmatch(leaf) is not None


def digest(samples: Any) -> str:
    """Of a path only the last part counts, since the same data may be kept in different places."""
    found = hashlib.sha256()
    for field, leaf in sorted(tree.leaves(samples), key=lambda item: item[0]):
        is_path = isinstance(leaf, os.PathLike) or looks_like_path(leaf)
        found.update(field.encode() + content(os.path.basename(leaf) if is_path else leaf))
    return found.hexdigest()[:16]


def content(leaf: Any) -> bytes:
    """Checkpoints hold digests of this."""
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
        return f"{leaf.dtype}{list(leaf.shape)}".encode() + bytes_of(leaf)
    if isinstance(leaf, bytes | int | float | str | None):
        return b"" if looks_like_path(leaf) else repr(leaf).encode()
    if hasattr(leaf, "tobytes") and not getattr(getattr(leaf, "dtype", None), "hasobject", False):
        return bytes(leaf.tobytes())  # arrays and images
    return type(leaf).__name__.encode()
