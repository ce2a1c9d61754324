"""Which files a `path` names: folders, patterns, hive partitions and Delta Lake's log."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from fsspec.utils import glob_translate

import drawbar
from drawbar_tables.files import HIDDEN, DataFile
from drawbar_tables.options import Format

T = TypeVar("T")
Item = TypeVar("Item")
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NOT_PLAIN_FILES = {
    r"(^|/)(\.hoodie(/|$)|metadata/.*\.metadata\.json$)": "a Hudi or Iceberg table, whose files include deleted rows. "
    "Export it as plain Parquet.",
    r"(^|/)data-\d+-of-\d+\.arrow$": "what `save_to_disk` wrote. Use `datasets:load_from_disk`, or `to_parquet`.",
}


def find_files(path: Paths, format: Format | None, shell_patterns: bool) -> list[DataFile]:
    """With `shell_patterns`, a pattern's files are sorted as plain text, and may start with an underscore."""
    entries = [path] if isinstance(path, str | os.PathLike) else path
    files = [file for entry in entries for file in _expand(os.fspath(entry), format, shell_patterns)]
    if not files:
        raise drawbar.ConfigError("names no file", "path")
    for key in {key for file in files for key in file.partition}:
        values = _parse_partition({file.partition.get(key) for file in files} - {None})
        for file in files:
            file.partition = {name: values.get(text) if name == key else text for name, text in file.partition.items()}
    return files


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `part2` before `part10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def in_threads(function: Callable[[Item], T], items: Sequence[Item], url: str, threads: int = 16) -> list[T]:
    """For requests to the store of `url`. One thread, if its client has a single connection."""
    with ThreadPoolExecutor(1 if re.match("s?ftp:|ssh:|smb:", url) else threads) as pool:
        return list(pool.map(function, items))


def _expand(entry: str, format: Format | None, shell_patterns: bool) -> list[DataFile]:
    literal = DataFile(entry)
    if literal.info and literal.info["type"] != "directory":
        return [literal]
    if literal.info:
        folder, listing = literal.location, list(literal.location.find(_holds_no_data))
        names = _data_files(folder, listing, format)
        splits = {match[1] for name in names if (match := re.search(r"(train|test|validation)-\d+-of-\d+\.", name))}
        if len(splits) > 1:
            advice = f"Choose one, as in '{literal}/**/{min(splits)}-*'."
            raise drawbar.ConfigError(f"{literal} holds the splits {' and '.join(sorted(splits))}. {advice}", "path")
        problem = f"the folder {literal} holds no {format or 'Parquet, CSV or JSON'} file"
    elif split := _split_pattern(entry, literal):
        folder, pattern = split
        may_skip = partial(_holds_no_data, pattern=pattern, with_hidden=shell_patterns)
        listing = list(folder.find(may_skip)) if "/" in pattern else folder.names()
        names, problem = _matches(folder, pattern, listing, format, shell_patterns), f"no file matches {literal}"
    else:
        raise drawbar.ConfigError(f"cannot open {literal}: not found", "path")
    for marker, what in _NOT_PLAIN_FILES.items():
        if literal.info and any(re.search(marker, name) for name in listing):
            raise drawbar.ConfigError(f"{literal} holds {what}", "path")
    files = []
    for name in _without_deleted(folder, names, listing):
        files.append(file := DataFile((folder / name).url))
        file.partition = {
            unquote(key): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text)
            for key, text in re.findall(r"([^/=]+)=([^/]*)/", name)
        }
    if not files:
        raise drawbar.ConfigError(problem, "path")
    return files


def _holds_no_data(folder: str, pattern: str = "**", with_hidden: bool = False) -> bool:
    """Whether it need not be listed, and so may be unreadable."""
    if re.search(r"(^|/)(_delta_log$|\.hoodie(/|$))", folder):  # they tell which of the files beside them count
        return False
    if HIDDEN.search(folder) and not with_hidden:
        return True
    names, segments = folder.split("/"), pattern.split("/")
    for name, segment in zip(names, segments, strict=False):
        if segment == "**":
            return False
        if name != segment and not re.match(glob_translate(segment), name):
            return True
    return len(names) >= len(segments)


def _data_files(folder: drawbar.Location, names: list[str], format: Format | None) -> list[str]:
    formats = {name: DataFile((folder / name).url).format for name in names if not HIDDEN.search(name)}
    return sorted((name for name, found in formats.items() if found and format in (None, found)), key=natural_order)


def _split_pattern(entry: str, literal: DataFile) -> tuple[drawbar.Location, str] | None:
    """The folder to list and the pattern below it. A folder that exists, such as `exp[1]`, is no pattern."""
    if literal.is_http:
        entry = entry.partition("?")[0]
    host = re.match(r"\w+://[^/]*@[^/]*|", entry)  # a password may have any character
    for segment in re.compile(r"[^/]*[*?\[][^/]*").finditer(entry, host.end() if host else 0):
        if not DataFile(entry[: segment.end()]).info:
            return drawbar.Location(entry[: segment.start()] or "."), entry[segment.start() :].rstrip("/")
    return None


def _matches(
    folder: drawbar.Location, pattern: str, listing: list[str], format: Format | None, shell_patterns: bool
) -> list[str]:
    existing = {segment for name in listing for segment in name.split("/")}
    pattern = "/".join(glob.escape(segment) if segment in existing else segment for segment in pattern.split("/"))
    names = [
        name
        for name in filter(re.compile(glob_translate(pattern)).match, listing)
        if not HIDDEN.search(name) or (shell_patterns and re.search(r"(^|/)(?!\.)[^/]*\.jsonl[^/]*$", name))
    ]
    names.sort(key=None if shell_patterns else natural_order)
    if "/" in pattern:
        return names
    found = []
    kinds = in_threads(lambda name: DataFile((folder / name).url).info.get("type"), names, str(folder))
    for name, kind in zip(names, kinds, strict=True):  # Spark writes a folder where others write a file
        inside = [f"{name}/{child}" for child in (folder / name).find(_holds_no_data)] if kind == "directory" else None
        found += [name] if inside is None else _without_deleted(folder, _data_files(folder, inside, format), inside)
    return found


def _without_deleted(folder: drawbar.Location, names: list[str], listing: list[str]) -> list[str]:
    """A Delta table keeps the files of its earlier versions, and only its log says which are current."""
    roots = {f"{folder.url}/{match[1]}" for name in listing if (match := re.match(r"(|.*/)_delta_log(/|$)", name))}
    if partition := re.fullmatch(r"(.*?/)([^/=]+=[^/]*/?)+", folder.url):
        roots.add(partition[1])
    for root in roots:
        log = drawbar.Location(f"{root}_delta_log")
        if not (commits := [name for name in log.names() if re.fullmatch(r"\d+\.json", name)]):
            continue
        text = b"\n".join((log / name).read() for name in commits)
        if int(commits[0].partition(".")[0]) or re.search(rb'"deletionVector": ?\{|delta\.columnMapping\.phys', text):
            problem = "has deletion vectors, renamed columns or expired commits. Export it as plain Parquet."
            raise drawbar.ConfigError(f"the Delta table of {log} {problem}", "path")
        actions = (action for line in text.splitlines() if line.strip() for action in json.loads(line).items())
        last = {root + unquote(details["path"]): kind for kind, details in actions if kind in ("add", "remove")}
        urls = {name: (folder / name).url for name in names}
        names = [name for name, url in urls.items() if not url.startswith(root) or last.get(url) == "add"]
    return names


def _parse_partition(texts: set[Any]) -> dict[str, Any]:
    """Numbers or booleans, if all values are and none would change, as `007` would."""
    with suppress(ValueError):
        values = {text: json.loads(text.lower()) for text in texts}
        if all(isinstance(value, int | float) and str(value).lower() == text.lower() for text, value in values.items()):
            return values
    return {text: text for text in texts}
