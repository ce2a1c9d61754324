"""Folders that cannot be listed."""

import os
from pathlib import Path


def deny_listing(monkeypatch, *names):
    """Permissions would not stop root."""
    scandir = os.scandir

    def refusing(path):
        if Path(path).name in names:
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
