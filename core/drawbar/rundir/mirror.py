"""`training.artifact_mirror`: a second place for artifacts and the config. It is a copy, so it never fails a run."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from drawbar.base.deletion import delete_files
from drawbar.base.errors import ConfigError, DataError
from drawbar.base.storage import Location, read_record
from drawbar.config.schema import TrainingConfig
from drawbar.rundir.ownership import is_own_config

_OWNER = ".mirror-of"
_log = logging.getLogger("drawbar")


class Mirror:
    """A mirror folder belongs to one run. If the given one is taken, the run uses a subfolder of its own."""

    def __init__(self, root: Location, save_dir: Location) -> None:
        self._root, self._save_dir = root, save_dir
        self._claimed: Location | None = None
        self._unknown: set[str] = set()  # files in the mirror that are not copies of the run's

    @classmethod
    def of(cls, training: TrainingConfig) -> Mirror | None:
        if training.artifact_mirror is None:
            return None
        try:
            root = Location(training.artifact_mirror, retry_in_s=min(training.storage_retry_in_s, 2.0))
        except ConfigError as error:
            raise error.under("training.artifact_mirror") from None
        return cls(root, Location(str(training.save_dir), training.storage_retry_in_s))

    def write(self, path: str, content: bytes) -> None:
        with self._warning(f"copy {path} to"):
            file = self._folder() / path
            if path in self._unknown and (found := file.read_if_present()) not in (None, content):
                (self._folder() / f"set-aside/{path}").write(found or b"")
            self._unknown.discard(path)
            file.write(content)

    def delete(self, paths: Iterable[str]) -> None:
        with self._warning("delete the artifacts after the checkpoint from"):
            delete_files(self._folder(), paths)

    def catch_up(self, folder: Location, name: str) -> None:
        """Copy what is missing: the mirror may be new to this run, or have been unreachable."""
        with self._warning(f"copy earlier {name} to"):
            own, mirrored = set(folder.files()), set((self._folder() / name).files())
            self._unknown = {f"{name}/{path}" for path in mirrored - own}
            for path in sorted(own - mirrored):
                (self._folder() / name / path).write((folder / path).read())

    def _folder(self) -> Location:
        if self._claimed is None:
            address = os.path.realpath(self._save_dir.path) if self._save_dir.is_local else str(self._save_dir)
            owner = os.fsencode(f"{self._run_id()}\n{address}")
            name = re.sub(r"[^\w.-]", "_", str(self._save_dir).rpartition("/")[2])[:60]
            folder = self._root / f"{name}-{hashlib.sha256(owner).hexdigest()[:8]}"
            if not (folder / _OWNER).exists():
                if self._may_use_root(owner):
                    folder = self._root
                else:
                    _log.warning("%s holds other files, so this run is mirrored to %s.", self._root, folder)
            if read_record(folder / _OWNER) != owner:
                (folder / _OWNER).write(owner)
            self._claimed = folder
        return self._claimed

    def _run_id(self) -> str:
        """The address alone would not do: many jobs have the same `save_dir`, each on its own machine."""
        if (stored := read_record(file := self._save_dir / ".mirror-id")) is None:
            file.write(stored := uuid.uuid4().hex.encode())
        return stored.decode(errors="replace").strip()

    def _may_use_root(self, owner: bytes) -> bool:
        config = read_record(self._root / "config.yaml")
        if config is not None and not is_own_config(config):
            return False
        if (found := read_record(self._root / _OWNER)) is not None:
            run_id, _, address = found.partition(b"\n")
            has_moved = run_id == owner.partition(b"\n")[0] and not os.path.exists(address)  # else this is a copy
            return found == owner or has_moved
        if config is not None:  # release 1 recorded no owner
            return config == read_record(self._save_dir / "config.yaml")
        return not any((self._root / name).files() for name in ("artifacts", "eval/artifacts"))

    @contextmanager
    def _warning(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, DataError) as error:
            _log.warning("Could not %s training.artifact_mirror: %s", action, error)
