"""Artifacts as W&B's media types."""

from __future__ import annotations

import hashlib
import html
import io
from typing import Any

import PIL.Image
import wandb
from numpy.typing import NDArray

import drawbar

_MAX_KEY_BYTES = 200  # W&B makes a file name of an artifact's key, and adds to it


def key_of(name: str, prefix: str) -> str:
    """Our axis is "step", and the keys of W&B itself start with an underscore. Such names get `prefix`."""
    key = _encodable(name)
    if len(encoded := key.encode()) > _MAX_KEY_BYTES:
        key = f"{encoded[: _MAX_KEY_BYTES - 9].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return f"{prefix}/{key}" if key == "step" or key.startswith("_") else key


def media_of(artifact: drawbar.Artifact) -> Any:
    if isinstance(artifact, drawbar.Image):
        return wandb.Image(_to_pil(artifact.pixels))
    if isinstance(artifact, drawbar.Video):  # W&B's own encoding would need moviepy
        first, *rest = map(_to_pil, artifact.frames)
        timing = {"duration": 1000 / artifact.fps, "loop": 0, "disposal": 2}
        first.save(file := io.BytesIO(), format="GIF", save_all=True, append_images=rest, **timing)
        file.seek(0)
        return wandb.Video(file, format="gif")
    if isinstance(artifact, drawbar.Table):
        return wandb.Table(columns=list(artifact.columns), data=artifact.rows, allow_mixed_types=True)
    return wandb.Html(f"<pre>{html.escape(_encodable(artifact.text))}</pre>", data_is_not_path=True)


def _to_pil(pixels: NDArray[Any]) -> PIL.Image.Image:
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
