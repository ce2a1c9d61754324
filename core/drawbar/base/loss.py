"""What a loss returns, and what it may ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Number = Tensor | float
Ratio = tuple[Number, Number]

BUILT_IN_METRICS = frozenset(
    [
        "loss",
        "lr",
        "grad_norm",
        "samples",
        "epochs",
        "steps_per_second",
        "samples_per_second",
        "skipped_steps",
        "dropped_samples",
        "incomplete",
    ]
)


class LazyOutputs(Mapping[str, Any]):
    """`outputs` that are costly, each as a function. They are computed only if a metric or a hook gets the result."""

    def __init__(self, functions: Mapping[str, Callable[[], Any]]) -> None:
        self._functions = functions
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._functions[name]()
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._functions

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)


@dataclass(frozen=True, kw_only=True, slots=True)
class LossResult:
    """A loss as a sum, with what it sums over. A step descends Σtotal / Σweight over micro-batches and ranks."""

    total: Tensor
    weight: Number
    metrics: Mapping[str, Number | Ratio] = field(default_factory=dict)
    """Sums over the same weight, or `(sum, weight)` pairs."""
    outputs: Mapping[str, Any] = field(default_factory=dict)
    """Tensors, and such facts as task names, for metrics and callbacks."""
    terms: Mapping[str, tuple[Tensor, Number]] = field(default_factory=dict)
    """Set by `from_terms`."""

    @classmethod
    def from_mean(
        cls,
        mean: Tensor,
        *,
        weight: Number,
        metrics: Mapping[str, Number | Ratio] | None = None,
        outputs: Mapping[str, Any] | None = None,
    ) -> LossResult:
        """From a mean over `weight` things. A mean over nothing counts as 0.

        Here `metrics` are means over the same things, or `(sum, weight)` pairs.
        """
        sums = {
            name: value if isinstance(value, tuple) else _sum_of(value, weight)
            for name, value in (metrics or {}).items()
        }
        return cls(total=_sum_of(mean, weight), weight=weight, metrics=sums, outputs=outputs or {})

    @classmethod
    def from_terms(
        cls,
        terms: Mapping[str, tuple[Tensor, Number]],
        *,
        metrics: Mapping[str, Ratio] | None = None,
        outputs: Mapping[str, Any] | None = None,
    ) -> LossResult:
        """From `(total, weight)` terms with denominators of their own. A step descends the sum of their means.

        The loss must also have `term_weights(batch)`, which gives the same weights without running the model.
        The result's `total` is this micro-batch's own sum of means, over a `weight` of 1.
        """
        means = torch.stack([total / nonzero(weight) for total, weight in terms.values()])
        return cls(total=means.sum(), weight=1.0, metrics=metrics or {}, outputs=outputs or {}, terms=terms)


@dataclass(frozen=True, kw_only=True, slots=True)
class LossContext:
    """Passed to a loss that names an argument `context`."""

    step: int
    """The steps done before this one."""
    training: bool
    source: str | None
    """The source or validation set of the batch; `None` if it mixes several."""
    frozen: Mapping[str, nn.Module]
    all_gather: Callable[[Tensor], Tensor]
    """Joins every rank's rows along the first dimension, differentiably. This rank's own rows come first."""


def _sum_of(mean: Any, weight: Number) -> Any:
    if isinstance(mean, Tensor):
        # A half-precision mean times a token count would overflow.
        mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
        if isinstance(weight, Tensor) or weight == 0:  # a condition from the host would make the device wait
            mean = torch.where(torch.as_tensor(weight) != 0, mean, 0.0)
    return mean * weight


def nonzero(weight: Number) -> Number:
    """`weight`, or 1 in place of 0, so that a sum over nothing has a mean of 0."""
    return weight + (weight == 0)
