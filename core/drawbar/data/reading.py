"""Reads, maps and collates one micro-batch. This runs in a worker, or in the training process if there are none."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drawbar.base import rng, tree
from drawbar.base.errors import DataError, abridge
from drawbar.base.rng import derive_seed
from drawbar.base.tensor_bytes import bytes_of
from drawbar.data.plan import Samples
from drawbar.data.source import BoundSource

_PROBED_SAMPLES = 8
_PATH = re.compile(r"(/|\w+://).*|[^\s/]*/\S*")

Key = str | int
Given = Mapping[tuple[str, int], Any]
"""Samples already taken from iterable sources, by source and position."""


class BatchPart(NamedTuple):
    data: Any
    size: int
    """0 if it holds no sample that counts. `data` is then `None`, or a dummy batch that keeps the ranks in step."""
    kept: Samples
    keys: list[Key | None] | None = None
    """The samples' own `__key__`, where they have one."""
    dropped: Sequence[tuple[str, int]] = ()
    unread: Sequence[str] = ()
    """The source of each sample whose read, and not whose `map`, gave `None`."""


class Reader:
    def __init__(self, sources: Mapping[str, BoundSource], label_batches: bool) -> None:
        self.sources = sources
        self._label_batches = label_batches

    def without_iterables(self) -> Reader:
        """All that a worker needs."""
        return Reader(
            {path: source for path, source in self.sources.items() if not source.iterable}, self._label_batches
        )

    def read(self, samples: Samples, given: Given | None = None) -> BatchPart:
        if not len(samples):
            return BatchPart(None, 0, samples)
        if isinstance(samples.paths, str) and (source := self.sources[samples.paths]).reads_batches:
            try:
                data = source.dataset.read_batch(samples.indices)
            except Exception as error:
                raise _located(error, source, samples.indices.tolist()) from error.__cause__
            return BatchPart(self._labelled(data, samples), len(samples), samples)
        rows = samples.rows()
        sources = [self.sources[path] for path in dict.fromkeys(path for path, _, _ in rows)]
        draws = any(source.read_draws or source.map_draws or source.collate_draws for source in sources)
        with rng.preserved() if draws else nullcontext():
            return self._assemble(samples, rows, {**self._read_together(sources, rows), **(given or {})})

    def probe(self, path: str) -> str | None:
        """A digest of a few samples spread over the source; `None` if two reads of them differ."""
        source = self.sources[path]
        last = (source.length or 1) - 1
        indices = sorted({last * part // (_PROBED_SAMPLES - 1) for part in range(_PROBED_SAMPLES)})
        digests = [hashlib.sha256(), hashlib.sha256()]
        for digest in digests:
            for index in indices:
                with rng.seeded(index), _reading(source, [index]):
                    for field, leaf in sorted(tree.leaves(source.dataset[index]), key=lambda item: item[0]):
                        digest.update(field.encode() + _content(leaf))
        return digests[0].hexdigest()[:16] if digests[0].digest() == digests[1].digest() else None

    def call(self, path: str, function: Callable[[BoundSource], Any]) -> Any:
        """Lets `Workers` run a function of a source where the source is read."""
        return function(self.sources[path])

    def _read_together(self, sources: list[BoundSource], rows: list[tuple[str, int, int]]) -> Given:
        read: dict[tuple[str, int], Any] = {}
        for source in sources:
            if not source.iterable and not source.read_draws and hasattr(source.dataset, "__getitems__"):
                indices = {(path, position): index for path, position, index in rows if path == source.path}
                with _reading(source, list(indices.values())):
                    read.update(zip(indices, source.dataset.__getitems__(list(indices.values())), strict=True))
        return read

    def _assemble(self, samples: Samples, rows: list[tuple[str, int, int]], given: Given) -> BatchPart:
        kept, slots, keys, dropped, unread = [], [], [], [], []
        for slot, (path, position, index) in enumerate(rows):
            source = self.sources[path]
            if source.read_draws or source.map_draws:
                rng.seed_host(derive_seed(source.seed, position))
            try:
                sample = given[path, position] if (path, position) in given else source.dataset[index]
                key = sample.get("__key__") if isinstance(sample, Mapping) else None
                if sample is None:
                    unread.append(path)
                elif source.map is not None:
                    sample = source.apply_map(sample)
            except Exception as error:
                raise _located(error, source, [index]) from error.__cause__
            if sample is None:
                dropped.append((path, index))
            else:
                kept.append(sample)
                slots.append(slot)
                keys.append(key)
        samples = samples.select(np.array(slots, np.int64)) if dropped else samples
        data = self._labelled(self._collate(kept, samples), samples) if kept else None
        return BatchPart(data, len(kept), samples, keys, dropped, unread)

    def _collate(self, kept: list[Any], samples: Samples) -> Any:
        paths = [samples.paths] if isinstance(samples.paths, str) else samples.paths
        source = self.sources[paths[0]]
        if source.collate_draws:
            rng.seed_host(derive_seed(source.seed, "collate", int(samples.positions[0])))
        try:
            return (source.collate or tree.collate)(kept)
        except Exception as error:
            own = [index for path, _, index in samples.rows() if path == source.path]
            raise _located(error, source, own, mixed_with=sorted(set(paths) - {source.path})) from error.__cause__

    def _labelled(self, data: Any, samples: Samples) -> Any:
        if self._label_batches and isinstance(data, MutableMapping):
            paths = [samples.paths] if isinstance(samples.paths, str) else samples.paths
            names = [self.sources[path].name for path in paths]
            data["dataloader_name"] = names[0] if isinstance(samples.paths, str) else names
        return data


@contextmanager
def _reading(source: BoundSource, indices: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _located(error, source, indices) from error.__cause__


def _located(
    error: Exception, source: BoundSource, indices: Sequence[int], mixed_with: Sequence[str] = ()
) -> Exception:
    """`error`, saying which samples of which source it came from."""
    keys: Sequence[Key] = indices
    with suppress(Exception):  # the source that just failed may not be able to say
        keys = [source.key(index) for index in indices]
    where = f"{source.path}, {'samples' if len(indices) > 1 else 'sample'} {abridge(map(str, keys))}"
    where += f", mixed with {abridge(mixed_with)}" if mixed_with else ""
    if isinstance(error, DataError):
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"Raised while reading {where}.")
    return error


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
        return f"{leaf.dtype}{list(leaf.shape)}".encode() + bytes_of(leaf)
    if isinstance(leaf, bytes | int | float | str | None):
        # Text that looks like a path may change when the data is moved.
        return b"" if isinstance(leaf, str) and _PATH.fullmatch(leaf) else repr(leaf).encode()
    if hasattr(leaf, "tobytes") and not getattr(getattr(leaf, "dtype", None), "hasobject", False):
        return bytes(leaf.tobytes())  # arrays and images
    return type(leaf).__name__.encode()
