"""Cuts a padded batch into groups of rows of similar length, so that little padding is computed.

Each group is an ordinary batch, so this needs nothing of the model that gradient accumulation does not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drawbar_hf.models import base_of, is_fully_sharded

# What one more call of the model costs: reading the weights, in tokens, and a layer's Python, in multiply-adds.
_CALL_ON_CPU, _CALL_ON_ACCELERATOR = (24, 1e7), (256, 1e11)


class Group(NamedTuple):
    rows: Tensor | slice
    width: int | None

    def of(self, values: Tensor) -> Tensor:
        return values[self.rows, : self.width] if self.width else values


WHOLE = Group(slice(None), None)


def groups_for(model: Any, inputs: Mapping[str, Tensor], wanted: Tensor) -> list[Group]:
    mask, config = inputs.get("attention_mask"), base_of(model).config.get_text_config()
    if mask is None or len(mask) < 2 or any(each.shape != mask.shape for each in inputs.values()):
        return [WHOLE]
    # Under fsdp each call gathers all layers, and ranks would differ in their number of calls.
    if is_fully_sharded(model) or _rope_depends_on_length(config):
        return [WHOLE]
    ends = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    lengths = (((mask != 0) | wanted) * ends).amax(1).clamp(min=1).tolist()
    tokens, operations = _CALL_ON_CPU if mask.is_cpu else _CALL_ON_ACCELERATOR
    per_token = 36 * getattr(config, "hidden_size", 1024) ** 2  # of one layer, forward and backward
    return [
        Group(torch.tensor(rows, device=mask.device), max(lengths[row] for row in rows))
        for rows in cheapest_groups(lengths, tokens + operations / per_token)
    ]


def cheapest_groups(lengths: Sequence[int], call_cost: float) -> list[list[int]]:
    """The rows of each group, for the least sum of padded tokens and `call_cost` a group."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    widths = np.array([lengths[row] for row in order])
    costs, starts = np.zeros(len(order) + 1), [0]  # of the first rows, and where their last group starts
    for end in range(1, len(order) + 1):
        options = costs[:end] + widths[:end] * np.arange(end, 0, -1) + call_cost
        starts.append(int(options.argmin()))
        costs[end] = options[starts[end]]
    groups, end = [], len(order)
    while end:
        groups.append(sorted(order[starts[end] : end]))
        end = starts[end]
    return groups[::-1]


def _rope_depends_on_length(config: Any) -> bool:
    """Such a model scales its positions by the longest row of the batch."""
    parameters = str(getattr(config, "rope_parameters", ""))
    return "dynamic" in parameters or "longrope" in parameters
