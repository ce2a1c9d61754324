"""A checksum of the members that the shards' digests cover only in part. It does not depend on where shards are."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence

from drawbar_webdataset.reading import Shard
from drawbar_webdataset.store import FULL_CHECK_BYTES, evenly_spaced

_FULL_CHECK_SHARDS = 1000
_SAMPLED_SHARDS, _SAMPLES_PER_SHARD = 8, 32


def checksum_of(counts: Sequence[int], open_shard: Callable[[int], Shard], wanted: frozenset[str] | None) -> str:
    """Of all samples if the data set is small, and otherwise of evenly spaced ones."""
    numbers = [number for number, count in enumerate(counts) if count]
    is_small, total = len(numbers) <= _FULL_CHECK_SHARDS, 0
    for number in numbers:
        total += (size := open_shard(number).content_size)
        if not (is_small := is_small and total <= FULL_CHECK_BYTES):
            break
    digest = hashlib.sha256()

    def add(shard: Shard, places: Iterable[int], one_by_one: bool) -> None:
        for place in places:
            sample = shard.read(place, wanted, range(place, place + 1) if one_by_one else None)
            del sample["__key__"]
            for content in sample.values():
                digest.update(content)

    if is_small:
        for shard in map(open_shard, numbers):
            add(shard, shard.samples_with_large_members(), one_by_one=False)
    else:
        # A compressed or piped shard is fetched whole, so the larger the shards are, the fewer are opened.
        shard_count = min(max(4 * FULL_CHECK_BYTES // max(size, 1), 2), _SAMPLED_SHARDS)
        for shard in map(open_shard, evenly_spaced(numbers, shard_count)):
            affordable = FULL_CHECK_BYTES // shard_count * shard.samples // max(shard.content_size, 1)
            count = min(max(affordable, 2), _SAMPLES_PER_SHARD)
            add(shard, evenly_spaced(shard.samples_with_large_members(), count), one_by_one=True)
    return digest.hexdigest()[:16]
