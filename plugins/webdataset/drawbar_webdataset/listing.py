"""Resolves the `shards` option to a list of shards, and reads the manifests that it names."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import drawbar
from drawbar_webdataset.patterns import MAX_SHARDS, expand, too_many_shards
from drawbar_webdataset.urls import is_pipe, printable, reading_errors, redacted, without_query

MANIFEST_VERSION = 1

_MAX_NESTING, _MAX_INCLUDES = 8, 10_000
_MAX_INTEGER = 9 * 10**12  # times MAX_SHARDS, a sample count still fits into 64 bits
_log = logging.getLogger("drawbar.webdataset")

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Entry(NamedTuple):
    """A shard, with whatever a manifest says of it."""

    url: str
    samples: int | None = None
    size: int | None = None
    digest: str | None = None
    md5: str | None = None
    index_folder: str | None = None
    indexed_at_start: bool = False
    """The count and digest come from the start of this job, and not from a manifest."""

    @property
    def name(self) -> str:
        """For messages."""
        return redacted(self.url)


class Lister:
    def __init__(self, retry_in_s: float, allow_pipe: bool) -> None:
        self._retry_in_s, self._allow_pipe = retry_in_s, allow_pipe
        self._stated_totals: list[tuple[str, int, list[Entry]]] = []
        self._includes = 0

    def modalities(self, shards: Patterns | Mapping[str, Patterns]) -> dict[str, list[Entry]]:
        """The shards of each modality. Ordinary shards are the modality without a name."""
        if not isinstance(shards, Mapping):
            found = self._all(shards)
        else:
            parts = {name: self._all(patterns) for name, patterns in shards.items()}
            found = {f"{name}.{sub}".rstrip("."): entries for name in parts for sub, entries in parts[name].items()}
        if not found or not all(found.values()):
            raise drawbar.ConfigError("names no shard", "shards")
        if len({len(entries) for entries in found.values()}) > 1:
            counts = ", ".join(
                f"{printable(name) or 'unnamed'} has {len(entries):,}" for name, entries in found.items()
            )
            raise drawbar.ConfigError(f"each modality needs as many shards, but {counts}", "shards")
        return found

    def compare_totals(self, counts: Mapping[str, int]) -> None:
        for url, stated, entries in self._stated_totals:
            if (total := sum(counts[entry.url] for entry in entries)) != stated:
                _log.warning(
                    "%s states %d samples, but its shards hold %d. All are used.", redacted(url), stated, total
                )

    def read_json(self, url: str) -> dict[str, Any]:
        with reading_errors(url):
            content = self._at(url).read()
        try:
            document = json.loads(content)  # from bytes, it also takes UTF-16 and a byte order mark
        except (ValueError, RecursionError) as error:
            raise drawbar.DataError(f"{redacted(url)} is not JSON: {error}") from None
        if isinstance(document, dict):
            _refuse_newer(document, url)  # first, as it may have none of the keys that are known here
        if not isinstance(document, dict) or not document.keys() & {"shardlist", "datasets", "data_list"}:
            raise drawbar.DataError(
                f"{redacted(url)} is neither a wids index (`shardlist`) nor a wdinfo.json (`data_list`)"
            )
        return document

    def _all(self, patterns: Patterns) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
            for url in expand(os.fspath(pattern), self._retry_in_s):
                for name, entries in (self._manifest(url) if is_manifest(url) else {"": [Entry(url)]}).items():
                    found.setdefault(name, []).extend(entries)
                    if len(found[name]) > MAX_SHARDS:
                        raise too_many_shards(os.fspath(pattern))
        return found

    def _manifest(self, url: str) -> dict[str, list[Entry]]:
        document = self.read_json(url)
        found = self._wdinfo(url, document) if "data_list" in document else self._wids(url, document, 0)
        for entry in (entry for entries in found.values() for entry in entries):
            self._check_command(entry.url, url)
        return found

    def _wids(self, url: str, document: dict[str, Any], depth: int) -> dict[str, list[Entry]]:
        own = _typed(document, "drawbar", dict, url) or {}
        if depth > _MAX_NESTING:
            raise drawbar.DataError(f"{redacted(url)} includes itself")
        if depth:
            self._includes += 1
        if self._includes > _MAX_INCLUDES:
            raise drawbar.DataError(f"{redacted(url)}: more than the limit of {_MAX_INCLUDES:,} manifests are included")
        folder = _folder_of(url)
        indexes = _join(folder, name) if (name := _typed(own, "indexes", str, url)) else None
        rows = _typed(document, "shardlist", list, url) or []
        entries = [_entry(row, indexes, url, number) for number, row in enumerate(rows)]
        base = _typed(document, "base", str, url)
        if entries:
            bases = [_join(folder, base)] if base else [folder] if own else [folder, ""]
            base = self._first_containing(bases, entries[0].url) or bases[0]
            entries = [Entry(_join(base, entry.url), *entry[1:]) for entry in entries]
        for part in _typed(document, "datasets", list, url) or []:
            if not isinstance(part, dict):
                raise drawbar.DataError(f"{redacted(url)}: each of `datasets` must be an object")
            _refuse_newer(part, url)
            source = _join(folder, name) if (name := _typed(part, "source_url", str, url)) else None
            entries += self._wids(source or url, self.read_json(source) if source else part, depth + 1)[""]
            if len(entries) > MAX_SHARDS:
                raise too_many_shards(url)
        return {"": entries}

    def _wdinfo(self, url: str, document: dict[str, Any]) -> dict[str, list[Entry]]:
        """Its `chunk_size` is what a shard was meant to hold, so the shards are counted all the same."""
        names, keys = (_typed(document, key, list, url) or [] for key in ("data_list", "data_keys"))
        if not names or not all(isinstance(name, str) for name in names + keys):
            raise drawbar.DataError(
                f"{redacted(url)}: `data_list` must list the shards' names, and `data_keys` folders"
            )
        root, folder = _typed(document, "root", str, url) or "", _folder_of(url)
        self._check_command(root, url)
        bucket = re.match(r"\w+://[^/]+/", url)
        # The root may start from the file, from its bucket or from the working folder; or the data was moved.
        bases = [_join(folder, root), bucket[0] + root.lstrip("/") if bucket and "://" not in root else root, folder]
        if (base := self._first_containing(bases, names[0], must_look=True)) is not None:
            found = {"": [Entry(_join(base, name)) for name in names]}
        elif keys and (base := self._first_containing(bases, f"{keys[0]}/{names[0]}", must_look=True)) is not None:
            found = {key: [Entry(_join(base, f"{key}/{name}")) for name in names] for key in keys}
        else:
            missing = redacted(_join(bases[0], names[0]))
            raise drawbar.DataError(f"{redacted(url)} lists {missing}, which does not exist. Check its `root`.")
        if (total := _integer(document, "total_key_count", url)) is not None:
            self._stated_totals.append((url, total, next(iter(found.values()))))
        return found

    def _first_containing(self, bases: list[str], name: str, must_look: bool = False) -> str | None:
        if len(bases) == 1 and not must_look:
            return bases[0]
        for base in dict.fromkeys(bases):
            with reading_errors(url := _join(base, name)):
                if is_pipe(url) or self._at(url).exists():
                    return base or "."
        return None

    def _check_command(self, url: str, manifest: str) -> None:
        if is_pipe(url) and not self._allow_pipe:
            advice = "Read the manifest, and set allow_pipe if you trust it."
            raise drawbar.DataError(f"{redacted(manifest)} asks to run a command: {redacted(url)}. {advice}")

    def _at(self, url: str) -> drawbar.Location:
        return drawbar.Location(url, self._retry_in_s)


def _refuse_newer(document: dict[str, Any], url: str) -> None:
    own = _typed(document, "drawbar", dict, url) or {}
    for version, known in (
        (_integer(document, "wids_version", url), 1),
        (_integer(own, "version", url), MANIFEST_VERSION),
    ):
        if version and version > known:
            versions = f"version {version}, and this release reads up to {known}"
            raise drawbar.DataError(f"{redacted(url)} has a newer format: {versions}. Upgrade drawbar-webdataset.")


def _entry(row: Any, indexes: str | None, url: str, number: int) -> Entry:
    if not isinstance(row, dict) or not isinstance(row.get("url"), str):
        raise drawbar.DataError(f"{redacted(url)}: entry {number} of `shardlist` has no `url`")
    samples, size = _integer(row, "nsamples", url), _integer(row, "filesize", url)
    digest = _typed(row, "digest", str, url) if indexes else None
    if digest and not re.fullmatch("[0-9a-f]+", digest):  # it becomes a file name
        raise drawbar.DataError(f"{redacted(url)}: the `digest` of entry {number} must be hexadecimal")
    return Entry(row["url"], samples, size, digest, _typed(row, "md5sum", str, url), indexes)


def _integer(document: dict[str, Any], key: str, url: str) -> int | None:
    """Also takes `7.0` and `"7"`, as tables export them."""
    value = document.get(key)
    if value is None or (type(value) is int and 0 <= value <= _MAX_INTEGER):
        return value
    if match := re.fullmatch(r"(\d{1,12})(\.0)?", str(value)):
        return int(match[1])
    whose = f" of {redacted(str(document['url']))}" if "url" in document else ""
    raise drawbar.DataError(
        f"{redacted(url)}: `{key}`{whose} must be a whole number up to {_MAX_INTEGER:.0e}, not {value!r:.40}"
    )


def _typed(document: dict[str, Any], key: str, kind: type, url: str) -> Any:
    if not isinstance(value := document.get(key), kind | None):
        expected = {"str": "text", "list": "a list", "dict": "an object"}[kind.__name__]
        raise drawbar.DataError(f"{redacted(url)}: `{key}` must be {expected}")
    return value


def is_manifest(url: str) -> bool:
    return not is_pipe(url) and without_query(url).lower().endswith(".json")


def _folder_of(url: str) -> str:
    return url[: without_query(url).rfind("/") + 1]


def _join(base: str, name: str) -> str:
    if not base or name.startswith(("/", "pipe:")) or "://" in name:
        return name
    return base + name.removeprefix("./") if base[-1] == "/" else f"{base}/{name.removeprefix('./')}"
