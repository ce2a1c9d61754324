"""Each metric's sum and weight between two logging steps, so that no mean is taken of means."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from drawbar.base.loss import LossResult, Number

_MAX_PENDING = 50_000

Sums = dict[str, list[float | Fraction]]


class MetricAccumulator:
    """Values on a device stay there until they are needed, and are then copied to the host together.

    They are always added up one by one on the host, so the result does not depend on when they were copied. With
    `exact`, the sums are fractions, and so do not depend on their order either.
    """

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact
        self.last_weights: dict[str, float] = {}
        """The weights of the means that `compute` last returned."""
        self._sums: Sums = {}
        self._pending: list[tuple[str, Number, Number, Number]] = []
        self._term_sums: dict[str, list[str]] = {}

    def add(self, name: str, total: Number, weight: Number = 1.0, unless: Tensor | bool = False) -> None:
        if type(total) is float and type(weight) is float and unless is False and not self._pending:
            self._accumulate(name, total, weight)  # most of a step's metrics, without the calls below
        elif self._pending or _on_device(total) or _on_device(weight) or _on_device(unless):
            self._pending.append((name, without_graph(total), without_graph(weight), unless))
            if len(self._pending) > _MAX_PENDING:
                self._flush()
        elif not unless:
            self._accumulate(name, number(total), number(weight))

    def add_result(
        self, prefix: str, result: LossResult, unless: Tensor | bool = False, loss: bool = True, metrics: bool = True
    ) -> None:
        if loss and result.terms:
            self._term_sums[f"{prefix}loss"] = [f"{prefix}loss/{term}" for term in result.terms]
            for term, (total, weight) in result.terms.items():
                self.add(f"{prefix}loss/{term}", total, weight, unless)
        elif loss:
            self.add(f"{prefix}loss", result.total, result.weight, unless)
        for name, value in result.metrics.items() if metrics else ():
            self.add(prefix + name, *(value if isinstance(value, tuple) else (value, result.weight)), unless)

    def compute(self, gather: Callable[[Any], list[Any]]) -> dict[str, float]:
        """The means over all ranks; resets. Ranks may have different names. Weightless ones are left out."""
        everything = MetricAccumulator(self._exact)
        everything.load_rank_state_dicts(gather(self.rank_state_dict()))
        self._sums = {}
        self.last_weights = {name: float(weight) for name, (_, weight) in everything._sums.items() if weight}
        means = {name: float(total / weight) for name, (total, weight) in everything._sums.items() if weight}
        sums_of_terms = {
            name: sum(means.get(term, 0.0) for term in terms)
            for name, terms in everything._term_sums.items()
            if any(term in means for term in terms)
        }
        return sums_of_terms | means

    @contextmanager
    def separate(self) -> Iterator[None]:
        """Start empty inside, as for an evaluation's row, and go back to the open window afterwards."""
        outer, self.__dict__ = self.__dict__, MetricAccumulator(self._exact).__dict__
        try:
            yield
        finally:
            self.__dict__ = outer

    def rank_state_dict(self) -> dict[str, Any]:
        self._flush()
        if not self._exact:
            return {"sums": self._sums, "terms": self._term_sums}
        return {"sums": {name: list(map(str, sums)) for name, sums in self._sums.items()}, "terms": self._term_sums}

    def load_rank_state_dicts(self, states: Iterable[Mapping[str, Any]]) -> None:
        for state in states:
            self._term_sums.update(state["terms"])
            for name, (total, weight) in state["sums"].items():
                self._accumulate(name, _parsed(total), _parsed(weight))

    def _accumulate(self, name: str, total: float | Fraction, weight: float | Fraction) -> None:
        if self._exact:
            total, weight = (Fraction(each) if math.isfinite(each) else each for each in (total, weight))
        sums = self._sums.setdefault(name, [Fraction(), Fraction()] if self._exact else [0.0, 0.0])
        sums[0] += total
        sums[1] += weight

    def _flush(self) -> None:
        values = iter(to_floats([value for entry in self._pending for value in entry[1:]]))
        for name, *_ in self._pending:
            total, weight, unless = next(values), next(values), next(values)
            if not unless:
                self._accumulate(name, total, weight)
        self._pending.clear()


def _parsed(stored: float | str) -> float | Fraction:
    if not isinstance(stored, str):
        return stored
    return float(stored) if stored.endswith(("nan", "inf")) else Fraction(stored)


def for_logging(result: LossResult) -> LossResult:
    """Without its outputs, which may be large. A metric may be a view of a parameter, and is read before that moves."""
    if not (result.outputs or result.metrics):
        return result
    metrics: dict[str, Any] = {
        name: tuple(map(_current, value)) if isinstance(value, tuple) else _current(value)
        for name, value in result.metrics.items()
    }
    return LossResult(total=result.total, weight=result.weight, metrics=metrics, terms=result.terms)


def _current(value: Any) -> Number:
    return value.detach().clone() if _on_device(value) else number(value)


def number(value: Number) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def to_floats(values: list[Number]) -> list[float]:
    """With one transfer for each type of tensor among them."""
    groups: dict[object, list[int]] = {}
    for slot, value in enumerate(values):
        if isinstance(value, Tensor):
            groups.setdefault((value.dtype, value.device), []).append(slot)
    values = list(values)
    for slots in groups.values():
        fetched = torch.stack([torch.as_tensor(values[slot]).reshape(()) for slot in slots]).tolist()
        for slot, value in zip(slots, fetched, strict=True):
            values[slot] = value
    return [float(value) for value in values]


def _on_device(value: Number) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def without_graph(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value
