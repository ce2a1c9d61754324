"""A folder of files that all processes of a machine share. Each file is written once, atomically."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import drawbar

_KEPT_SHARE = 0.85  # eviction lists the folder, so free more than one file needs
_USAGE_FILE = ".drawbar-usage"
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}

Fill = Callable[[Callable[[bytes], None]], None]
"""Makes a file's content, and passes it chunk by chunk to its argument."""


class CacheError(drawbar.StorageError):
    """The cache's folder cannot be written."""


class TooLarge(Exception):
    """One file alone exceeds the limit."""


class _NoRoom(Exception):
    """Files that others are still writing take up the room. `other_writer` is a descriptor of one of them."""

    def __init__(self, other_writer: int) -> None:
        self.other_writer = other_writer


class Cache:
    """Beyond `limit` bytes, the least recently used files are evicted. One that is open stays readable.

    Unfinished files count too. A writer that finds no room beside them discards what it has written, waits for one of
    them, and starts again. It holds no bytes while it waits, so writers cannot deadlock.
    """

    def __init__(self, folder: str, limit: int | None = None, mode: int = 0o666) -> None:
        self.folder, self.limit, self._mode = folder, limit, mode

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}")

    def is_older(self, name: str, time_ns: int) -> bool:
        """Whether the file was written before `time_ns`. Only for a cache without a limit, where use leaves no time."""
        try:
            return os.stat(f"{self.folder}/{name}").st_mtime_ns < time_ns
        except OSError:
            return False

    def open(self, name: str) -> int | None:
        """A descriptor for the caller to close; `None` if there is no such file."""
        try:
            descriptor = os.open(f"{self.folder}/{name}", os.O_RDONLY)
        except OSError:
            return None
        if self.limit is not None:
            with suppress(OSError):
                os.utime(descriptor, ns=(now := time.time_ns(), now))
        return descriptor

    def open_or_make(self, name: str, fill: Fill) -> int:
        """Of concurrent callers, one calls `fill` and the others wait for it."""
        path = f"{self.folder}/{name}"
        while (descriptor := self.open(name)) is None:
            with self._locked(f"{path}.part") as part:
                if not _is_at(part, f"{path}.part"):
                    continue  # the previous holder of the lock has finished or failed
                try:
                    if (descriptor := self.open(name)) is not None:
                        os.remove(f"{path}.part")
                        break
                    os.ftruncate(part, 0)  # a killed process may have left some
                    self._fill(part, fill)
                    with suppress(OSError):
                        os.utime(part, ns=(now := time.time_ns(), now))  # the file system's own clock may lag
                except BaseException:
                    with suppress(OSError):
                        os.remove(f"{path}.part")
                    raise
                with self._usage_file():  # otherwise a scan of the folder could miss the file under both names
                    os.replace(f"{path}.part", path)
                return os.dup(part)
        return descriptor

    def remove(self, name: str) -> bool:
        with suppress(OSError):
            os.remove(f"{self.folder}/{name}")
            return True
        return False

    def _fill(self, part: int, fill: Fill) -> None:
        while True:
            try:
                return fill(lambda chunk: self._append(part, chunk))
            except _NoRoom as no_room:
                with open(no_room.other_writer, "rb") as other_writer:
                    fcntl.flock(other_writer, fcntl.LOCK_SH)

    def _append(self, part: int, chunk: bytes) -> None:
        with self._writing(), self._usage_file() as usage:
            if usage is not None:
                self._reserve(usage, part, len(chunk))
            rest = memoryview(chunk)
            while rest:
                rest = rest[os.write(part, rest) :]

    def _usage_file(self) -> AbstractContextManager[int | None]:
        """Locks the file with an upper bound on the bytes in use. Only its holder may let the folder grow."""
        return nullcontext() if self.limit is None else self._locked(f"{self.folder}/{_USAGE_FILE}")

    def _reserve(self, usage: int, part: int, size: int) -> None:
        assert self.limit is not None
        if os.fstat(part).st_size + size > self.limit:
            raise TooLarge
        counted = os.pread(usage, 8, 0)
        used = int.from_bytes(counted)
        if not counted or used + size > self.limit:
            used = self._shrink(int(self.limit * _KEPT_SHARE) - size)
        if used + size > self.limit:
            other_writer = self._largest_beside(part)
            if other_writer is not None:
                os.ftruncate(part, 0)
                os.lseek(part, 0, os.SEEK_SET)
                raise _NoRoom(other_writer)
        os.pwrite(usage, (used + size).to_bytes(8), 0)

    def _entries(self) -> list[tuple[os.stat_result, str]]:
        entries = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if _is_entry_name(entry.name.removesuffix(".part")):
                    entries.append((entry.stat(), entry.path))
        return entries

    def _shrink(self, target: int) -> int:
        """Remove files down to `target` bytes, except those being written, and return the size left."""
        entries = self._entries()
        used = sum(status.st_size for status, _ in entries)
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if used <= target:
                break
            with suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as file:
                if path.endswith(".part"):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # fails unless its writer was killed
                if _is_at(file.fileno(), path):
                    os.remove(path)
                    used -= status.st_size
        return used

    def _largest_beside(self, part: int) -> int | None:
        """A descriptor; `None` if the others have failed or been removed since they were counted."""
        own = os.fstat(part)
        for status, path in sorted(self._entries(), key=lambda entry: -entry[0].st_size):
            if status.st_size and not os.path.samestat(status, own):
                with suppress(FileNotFoundError):
                    return os.open(path, os.O_RDONLY)
        return None

    @contextmanager
    def _locked(self, path: str) -> Iterator[int]:
        """The system frees the lock of a process that dies."""
        with self._writing():
            os.makedirs(self.folder, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, self._mode)
        try:
            with self._writing():
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it with duplicates of the descriptor
            os.close(descriptor)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except CacheError:
            raise
        except OSError as error:
            raise CacheError(
                f"cannot write to the cache {self.folder}: {error.strerror}. Set cache_dir, or lower cache_size."
            ) from None


def entry_name(*parts: object) -> str:
    """Ends in its own checksum, so that eviction can tell the cache's files from any others in the folder."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
    return digest + _check_digits(digest)


def _is_entry_name(name: str) -> bool:
    return name[24:] == _check_digits(name[:24])


def _check_digits(digest: str) -> str:
    return hashlib.blake2b(os.fsencode(digest), digest_size=8, person=b"drawbar").hexdigest()


def private_salt(folder: str) -> bytes:
    """Random bytes that only this user can read. With them, a name made from a URL cannot confirm a guessed secret."""
    try:
        with open(Cache(folder, mode=0o600).open_or_make(entry_name("salt", os.getuid()), _write_salt), "rb") as file:
            return os.pread(file.fileno(), 32, 0)
    except CacheError:
        return secrets.token_bytes(32)


def _write_salt(write: Callable[[bytes], None]) -> None:
    write(secrets.token_bytes(32))


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `500MB` or `2 GiB`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or (count := int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])) < 1:
        raise ValueError(f"expected a size such as 500MB or 20GB, got {size!r}")
    return count


def show_size(size: int) -> str:
    if size == 1:
        return "1 byte"
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}".replace("1e+03", "1000")


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False
