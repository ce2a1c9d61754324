"""Gets each shard's index, and a local copy of what cannot be read in place."""

from __future__ import annotations

import functools
import logging
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import drawbar
from drawbar_webdataset import index as indexes
from drawbar_webdataset import tar
from drawbar_webdataset.cache import Cache, CacheError, Fill, TooLarge, entry_name, private_salt, show_size
from drawbar_webdataset.index import Index, Summary
from drawbar_webdataset.listing import Entry
from drawbar_webdataset.progress import Progress
from drawbar_webdataset.shard_file import CHUNK_SIZE, ShardFile
from drawbar_webdataset.urls import is_pipe, is_plain_file, printable, reading_errors, redacted

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_CACHE_SIZE = "50GB"
DEFAULT_RETRY_IN_S = 30.0
REINDEX = "If it was changed on purpose, write the manifest again with `drawbar shards index`."
FULL_CHECK_BYTES = 256_000_000
"""At the start of a job, data up to this size is checked in full, and larger data by samples."""

_THREADS = 8
_MAX_PENDING = 1024
_FETCHES_REMEMBERED, _THRASHING_FETCHES = 4096, 4
_log = logging.getLogger("drawbar.webdataset")


class Store:
    """Cache entries are named after a shard's size and version.

    A command's output, and a file on some web servers, has no version. Its entries are trusted only if they were
    written since this object was created.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, limit: int, retry_in_s: float) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.path.abspath(os.path.expanduser(folder or f"{home}/drawbar/webdataset"))
        self.limit, self.retry_in_s, self._folder = limit, retry_in_s, folder
        self._created_ns = time.time_ns()
        self.data = Cache(f"{folder}/data", limit)
        self._indexes = Cache(f"{folder}/indexes-v{indexes.FORMAT_VERSION}")
        self._fetches: Counter[str] = Counter()
        self._warned: set[str] = set()

    def file(self, entry: Entry) -> ShardFile:
        file = ShardFile(entry.url, self.retry_in_s)
        if entry.size is not None and (size := file.stat.size) not in (None, entry.size):
            state = "is truncated or was changed" if (size or 0) < entry.size else "was changed"
            raise drawbar.DataError(f"{entry.name} {state}: it has {size:,} bytes, its manifest says {entry.size:,}.")
        return file

    def index(self, entry: Entry, file: ShardFile) -> Index:
        """From the cache, from beside the manifest, or else from the shard."""
        if not file.stat.version and self._indexes.is_older(self.cache_name(file), self._created_ns):
            self._indexes.remove(self.cache_name(file))
        index = None
        if file.stat.version and entry.index_folder and is_plain_file(entry.index_folder):
            index = self._from_manifest(entry)
        index = index or self._cached(file, lambda: self._load_or_scan(entry, file))
        if entry.samples not in (None, index.summary.samples) and not entry.indexed_at_start:
            index = self.scan(file, keep_documents=True)  # a manifest may count a README as a sample
        check_against(entry, index.summary)
        return index

    def index_all(self, entries: Sequence[Entry]) -> dict[str, Summary]:
        """The summary of each of `entries`, by URL."""
        found = self._reusable_summaries([entry for entry in entries if is_pipe(entry.url)])
        entries = [entry for entry in entries if entry.url not in found]
        # Ranks that share the cache share the work, if each starts at another shard.
        start = random.SystemRandom().randrange(len(entries) or 1)
        turn = [*entries[start:], *entries[:start]]
        with Progress("Indexing shards", len(turn)) as progress:
            for url, summary in thread_map(
                lambda e: (e.url, self.index(e, self.file(e)).summary), turn, threads_for(turn)
            ):
                found[url] = summary
                progress.advance()
        return found

    def scan(self, file: ShardFile, keep_documents: bool = False) -> Index:
        try:
            if file.stat.size == 0:
                _log.warning("%s has 0 bytes, and is taken for an empty shard.", file.name)
                return indexes.from_members([], 0, False)
            size = file.stat.size
            if size and size > self.limit // 2 and not file.path and not file.is_compressed():
                members = tar.scan(lambda count, at: file.read(at, min(at + max(count, CHUNK_SIZE), size)), size)
                return indexes.from_members(members, size, False, keep_documents)
            in_place = file.path and not file.is_compressed()
            with reading_errors(file.url):
                descriptor = os.open(file.path, os.O_RDONLY) if file.path and in_place else self.copy(file)
                try:
                    length = os.fstat(descriptor).st_size
                    members = tar.scan(functools.partial(os.pread, descriptor), length)
                finally:
                    os.close(descriptor)
            compressed = length != size
            return indexes.from_members(members, length, compressed, keep_documents)
        except tar.TarError as error:
            self.evict(file)
            raise drawbar.DataError(f"{file.name} {printable(str(error))}.") from None

    def copy(self, file: ShardFile) -> int:
        """A descriptor of the whole tar, uncompressed, for the caller to close."""
        return file.retrying(lambda: self.fetch(file, self.cache_name(file), file.unpack))

    def fetch(self, file: ShardFile, name: str, fill: Fill) -> int:
        def counted(write: Callable[[bytes], None]) -> None:
            fill(write)
            self._count_fetch(file, name)

        try:
            return self.data.open_or_make(name, counted)
        except TooLarge:
            limit = show_size(self.limit)
            raise drawbar.DataError(f"{file.name} does not fit into the cache of {limit}. Raise cache_size.") from None

    def evict(self, file: ShardFile) -> None:
        self._indexes.remove(self.cache_name(file))
        self.data.remove(self.cache_name(file))

    def cache_name(self, file: ShardFile) -> str:
        if file.path:
            return entry_name(file.path, *file.stat)
        # The same command may give other data in another folder, or with other variables.
        identity = (os.getcwd(), os.path.expandvars(file.url)) if is_pipe(file.url) else file.url
        return entry_name(self._salt if is_pipe(file.url) or file.name != file.url else b"", identity, *file.stat)

    def range_prefix(self, file: ShardFile) -> str:
        """What the cache names of the file's byte ranges are derived from."""
        return self.cache_name(file) if file.stat.version else entry_name(self.cache_name(file), self._created_ns)

    @functools.cached_property
    def _salt(self) -> bytes:
        return private_salt(self._folder)

    def _reusable_summaries(self, pipes: Sequence[Entry]) -> dict[str, Summary]:
        """Above `FULL_CHECK_BYTES`, the counts of an earlier job are reused if its first and last shard are unchanged.

        Each of the others is compared with its summary when it is fetched.
        """
        earlier = {}
        for entry in pipes:
            if (descriptor := self._indexes.open(self.cache_name(self.file(entry)))) is not None:
                with open(descriptor, "rb") as cached:
                    if index := indexes.from_bytes(cached.read()):
                        earlier[entry] = index.summary
        if sum(summary.length for summary in earlier.values()) <= FULL_CHECK_BYTES:
            return {}
        if any(self.index(e, self.file(e)).summary != earlier[e] for e in evenly_spaced(list(earlier), 2)):
            return {}
        return {entry.url: summary for entry, summary in earlier.items()}

    def _load_or_scan(self, entry: Entry, file: ShardFile) -> Index:
        if not file.stat.version:
            self.data.remove(self.cache_name(file))
        # A file of unknown size is fetched whole anyway, and scanning it checks it against the manifest.
        return (None if file.stat.size is None else self._from_manifest(entry)) or self.scan(file)

    def _cached(self, file: ShardFile, make: Callable[[], Index]) -> Index:
        made: list[Index] = []

        def fill(write: Callable[[bytes], None]) -> None:
            made.append(make())
            write(made[0].to_bytes())

        while not made:
            try:
                with open(self._indexes.open_or_make(self.cache_name(file), fill), "rb") as cached:
                    cached.seek(0)
                    if not made and (index := indexes.from_bytes(cached.read())):
                        return index
            except CacheError as error:
                index = made[0] if made else make()
                self._warn_once("unwritable", f"Indexes are not kept: {error}")
                return index
            if not made and not self._indexes.remove(self.cache_name(file)):
                return make()
        return made[0]

    def _from_manifest(self, entry: Entry) -> Index | None:
        if not entry.index_folder or not entry.digest:
            return None
        url = f"{entry.index_folder}/{index_name(entry.digest, entry.size)}"
        with reading_errors(url):
            content = drawbar.Location(url, self.retry_in_s).read_if_present()
        if content is None:
            return None
        if (index := indexes.from_bytes(content)) is None:
            problem = f"{redacted(url)} is damaged, or was written by a newer drawbar-webdataset"
            self._warn_once("unusable", f"{problem}. Shards with such an index are indexed again, into the cache.")
        return index

    def _count_fetch(self, file: ShardFile, name: str) -> None:
        if len(self._fetches) > _FETCHES_REMEMBERED:
            self._fetches.clear()
        self._fetches[name] += 1
        if self._fetches[name] == _THRASHING_FETCHES:
            advice = f"since the cache of {show_size(self.limit)} is full. Raise cache_size, or lower lanes."
            self._warn_once("small", f"{file.name} is fetched again and again, {advice}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", message)


def check_against(entry: Entry, summary: Summary) -> None:
    if entry.indexed_at_start and entry.digest != summary.digest:
        raise drawbar.DataError(f"{entry.name} was changed since it was indexed. Start the job again to re-index it.")
    if entry.samples not in (None, summary.samples):
        counts = f"{summary.samples:,} samples, but its manifest says {entry.samples:,}"
        raise drawbar.DataError(f"{entry.name} holds {counts}. {REINDEX}")
    if entry.digest not in (None, summary.digest):
        raise drawbar.DataError(f"{entry.name} holds other samples than its manifest says. {REINDEX}")


def index_name(digest: str, size: int | None) -> str:
    return f"{digest}-{size or 0}.idx"


def evenly_spaced(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of `items`, from the first to the last. `count` is 2 or more."""
    if len(items) <= count:
        return items
    return [items[(len(items) - 1) * part // (count - 1)] for part in range(count)]


def threads_for(entries: Iterable[Entry]) -> int:
    """Threads hide the latency of a store, but only slow down the reading of headers."""
    return 1 if all(is_plain_file(entry.url) for entry in entries) else _THREADS


def thread_map(work: Callable[[T], R], items: Sequence[T], threads: int = _THREADS) -> Iterator[R]:
    """`map`, in threads that end with it, so that none is running when workers are forked."""
    if threads == 1 or len(items) < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        for start in range(0, len(items), _MAX_PENDING):
            yield from pool.map(work, items[start : start + _MAX_PENDING])
    finally:
        pool.shutdown(cancel_futures=True)
