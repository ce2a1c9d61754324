"""Finds samples by their keys: a source's `sample_key`, a sample's own `__key__`, or else its index."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from drawbar.base import rng
from drawbar.base.errors import ConfigError, suggest
from drawbar.data.source import BoundSource

_MAX_CHECKED = 1_000_000  # keys that are listed at the start, to find a misspelt one

Keys = Sequence[int | str]


def is_skipped(source: BoundSource, index: int) -> bool:
    return bool(source.skipped_keys) and str(source.key(index)) in source.skipped_keys


def own_key(source: BoundSource, index: int) -> str | None:
    """The sample's `__key__`. This reads it."""
    with rng.seeded(0), suppress(Exception):  # it may be the very sample that is broken
        if isinstance(sample := source.dataset[index], Mapping) and "__key__" in sample:
            return str(sample["__key__"])
    return None


def has_own_keys(source: BoundSource) -> bool:
    """Whether samples may have keys that the source cannot tell without reading them."""
    if source.iterable or hasattr(source.dataset, "sample_key"):
        return source.iterable
    return any(own_key(source, index) is not None for index in {0, (source.length or 1) - 1})


def indices_of(source: BoundSource, keys: Collection[str]) -> dict[int, str]:
    """Those that the source can tell without reading samples."""
    length = source.length or 0
    if hasattr(source.dataset, "sample_key"):
        return {index: key for index in range(length) if (key := str(source.key(index))) in keys}
    return {int(key): key for key in keys if key.isdecimal() and str(int(key)) == key and int(key) < length}


def set_skipped_keys(sources: Mapping[str, BoundSource], skipped: Keys | Mapping[str, Keys]) -> None:
    """From `training.skip_samples`. A key that cannot be of any sample is an error."""
    if isinstance(skipped, Mapping):
        for name, keys in skipped.items():
            if name not in sources:
                raise ConfigError(f"there is no source '{name}' in train_data. {suggest(name, sources)}")
            set_skipped_keys({name: sources[name]}, keys)
        return
    wanted, homes = frozenset(map(str, skipped)), dict[str, str]()
    unchecked = False
    for name, source in sources.items() if wanted else ():
        source.skipped_keys, source.keys_in_samples = wanted, has_own_keys(source)
        too_many = hasattr(source.dataset, "sample_key") and (source.length or 0) > _MAX_CHECKED
        unchecked |= source.keys_in_samples or too_many
        if source.iterable:
            found = {key for key in wanted if key.isdecimal()}
        else:
            found = set() if too_many else set(indices_of(source, wanted).values())
        for key in sorted(found):
            if homes.setdefault(key, name) != name:
                example = f"{{{name}: [{key}]}}"
                raise ConfigError(
                    f"both {homes[key]} and {name} have a sample {key}. Name the source, as in {example}."
                )
    if not unchecked and (unknown := wanted - homes.keys()):
        advice = "`drawbar samples CONFIG --step N` shows the keys of a step."
        raise ConfigError(f"no sample of {' or '.join(sources)} has the key '{min(unknown)}'. {advice}")
