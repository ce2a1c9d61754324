"""Keeps a state for each task and stratum, joins those of all ranks, and names the values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

import drawbar
from drawbar_metrics.reading import Reader

MAX_STRATA = 1000

Gather = Callable[[Any], list[Any]]


@attrs.define(kw_only=True, eq=False)
class Grouped(Reader):
    """A subclass fills `_states` in `update`, and says which values follow from a group's states."""

    _states: dict[str, dict[str, Any]] = attrs.field(init=False, factory=dict, repr=False)
    """By task, then by stratum."""

    def reset(self) -> None:
        self._states = {}

    def shared(self, state: Any) -> Any:
        """A state as tensors and JSON values."""
        raise NotImplementedError

    def results(self, states: Sequence[Any]) -> Mapping[str, float]:
        """The values of one group from its shared states, which may be none. A single value is named ""."""
        raise NotImplementedError

    def over_tasks(self, values: Sequence[float]) -> float:
        defined = [value for value in values if not math.isnan(value)]
        return sum(defined) / len(defined) if defined else math.nan

    def compute(self, gather: Gather) -> dict[str, float]:
        """This frees the states, which may be large, before training continues."""
        tasks, strata = self._groups(gather)
        values_by_group: dict[str, dict[str, dict[str, float]]] = {}  # by stratum, then by part, then by task
        for task in tasks:  # one at a time, so that no rank ever holds all the labels of all tasks
            own = self._states.pop(task, {})
            ranks = gather({stratum: self.shared(state) for stratum, state in own.items()})
            groups = {"": [state for rank in ranks for state in rank.values()]}
            for stratum in strata:
                groups[f"{self.stratum}={stratum}"] = [rank[stratum] for rank in ranks if stratum in rank]
            for group, states in groups.items():
                for part, value in self.results(states).items():
                    values_by_group.setdefault(group, {}).setdefault(part, {})[task] = value
        named = {
            _joined(part, group): self.over_tasks(list(by_task.values()))
            for group, parts in values_by_group.items()
            for part, by_task in parts.items()
        }
        return named | {
            _joined(task, part, group): by_task[task]
            for task in (tasks if self.by_task else ())
            for group, parts in values_by_group.items()
            for part, by_task in parts.items()
            if task in by_task
        }

    def check_strata(self, strata: Collection[str]) -> None:
        if len(strata) > MAX_STRATA:
            raise drawbar.ConfigError(
                f"the field has more than {MAX_STRATA:,} values. Put them in buckets, in the source's `map`.",
                "stratum",
            )

    def _groups(self, gather: Gather) -> tuple[list[str], list[str]]:
        """What any rank has seen. A rank may have had no batch, or none from some stratum."""
        seen = gather([list(self._states), list({stratum for each in self._states.values() for stratum in each})])
        tasks = list(dict.fromkeys(task for tasks, _ in seen for task in tasks))
        strata = {stratum for _, strata in seen for stratum in strata} if self.stratum is not None else set()
        self.check_strata(strata)
        return tasks or [""], sorted(strata, key=_numbers_first)


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _numbers_first(name: str) -> tuple[float, str]:
    return float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else math.inf, name
