"""Calls a transformers model on a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import drawbar
from drawbar_hf.grouping import WHOLE, Group, groups_for
from drawbar_hf.head import Head, head_of, selects_tokens
from drawbar_hf.models import base_of
from drawbar_hf.sources import IGNORED

_INPUTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")


class Call(NamedTuple):
    """One call of the model, on some of a batch's rows."""

    inputs: dict[str, Tensor]
    wanted: Tensor
    output: Any


class Prediction(NamedTuple):
    head: Head
    hidden: Tensor
    """What the head turns into logits: a row for each wanted place, in the batch's order."""
    calls: list[Call]


def inputs_of(batch: Any) -> dict[str, Tensor]:
    """Without the labels, from which the model would compute a loss of its own."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        raise drawbar.DataError("a batch for a transformers model must be a dict that has input_ids")
    return {name: batch[name] for name in _INPUTS if name in batch}


def labels_of(batch: Any, source: str, dimensions: int) -> Tensor:
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != dimensions:
        raise drawbar.DataError(f"the loss needs a batch with `labels`, such as the source {source} gives")
    return labels


def next_tokens(labels: Tensor) -> Tensor:
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def predict(model: Any, inputs: Mapping[str, Tensor], wanted: Tensor, regroup: bool = True) -> Prediction:
    """Run all of the model but its head, on as little padding as pays."""
    # Outside the loop, in which a graph break would make the compiler give up this whole function.
    if torch.compiler.is_compiling() or not selects_tokens(base_of(model)):
        logits, output = predict_tokens(model, inputs, wanted, select_late=True)
        return Prediction(Head(), logits, [Call(dict(inputs), wanted, output)])
    head, groups = head_of(model, wanted.device), groups_for(model, inputs, wanted) if regroup else [WHOLE]
    calls, parts = [], []
    for group in groups:
        own_inputs, own_wanted = {name: group.of(each) for name, each in inputs.items()}, group.of(wanted)
        if head.layer is None:
            part, output = predict_tokens(model, own_inputs, own_wanted)
        else:
            with head.bypassed() as taken:
                output = predict_tokens(model, own_inputs, own_wanted)[1]
            (part,) = taken
        calls.append(Call(own_inputs, own_wanted, output))
        parts.append(part)
    return Prediction(head, parts[0] if len(parts) == 1 else torch.cat(parts)[_batch_order(groups, wanted)], calls)


def predict_tokens(
    model: Any, inputs: Mapping[str, Tensor], wanted: Tensor, select_late: bool = False
) -> tuple[Tensor, Any]:
    """The logits at the `wanted` places, one a row, and the model's whole output. `select_late` computes them all."""
    base = base_of(model)
    if "attention_mask" not in inputs and "flash" in str(base.config._attn_implementation):
        # These kernels find packed documents only in a batch of one row.
        inputs, wanted = {name: values.reshape(1, -1) for name, values in inputs.items()}, wanted.reshape(1, -1)
    # With a cache, too, packed documents would see each other.
    if not select_late and selects_tokens(base):
        output = model(**inputs, use_cache=False, logits_to_keep=wanted)
        return output.logits, output
    output = model(**inputs, use_cache=False)
    return output.logits[wanted], output


def _batch_order(groups: list[Group], wanted: Tensor) -> Tensor:
    places = torch.arange(wanted.numel(), device=wanted.device).view_as(wanted)
    return torch.cat([group.of(places)[group.of(wanted)] for group in groups]).argsort()
