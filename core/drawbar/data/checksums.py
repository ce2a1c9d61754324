"""Checksums of a source's content, within limits on the time and the bytes that they take."""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, strided

from drawbar.base import rng, tree
from drawbar.base.object_state import ObjectState
from drawbar.base.tensor_bytes import bytes_of
from drawbar.data.sample_content import looks_like_path
from drawbar.data.source import BoundSource

MAX_SAMPLES, MAX_BYTES, MAX_TIME_IN_S = 100_000, 256 * 2**20, 3.0

_FILE_BLOCKS = 64


def sample_checksums(source: BoundSource) -> dict[str, str]:
    """Running checksums of the samples, in an order that spreads over the source, by how many they cover.

    A slower machine gets less far, so two results are compared at the counts that both have.
    """
    length, deadline = source.length or 0, time.monotonic() + MAX_TIME_IN_S
    stride = next(each for each in range(int(length * 0.618) + 1, 2 * length + 2) if math.gcd(each, length) == 1)
    digest, size, sums = hashlib.sha256(), 0, {}
    state = None if isinstance(source.dataset, list | tuple) else ObjectState({"source": source.dataset})
    seeds = state is not None and source.read_draws
    if state:
        state.seed_generators()
    with rng.preserved() if seeds else nullcontext():
        for count in range(1, min(length, MAX_SAMPLES) + 1):
            index = (count - 1) * stride % length
            if seeds:
                rng.seed_host(index)
            try:
                size += _hash_tree(source.dataset[index], digest.update)
            except Exception:  # it is reported if the job comes to this sample
                break
            if count in (length, MAX_SAMPLES) or count.bit_count() == 1:
                sums[f"{count:,} samples"] = digest.hexdigest()[:16]
            if size > MAX_BYTES or time.monotonic() > deadline:
                break
    if state:
        state.restore()
    return sums


def checksum_of(value: Any) -> str:
    _hash_tree(value, (digest := hashlib.sha256()).update)
    return digest.hexdigest()[:8]


def _hash_tree(value: Any, update: Callable[[Any], object]) -> int:
    """Pass a sample's or a batch's content to `update`, and return its size in bytes."""
    size = 0
    for field, leaf in sorted(tree.leaves(value), key=lambda item: item[0]):
        content: bytes | memoryview = b""
        if isinstance(leaf, Tensor) and leaf.layout == strided:
            field, content = f"{field}{leaf.dtype}{list(leaf.shape)}", bytes_of(leaf)
        elif isinstance(leaf, bytes):
            content = leaf
        elif isinstance(leaf, int | float | str | None):
            content = b"" if looks_like_path(leaf) else ascii(leaf).encode()
        elif hasattr(leaf, "tobytes") and not getattr(getattr(leaf, "dtype", None), "hasobject", False):
            content = leaf.tobytes()  # arrays and images
        update(ascii((field, len(content))).encode())
        update(content)
        size += len(content)
    return size


def file_checksum(paths: list[str]) -> str | None:
    """Of local files: whole, or evenly spaced blocks if they are large. `None` if one of the paths is no file."""
    if not all(map(os.path.isfile, paths)):
        return None
    digest, block = hashlib.sha256(), max(MAX_BYTES // _FILE_BLOCKS // len(paths), 1)
    for path in paths:
        digest.update(str(size := os.path.getsize(path)).encode())
        with open(path, "rb") as file:
            for start in range(0, size, max(block, size // _FILE_BLOCKS)):
                file.seek(start)
                digest.update(file.read(block))
    return digest.hexdigest()[:16]


def folder_checksum(path: str) -> str | None:
    """Of the names and sizes of the files directly in a local folder."""
    if not os.path.isdir(path):
        return None
    entries = sorted((each.name, each.is_file() and each.stat().st_size) for each in os.scandir(path))
    return hashlib.sha256(ascii(entries).encode()).hexdigest()[:16]
