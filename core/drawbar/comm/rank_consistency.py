"""Ranks that differ in their config, model or data would hang or train on nonsense, so they compare at the start."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base.errors import ConfigError, abridge
from drawbar.base.naming import plain_name
from drawbar.comm.mesh import Mesh

_MAX_SHOWN = 8


def require_same(mesh: Mesh, values: Mapping[str, Any]) -> None:
    """Refuse on every rank unless all have the same `values`. They travel in full only if their digests differ."""
    own = {key: json.dumps(value, sort_keys=True, default=str, ensure_ascii=False) for key, value in values.items()}
    digests = mesh.gather(hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest())
    if not (differing := [rank for rank, digest in enumerate(digests) if digest != digests[0]]):
        return
    sent = mesh.gather(own if mesh.rank in (0, differing[0]) else {})
    first, other = sent[0], sent[differing[0]]
    lines = [
        f"\n  {key}: {first.get(key, '(not set)')} on rank 0, {other.get(key, '(not set)')} on rank {differing[0]}"
        for key in first | other
        if first.get(key) != other.get(key)
    ]
    more = f"\n  and {len(lines) - _MAX_SHOWN:,} more" if len(lines) > _MAX_SHOWN else ""
    who = f"rank {differing[0]} differs" if len(differing) == 1 else f"ranks {abridge(map(str, differing))} differ"
    raise ConfigError(
        f"{who} from rank 0:{''.join(lines[:_MAX_SHOWN])}{more}\nGive every rank the same config, code and data."
    )


def require_same_modules(mesh: Mesh, model: nn.Module, frozen: Mapping[str, nn.Module]) -> None:
    """This comes before the first collective whose size depends on them."""
    values: dict[str, Any] = {"backend": type(mesh.backend).__name__}
    for path, module in {"model": model, **{f"frozen.{name}": each for name, each in frozen.items()}}.items():
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            values[f"{path} ({plain_name(name)})"] = f"{form}, trainable" if tensor.requires_grad else form
    require_same(mesh, values)


def require_same_samples(mesh: Mesh, path: str, digest: str | None) -> None:
    """Each rank keeps a share of what it reads, so ranks that read different samples would lose the rest."""
    digests = mesh.gather(digest)
    if differing := [rank for rank, each in enumerate(digests) if each != digests[0]]:
        raise ConfigError(
            f"gives rank {differing[0]} other samples than rank 0. Drawbar divides the samples among the ranks, so a "
            "source must give every rank all of them, in one order. Do not split it by rank, and seed what it draws, "
            "or draw from torch's, NumPy's or Python's global generator.",
            path,
        )


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in [*module.parameters(), *module.buffers()] if tensor.layout == torch.strided]
