"""Decodes an image file to the pixels that a viewer shows."""

from __future__ import annotations

import io

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)

# Pillow goes by a file's content, and would run Ghostscript on EPS. HEIF and JXL need a Pillow plugin.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "JXL")


def decode(content: bytes, mode: str, size: tuple[int, int] | None) -> Tensor:
    """Floats from 0 to 1 of shape (channels, height, width). `size` is (height, width)."""
    Image.init()
    image: Image.Image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    ImageOps.exif_transpose(image, in_place=True)
    image = _to_float_gray(image) if _is_deep(image) else _convert(image, mode)
    if size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    pixels = to_tensor(image)
    if len(pixels) == len(mode):
        return pixels
    return torch.cat([torch.ones_like(pixels) if channel == "A" else pixels for channel in mode])


def to_tensor(image: Image.Image) -> Tensor:
    if _is_deep(image):
        return torch.from_numpy(np.array(image if image.mode == "F" else _to_float_gray(image)))[None]
    if image.mode in ("1", "P"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    planes = np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
    return torch.from_numpy(np.divide(planes, 255, dtype=np.float32))


def to_pil(pixels: Tensor) -> Image.Image:
    """The exact inverse of `to_tensor` for 8-bit images."""
    planes = pixels.mul(255).round_().to(torch.uint8).numpy()
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[len(planes)]
    return Image.merge(mode, [Image.fromarray(plane) for plane in planes])


def _is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a pixel, which Pillow's `convert` would clip at 255."""
    return image.mode.startswith(("I", "F"))


def _to_float_gray(image: Image.Image) -> Image.Image:
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        found = f"its values go from {values.min():g} to {values.max():g}"
        raise ValueError(f"{found}, outside of 0 to {white}, so their scale is unknown. Save it with 8 or 16 bits")
    return Image.fromarray(np.divide(values, white, dtype=np.float32))


def _convert(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data and mode != "RGBA":  # `convert` would uncover whatever color is under the alpha
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
