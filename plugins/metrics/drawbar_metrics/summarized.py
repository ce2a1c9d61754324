"""Metrics whose state is a summary of labels, such that summaries of any parts merge into that of the whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_metrics.grouped import Gather, Grouped
from drawbar_metrics.labels import Labels

# Splitting labels into groups costs the same for few as for many, so they wait until there are this many.
_MAX_PENDING = 65_536


@attrs.define(kw_only=True, eq=False)
class Summarized(Grouped):
    _pending: list[Tensor] = attrs.field(init=False, factory=list, repr=False)
    """Each is [rows, tasks, columns], and the columns are the stratum, the weight, and the metric's own."""
    _pending_count: int = attrs.field(init=False, default=0, repr=False)
    _stratum_numbers: dict[str, int] = attrs.field(init=False, factory=dict, repr=False)

    def prepared(self, labels: Labels) -> Labels:
        """The labels as the metric takes them; by default as binary tasks."""
        return labels.checked().one_against_rest()

    def columns(self, labels: Labels) -> Sequence[Tensor]:
        """What the metric needs to know of each label, in tensors of the targets' shape."""
        raise NotImplementedError

    def summarize(self, columns: Tensor, weights: Tensor) -> Tensor:
        """From the [labels, columns] of one group. No weight is 0."""
        raise NotImplementedError

    def merge(self, summaries: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def finish(self, summary: Tensor) -> float:
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self._pending, self._pending_count, self._stratum_numbers = [], 0, {}

    def update(self, batch: Any, result: drawbar.LossResult) -> None:
        labels = self.prepared(self.read(batch, result))
        if not self._states:
            self._states = {task: {} for task in labels.tasks}
        elif list(self._states) != labels.tasks:
            raise drawbar.DataError(f"one batch has the tasks {list(self._states)}, and another {labels.tasks}")
        known = self._stratum_numbers
        numbers = torch.tensor([known.setdefault(name, len(known)) for name in labels.stratum_names])
        self.check_strata(known)
        columns = [numbers[labels.strata.cpu()], labels.weights, *self.columns(labels)]
        table = torch.stack([column.cpu().double() for column in columns], -1)
        self._pending.append(table.reshape(-1, len(self._states), len(columns)))
        self._pending_count += labels.targets.numel()
        if self._pending_count >= _MAX_PENDING:
            self._flush()

    def compute(self, gather: Gather) -> dict[str, float]:
        self._flush()
        return super().compute(gather)

    def shared(self, state: Sequence[Tensor]) -> Tensor:
        return self.merge(state) if len(state) > 1 else state[0]

    def results(self, states: Sequence[Tensor]) -> dict[str, float]:
        return {"": self.finish(self.shared(states)) if states else math.nan}

    def _flush(self) -> None:
        if not self._pending:
            return
        table, names = torch.cat(self._pending), list(self._stratum_numbers)
        self._pending, self._pending_count = [], 0
        for by_stratum, rows in zip(self._states.values(), table.unbind(1), strict=True):
            rows = rows[rows[:, 1] != 0]
            if self.stratum is not None:
                rows = rows[rows[:, 0].argsort(stable=True)]
            numbers, counts = rows[:, 0].unique_consecutive(return_counts=True)
            for number, group in zip(numbers.tolist(), rows.split(counts.tolist()), strict=True):
                summaries = by_stratum.setdefault(names[int(number)], [])
                summaries.append(self.summarize(group[:, 2:], group[:, 1]))
                # Merging only once the size has doubled keeps the work near linear.
                if sum(map(len, summaries)) >= 2 * len(summaries[0]):
                    summaries[:] = [self.merge(summaries)]


def ratio(above: Tensor, below: Tensor) -> float:
    return (above / below).item() if below != 0 else math.nan
