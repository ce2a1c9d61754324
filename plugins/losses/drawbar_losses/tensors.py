"""Finding tensors in a batch, and fitting their shapes to each other without broadcasting silently."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import drawbar

_POSITIONS = {"inputs": 0, "targets": 1, "mask": 2}


def pick(batch: Any, field: drawbar.Field | None, option: str, where: str = "the batch") -> Any:
    if field is None:
        named = not isinstance(batch, list | tuple) or option in getattr(batch, "_fields", ())
        field = option if named else _POSITIONS[option]
    try:
        return drawbar.get_field(batch, field)
    except drawbar.DataError as error:
        raise drawbar.ConfigError(f"in {where}, {error}", f"loss.{option}") from None


def pick_tensor(batch: Any, field: drawbar.Field | None, option: str, where: str = "the batch") -> Tensor:
    if not isinstance(value := pick(batch, field, option, where), Tensor):
        raise drawbar.ConfigError(f"the field holds a {type(value).__name__}, not a tensor", f"loss.{option}")
    return value


def predictions_in(output: Any, field: drawbar.Field | None, option: str = "predictions") -> Tensor:
    """The part of a model's output that `field` names; by default all of it, or its `logits`."""
    if field is not None:
        output = pick(output, field, option, "the model's output")
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise drawbar.ConfigError(f"the model returns a {type(output).__name__}. Name its field.", f"loss.{option}")
    # Sums overflow in half precision.
    return output.to(torch.promote_types(output.dtype, torch.float32))


def shaped_like(predictions: Tensor, targets: Tensor) -> Tensor:
    if targets.shape not in (predictions.shape, (*predictions.shape, 1)) and (*targets.shape, 1) != predictions.shape:
        shapes = f"{list(predictions.shape)}, but the targets have {list(targets.shape)}"
        raise drawbar.ConfigError(f"the predictions have the shape {shapes}", "loss")
    return predictions.reshape(targets.shape)


def broadcast_mask(mask: Tensor, targets: Tensor, option: str = "mask") -> Tensor:
    """A mask over leading dimensions covers all that follow, which is not how torch would broadcast it."""
    if mask.shape == (*targets.shape, 1):
        return mask.squeeze(-1)
    padded = mask.reshape((*mask.shape, *[1] * (targets.dim() - mask.dim())))
    if padded.dim() != targets.dim() or any(
        own not in (1, size) for own, size in zip(padded.shape, targets.shape, strict=True)
    ):
        raise drawbar.ConfigError(
            f"its shape {list(mask.shape)} does not fit the targets' {list(targets.shape)}", f"loss.{option}"
        )
    return padded.expand_as(targets)


def classes_last(logits: Tensor, class_dim: int) -> Tensor:
    if logits.dim() < 2 or not -logits.dim() < class_dim < logits.dim() or class_dim == 0:
        raise drawbar.ConfigError(
            f"logits of shape {list(logits.shape)} have no classes in dimension {class_dim}", "loss.class_dim"
        )
    return logits if class_dim == -1 else logits.movedim(class_dim, -1)


def widened(weights: Tensor) -> Tensor:
    """Weights in the widest type there is, so that their sum does not depend on how the batch was split."""
    return weights.to(torch.float32 if weights.is_mps else torch.float64)


def count_samples(batch: Any) -> int:
    return len(first_tensor(batch))


def first_tensor(batch: Any) -> Tensor:
    for tensor in _tensors_in(batch):
        if tensor.dim():
            return tensor
    raise drawbar.ConfigError("cannot count the samples of a batch that holds no tensor", "loss")


def require(condition: Tensor, message: str) -> None:
    """Refuse data of which `condition` is not true throughout. On CUDA this does not wait for the device."""
    if condition.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise drawbar.DataError(message)


def check_factors(factors: Mapping[str, float], names: Collection[str], what: str, key: str) -> None:
    for name, factor in factors.items():
        if name not in names:
            raise drawbar.ConfigError(f"there is no such {what}. {drawbar.suggest(name, names)}", f"{key}.{name}")
        if not 0 <= factor < float("inf"):
            raise drawbar.ConfigError(f"must be a finite number, 0 or more; got {factor}", f"{key}.{name}")


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors_in(part)
    elif hasattr(tree, "__dataclass_fields__"):
        yield from _tensors_in([getattr(tree, name) for name in tree.__dataclass_fields__])
