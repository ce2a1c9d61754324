"""Expands brace patterns, globs and folders into shard URLs. A path that exists is never read as a pattern."""

from __future__ import annotations

import os
import posixpath
import re

from braceexpand import braceexpand
from fsspec.utils import glob_translate

import drawbar
from drawbar_webdataset.urls import SHARD_SUFFIX, is_local, is_pipe, reading_errors, redacted, without_query

MAX_SHARDS = 1_000_000

# The webdataset library joins patterns with `::`, and fsspec chains protocols with it.
_SEPARATOR = re.compile(r"(?<=\.tar|r\.gz|\.tgz|\.bz2|r\.xz|\.zst|json)::")


def expand(pattern: str, retry_in_s: float) -> list[str]:
    parts = [_split_literal(part) for part in _SEPARATOR.split(pattern)]
    try:
        if sum(_count_expansions(rest) for _, rest in parts) > MAX_SHARDS:
            raise too_many_shards(pattern)
        urls = [literal + name for literal, rest in parts for name in braceexpand(rest, escape=False)]
    except (ValueError, RecursionError):
        raise drawbar.ConfigError(f"unbalanced braces in {redacted(pattern)}", "shards") from None
    return [match for url in urls for match in _glob(url, retry_in_s)]


def too_many_shards(url: str) -> drawbar.ConfigError:
    return drawbar.ConfigError(f"{redacted(url)} names more than the limit of {MAX_SHARDS:,} shards", "shards")


def _split_literal(pattern: str) -> tuple[str, str]:
    """The longest start of `pattern` that exists as a local path, and the rest."""
    for end in (len(pattern), *(match.end() for match in reversed(list(re.finditer("/", pattern))))):
        if os.path.exists(os.path.expanduser(pattern[:end].removeprefix("file://"))):
            return pattern[:end], pattern[end:]
    return "", pattern


def _count_expansions(pattern: str) -> int:
    """braceexpand builds all of a range before it yields anything, so the size has to be known beforehand."""

    def product(text: str) -> int:
        total = 1
        for count in re.findall(r"\0(\d+)\0", text):
            total = min(total * int(count), MAX_SHARDS + 1)
        return total

    def count_group(match: re.Match[str]) -> str:
        if numbers := re.fullmatch(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?", match[1]):
            count = abs(int(numbers[2]) - int(numbers[1])) // (int(numbers[3] or 1) or 1) + 1
        elif letters := re.fullmatch(r"([A-Za-z])\.\.([A-Za-z])(\.\.-?\d+)?", match[1]):
            count = abs(ord(letters[2]) - ord(letters[1])) + 1
        else:
            count = sum(map(product, match[1].split(",")))
        return f"\0{count}\0"

    groups = 1
    while groups:  # from the innermost braces outwards, each group is replaced by its count between NULs
        pattern, groups = re.subn(r"\{([^{}]*)\}", count_group, pattern)
    return product(pattern)


def _glob(url: str, retry_in_s: float) -> list[str]:
    """fsspec's own glob is not retried on failure, and may answer from a stale listing."""
    if is_pipe(url):
        return [url]
    with reading_errors(url):
        folder, pattern = _split_glob(url, retry_in_s)
        if not pattern and not url.endswith("/") and not os.path.isdir(os.path.expanduser(url)):
            return [url]
        folder = folder if pattern else folder.rstrip("/") + "/"
        names = _candidates(drawbar.Location(folder or ".", retry_in_s), pattern or "*")
    matches = re.compile(glob_translate(pattern or "*")).match
    names = [name for name in names if matches(name) and not posixpath.basename(name).startswith(".")]
    names = [name for name in names if SHARD_SUFFIX.search(name)] or (names if pattern else [])
    if not names:
        raise drawbar.DataError(f"{'no shard matches' if pattern else 'there is no tar file in'} {redacted(url)}")
    return [folder + name for name in names]


def _split_glob(url: str, retry_in_s: float) -> tuple[str, str]:
    """The literal start of `url`, and the rest from the first part that has a wildcard and does not exist as it is."""
    for part in re.finditer(r"(?<![^/])[^/]*[*?[][^/]*", without_query(url)):
        is_host = url[: part.start()].endswith("://")  # with a password, or an IPv6 address
        may_be_literal = is_local(url) or "[" in part[0]
        if not is_host and not (may_be_literal and drawbar.Location(url[: part.end()], retry_in_s).exists()):
            return url[: part.start()], url[part.start() :]
    return url, ""


def _candidates(folder: drawbar.Location, pattern: str) -> list[str]:
    """The paths that may match, found without walking the folders that cannot."""
    first, _, rest = pattern.partition("/")
    if "**" in first:
        return folder.files()
    with reading_errors(folder.url):
        entries = folder.names()
    names = [name for name in entries if re.match(glob_translate(first), name)]
    return [f"{name}/{path}" for name in names for path in _candidates(folder / name, rest)] if rest else names
