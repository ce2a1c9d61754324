"""All that touches torchmetrics: finding a class, joining the states of ranks, and distinguishing undefined from 0."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import BinaryMatthewsCorrCoef, BinarySpecificity, MulticlassMatthewsCorrCoef
from torchmetrics.image import RootMeanSquaredErrorUsingSlidingWindow
from torchmetrics.text import Perplexity
from torchmetrics.utilities.data import dim_zero_mean
from torchmetrics.utilities.prints import rank_zero_only

import drawbar

MAX_VALUES = 1000

_DOMAINS = "classification regression image audio text clustering nominal segmentation shape retrieval aggregation"
_ONE_CLASS = re.compile("No (positive|negative) samples")
_RANKING = re.compile("PrecisionRecallCurve|MultilabelRanking|CoverageError|Spearman|Kendall")
_REFUSALS = (ValueError, RuntimeError, TypeError, IndexError)

_log = logging.getLogger("drawbar.metrics")


class Template:
    """A torchmetrics object that is never updated itself. Each task and stratum gets a copy."""

    def __init__(self, metric: Any, arguments: Mapping[str, Any]) -> None:
        self._metric = _build(metric, arguments)
        self._metric.reset()
        for part in _parts(self._metric):
            part.distributed_available_fn = bool  # always false: it must not talk to the other ranks by itself
            part.compute_with_cache = False
        self.name = type(self._metric).__name__
        self.classifies = any(".classification." in type_.__module__ for type_ in _types(self._metric))
        self.takes_all_tasks = any(type_.__name__.startswith("Multilabel") for type_ in _types(self._metric))
        self.takes_classes = any(type_.__name__.startswith("Multiclass") for type_ in _types(self._metric))
        self.ranks = any(map(_ranks_scores, _parts(self._metric)))
        self.ignore_index: int | None = getattr(self._metric, "ignore_index", None)
        self._chose_zero_division = "zero_division" in arguments

    def check_inputs(self, keywords: Collection[str] | None) -> None:
        """Whether `update` takes these keywords, or with none, predictions and targets."""
        signature = inspect.signature(self._metric.update)
        try:
            signature.bind(None, None) if keywords is None else signature.bind(**dict.fromkeys(keywords))
        except TypeError:
            names = ", ".join(signature.parameters)
            raise drawbar.ConfigError(
                f"must name a field for each of {self.name}'s inputs: {names}", "inputs"
            ) from None

    def start(self, device: torch.device) -> Running:
        return Running(self._fresh(device), keeps_calls=not all(map(_can_join, _parts(self._metric))))

    def results(self, states: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        metric = self._fresh(torch.device("cpu"))
        if "calls" in states[0]:
            for arguments, keywords in (call for state in states for call in state["calls"]):
                metric.update(*arguments, **keywords)
        else:
            for place, part in enumerate(_parts(metric)):
                for name, reduce in part._reductions.items():
                    setattr(part, name, _joined([state["parts"][place][name] for state in states], reduce))
        values = self._computed(metric)
        if any(state["saw_nan"] for state in states) or _divides_by_zero(metric):
            return dict.fromkeys(values, math.nan)
        if getattr(metric, "zero_division", None) == 0 and not self._chose_zero_division:
            metric.zero_division = 1
            other = self._computed(metric)
            return {name: value if value == other[name] else math.nan for name, value in values.items()}
        return values

    def _fresh(self, device: torch.device) -> Metric:
        metric = self._metric.clone().to(device)
        for part in _parts(metric) if device.type != "mps" else ():
            # Sums in float32 would depend on the batch size. Counts must stay whole numbers.
            for name, value in part.metric_state.items():
                if isinstance(value, Tensor) and value.is_floating_point():
                    setattr(part, name, value.double())
        return metric

    def _computed(self, metric: Metric) -> dict[str, float]:
        with _caught_warnings() as caught:
            try:
                values = dict(_numbers(metric.compute()))
            except ValueError as error:  # such as R2 of a stratum with one sample
                _log.warning("%s is undefined: %s", self.name, error)
                return {"": math.nan}
        if len(values) > MAX_VALUES:
            raise drawbar.ConfigError(f"{self.name} gives {len(values):,} numbers, too many to log", "metric")
        if any(_ONE_CLASS.match(str(warning.message)) for warning in caught):
            # It puts 0 for a class with labels of one kind only, and averages over that.
            return {name: value if name and value else math.nan for name, value in values.items()}
        return values


class Running:
    """The copy that takes in one group's labels. If its states cannot be joined, it keeps its calls to be replayed."""

    def __init__(self, metric: Metric, keeps_calls: bool) -> None:
        self._metric, self._saw_nan = metric, False
        self._calls: list[Any] | None = [] if keeps_calls else None

    def update(self, scores: Tensor, targets: Tensor) -> None:
        if scores.isnan().any():  # a threshold would hide it
            self._saw_nan, scores = True, scores.nan_to_num()
        if isinstance(self._metric, Perplexity):  # it takes logits, and only in sequences
            scores, targets = scores.log().reshape(1, -1, scores.shape[-1]), targets.reshape(1, -1)
        try:
            self._call(scores, targets)
        except _REFUSALS as error:
            raise drawbar.ConfigError(
                f"{type(self._metric).__name__} refuses predictions of shape {list(scores.shape)} with targets of "
                f"shape {list(targets.shape)}. If it takes whole samples, set `flatten: false`. It says: {error}",
                "metric",
            ) from None

    def update_with(self, inputs: Mapping[str, Any]) -> None:
        try:
            self._call(**inputs)
        except _REFUSALS as error:
            raise drawbar.ConfigError(f"{type(self._metric).__name__} refuses them: {error}", "inputs") from None

    def shared(self) -> dict[str, Any]:
        if self._calls is not None:
            return {"calls": self._calls, "saw_nan": self._saw_nan}
        return {"parts": [part.metric_state for part in _parts(self._metric)], "saw_nan": self._saw_nan}

    def _call(self, /, *arguments: Any, **keywords: Any) -> None:
        self._metric.update(*arguments, **keywords)
        if self._calls is not None:
            self._calls.append((arguments, keywords))


@contextlib.contextmanager
def _caught_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """torchmetrics warns on the first rank only, and all ranks must compute the same values."""
    switch: Any = rank_zero_only
    rank, switch.rank = switch.rank, 0
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        switch.rank = rank


def _build(metric: Any, arguments: Mapping[str, Any]) -> Metric:
    if isinstance(metric, Metric):
        if arguments:
            raise drawbar.ConfigError("cannot be given to a metric that is already built", "arguments")
        return metric.clone()
    class_ = _class_named(metric) if isinstance(metric, str) else metric
    if not isinstance(class_, type) or not issubclass(class_, Metric):
        raise drawbar.ConfigError(f"expected the name of a torchmetrics class, got {metric!r:.60}", "metric")
    try:
        return class_(**arguments)
    except (*_REFUSALS, ImportError, AssertionError) as error:
        raise drawbar.ConfigError(f"{class_.__name__}: {error}", "arguments") from None


def _class_named(name: str) -> type:
    """`BinaryF1Score`, or with its domain in front, `classification.BinaryF1Score`."""
    domain, _, wanted = name.removeprefix("torchmetrics.").rpartition(".")
    known: set[str] = set()
    for each in [domain] if domain in _DOMAINS.split() else _DOMAINS.split():
        with contextlib.suppress(ImportError):
            members = vars(importlib.import_module(f"torchmetrics.{each}"))
            classes = {key: it for key, it in members.items() if isinstance(it, type) and issubclass(it, Metric)}
            if wanted in classes:
                return classes[wanted]
            known.update(classes)
    raise drawbar.ConfigError(f"torchmetrics has no class '{name}'. {drawbar.suggest(wanted, known)}", "metric")


def _parts(metric: Metric) -> list[Metric]:
    """A wrapper keeps its state in the metrics that it holds."""
    return [module for module in metric.modules() if isinstance(module, Metric)]


def _types(metric: Metric) -> list[type]:
    return [type_ for part in _parts(metric) for type_ in type(part).__mro__]


def _ranks_scores(metric: Metric) -> bool:
    """Whether it goes by the order of the scores, which ties among saturated probabilities would change."""
    if any(_RANKING.search(type_.__name__) for type_ in type(metric).__mro__):
        return getattr(metric, "thresholds", None) is None
    return (getattr(metric, "top_k", None) or 1) > 1


def _can_join(metric: Metric) -> bool:
    """A mean of means is wrong for uneven parts, and Pearson's own way to join gives NaN for parts of one sample."""
    if isinstance(metric, RootMeanSquaredErrorUsingSlidingWindow):  # it does not declare all its state
        return False
    reductions = [metric._reductions[name] for name, value in metric.metric_state.items() if isinstance(value, Tensor)]
    return None not in reductions and dim_zero_mean not in reductions


def _joined(values: list[Any], reduce: Any) -> Any:
    """One state from several, as torchmetrics' own sync would make it."""
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    return values[0].clone() if len(values) == 1 else reduce(torch.stack(values))


def _divides_by_zero(metric: Metric) -> bool:
    """The cases in which torchmetrics makes up a value with neither a warning nor an option."""
    if isinstance(metric, BinarySpecificity):
        return not any(torch.as_tensor(metric.metric_state[name]).any() for name in ("tn", "fp"))
    if isinstance(metric, BinaryMatthewsCorrCoef | MulticlassMatthewsCorrCoef):
        return any(metric.confmat.sum(side).count_nonzero() < 2 for side in (0, 1))
    return False


def _numbers(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(item, f"{name}/{key}" if name else str(key))
    else:
        yield name, float(value)
