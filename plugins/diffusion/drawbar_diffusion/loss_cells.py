"""Losses summed into cells, which can be joined and regrouped, and whose number does not grow with the samples."""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

SIGMA_BINS_PER_DECADE = 8
LOSS_BINS_PER_DECADE = 100
_SIGMA_DECADES = 6  # on either side of 1
_LOSS_DECADES = 12

# A cell's key has these digits, the first one the most significant.
_AXES = {"is_video": 2, "frame": 2**32, "sigma": 2**8, "loss": 2**13}
_SIZES = tuple(_AXES.values())


@attrs.frozen(eq=False)
class Cells:
    """A row for each combination of image or video, frame, bin of sigma and bin of loss that has occurred."""

    keys: Integers = attrs.Factory(lambda: np.empty(0, np.int64))
    sums: Floats = attrs.Factory(lambda: np.empty((0, 5)))
    """Of 1, the loss, its square, ln sigma and its square."""
    lows: Floats = attrs.Factory(lambda: np.empty(0))
    highs: Floats = attrs.Factory(lambda: np.empty(0))

    @classmethod
    def of(cls, is_video: Integers, frame: Integers, loss: Floats, sigma: Floats | None) -> Cells:
        """A row for each value, to be joined. Without `sigma`, nothing is binned."""
        if sigma is None:
            log_sigma, bins = np.zeros_like(loss), [np.zeros_like(frame)] * 2
        else:
            sigma = sigma.clip(10.0**-_SIGMA_DECADES, 10.0**_SIGMA_DECADES)
            log_sigma, bins = np.log(sigma), [_sigma_bin(sigma), _loss_bin(loss)]
        keys = np.ravel_multi_index((is_video, frame, *bins), _SIZES).astype(np.int64)
        return cls(keys, np.stack([np.ones_like(loss), loss, loss**2, log_sigma, log_sigma**2], 1), loss, loss)

    def __len__(self) -> int:
        return len(self.keys)

    def joined(self, *others: Cells) -> Cells:
        """Rows are added one by one, in order, so the result does not depend on how often values were joined."""
        keys, sums, lows, highs = map(np.concatenate, zip(*map(attrs.astuple, (self, *others)), strict=True))
        unique, places = np.unique(keys, return_inverse=True)
        size = len(unique)
        result = Cells(unique, np.zeros((size, sums.shape[1])), np.full(size, np.inf), np.full(size, -np.inf))
        np.add.at(result.sums, places, sums)
        np.minimum.at(result.lows, places, lows)
        np.maximum.at(result.highs, places, highs)
        return result

    def along(self, axis: str) -> Integers:
        return np.unravel_index(self.keys, _SIZES)[list(_AXES).index(axis)].astype(np.int64)

    def by(self, axis: str) -> Iterator[tuple[int, Cells]]:
        """The groups that are not empty, in rising order."""
        places = self.along(axis)
        order = np.argsort(places, kind="stable")
        values, starts = np.unique(places[order], return_index=True)
        for value, rows in zip(values.tolist(), np.split(order, starts)[1:], strict=True):
            yield value, Cells(self.keys[rows], self.sums[rows], self.lows[rows], self.highs[rows])

    def by_kind(self) -> Iterator[tuple[str, Cells]]:
        return (("video" if is_video else "image", cells) for is_video, cells in self.by("is_video"))

    @property
    def count(self) -> int:
        return int(self.sums[:, 0].sum())

    def moments(self) -> dict[str, float]:
        _, mean, mean_square, *_ = self._means()
        return {"mean": mean, "mean_square": mean_square}

    def summary(self) -> dict[str, float]:
        _, mean, mean_square, *_ = self._means()
        order = zip(("min", "q1", "median", "q3", "max"), self._quantiles(np.linspace(0, 1, 5)), strict=True)
        return {"mean": mean, "std": _deviation(mean, mean_square), **dict(order)}

    def sigma_summary(self) -> dict[str, float]:
        *_, mean, mean_square = self._means()
        return {"log_sigma_mean": mean, "log_sigma_std": _deviation(mean, mean_square)}

    def _means(self) -> list[float]:
        return [float(total) / self.count for total in self.sums.sum(0)]

    def _quantiles(self, shares: Floats) -> list[float]:
        """As NumPy's, if the values of each bin were spread evenly between its lowest and its highest."""
        bins = Cells().joined(attrs.evolve(self, keys=self.along("loss")))
        ends = bins.sums[:, 0].cumsum()
        ranks = np.stack([ends - bins.sums[:, 0], ends - 1], 1).ravel()
        values = np.stack([bins.lows, bins.highs], 1).ravel()
        return [float(value) for value in np.interp(shares * (self.count - 1), ranks, values)]


def sigma_at(place: float) -> float:
    """The lower edge of a bin, or with a fraction a point inside it."""
    return float(10.0 ** (place / SIGMA_BINS_PER_DECADE - _SIGMA_DECADES))


def _sigma_bin(sigma: Floats) -> Integers:
    return np.asarray((np.log10(sigma) + _SIGMA_DECADES) * SIGMA_BINS_PER_DECADE, np.int64)


def _loss_bin(loss: Floats) -> Integers:
    """Rises with the loss, which a learned weighting can make negative."""
    size = np.abs(loss).clip(10.0**-_LOSS_DECADES, 10.0**_LOSS_DECADES)
    steps = np.floor((np.log10(size) + _LOSS_DECADES) * LOSS_BINS_PER_DECADE)
    return np.asarray(np.sign(loss) * steps + _AXES["loss"] // 2, np.int64)


def _deviation(mean: float, mean_square: float) -> float:
    return math.sqrt(max(mean_square - mean * mean, 0.0))
