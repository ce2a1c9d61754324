"""Numbers keep their digits on the way into a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def fits_float32(values: Tensor) -> bool:
    """Whether float32 only rounds float64 `values`, and does not merge timestamps, change ids or overflow."""
    values = values[values.isfinite() & (values != 0)]
    rounded = values.float()
    if not len(values) or not (error := float((rounded - values).abs().max())):
        return True
    sizes, spread = values.abs(), float(values.max() - values.min())
    if not (rounded.isfinite().all() and rounded.any()) or (error > max(1e-3, spread / 100) and spread > 0):
        return False
    are_ids = bool((values == values.round()).all()) or bool(sizes.max() < 2 * sizes.min())
    return not (error >= 1 and are_ids and sizes.max() < 2.0**63)


def stack_exactly(samples: Sequence[Any], preferred: torch.dtype) -> Tensor:
    """Numbers, arrays or tensors of mixed types, as `preferred` if that changes no value, or else as a wider type."""
    parts = [torch.as_tensor(np.array(each)) if not isinstance(each, Tensor) else each for each in samples]
    for dtype in (preferred, torch.float64, torch.int64):
        if all(_survives(part, dtype) for part in parts):
            return torch.stack([part.to(dtype) for part in parts])
    raise ValueError("no tensor type holds all of their values exactly")


def _survives(values: Tensor, dtype: torch.dtype) -> bool:
    back = values.to(dtype).to(values.dtype)
    return bool(((back == values) | (back.isnan() & values.isnan())).all())
