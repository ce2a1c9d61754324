"""A source together with how it is mapped, collated and ordered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cached_property
from typing import Any

import attrs
import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from drawbar.base.errors import ConfigError
from drawbar.base.rng import derive_seed
from drawbar.components.signature import fingerprint_of
from drawbar.data.order import Indices, permute
from drawbar.data.sampler import SamplerOrder

_ORDER_CHUNK = 8192
_EPOCHS_A_CHUNK = 8  # a source with an order of its own is asked once for each


@attrs.frozen
class Data:
    """A source with the settings that a config writes beside `use`."""

    source: Any
    map: Any = attrs.field(default=None, kw_only=True)
    collate: Any = attrs.field(default=None, kw_only=True)
    shuffle: bool | None = attrs.field(default=None, kw_only=True)
    """By default, training data is shuffled and other data is not."""
    weights: str | None = attrs.field(default=None, kw_only=True)
    """For a validation set: the named weights to score, such as "ema"."""
    sampler: Any = attrs.field(default=None, kw_only=True)
    """In place of `shuffle`: a name, or a torch sampler or batch sampler."""
    global_batch_size: int | None = attrs.field(default=None, kw_only=True)
    """Of this source's steps, or this validation set's batches. By default `training.global_batch_size`."""


class BoundSource:
    """One named source of a run. A position counts the samples taken from it, through all epochs."""

    def __init__(self, path: str, name: str, data: Data, seed: int, training: bool) -> None:
        self.path, self.name, self.dataset = path, name, data.source
        self.map: Callable[[Any], Any] | None = data.map
        self.collate: Callable[[list[Any]], Any] | None = data.collate or getattr(self.dataset, "collate_samples", None)
        self.seed = derive_seed(seed, "training" if training else "evaluation", name)
        self.iterable = _is_iterable(self.dataset, path)
        self.length = len(self.dataset) if isinstance(self.dataset, Sized) else None
        self.shuffle = training and not self.iterable if data.shuffle is None else data.shuffle
        if self.length == 0:
            raise ConfigError("has no samples", path)
        self.batch_size = data.global_batch_size
        self.skipped_keys: frozenset[str] = frozenset()
        """Of `training.skip_samples`, as text."""
        self.keys_in_samples = False
        """Whether some of those are known only as a sample's `__key__`."""
        self.sampler: SamplerOrder | None = None
        if data.sampler is not None:
            if self.iterable or self.length is None:
                raise ConfigError("needs a source with __len__ and __getitem__, not an iterable", f"{path}.sampler")
            self.sampler, self.shuffle = SamplerOrder(data.sampler, self.length, self.seed, f"{path}.sampler"), False
        if self.shuffle and self.iterable:
            raise ConfigError("an iterable source cannot be shuffled; it sets its own order", f"{path}.shuffle")
        self.read_draws = _draws(self.dataset) and not self.iterable
        self.map_draws = self.map is not None and _draws(self.map)
        self.collate_draws = self.collate is not None and _draws(data.collate or self.dataset)
        self.reads_batches = hasattr(self.dataset, "read_batch") and not (self.read_draws or self.map or data.collate)
        self.lanes: int | None = getattr(self.dataset, "lanes", None) if self.shuffle else None
        has_order = self.shuffle and hasattr(self.dataset, "shuffled")
        self._chunk_size = min(_ORDER_CHUNK, _EPOCHS_A_CHUNK * (self.length or 1)) if has_order else _ORDER_CHUNK
        self._chunk_start = 0
        self._positions = self._indices = np.empty(0, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sampler": None}  # a spawned worker is sent indices, and a sampler may not pickle

    @cached_property
    def fingerprint(self) -> str | None:
        """Asked for once, since it may read remote files."""
        return fingerprint_of(self.dataset)

    @property
    def has_batch_sampler(self) -> bool:
        return self.sampler is not None and self.sampler.batched

    def items_per_step(self, batch_size: int) -> int:
        """What a whole step of that default size takes: samples, or one batch of a batch sampler."""
        return 1 if self.has_batch_sampler else self.batch_size or batch_size

    def order_settings(self) -> dict[str, int | str]:
        """For signatures and checks between ranks, by the end of their key. Only what is set comes."""
        settings: dict[str, int | str] = {}
        if self.batch_size is not None:
            settings[".global_batch_size"] = self.batch_size
        if self.sampler is not None:
            settings[".sampler (first epoch)"] = self.sampler.first.digest()
        return settings

    def batches(self, size: int, start: int = 0) -> Iterator[tuple[int, int]]:
        """The first position and the size of each batch of the first epoch. A batch sampler sets its own."""
        if self.sampler is not None and (edges := self.sampler.first.edges) is not None:
            return zip(edges[:-1].tolist(), np.diff(edges).tolist(), strict=True)
        end = len(self.sampler.first.indices) if self.sampler else self.length or 0
        return ((first, min(size, end - first)) for first in range(start, end, size))

    def span(self, start: int, count: int) -> tuple[Indices, Indices]:
        """`count` positions from `start`, and the samples at them. An iterable's samples are known by position.

        Of a sampler this reaches the first epoch only, since its epochs may differ in length.
        """
        offset = start - self._chunk_start
        if offset < 0 or offset + count > len(self._indices):
            positions = np.arange(start, start + max(count, self._chunk_size), dtype=np.int64)
            self._chunk_start, self._positions, self._indices, offset = start, positions, self._order(positions), 0
        return self._positions[offset : offset + count], self._indices[offset : offset + count]

    def apply_map(self, sample: Any) -> Any:
        assert self.map is not None
        return self.dataset.apply_map(self.map, sample) if hasattr(self.dataset, "apply_map") else self.map(sample)

    def key(self, index: int) -> str | int:
        return str(self.dataset.sample_key(index)) if hasattr(self.dataset, "sample_key") else index

    def _order(self, positions: Indices) -> Indices:
        if self.iterable or self.length is None:
            return positions
        if self.sampler is not None:
            return self.sampler.first.indices.take(positions, mode="wrap")
        epochs, offsets = np.divmod(positions, self.length)
        if not self.shuffle:
            return np.asarray(offsets)
        if not hasattr(self.dataset, "shuffled"):
            return permute(offsets, self.length, self.seed, epochs)
        by_epoch = [
            self.dataset.shuffled(offsets[epochs == epoch], self.seed, int(epoch)) for epoch in np.unique(epochs)
        ]
        return np.concatenate(by_epoch).astype(np.int64)


def _draws(component: Any) -> bool:
    return bool(getattr(component, "draws_random", True))


def _is_iterable(source: Any, path: str) -> bool:
    if isinstance(source, DataLoader):
        raise ConfigError("is a DataLoader. Give its dataset; Drawbar shuffles and batches by itself.", path)
    if isinstance(source, dict):
        raise ConfigError("is a dict. Wrap a tree of tensors in drawbar.TensorSource.", path)
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        return False
    if not isinstance(source, Iterable):
        raise ConfigError(f"a source needs __len__ and __getitem__, or __iter__; got a {type(source).__name__}", path)
    return True
