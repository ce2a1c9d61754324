"""Takes the measurements that a checkpoint or an evaluation result stores of its code."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import attrs

from drawbar.base import tree
from drawbar.base.protocols import Metric
from drawbar.data.source import BoundSource
from drawbar.jobs.probing.batches import ProbeBatch, made_up, read_batch, shape_of
from drawbar.jobs.probing.layers import layers_of
from drawbar.jobs.probing.outputs import finite, measure_model, recording_inputs
from drawbar.jobs.probing.sandbox import Measurement, Sandbox
from drawbar.train.accumulator import MetricAccumulator
from drawbar.train.model_runner import MAIN_LOSS, detached
from drawbar.train.probe import is_fatal
from drawbar.train.run import Job

Record = dict[str, Any]

_MAX_SIZE = 8
_MAX_SOURCES = 16
_MAX_SET_BY_HOOKS = 1_000
_log = logging.getLogger("drawbar")


@attrs.define(eq=False)
class Probe:
    """All ranks call this alike, and each runs the same batch alone, so their number makes no difference.

    All get rank 0's record.
    """

    job: Job
    training: Collection[BoundSource] = ()
    validation: Collection[BoundSource] = ()
    metrics: Mapping[str, Metric] = attrs.Factory(dict)
    schedules: Mapping[str, Callable[[int], float]] = attrs.Factory(dict)
    _batches: dict[tuple[str, int], ProbeBatch | None] = attrs.Factory(dict)
    _baseline: dict[str, Any] | None = None
    _set_by_hooks: set[str] = attrs.Factory(set)
    _written: set[str] = attrs.Factory(set)
    _shapes: dict[str, Any] = attrs.Factory(dict)

    def begin(self, saved: Record | None) -> None:
        """Before any hook of the run. What changes from here on is state, and no edit of the code."""
        for source in self._sources():  # now, since a save must not wait for a worker that is stuck
            self._read(source, self._size())
        if not saved and self.job.hooks.implemented:
            self.measure()  # shows which caches the code fills by itself, so that they are not taken for a hook's
        self._baseline = self._sandbox().values()
        if saved:
            self._set_by_hooks = set(saved["set_by_hooks"])
            self._shapes = {path: each["shape"] for path, each in saved["sources"].items() if each["shape"]}

    def measure(self, like: Record | None = None) -> Record | None:
        """With the weights as they are. `like` is an earlier record, whose inputs and conditions are used again."""
        try:
            record = self._measure(like)
        except Exception as error:  # such as no memory for the backup. That must not cost a checkpoint.
            if is_fatal(error):
                raise
            record = None
            _log.warning("The code cannot be probed, so it is compared by its names and options: %r", error)
        return self.job.runner.mesh.gather(record)[0]

    def _measure(self, like: Record | None) -> Record:
        numbers = {path: value for path, value in like["set_by_hooks"].items() if value is not None} if like else {}
        sandbox, inputs = self._sandbox(numbers), list[Any]()
        record: Record = {
            "setup": sandbox.setup(),
            "step": like["step"] if like else self.job.progress.step,
            "size": like["size"] if like else self._size(),
            "eval_mode": like["eval_mode"] if like else sandbox.in_eval_mode(),
        }
        with self.job.accumulator.separate():  # a forward hook may record metrics
            record["sources"] = dict(self._measure_sources(sandbox, record, like, inputs))
            shape = (like["model"] or {}).get("inputs") if like else next(iter(inputs), None)
            shape = self.job.runner.mesh.gather(shape)[0]
            record["model"] = measure_model(sandbox, shape) if shape and self.training else None
        with sandbox.entered() as missing:
            record["layers"] = layers_of(sandbox.modules) if self.training else {}
            record["schedules"] = {path: self._factors(path, like) for path in self.schedules}
        self._written |= sandbox.written
        record["set_by_hooks"] = dict.fromkeys(missing) if like else self._changed_since_begin(sandbox)
        return record

    def _sandbox(self, numbers: Mapping[str, Any] | None = None) -> Sandbox:
        return Sandbox(self.job.runner, self.schedules, numbers)

    def _sources(self) -> list[BoundSource]:
        return [*list(self.training)[:_MAX_SOURCES], *list(self.validation)[:_MAX_SOURCES]]

    def _read(self, source: BoundSource, size: int) -> ProbeBatch | None:
        if (source.path, size) not in self._batches:
            self._batches[source.path, size] = read_batch(source, size, self.job.fetcher, self.job.runner.mesh)
        return self._batches[source.path, size]

    def _size(self) -> int:
        training = self.job.config.training
        parts = 1 if training.micro_batch_size else training.gradient_accumulation * self.job.runner.mesh.data_size
        return min(-(-training.largest_batch_size // parts), training.micro_batch_size or _MAX_SIZE, _MAX_SIZE)

    def _changed_since_begin(self, sandbox: Sandbox) -> dict[str, Any]:
        """By path, the value if it is a number. One that is not cannot be set again for a comparison."""
        now = sandbox.values()
        before = now if self._baseline is None else self._baseline
        known = [path for path in now if path in before or isinstance(before.get(path.rpartition(".")[0]), type)]
        changed = self._set_by_hooks | {path for path in known if now[path] != before.get(path)}
        values = {path: now.get(path) for path in sorted(changed) if not path.endswith(".training")}
        numbers = {path: each for path, each in values.items() if isinstance(each, int | float) and math.isfinite(each)}
        others = values.keys() - numbers.keys() if self.job.hooks.implemented or self.job.config.update else set()
        others = {path for path in others if not _is_within(path, self._written)}
        return dict([*dict.fromkeys(sorted(others)).items(), *numbers.items()][:_MAX_SET_BY_HOOKS])

    def _measure_sources(
        self, sandbox: Sandbox, record: Record, like: Record | None, inputs: list[Any]
    ) -> Iterator[tuple[str, Record]]:
        for source in self._sources():
            training = source in self.training
            batch, shape = self._batch(source, record["size"], like, training)
            if batch is None:
                continue
            losses = {}
            for path in sandbox.runner.losses if training else [MAIN_LOSS]:
                run = functools.partial(self._run_loss, path, source, batch, record["step"], training, inputs)
                taken: list[Measurement | None] = [sandbox.measure(run, record["eval_mode"] if training else None)]
                if training and taken[0] and taken[0]["noise"]:  # another device draws other dropout masks
                    taken.append(sandbox.measure(run))
                losses[path] = taken
            yield source.path, {"batch": batch.checksum, "shape": shape, "losses": losses}

    def _batch(
        self, source: BoundSource, size: int, like: Record | None, training: bool
    ) -> tuple[ProbeBatch | None, Any]:
        """Real samples if they can be read again. Otherwise made-up values, and their shape."""
        fetcher, mesh = self.job.fetcher, self.job.runner.mesh
        if like and source.path not in like["sources"]:
            return None, None
        if not (shape := like and like["sources"][source.path]["shape"]):
            if (batch := self._read(source, size)) or like or not training:
                return batch, None
            if not self._shapes.get(source.path) and fetcher.source in (source.name, None):
                own = [{"of": shape_of(part.data), "size": part.size} for part in fetcher.current.parts if part.size]
                self._shapes[source.path] = next((each[0] for each in mesh.gather(own[:1]) if each), None)
            shape = self._shapes.get(source.path)
        if shape and shape["of"]:
            with suppress(ValueError):
                return ProbeBatch(made_up(shape["of"], mesh.device), shape["size"]), shape
        return None, None

    def _run_loss(
        self, path: str, source: BoundSource, batch: ProbeBatch, step: int, training: bool, inputs: list[Any]
    ) -> dict[str, float | None]:
        runner, sums = self.job.runner, MetricAccumulator()
        data = tree.to_device(tree.copied(batch.data), runner.mesh.device)
        with recording_inputs(runner.model, inputs):
            context = step, training, source.name, lambda rows: rows
            is_read = bool(self.metrics) and not training
            result = detached(runner.run_loss(path, data, batch.size, *context, probing=True, with_outputs=is_read)[1])
        sums.add_result("", result, metrics=not training)
        values = sums.compute(lambda own: [own])
        for name, metric in () if training else self.metrics.items():
            with suppress(Exception):  # it may need more samples
                metric.reset()
                metric.update(data, result)
                computed = metric.compute(lambda own: [own])
                parts = computed if isinstance(computed, Mapping) else {"": computed}
                values |= {f"{name}/{part}" if part else name: float(each) for part, each in parts.items()}
            metric.reset()
        return {name: finite(value) for name, value in values.items()}

    def _factors(self, path: str, like: Record | None) -> dict[str, float | None]:
        """At steps that are spread over the budget, both evenly and geometrically."""
        total = self.job.total_steps or 1
        spread = {round(each) for part in range(65) for each in (total * part / 64, total ** (part / 64))}
        steps = map(int, like["schedules"].get(path, ())) if like else sorted(spread - {total})
        factors = {}
        with suppress(Exception):
            for step in steps:
                factors[str(step)] = finite(self.schedules[path](step))
        return factors


def _is_within(path: str, others: Collection[str]) -> bool:
    parts = path.split(".")
    return any(".".join(parts[: end + 1]) in others for end in range(len(parts)))
