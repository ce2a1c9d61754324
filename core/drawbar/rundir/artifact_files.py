"""`artifacts/NAME/step-N.EXT`: images as PNG, videos as animated PNG, tables as JSON, and text."""

from __future__ import annotations

import io
import json
import re
from urllib.parse import quote

import PIL.Image

from drawbar.base.artifacts import Artifact, Image, Pixels, Table, Video
from drawbar.base.storage import Location
from drawbar.rundir.metrics_log import json_safe
from drawbar.rundir.mirror import Mirror


class ArtifactFiles:
    def __init__(self, folder: Location, mirror: Mirror | None = None) -> None:
        self._folder, self._mirror = folder, mirror

    def write(self, artifact: Artifact, step: int) -> None:
        extension, content = _encode(artifact)
        path = f"{_folder_name(artifact.name)}/step-{step:09d}.{extension}"
        (self._folder / path).write(content)
        if self._mirror:
            self._mirror.write(f"artifacts/{path}", content)

    def truncate_after(self, step: int) -> None:
        later = [path for path in self._folder.files() if _step_of(path) > step]
        if self._mirror:  # it may be shared, so only what this run wrote is removed from it
            self._mirror.remove([f"artifacts/{path}" for path in later])
        for path in later:
            (self._folder / path).remove()
        if self._mirror:
            self._mirror.catch_up(self._folder, "artifacts")


def _step_of(path: str) -> int:
    return int(match[1]) if (match := re.search(r"/step-(\d{9,})\.\w+$", path)) else -1


def _folder_name(name: str) -> str:
    """Slashes make folders, but no name leads out of `artifacts/`."""
    parts = [re.sub(r"[^\w.\- ]", lambda match: quote(match[0], errors="replace"), part) for part in name.split("/")]
    return "/".join(part if part.strip(".") else f"_{part}" for part in parts)


def _encode(artifact: Artifact) -> tuple[str, bytes]:
    if isinstance(artifact, Image):
        return "png", _png(artifact.pixels[None])
    if isinstance(artifact, Video):
        return "png", _png(artifact.frames, artifact.fps)
    if isinstance(artifact, Table):
        table = json_safe({"columns": artifact.columns, "rows": artifact.rows})
        return "json", json.dumps(table, ensure_ascii=False).encode("utf-8", "backslashreplace")
    return "txt", artifact.text.encode("utf-8", "backslashreplace")


def _png(frames: Pixels, fps: float | None = None) -> bytes:
    first, *rest = (PIL.Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame) for frame in frames)
    animation = {"save_all": True, "append_images": rest, "duration": min(round(1000 / fps), 65535)} if fps else {}
    first.save(file := io.BytesIO(), "PNG", **animation)
    return file.getvalue()
