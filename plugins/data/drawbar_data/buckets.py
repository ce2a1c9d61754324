"""The `buckets` sampler."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

from PIL import Image

import drawbar
from drawbar_data.sampling import Key, as_scalar, epoch_generator, grouped, values_of

Measure = Literal["value", "shape", "length", "aspect_ratio"]


class Buckets:
    """Fills each step from one bucket of samples that share a key. Every sample comes once an epoch.

    Args:
        key: A field of the samples, a function of a sample, or a list with each sample's value.
        batch_size: Of a bucket that `batch_sizes` does not name. By default the source's `global_batch_size`.
        by: What of the key counts. By default the value of a number, text or tuple, and the shape of anything else.
        boundaries: Rising upper limits, to put a range of numbers in each bucket. The last bucket is named `inf`.
        batch_sizes: By the bucket's name, such as `16`, `3x64x96` or `3:2`.
        drop_last: Leave out each bucket's last batch of an epoch if it is short.
    """

    def __init__(
        self,
        dataset: Any,
        key: Key,
        *,
        batch_size: int,
        by: Measure | None = None,
        boundaries: Sequence[float] | None = None,
        batch_sizes: Mapping[str | float, int] | None = None,
        drop_last: bool = False,
    ) -> None:
        if boundaries is not None and not all(a < b for a, b in itertools.pairwise([*boundaries, math.inf])):
            raise drawbar.ConfigError(f"must be finite and rising, got {list(boundaries)}", "boundaries")
        given = {_name(name): size for name, size in (batch_sizes or {}).items()}
        for option, size in {"batch_size": batch_size, **{f"batch_sizes.{n}": s for n, s in given.items()}}.items():
            if size < 1:
                raise drawbar.ConfigError(f"must be 1 or more, got {size}", option)
        values = values_of(dataset, key, "key")
        self._buckets = grouped(None if value is None else _bucket_of(value, by, boundaries) for value in values)
        known = list(self._buckets) if boundaries is None else [_name(limit) for limit in [*boundaries, math.inf]]
        if unknown := [name for name in given if name not in known]:
            message = f"there is no such bucket. {drawbar.suggest(unknown[0], known)}"
            raise drawbar.ConfigError(message, f"batch_sizes.{unknown[0]}")
        self._sizes = {name: given.get(name, batch_size) for name in self._buckets}
        self._drop_last = drop_last
        if unused := [name for name in self._buckets if not self._batches_of(name)]:
            raise drawbar.ConfigError(
                f"would leave out the whole bucket '{unused[0]}', which has {len(self._buckets[unused[0]]):,} samples. "
                "Lower its batch size, or join it with others through `boundaries`.",
                "drop_last",
            )

    def __len__(self) -> int:
        return sum(map(self._batches_of, self._buckets))

    def __iter__(self) -> Iterator[list[int]]:
        generator, batches = epoch_generator(), []
        for name, members in self._buckets.items():
            shuffled, size = generator.permutation(members), self._sizes[name]
            batches += [shuffled[number * size : (number + 1) * size] for number in range(self._batches_of(name))]
        return (batches[number].tolist() for number in generator.permutation(len(batches)))

    def _batches_of(self, name: str) -> int:
        whole, rest = divmod(len(self._buckets[name]), self._sizes[name])
        return whole + 1 if rest and not self._drop_last else whole


def _bucket_of(value: Any, by: Measure | None, boundaries: Sequence[float] | None) -> str:
    is_scalar = isinstance(value, str | tuple) or not _shape(value)
    by = by or ("value" if is_scalar else "shape")
    measured: str | float | None = None
    if by == "aspect_ratio" and len(shape := _shape(value)) >= 2:
        height, width = shape[-2:]
        common = math.gcd(width, height)
        measured = width / height if boundaries else f"{width // common}:{height // common}"
    elif by == "length" and _shape(value):
        measured = _shape(value)[0]
    elif by == "shape" and not is_scalar:
        measured = "x".join(map(str, _shape(value)))
    elif by == "value":
        measured = "x".join(map(str, value)) if isinstance(value, tuple) else as_scalar(value)
    if measured is None:
        raise drawbar.ConfigError(f"the key has no single {by.replace('_', ' ')}: it is {value!r:.60}", "by")
    if not boundaries:
        return _name(measured)
    if isinstance(measured, str) or math.isnan(measured):
        message = f"need a number for each sample, got {measured!r:.60}. Set `by` to length or aspect_ratio."
        raise drawbar.ConfigError(message, "boundaries")
    return _name([*boundaries, math.inf][bisect.bisect_left(boundaries, measured)])


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Image.Image):
        return value.height, value.width
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, Sized) else ()


def _name(value: str | float) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
