"""`.artifacts.jsonl`: the artifacts that a training run wrote. A resume deletes no others."""

from __future__ import annotations

import logging
import re

from drawbar.base.deletion import delete_files
from drawbar.base.storage import Location
from drawbar.rundir.metrics_log import MetricsLog, read_rows
from drawbar.rundir.mirror import Mirror
from drawbar.rundir.ownership import has_started

_log = logging.getLogger("drawbar")


class ArtifactIndex:
    def __init__(self, save_dir: Location) -> None:
        self._save_dir, self._folder, self._file = save_dir, save_dir / "artifacts", save_dir / ".artifacts.jsonl"
        self._rows = MetricsLog(self._file)
        self._names: dict[str, str] = {}

    def name_at(self, path: str) -> str | None:
        return self._names.get(path)

    def add(self, step: int, path: str, name: str) -> None:
        self._rows.append(step, {"path": path, "name": name})
        if not self._file.is_local:
            self._rows.sync()
        self._names[path] = name

    def truncate_after(self, step: int, mirror: Mirror | None) -> None:
        is_new, rows = not self._file.exists(), read_rows(self._file)
        later = [row["path"] for row in rows if row["step"] > step]
        if is_new and has_started(self._save_dir):
            later = self._set_aside_after(step)
        if mirror:
            mirror.delete([f"artifacts/{path}" for path in later])
        delete_files(self._folder, later)
        self._rows.truncate_after(step)
        if is_new:
            self._file.write(b"")
        self._names = {row["path"]: row["name"] for row in rows if row["step"] <= step}
        if mirror:
            mirror.catch_up(self._folder, "artifacts")

    def close(self) -> None:
        self._rows.close()

    def _set_aside_after(self, step: int) -> list[str]:
        """Release 1 kept no index, so its later artifacts cannot be told from a user's files of such names."""
        matches = (re.fullmatch(r".+/step-(\d{9,})\.(png|json|txt)", path) for path in self._folder.files())
        later, aside = [match[0] for match in matches if match and int(match[1]) > step], self._save_dir / "set-aside"
        for path in later:
            (aside / path).write((self._folder / path).read())
        if later:
            _log.info("The artifacts after step %d were moved to %s.", step, aside)
        return later
