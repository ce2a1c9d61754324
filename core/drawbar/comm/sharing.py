"""Reads data on rank 0 and sends it to the others, so that a remote file is not fetched by every rank."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
import torch

from drawbar.base.codec import from_bytes, to_bytes
from drawbar.comm.mesh import Mesh

T = TypeVar("T")


def read_once(read: Callable[[], T], mesh: Mesh) -> T:
    """`read` must not raise. If its result holds objects, which only pickle could send, every rank calls it."""
    if mesh.world_size == 1:
        return read()
    payload = b""
    if mesh.rank == 0 and _is_plain(value := read()):
        with suppress(Exception):  # such as a dtype that safetensors lacks
            payload = to_bytes(value)
    if size := mesh.gather(len(payload))[0]:
        buffer = torch.frombuffer(bytearray(payload or size), dtype=torch.uint8).to(mesh.device)
        mesh.backend.broadcast([buffer])
    if mesh.rank == 0:
        return value
    return cast(T, from_bytes(buffer.cpu().numpy().tobytes())) if size else read()


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not value.requires_grad
    return type(value) in (np.ndarray, str, bytes, bool, int, float, type(None))
