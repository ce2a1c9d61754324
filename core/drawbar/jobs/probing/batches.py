"""Batches to probe with: a few samples of a source, or made-up values in the shape of a real batch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drawbar.base import tree
from drawbar.base.object_state import ObjectState
from drawbar.comm.mesh import Mesh
from drawbar.comm.sharing import read_once
from drawbar.data.checksums import checksum_of
from drawbar.data.loader import BatchFetcher
from drawbar.data.plan import Samples
from drawbar.data.source import BoundSource
from drawbar.train.hooks import implementations_of

_MAX_ELEMENTS = 2**25
_MAX_LEAVES = 256


class ProbeBatch(NamedTuple):
    data: Any
    size: int
    checksum: str | None = None
    """`None` for made-up values."""


def read_batch(source: BoundSource, size: int, fetcher: BatchFetcher, mesh: Mesh) -> ProbeBatch | None:
    """The same on every rank and in every job, or else `None`. All ranks must call this."""
    parts = {"map": source.map, "collate": source.collate, "source": source.dataset}
    parts = {name: part for name, part in parts.items() if part is not None and not isinstance(part, list | tuple)}
    if source.iterable or any(hasattr(each, "state_dict") or implementations_of(each, "") for each in parts.values()):
        return None
    length = source.length or 1
    size = min(size, length)
    # A source with an order of its own is costly to read in many places.
    indices = np.arange(size, dtype=np.int64) * (1 if hasattr(source.dataset, "shuffled") else length // size)
    samples = Samples(source.path, indices, indices)

    def read() -> tuple[Any, int, str] | None:
        state = ObjectState({name: part for name, part in parts.items() if name != "source" or source.read_draws})
        try:
            first = checksum_of(fetcher.workers.submit("read", samples)().data)
            part = fetcher.workers.submit("read", samples)()
            return (part.data, part.size, first) if part.size and checksum_of(part.data) == first else None
        except Exception:  # it is reported if the job comes to these samples
            return None
        finally:
            state.restore()

    batch = read_once(read, mesh)
    checksums = set(mesh.gather(batch and batch[2]))
    return ProbeBatch(*batch) if batch and len(checksums) == 1 else None


def shape_of(value: Any) -> Any:
    """As JSON, without the values of tensors or any text; `None` if it holds what `made_up` cannot make."""

    def described(node: Any) -> Any:
        if isinstance(node, Tensor) and node.layout == torch.strided:
            return {"dtype": str(node.dtype).removeprefix("torch."), "shape": list(node.shape)}
        if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
            return {"dict": {key: described(child) for key, child in node.items()}}
        if type(node) in (list, tuple):
            return {type(node).__name__: [described(child) for child in node]}
        if isinstance(node, str | int | None) or (isinstance(node, float) and math.isfinite(node)):
            return {"value": "text" if isinstance(node, str) else node}
        raise TypeError

    try:
        return described(value) if sum(1 for _ in tree.leaves(value)) <= _MAX_LEAVES else None
    except TypeError:
        return None


def made_up(shape: Mapping[str, Any], device: torch.device) -> Any:
    """The same values on any machine. Raises `ValueError` for what is not safe to make."""
    if "value" in shape:
        return shape["value"]
    if "dict" in shape:
        return {key: made_up(child, device) for key, child in shape["dict"].items()}
    if "dtype" not in shape:
        ((kind, children),) = shape.items()
        return (tuple if kind == "tuple" else list)(made_up(child, device) for child in children)
    dtype, count = getattr(torch, shape["dtype"]), math.prod(shape["shape"])
    is_real = dtype.is_floating_point or dtype.is_complex
    # An index that is out of range is an exception on the CPU, but ends the process on an accelerator.
    if count > _MAX_ELEMENTS or not (is_real or dtype in (torch.bool, torch.uint8) or device.type == "cpu"):
        raise ValueError("cannot be made up")
    positions = torch.arange(count, device="cpu")
    values = (positions * positions * 31 + positions * 89 + 57) % 251 / 256 if is_real else positions % 3 > 0
    return tree.to_device(values.to(dtype).reshape(shape["shape"]), device)
