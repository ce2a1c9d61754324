"""`training.artifact_mirror`: a second place for artifacts and the config. It is a copy, so it never fails a run."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from drawbar.base.errors import ConfigError
from drawbar.base.storage import Location
from drawbar.config.schema import TrainingConfig

_log = logging.getLogger("drawbar")


class Mirror:
    def __init__(self, root: Location) -> None:
        self.root = root

    @classmethod
    def of(cls, training: TrainingConfig) -> Mirror | None:
        if training.artifact_mirror is None:
            return None
        try:
            return cls(Location(training.artifact_mirror, retry_in_s=min(training.storage_retry_in_s, 2.0)))
        except ConfigError as error:
            raise error.under("training.artifact_mirror") from None

    def write(self, path: str, content: bytes) -> None:
        with self._warning(f"copy {path} to"):
            (self.root / path).write(content)

    def remove(self, paths: Iterable[str]) -> None:
        with self._warning("remove what a resume took back from"):
            for path in paths:
                (self.root / path).remove()

    def catch_up(self, folder: Location, name: str) -> None:
        """Copy what is missing: the mirror may be new to this run, or have been away."""
        with self._warning(f"copy earlier {name} to"):
            for path in sorted(set(folder.files()) - set((self.root / name).files())):
                (self.root / name / path).write((folder / path).read())

    @contextmanager
    def _warning(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _log.warning("Could not %s training.artifact_mirror: %s", action, error)
