"""Evaluates the model on a validation set, each sample once."""

from __future__ import annotations

import inspect
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from drawbar.base.errors import ConfigError, DataError, suggest
from drawbar.components.spec import Component
from drawbar.config.schema import TrainingConfig
from drawbar.data.loader import Batch
from drawbar.data.source import BoundSource
from drawbar.data.waiting import ReadInterrupted
from drawbar.train import memory
from drawbar.train.accumulator import MetricAccumulator, number
from drawbar.train.model_runner import MAIN_LOSS, detached
from drawbar.train.progress import INCOMPLETE
from drawbar.train.run import Job

_log = logging.getLogger("drawbar")


class ValidationSet(NamedTuple):
    data: BoundSource | Callable[[Any], Mapping[str, Any]]
    """Samples, or a function from the model to metrics."""
    weights: str | None = None


class _Interrupted(Exception):
    pass


class Evaluator:
    def __init__(
        self, job: Job, sets: Mapping[str, ValidationSet], metrics: Mapping[str, Component], training: TrainingConfig
    ) -> None:
        self.sets, self.metrics = sets, metrics
        self._job, self._runner, self._mesh, self._training = job, job.runner, job.runner.mesh, training
        for metric in metrics.values():
            _check_metric(metric)

    def check_weights(self) -> None:
        """A set that names weights which nobody offers should fail at the start, not at the first evaluation."""
        offered = self._job.states.named_weights()
        for name, (_, weights) in self.sets.items():
            if weights is not None and weights not in offered:
                message = f"no component offers weights named '{weights}'. {suggest(weights, offered)}"
                raise ConfigError(message, f"validation_data.{name}.weights")

    def evaluate(
        self, name: str, should_stop: Callable[[], bool] = bool, label: str | None = None
    ) -> dict[str, float] | None:
        """The set's row of metrics.jsonl, under `label` if given; `None` if any rank stopped it between batches."""
        job, (data, weights) = self._job, self.sets[name]
        try:
            with job.accumulator.separate(), job.fetcher.keeping_current():
                with job.optimizers.eval_weights() if job.optimizers and not weights else job.run.weights(weights):
                    job.hooks.call("on_eval_start", run=job.run, name=name)
                    with self._runner.evaluating(self._training.seed, name):
                        is_source = isinstance(data, BoundSource)
                        metrics = self._on_samples(name, data, should_stop) if is_source else self._call(name, data)
                job.hooks.call("on_eval", run=job.run, name=name, metrics=dict(metrics))
                recorded = job.accumulator.compute(self._mesh.gather_data)
        except (_Interrupted, ReadInterrupted):
            return None
        return {f"eval/{label or name}/{key}": value for key, value in metrics.items()} | recorded

    def _on_samples(self, name: str, source: Any, should_stop: Callable[[], bool]) -> dict[str, float]:
        training, mesh, sums = self._training, self._mesh, MetricAccumulator(exact=self._training.sums_in_order)
        deadline = time.monotonic() + training.eval_timeout_in_s
        max_batches = training.num_eval_steps if training.num_eval_steps > 0 else None
        kept = dropped = unread = late = 0
        for metric in self.metrics.values():
            metric.instance.reset()
        whole = getattr(self._runner.losses[MAIN_LOSS], "couples_samples", False)
        size = source.batch_size or training.batch_size_outside_training
        batches = self._job.fetcher.one_pass(source, size, max_batches, accumulate=not whole, received=should_stop)
        for done, batch in enumerate(batches):
            stop, late = mesh.backend.agree([should_stop(), done > 0 and time.monotonic() > deadline])
            if stop:
                raise _Interrupted
            if late:
                _log.warning("Evaluating '%s' passed training.eval_timeout_in_s. Its metrics are incomplete.", name)
                break
            key = f"{source.path}.global_batch_size" if source.batch_size else "training.eval_batch_size"
            with memory.advising(key, size, batch, training):
                self._update(name, batch, sums)
            kept += sum(part.size for part in batch.parts)
            dropped += sum(len(part.dropped) for part in batch.parts)
            unread += sum(len(part.unread) for part in batch.parts)
            if (done + 1) % training.eval_log_every_n == 0:
                _log.info("Evaluating '%s': %s batches done", name, f"{done + 1:,}")
        kept, dropped, unread = map(sum, zip(*mesh.gather_data([kept, dropped, unread]), strict=True))
        if not kept and not late and max_batches is None:
            raise DataError(f"{source.path}: every sample that was tried is dropped. Does `map` return its result?")
        if unread and hasattr(source.dataset, "check_drops"):
            source.dataset.check_drops(unread, kept + dropped)
        values = {"loss": math.nan} | sums.compute(mesh.gather_data)
        for key, metric in self.metrics.items():
            with _blaming(metric, name):
                computed = metric.instance.compute(lambda own: mesh.gather(own)[:: mesh.tensor_size])
            parts = computed if isinstance(computed, Mapping) else {"": computed}
            values |= {f"{key}/{part}" if part else key: number(value) for part, value in parts.items()}
        counts = {"samples": kept, "dropped_samples": dropped, INCOMPLETE: late}
        return values | {key: float(count) for key, count in counts.items() if count or key == "samples"}

    def _update(self, name: str, batch: Batch, sums: MetricAccumulator) -> None:
        job = self._job
        is_read = bool(self.metrics) or "on_eval_batch" in job.hooks.reading_results
        for part in batch.parts:
            if part.data is None:
                continue
            data = job.fetcher.on_device(part)
            self._runner.seed_micro_batch("evaluation", name, *part.kept.positions[:1].tolist())
            context = job.progress.step, False, name
            _, result = self._runner.run_loss(MAIN_LOSS, data, part.size, *context, with_outputs=is_read)
            if part.size:
                result = detached(result)
                sums.add_result("", result)
                for metric in self.metrics.values():
                    with _blaming(metric, name):
                        metric.instance.update(data, result)
                job.hooks.call("on_eval_batch", run=job.run, name=name, batch=data, result=result)

    def _call(self, name: str, function: Any) -> dict[str, float]:
        """Every rank runs the function, as a sharded model requires. Rank 0's result counts."""
        returned = self._runner.run(lambda model, _: function(model), None)
        try:
            metrics = {str(key): number(value) for key, value in returned.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            message = f"must return a dict of numbers, got {returned!r:.80}"
            raise ConfigError(message, f"validation_data.{name}.evaluate") from None
        return self._mesh.gather(metrics)[0]


@contextmanager
def _blaming(metric: Component, set_name: str) -> Iterator[None]:
    """A metric does not know its own name, and finds a wrong field only once it sees a batch."""
    try:
        yield
    except ConfigError as error:
        raise error.under(metric.path) from None
    except DataError as error:
        raise DataError(f"{metric.path}, on the set '{set_name}': {error}") from None
    except Exception as error:
        error.add_note(f"Raised by {metric.path} on the set '{set_name}'.")
        raise


def _check_metric(metric: Component) -> None:
    """A torchmetrics object has methods of the same names, and would fail only at the first evaluation."""
    try:
        inspect.signature(metric.instance.compute).bind(None)
    except TypeError:
        raise ConfigError(
            f"{type(metric.instance).__name__}.compute must take `gather`, as drawbar.Metric says. A torchmetrics "
            "class needs drawbar-metrics: {use: torchmetrics, metric: NAME}, or from Python TorchMetric(metric=...).",
            metric.path,
        ) from None
