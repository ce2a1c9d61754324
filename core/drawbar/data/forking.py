"""A forked worker shares each open file's position with the trainer and the other workers, unless it reopens it."""

from __future__ import annotations

import fcntl
import os
import stat
from contextlib import suppress
from typing import NamedTuple

_DESCRIPTORS = "/proc/self/fd"  # also reaches files that were renamed or deleted


class OpenFile(NamedTuple):
    descriptor: int
    flags: int
    offset: int

    def reopen(self) -> None:
        """Under the same descriptor, so that whatever holds it goes on as before."""
        with suppress(OSError):  # it was closed before the fork
            own = os.open(f"{_DESCRIPTORS}/{self.descriptor}", self.flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
            os.lseek(own, self.offset, os.SEEK_SET)
            os.dup2(own, self.descriptor, os.get_inheritable(self.descriptor))
            os.close(own)


def files_open_for_reading() -> list[OpenFile]:
    """Logs stay shared, or the processes would write over each other's lines."""
    files, outputs = [], set()
    for descriptor in sorted(map(int, os.listdir(_DESCRIPTORS))):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor in (1, 2):
                outputs.add((status.st_dev, status.st_ino))
            is_log = flags & os.O_ACCMODE == os.O_WRONLY or (status.st_dev, status.st_ino) in outputs
            if stat.S_ISREG(status.st_mode) and not is_log:
                files.append(OpenFile(descriptor, flags, os.lseek(descriptor, 0, os.SEEK_CUR)))
    return files
