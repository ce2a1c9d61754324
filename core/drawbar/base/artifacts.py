"""What a hook can publish. Loggers decide where it goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]


def _pixels(value: Any, dimensions: int) -> Pixels:
    """To bytes with channels last. Tensors have their channels before height and width, and arrays after."""
    is_tensor = isinstance(value, torch.Tensor)
    tensor = value.detach().cpu() if is_tensor else torch.from_numpy(np.array(value))
    if tensor.dim() == dimensions - 1:
        tensor = tensor.unsqueeze(-1)
    elif tensor.dim() == dimensions and is_tensor:
        tensor = tensor.movedim(-3, -1)
    if tensor.dim() != dimensions or tensor.shape[-1] not in (1, 3, 4) or not tensor.numel():
        frames = "frames, " if dimensions == 4 else ""
        raise ValueError(
            f"expected a tensor of [{frames}channels, height, width] or an array of [{frames}height, width, channels], "
            f"with 1, 3 or 4 channels; got the shape {list(np.shape(value))}"
        )
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        tensor = (tensor.float().nan_to_num() * 255).round()
    return np.array(tensor.clamp(0, 255).to(torch.uint8).numpy(), order="C")


def _image(value: Any) -> Pixels:
    return _pixels(value, 3)


def _frames(value: Any) -> Pixels:
    return _pixels(value, 4)


def _rows(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [[cell.tolist() if hasattr(cell, "tolist") else cell for cell in row] for row in rows]


@attrs.frozen(eq=False)
class Image:
    """From a [C, H, W] tensor or an [H, W, C] array, of floats from 0 to 1 or of bytes. Kept as [H, W, C] bytes."""

    name: str
    pixels: Pixels = attrs.field(converter=_image)


@attrs.frozen(eq=False)
class Video:
    """From a [T, C, H, W] tensor or a [T, H, W, C] array, valued as an image. Kept as [T, H, W, C] bytes."""

    name: str
    frames: Pixels = attrs.field(converter=_frames)
    fps: float = attrs.field(default=8.0, validator=attrs.validators.gt(0))


@attrs.frozen(eq=False)
class Table:
    """Rows of JSON values under named columns."""

    name: str
    columns: Sequence[str]
    rows: list[list[Any]] = attrs.field(converter=_rows)

    def __attrs_post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"each row of the table '{self.name}' needs {len(self.columns)} values")


@attrs.frozen(eq=False)
class Text:
    """Plain text. It is never read as markup."""

    name: str
    text: str = attrs.field(validator=attrs.validators.instance_of(str))


Artifact = Image | Video | Table | Text
