"""`artifacts/NAME/step-N.EXT`: images as PNG, videos as animated PNG, tables as JSON, and text."""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import re
from typing import Protocol
from urllib.parse import quote

import PIL.Image

from drawbar.base.artifacts import Artifact, Image, Pixels, Table, Video
from drawbar.base.storage import Location
from drawbar.rundir.metrics_log import json_safe
from drawbar.rundir.mirror import Mirror

_MAX_PART_BYTES, _MAX_PATH_BYTES = 255, 600  # a file system's longest name; an S3 key has at most 1,024 bytes in all
_FILE = re.compile(r"step-\d{9,}\..+", re.IGNORECASE)


class Index(Protocol):
    """The record of which files in the folder are Drawbar's."""

    def name_at(self, path: str) -> str | None:
        """The name of the artifact that was written to `path`, if any."""

    def add(self, step: int, path: str, name: str) -> None:
        """Called before the file is written."""


class ArtifactFiles:
    def __init__(self, save_dir: Location, folder: str, index: Index, mirror: Mirror | None = None) -> None:
        self._folder, self._prefix, self._index, self._mirror = save_dir / folder, folder, index, mirror

    def write(self, artifact: Artifact, step: int) -> None:
        extension, content = _encode(artifact)
        path = self._claim(artifact.name, step, extension, content)
        (self._folder / path).write(content)
        if self._mirror:
            self._mirror.write(f"{self._prefix}/{path}", content)

    def _claim(self, name: str, step: int, extension: str, content: bytes) -> str:
        """The usual path may be taken: by a user's file, or by a name that the file system treats as the same."""
        stem = _stem(name, step)
        for number in itertools.count():
            path = f"{stem}.{number}.{extension}" if number else f"{stem}.{extension}"
            if (owner := self._index.name_at(path)) == name:
                break
            if owner is None and (self._folder / path).read_if_present() in (None, content):
                self._index.add(step, path, name)
                break
        return path


def artifact_file(artifact: Artifact, step: int) -> tuple[str, bytes]:
    """The relative path and the content that the artifact has in `artifacts/`."""
    extension, content = _encode(artifact)
    return f"{_stem(artifact.name, step)}.{extension}", content


def _stem(name: str, step: int) -> str:
    return f"{_folder_name(name)}/step-{step:09d}"


def _folder_name(name: str) -> str:
    """Slashes make folders, but no name leads out of `artifacts/`, is too long, or is that of an artifact's file."""
    parts = [re.sub(r"[^\w.\- ]", lambda match: quote(match[0], errors="replace"), part) for part in name.split("/")]
    parts = [part if part.strip(".") and not _FILE.fullmatch(part) else f"_{part}" for part in parts]
    if len("/".join(parts).encode()) > _MAX_PATH_BYTES:
        return _shortened("_".join(parts))
    return "/".join(_shortened(part) if len(part.encode()) > _MAX_PART_BYTES else part for part in parts)


def _shortened(text: str) -> str:
    return f"{text.encode()[:100].decode(errors='ignore')}~{hashlib.sha256(text.encode()).hexdigest()[:12]}"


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
