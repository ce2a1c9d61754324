"""The samplers `weighted` and `balanced`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import drawbar
from drawbar_data.sampling import Key, as_scalar, epoch_generator, grouped, values_of


class Weighted:
    """Draws each sample with a probability in proportion to its weight.

    Args:
        weights: A field of the samples, a function of a sample, or a list with each sample's weight.
        num_samples: How many an epoch has. By default the source's length; without replacement, all of weight above 0.
        replacement: Whether a sample may come more than once in an epoch.
    """

    def __init__(self, dataset: Any, weights: Key, *, num_samples: int | None = None, replacement: bool = True) -> None:
        self._weights = np.fromiter(map(_weight, values_of(dataset, weights, "weights")), np.float64)
        if not (available := int(np.count_nonzero(self._weights))):
            raise drawbar.ConfigError("are all 0, which leaves nothing to train on", "weights")
        self._weights /= self._weights.max()  # their sum must not overflow
        self._count = _epoch_length(num_samples, len(dataset) if replacement else available)
        self._replacement = replacement
        if not replacement and self._count > available:
            message = f"cannot exceed the {available:,} samples that have a weight, unless `replacement` is on"
            raise drawbar.ConfigError(message, "num_samples")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        shares = self._weights / self._weights.sum()
        yield from epoch_generator().choice(len(shares), self._count, self._replacement, shares).tolist()


class Balanced:
    """Draws all classes equally often. They take turns, so each step is balanced too, as far as its size allows.

    Args:
        key: The class: a field of the samples, a function of a sample, or a list with each sample's.
        num_samples: How many an epoch has. By default as many as the source.
    """

    def __init__(self, dataset: Any, key: Key = "targets", *, num_samples: int | None = None) -> None:
        self._classes = list(grouped(map(_class, values_of(dataset, key, "key"))).values())
        self._count = _epoch_length(num_samples, len(dataset))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        generator, rounds = epoch_generator(), math.ceil(self._count / len(self._classes))
        # A class repeats a sample only once it has given all of them.
        columns = [
            generator.permuted(np.tile(members, (math.ceil(rounds / len(members)), 1)), axis=1).ravel()[:rounds]
            for members in self._classes
        ]
        yield from generator.permuted(np.stack(columns, axis=1), axis=1).ravel()[: self._count].tolist()


def _epoch_length(given: int | None, default: int) -> int:
    if given is not None and given < 1:
        raise drawbar.ConfigError(f"must be 1 or more, got {given}", "num_samples")
    return given or default


def _weight(value: Any) -> float:
    weight = 0.0 if value is None else as_scalar(value)
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise drawbar.ConfigError(f"each must be one finite number, 0 or more; got {value!r:.60}", "weights")
    return weight


def _class(value: Any) -> str | float | None:
    name = as_scalar(value)
    if value is not None and (name is None or (isinstance(name, float) and not name.is_integer())):
        raise drawbar.ConfigError(f"a class must be text or one whole number, got {value!r:.60}", "key")
    return name
