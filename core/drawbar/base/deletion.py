"""All deleting in run directories, checkpoints and outputs.

Callers name each file, from a manifest or record of Drawbar's own. Nothing here matches a pattern, descends into a
folder or follows a link, so a user's files stay wherever they are.
"""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from drawbar.base.local_files import is_temporary
from drawbar.base.storage import Location, check_guards, explaining

_THREADS = 16


def delete_files(root: Location, paths: Iterable[str]) -> None:
    """Delete these files below `root`. A path that leads out of it, by `..` or through a link, is skipped."""
    files = [root / path for path in paths if _is_inside(root, path)]
    if root.fs.async_impl and len(files) > _THREADS:  # a checkpoint of many ranks has thousands
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(delete_file, files))
    else:
        for file in files:
            delete_file(file)


def delete_file(file: Location) -> None:
    """Of a link, only the link is deleted."""
    if not (file.is_local and os.path.isdir(file.path)):
        file.remove(recursive=False)


def delete_abandoned(folder: Location) -> None:
    """The unfinished files of writers that were killed. One that is still being written is locked."""
    for name in filter(is_temporary, folder.names() if folder.is_local else ()):
        with suppress(OSError), open((folder / name).path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            delete_file(folder / name)


def delete_if_empty(folder: Location) -> None:
    check_guards(folder)
    if not folder.is_local:
        with suppress(Exception):  # object stores have no folders, and their clients have errors of their own
            if not folder.names():
                folder.fs.rmdir(folder.path)
        return
    with explaining(f"remove {folder}"):
        try:
            os.rmdir(folder.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
                raise


def _is_inside(root: Location, path: str) -> bool:
    parts = path.split("/")
    if {"", ".", ".."} & set(parts):
        return False
    return not any((root / "/".join(parts[:depth])).is_link() for depth in range(1, len(parts)))
