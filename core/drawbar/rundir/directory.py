"""A training run's directory and its lock. Only rank 0 writes here; all ranks call alike."""

from __future__ import annotations

import functools
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from drawbar.base import lock
from drawbar.base.deletion import delete_file
from drawbar.base.errors import ConfigError, DrawbarError, abridge
from drawbar.base.storage import Location, read_record
from drawbar.comm.mesh import Mesh
from drawbar.rundir import ownership
from drawbar.rundir.artifact_files import ArtifactFiles
from drawbar.rundir.artifact_index import ArtifactIndex
from drawbar.rundir.fork_record import rows_of_parent
from drawbar.rundir.metrics_log import MetricsLog
from drawbar.rundir.mirror import Mirror

_FAILED_STEP = ".failed-step"
_VISIBLE_WITHIN_S = 10.0  # a network file system may show a new file late


def failed_step(save_dir: Location) -> int:
    """The step in which the run's last job raised an error, or 0."""
    content = read_record(save_dir / _FAILED_STEP) or b""
    return int(content) if content.isdigit() and len(content) < 20 else 0


class RunDirectory:
    def __init__(self, save_dir: Location, mesh: Mesh, mirror: Mirror | None = None) -> None:
        self._index = ArtifactIndex(save_dir)
        self.metrics = MetricsLog(save_dir / "metrics.jsonl")
        self.artifacts = ArtifactFiles(save_dir, "artifacts", self._index, mirror)
        self._changes = MetricsLog(save_dir / "changes.jsonl")
        self._ending = save_dir / ".ending"
        self._save_dir, self._mesh, self._mirror = save_dir, mesh, mirror
        self._lock: lock.FileLock | lock.Lease | None = None

    def refuse_foreign_files(self) -> None:
        self._mesh.on_rank_zero(lambda: ownership.refuse_foreign_files(self._save_dir))

    @contextmanager
    def locked(self, lease_in_s: float) -> Iterator[None]:
        def acquire() -> None:
            self._lock = lock.acquire(self._save_dir, lease_in_s)

        self._mesh.on_rank_zero(acquire)
        try:
            self._require_shared()
            yield
        except BaseException as error:
            if not isinstance(error, DrawbarError):  # else the store itself may have failed
                with suppress(DrawbarError):
                    self._close_logs()
            raise
        else:
            self._close_logs()
        finally:
            if self._lock:
                self._lock.release()

    def truncate_after(self, step: int, logged_rows: int, accepted: Sequence[Mapping[str, Any]]) -> None:
        """Remove what was logged after the checkpoint of `step`, and note the changes that apply from the next."""
        if self._mesh.rank == 0:
            self.metrics.truncate_after(step, logged_rows - rows_of_parent(self._save_dir, step, logged_rows))
            delete_file(self._save_dir / _FAILED_STEP)
            self._index.truncate_after(step, self._mirror)
            self._changes.truncate_after(step)
            for change in accepted:
                self._changes.append(step + 1, change)
            self._changes.close()
            self._changes.sync()

    def write_config(self, text: str) -> None:
        if self._mesh.rank == 0:
            content = (ownership.CONFIG_HEADING + text).encode("utf-8", "backslashreplace")
            (self._save_dir / "config.yaml").write(content)
            if self._mirror:
                self._mirror.write("config.yaml", content)

    def before_commit(self, finished: bool) -> None:
        """A checkpoint must not outlive the rows that it counts on, or come from a trainer that lost its lease."""
        if self._lock:
            self._lock.confirm()
        if finished:
            self.metrics.close()  # an `on_train_end` hook may read the file
        self.metrics.sync()
        if finished and self._mesh.rank == 0:
            self._ending.write(b"")

    def note_failure(self, step: int) -> None:
        """So that a replay knows that the run came this far."""
        if self._mesh.rank == 0:
            with suppress(DrawbarError, OSError):  # the store may be what failed
                if self._lock:
                    self._lock.confirm(retry=False)
                Location((self._save_dir / _FAILED_STEP).url, retry_in_s=0).write(str(step).encode())

    def ending_is_pending(self) -> bool:
        """Whether the run has its last checkpoint, but failed or was killed before `on_train_end` returned."""
        return self._mesh.on_rank_zero(self._ending.exists)

    def mark_ended(self) -> None:
        if self._mesh.rank == 0:
            delete_file(self._ending)

    def _close_logs(self) -> None:
        self.metrics.close()
        self._index.close()

    def _require_shared(self) -> None:
        """Each rank writes its share of a checkpoint. On disks of their own, no node would have a whole one."""
        self._require_visible(self._save_dir)
        for folder in (self._save_dir / "checkpoints", self._save_dir / "checkpoints" / "frozen"):
            if self._mesh.on_rank_zero(functools.partial(_is_on_another_disk, folder)):
                self._require_visible(folder)

    def _require_visible(self, folder: Location) -> None:
        file = folder / ".rank-check"

        def write_token() -> str:
            file.write((token := uuid.uuid4().hex).encode())
            return token

        token = self._mesh.on_rank_zero(write_token).encode()
        deadline = time.monotonic() + min(self._save_dir.retry_in_s, _VISIBLE_WITHIN_S)
        while not (seen := file.name in folder.names() and file.read() == token):
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        apart = [str(rank) for rank, sees in enumerate(self._mesh.gather(seen)) if not sees]
        self._mesh.on_rank_zero(lambda: delete_file(file))
        if apart:
            raise ConfigError(
                f"what rank 0 writes to {folder} is not visible to rank {abridge(apart)}, so no checkpoint "
                "would be complete. Choose a shared file system or an object store.",
                "training.save_dir",
            )


def _is_on_another_disk(folder: Location) -> bool:
    return folder.is_local and os.path.isdir(folder.path) and (folder.is_link() or os.path.ismount(folder.path))
