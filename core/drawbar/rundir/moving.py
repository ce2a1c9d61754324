"""Moves a run aside, so that another can start in its `save_dir`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection
from pathlib import PurePosixPath

from drawbar.base import lock
from drawbar.base.deletion import delete_files, delete_if_empty
from drawbar.base.storage import Location, copy_in_store, explaining

_OF_THE_LEASE = (".lease", ".owner")


def move_aside(save_dir: Location, keep: Collection[str], lease_in_s: float) -> Location:
    """All but the entries in `keep` go to a new folder beside it, which is returned. A running job is refused."""
    folder = Location(os.path.realpath(save_dir.path)) if save_dir.is_link() else save_dir
    candidates = (folder.sibling(f"{folder.name}.old-{number}") for number in itertools.count(1))
    held = lock.acquire(save_dir, lease_in_s)
    try:
        aside = next(each for each in candidates if not each.exists())
        with explaining(f"move {save_dir} to {aside}"):
            (_rename if folder.is_local else _copy_and_delete)(folder, aside, keep)
    finally:
        held.release()
    return aside


def _rename(folder: Location, aside: Location, keep: Collection[str]) -> None:
    os.rename(folder.path, aside.path)  # at once, so that a kill does not leave the run in two places
    os.mkdir(folder.path)
    for name in keep:
        os.rename((aside / name).path, (folder / name).path)


def _copy_and_delete(folder: Location, aside: Location, keep: Collection[str]) -> None:
    """Object stores cannot rename. Nothing is deleted before all is copied."""
    paths = [path for path in folder.files() if path.partition("/")[0] not in (*keep, *_OF_THE_LEASE)]
    for path in paths:
        copy_in_store(folder / path, aside / path)
    delete_files(folder, [path for path in paths if path != "config.yaml"])
    for inner in sorted({str(parent) for path in paths for parent in PurePosixPath(path).parents[:-1]}, reverse=True):
        delete_if_empty(folder / inner)
    delete_files(folder, ["config.yaml"])  # last, since it marks what is left as a run
