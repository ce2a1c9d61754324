"""Takes chosen samples out of a batch that is already collated."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor


class RowSelection:
    """`single` is a batch of one sample. What has `size` items in `batch` and one there has an item for each sample.

    Raises `ValueError` if anything else in the batch depends on its samples, as in a packed one.
    """

    def __init__(self, batch: Any, size: int, single: Any) -> None:
        self._batch, self._fields = batch, list(_per_sample_fields(batch, size, single))
        self([0])  # fails now if the batch cannot be copied

    def __call__(self, rows: Sequence[int]) -> Any:
        """A new batch, which shares nothing with the old."""
        chosen = {
            id(field): type(field)(copy.deepcopy(field[row]) for row in rows)
            if isinstance(field, list | tuple)
            else field[list(rows)]
            for field in self._fields
        }
        return copy.deepcopy(self._batch, chosen)


def _per_sample_fields(batch: Any, size: int, single: Any) -> Iterator[Any]:
    is_array = isinstance(batch, Tensor | np.ndarray)
    if ((is_array and batch.ndim) or isinstance(batch, list | tuple)) and (len(batch), len(single)) == (size, 1):
        yield batch
    elif isinstance(batch, Mapping):
        for key in batch:
            yield from _per_sample_fields(batch[key], size, single[key])
    elif isinstance(batch, list | tuple):
        for field, other in zip(batch, single, strict=True):
            yield from _per_sample_fields(field, size, other)
    elif dataclasses.is_dataclass(batch):
        for each in dataclasses.fields(batch):
            yield from _per_sample_fields(getattr(batch, each.name), size, getattr(single, each.name))
    elif not (batch.shape == single.shape and (batch == single).all() if is_array else batch == single):
        raise ValueError(f"a {type(batch).__name__} in the batch does not have one item for each sample")
