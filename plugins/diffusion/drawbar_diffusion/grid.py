"""Lays out clips in labelled rows and titled columns. A cell is bytes of [frames, height, width, 3]."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch
from numpy.typing import NDArray
from torch import Tensor

Row = Sequence[Tensor]

_MIN_HEIGHT = 48
_GAP, _FRAME_GAP = 6, 1
_BACKGROUND = 255
_NOT_FINITE = (255, 0, 255)


def to_cells(values: Tensor, frame_dim: int | None, value_range: tuple[float, float]) -> Tensor:
    """A batch of images or clips as a cell for each sample. Of other than 1 or 3 channels, the first are shown."""
    clips = (
        values.reshape(len(values), 1, -1, *values.shape[-2:]) if frame_dim is None else values.movedim(frame_dim, 1)
    )
    colours = (clips[:, :, :3] if clips.shape[2] >= 3 else clips[:, :, [0, 0, 0]]).movedim(2, -1).cpu()
    if colours.dtype == torch.uint8:
        return colours
    low, high = (0, 1) if colours.dtype == torch.bool else value_range
    cells = ((colours.float() - low) / (high - low)).clamp(0, 1).mul(255).round().to(torch.uint8)
    cells[~colours.isfinite().all(-1)] = torch.tensor(_NOT_FINITE, dtype=torch.uint8)  # black would look like a sample
    return cells


def as_video(titles: Sequence[str], labels: Sequence[str], rows: Sequence[Row]) -> NDArray[np.uint8]:
    """A clip that ends early holds its last frame."""
    return _laid_out(titles, labels, [[_enlarged(cell) for cell in row] for row in rows])


def as_image(titles: Sequence[str], labels: Sequence[str], rows: Sequence[Row], most_frames: int) -> NDArray[np.uint8]:
    """Each clip as a strip of evenly spaced frames."""
    strips = [[_strip(cell, most_frames) for cell in row] for row in rows]
    image: NDArray[np.uint8] = _laid_out(titles, labels, strips)[0]
    return image


def _enlarged(cell: Tensor) -> Tensor:
    factor = math.ceil(_MIN_HEIGHT / cell.shape[1])
    return cell.repeat_interleave(factor, 1).repeat_interleave(factor, 2)


def _strip(cell: Tensor, most_frames: int) -> Tensor:
    frames = _enlarged(cell[torch.linspace(0, len(cell) - 1, min(most_frames, len(cell))).round().long()])
    spaced = torch.nn.functional.pad(frames, (0, 0, 0, _FRAME_GAP), value=_BACKGROUND)
    return torch.cat(list(spaced), dim=1)[None, :, :-_FRAME_GAP]


def _laid_out(titles: Sequence[str], labels: Sequence[str], rows: Sequence[Row]) -> NDArray[np.uint8]:
    font_size = max(12, max(cell.shape[1] for row in rows for cell in row) // 16)
    if any(labels):
        titles = ["", *titles]
        rows = [[_label(label, font_size), *row] for label, row in zip(labels, rows, strict=True)]
    table = [[_label(title, font_size) for title in titles], *rows]
    lefts = np.cumsum([_GAP, *(max(cell.shape[2] for cell in column) + _GAP for column in zip(*table, strict=True))])
    tops = np.cumsum([_GAP, *(max(cell.shape[1] for cell in row) + _GAP for row in table)])
    frames = torch.arange(max(len(cell) for row in rows for cell in row))
    canvas = np.full((len(frames), tops[-1], lefts[-1], 3), _BACKGROUND, np.uint8)
    for top, row in zip(tops, table, strict=False):
        for left, cell in zip(lefts, row, strict=False):
            canvas[:, top : top + cell.shape[1], left : left + cell.shape[2]] = cell[frames.clamp(max=len(cell) - 1)]
    return canvas


def _label(text: str, size: int) -> Tensor:
    font = PIL.ImageFont.load_default(size)
    _, _, width, height = PIL.ImageDraw.Draw(PIL.Image.new("RGB", (1, 1))).textbbox((0, 0), text, font)
    image = PIL.Image.new("RGB", (math.ceil(width), math.ceil(height)), (_BACKGROUND,) * 3)
    PIL.ImageDraw.Draw(image).text((0, 0), text, "black", font)
    return torch.from_numpy(np.array(image))[None]
