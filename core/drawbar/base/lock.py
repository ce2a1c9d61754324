"""One live job for each `save_dir` or `output`. A killed one leaves nothing to clean up."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress

from drawbar.base.deletion import delete_file
from drawbar.base.errors import ConfigError, DrawbarError, StorageError
from drawbar.base.storage import Denied, Location, set_guard

_held_here: set[str] = set()
_log = logging.getLogger("drawbar")


class FileLock:
    """A POSIX lock. The kernel drops it when the process ends, and forked workers do not inherit it."""

    def __init__(self, save_dir: Location) -> None:
        os.makedirs(save_dir.path, exist_ok=True)
        self._path = os.path.realpath((save_dir / ".lock").path)
        if self._path in _held_here:  # the kernel would let the same process lock twice
            raise _refusal(save_dir, _this_process())
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            holder = os.read(self._descriptor, 200).decode(errors="replace")
            os.close(self._descriptor)
            raise _refusal(save_dir, holder) if error.errno in (errno.EACCES, errno.EAGAIN) else error from None
        _held_here.add(self._path)
        with suppress(OSError):
            if os.pread(self._descriptor, 8, 0) in (b"", b"process "):  # another program's .lock keeps its content
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, _this_process().encode())

    def confirm(self, retry: bool = True) -> None:
        pass

    def release(self) -> None:
        _held_here.discard(self._path)
        os.close(self._descriptor)


class Lease:
    """A file that its holder keeps rewriting. One that does not change for `seconds` is free. No clocks are compared.

    A holder that was stalled or cut off for that long may have a successor, so it looks before it writes again. The
    latest holder is named in a second file, which a late renewal cannot overwrite and which outlasts the successor.
    """

    def __init__(self, save_dir: Location, seconds: float) -> None:
        self._save_dir, self._seconds = save_dir, seconds
        unguarded = Location(save_dir.url, save_dir.retry_in_s)
        self._file, self._owner_file = unguarded / ".lease", unguarded / ".owner"
        self._owner = f"{_this_process()}\n{uuid.uuid4().hex}\n".encode()
        self._released = threading.Event()
        self._wait_out()
        self._renewed_at = time.monotonic()
        self._renew(self._file)
        self._owner_file.write(self._owner)
        time.sleep(min(seconds / 20, 1.0))  # of two that start together, the later write wins and the other sees it
        if rival := self._rival(self._owner_file):
            raise _refusal(save_dir, rival)
        self._thread = threading.Thread(target=self._keep, name="drawbar-lease", daemon=True)
        self._thread.start()
        set_guard(save_dir, self._confirm_if_old)

    def confirm(self, retry: bool = True) -> None:
        if rival := self._rival(self._owner_file if retry else _tried_once(self._owner_file)):
            raise DrawbarError(f"{rival} took over {self._save_dir} while this job was stalled or cut off")

    def release(self) -> None:
        set_guard(self._save_dir, None)
        self._released.set()
        self._thread.join(5)
        with suppress(OSError):  # a lease that cannot be removed runs out by itself
            if not self._thread.is_alive() and not self._rival(_tried_once(self._owner_file)):
                delete_file(_tried_once(self._file))

    def _confirm_if_old(self) -> None:
        if time.monotonic() - self._renewed_at > self._seconds / 2:
            self.confirm()

    def _wait_out(self) -> None:
        if (seen := self._file.read_if_present()) is None:
            return
        _log.warning(
            "%s holds a lease on %s. Waiting up to %g s to see if it is still running.",
            _holder(seen),
            self._save_dir,
            self._seconds,
        )
        # The holder's own term counts, in case it renews more slowly than this trainer would.
        term = seen.rpartition(b" ")[2].decode(errors="replace")
        deadline = time.monotonic() + max(self._seconds, float(term) if term.replace(".", "", 1).isdecimal() else 0)
        while time.monotonic() < deadline:
            time.sleep(min(self._seconds / 20, 1.0))
            if (now := self._file.read_if_present()) is None:
                return
            if now != seen:
                raise _refusal(self._save_dir, _holder(now))

    def _keep(self) -> None:
        while not self._released.wait(self._seconds / 6):
            began = time.monotonic()
            with suppress(OSError):  # the store is unreachable; saving reports it if that lasts
                if self._rival(_tried_once(self._owner_file)):
                    return
                self._renew(_tried_once(self._file))
                self._renewed_at = began

    def _renew(self, file: Location) -> None:
        file.write(self._owner + f"{time.time_ns()} {self._seconds:f}".encode())

    def _rival(self, owner_file: Location) -> str | None:
        content = owner_file.read_if_present()
        return None if content in (None, self._owner) else _holder(content or b"")


def acquire(save_dir: Location, lease_in_s: float, key: str = "training.save_dir") -> FileLock | Lease:
    """`key` is the config key that named the folder."""
    try:
        if save_dir.is_local:
            try:
                return FileLock(save_dir)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # as on some cluster file systems
                    raise
        return Lease(save_dir, lease_in_s)
    except ConfigError as error:
        raise error.under(key) from None
    except OSError as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        message = f"cannot write to {save_dir}: {cause.strerror or cause}"
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(message) from None
        # A folder that is missing or forbidden is a mistake in the config; an outage is not.
        if isinstance(error, StorageError) and not (isinstance(error, Denied) or isinstance(cause, FileNotFoundError)):
            raise
        raise ConfigError(message, key) from None


def _tried_once(file: Location) -> Location:
    return Location(file.url, retry_in_s=0)


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _holder(content: bytes) -> str:
    return content.partition(b"\n")[0].decode(errors="replace")


def _refusal(save_dir: Location, holder: str) -> ConfigError:
    return ConfigError(f"{save_dir} is in use by {holder or 'another job'}. Stop it, or choose another folder.")
