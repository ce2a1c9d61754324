"""The order of samples: a pure function of seed and position, with no table of the dataset's size.

Stored runs depend on every constant here. Changing one changes which samples a resumed run trains on.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
_Words = NDArray[np.uint64]

_ROUNDS = 8
_SMALLEST_SIDE = 4  # narrower halves mix too little to shuffle a handful of samples evenly


def permute(offsets: ArrayLike, size: int, seed: int, epoch: ArrayLike = 0) -> Indices:
    """Where `offsets` land under the permutation of `range(size)` that `seed` and `epoch` pick.

    `epoch` is one number, or one for each offset. Time and memory follow the number of offsets, not `size`.
    """
    given = np.asarray(offsets, dtype=np.int64)
    if given.size and not 0 <= given.min() <= given.max() < size:
        raise ValueError(f"offsets must lie in range({size})")
    values = given.astype(np.uint64).ravel()
    epochs = np.broadcast_to(np.asarray(epoch, dtype=np.uint64), given.shape).ravel()
    keys = _scramble(_scramble(epochs) ^ np.uint64(seed % 2**64))
    side = np.uint64(max(math.isqrt(max(size, 1) - 1) + 1, _SMALLEST_SIDE))
    # The cipher permutes a square that covers the range; what lands outside goes round again.
    outside = np.arange(values.size)
    while outside.size:
        values[outside] = _feistel(values[outside], keys[outside], side)
        outside = outside[values[outside] >= np.uint64(size)]
    return values.astype(np.int64).reshape(given.shape)


def _feistel(values: _Words, keys: _Words, side: np.uint64) -> _Words:
    left, right = np.divmod(values, side)
    for turn in range(_ROUNDS):
        left, right = right, _modulo(left + _modulo(_scramble(keys ^ (right + np.uint64(turn << 40))), side), side)
    return np.asarray(left * side + right, dtype=np.uint64)


def _modulo(words: _Words, side: np.uint64) -> _Words:
    """NumPy vectorizes `//` by a scalar, and not `%`."""
    return words - words // side * side


def _scramble(words: _Words) -> _Words:
    """SplitMix64's output function."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
