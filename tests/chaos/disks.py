"""A small disk of a run's own, which can really fill up. Mounting one takes root, as in a container."""

import ctypes
import os
import subprocess
from contextlib import suppress

_NEW_MOUNT_NAMESPACE = 0x20000
_can_mount = False


def prepare():
    """This process gets mounts of its own, which vanish with it."""
    global _can_mount
    if ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0:
        _can_mount = subprocess.run(["mount", "--make-rprivate", "/"], capture_output=True).returncode == 0


class Disk:
    def __init__(self, folder, wanted):
        folder.mkdir(exist_ok=True)
        self.folder, self._ballast, self.is_mounted = folder, folder / "ballast", wanted and _can_mount
        if self.is_mounted:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "chaos", folder], check=True)

    def fill(self, room):
        with suppress(OSError), open(self._ballast, "wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))
        os.truncate(self._ballast, max(self._ballast.stat().st_size - room, 0))

    def make_room(self):
        self._ballast.unlink(missing_ok=True)

    def close(self):
        """The files stay, for the study of a failure."""
        if self.is_mounted:
            subprocess.run(["cp", "-a", self.folder, f"{self.folder}-copy"], check=True)
            subprocess.run(["umount", "--lazy", self.folder], check=True)
