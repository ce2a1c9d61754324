"""TensorBoard logging for Drawbar."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Mapping

import drawbar
from drawbar_tensorboard import summaries
from drawbar_tensorboard.event_files import EventFiles

__all__ = ["TensorBoard"]

_ID_FILE = ".tensorboard-id"


class TensorBoard:
    """Writes metrics, artifacts and the config to `tensorboard/` in `save_dir`, or to the run's folder in `log_dir`."""

    only_observes = True

    def __init__(self, log_dir: str | None = None) -> None:
        self._log_dir = log_dir
        self._files: EventFiles | None = None

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if run.rank == 0:
            files = self._files_of(run)
            files.truncate_after(run.step if run.resumed else -1)
            files.add(run.step, [summaries.of_artifact(drawbar.Text("config", run.config_yaml))])

    @drawbar.hookimpl
    def on_metrics(self, run: drawbar.Run, step: int, metrics: Mapping[str, float]) -> None:
        if run.rank == 0:
            self._files_of(run).add(step, summaries.of_metrics(metrics))

    @drawbar.hookimpl
    def on_artifact(self, run: drawbar.Run, artifact: drawbar.Artifact) -> None:
        if run.rank == 0:
            self._files_of(run).add(run.step, [summaries.of_artifact(artifact)])

    @drawbar.hookimpl
    def on_job_end(self) -> None:
        self._files = None

    def _files_of(self, run: drawbar.Run) -> EventFiles:
        if self._files is None:
            save_dir = folder = drawbar.Location(run.save_dir, run.config.training.storage_retry_in_s)
            suffix = _suffix_of(save_dir, is_new=run.mode == "train" and not run.resumed)
            if self._log_dir:
                digest = hashlib.sha256(f"{save_dir.path}{suffix}".encode("utf-8", "surrogateescape")).hexdigest()
                folder = drawbar.Location(self._log_dir, save_dir.retry_in_s) / f"{save_dir.name}-{digest[:6]}"
            if run.mode != "train":
                folder /= "eval"
            self._files = EventFiles(folder if self._log_dir else folder / "tensorboard", suffix)
        return self._files


def _suffix_of(save_dir: drawbar.Location, is_new: bool) -> str:
    """Marks the run's event files, so that it never truncates those of another run that had the same path or folder."""
    file = save_dir / _ID_FILE
    content = file.read_if_present()
    if content is None and is_new:
        file.write(content := secrets.token_hex(4).encode())
    return f".{content.decode()}" if content and re.fullmatch(rb"[0-9a-f]{8}", content) else ""
