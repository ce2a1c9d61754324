"""Metrics and artifacts as TensorBoard's summary values."""

from __future__ import annotations

import html
import io
import math
from collections.abc import Iterable, Mapping
from typing import Any

import PIL.Image
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.util.tensor_util import make_tensor_proto

import drawbar


def of_metrics(metrics: Mapping[str, float]) -> list[Any]:
    return [
        Summary.Value(tag=_encodable(name), simple_value=value)
        for name, value in metrics.items()
        if not math.isnan(value)
    ]


def of_artifact(artifact: drawbar.Artifact) -> Any:
    if isinstance(artifact, drawbar.Image):
        return _image(artifact.name, [artifact.pixels], format="PNG")
    if isinstance(artifact, drawbar.Video):
        return _image(artifact.name, artifact.frames, format="GIF", duration=1000 / artifact.fps, loop=0, disposal=2)
    if isinstance(artifact, drawbar.Table):
        body = "".join(_row("td", row) for row in artifact.rows)
        return _html(
            artifact.name, f"<table><thead>{_row('th', artifact.columns)}</thead><tbody>{body}</tbody></table>"
        )
    # The text tab reads Markdown, but not inside a block of HTML.
    return _html(artifact.name, f"<pre>{html.escape(artifact.text)}</pre>")


def _image(tag: str, frames: Iterable[NDArray[Any]], **options: Any) -> Any:
    first, *rest = (PIL.Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame) for frame in frames)
    first.save(file := io.BytesIO(), save_all=bool(rest), append_images=rest, **options)
    image = Summary.Image(height=first.height, width=first.width, encoded_image_string=file.getvalue())
    return Summary.Value(tag=_encodable(tag), image=image)


def _row(cell: str, values: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{cell}>{html.escape(str(value))}</{cell}>" for value in values) + "</tr>"


def _encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _html(tag: str, markup: str) -> Any:
    text = make_tensor_proto(_encodable(markup).encode())
    return Summary.Value(tag=_encodable(tag), tensor=text, metadata=create_summary_metadata(_encodable(tag), ""))
