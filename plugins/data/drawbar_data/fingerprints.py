"""How much of a data set its fingerprint reads."""

from __future__ import annotations

FULL_CHECK_BYTES = 256_000_000
"""Data up to this size is read in full, and larger data by samples."""


def evenly_spaced(length: int, count: int) -> list[int]:
    """At most `count` indices into `length` items, from the first to the last. `count` is 2 or more."""
    return sorted({(length - 1) * part // (count - 1) for part in range(count)}) if length else []
