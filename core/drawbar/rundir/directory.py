"""A training run's directory and its lock. Only rank 0 writes here; all ranks call alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from drawbar.base import lock
from drawbar.base.errors import ConfigError
from drawbar.base.storage import Location
from drawbar.comm.mesh import Mesh
from drawbar.rundir.artifact_files import ArtifactFiles
from drawbar.rundir.metrics_log import MetricsLog
from drawbar.rundir.mirror import Mirror

_HEADING = "# Written by Drawbar at each start of this run.\n"


def is_own_config(content: bytes) -> bool:
    """Whether a run wrote this config.yaml, and not a user."""
    return _HEADING.strip().encode() in content


class RunDirectory:
    def __init__(self, save_dir: Location, mesh: Mesh, mirror: Mirror | None = None) -> None:
        self.metrics = MetricsLog(save_dir / "metrics.jsonl")
        self.artifacts = ArtifactFiles(save_dir / "artifacts", mirror)
        self._changes = MetricsLog(save_dir / "changes.jsonl")
        self._ending = save_dir / ".ending"
        self._save_dir, self._mesh, self._mirror = save_dir, mesh, mirror
        self._lock: lock.FileLock | lock.Lease | None = None

    def refuse_foreign_files(self) -> None:
        """A run replaces config.yaml and truncates metrics.jsonl, so both must be its own."""

        def check() -> None:
            names, config = self._save_dir.names(), (self._save_dir / "config.yaml").read_if_present()
            if config is not None and not is_own_config(config):
                foreign = "config.yaml"
            elif config is None and "metrics.jsonl" in names and "checkpoints" not in names:
                foreign = "metrics.jsonl"
            else:
                return
            message = (
                f"{self._save_dir} holds a {foreign} that Drawbar did not write. Choose a folder for the run alone."
            )
            raise ConfigError(message, "training.save_dir")

        self._mesh.on_rank_zero(check)

    @contextmanager
    def locked(self, lease_in_s: float) -> Iterator[None]:
        def acquire() -> None:
            self._lock = lock.acquire(self._save_dir, lease_in_s)

        self._mesh.on_rank_zero(acquire)
        try:
            yield
        finally:
            if self._lock:
                self._lock.release()

    def truncate_after(self, step: int, logged_rows: int, accepted: Sequence[Mapping[str, Any]]) -> None:
        """Remove what was logged after the checkpoint of `step`, and note the changes that apply from the next."""
        if self._mesh.rank == 0:
            self.metrics.truncate_after(step, logged_rows)
            self.artifacts.truncate_after(step)
            self._changes.truncate_after(step)
            for change in accepted:
                self._changes.append(step + 1, change)
            self._changes.sync()

    def write_config(self, text: str) -> None:
        if self._mesh.rank == 0:
            (self._save_dir / "config.yaml").write(content := (_HEADING + text).encode("utf-8", "backslashreplace"))
            if self._mirror:
                self._mirror.write("config.yaml", content)

    def before_commit(self, finished: bool) -> None:
        """A checkpoint must not outlive the rows that it counts on, or come from a trainer that lost its lease."""
        if self._lock:
            self._lock.confirm()
        self.metrics.sync()
        if finished and self._mesh.rank == 0:
            self._ending.write(b"")

    def ending_is_pending(self) -> bool:
        """Whether the run has its last checkpoint, but failed or was killed before `on_train_end` returned."""
        return self._mesh.on_rank_zero(self._ending.exists)

    def mark_ended(self) -> None:
        if self._mesh.rank == 0:
            self._ending.remove()
