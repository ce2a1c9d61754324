"""An inference job from start to end."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import attrs
from torch import nn

from drawbar.assembly import specs
from drawbar.assembly.builder import Assembly
from drawbar.assembly.signatures import add_checksums, add_data, add_frozen_weights
from drawbar.base import rng
from drawbar.components.signature import Signature
from drawbar.components.spec import ComponentSpec
from drawbar.config.schema import TrainingConfig
from drawbar.data.loader import Batch, BatchFetcher
from drawbar.data.reading import in_sample_order
from drawbar.data.source import BoundSource
from drawbar.data.waiting import ReadInterrupted
from drawbar.inference.output import Output
from drawbar.inference.rows import KEY, Row, to_columns, to_rows
from drawbar.inference.writers import Writer
from drawbar.jobs import rank_checks
from drawbar.jobs.console import Console, duration
from drawbar.jobs.loading import Loaded, WeightsLoader
from drawbar.jobs.probing.predictions import InferenceSignature
from drawbar.train import memory
from drawbar.train.model_runner import ModelRunner
from drawbar.train.objective import takes_context
from drawbar.train.signals import SignalHandler, exit_by_signal

_log = logging.getLogger("drawbar")


@attrs.frozen
class PredictResult:
    output: str
    rows: int
    dropped_samples: int
    """Those that the source or its `map` dropped, and that have no row."""
    step: int
    """Of the checkpoint; 0 for weights from elsewhere."""


def predict(
    assembly: Assembly, checkpoint: str | None, weights: str | None, name: str | None, accept_changes: bool = False
) -> PredictResult:
    run, training = assembly.spec, assembly.training
    (name, data), function, destination = (
        specs.inference_data_spec(run, name),
        specs.predict_spec(run),
        specs.output_spec(run),
    )
    output, mesh = Output(destination, assembly.build(destination.writer, Writer)), assembly.start_mesh()
    console, loader = (
        Console(mesh.rank),
        WeightsLoader(assembly, mesh, into_model=weights, accept_changes=accept_changes),
    )
    with console.showing_logs(), ExitStack() as stack:
        url = loader.find(checkpoint)  # before the data and the model are built
        source = assembly.build_source(name, data, training=False)
        rank_checks.for_sources(assembly, mesh, [source], {"weights": weights, "predict": function.use})
        fetcher = stack.enter_context(assembly.start_fetcher(mesh, [source], inference=True))
        stack.callback(output.release)
        mesh.on_rank_zero(lambda: output.acquire(training.lock_lease_in_s))
        predictor = Predictor(assembly.build(function), assembly.build_runner(mesh, restoring=url is not None), fetcher)
        stack.enter_context(predictor.runner.precision.active(mesh.device))
        loaded = loader.load(predictor.runner.model, checkpoint, url)
        signature = _signature(run, loaded, weights, [function, destination.writer], data, source, predictor)

        mesh.on_rank_zero(lambda: output.begin(signature))
        position, rows, complete = mesh.on_rank_zero(output.progress)
        lines = {
            "checkpoint": f"{loaded.origin}, weights {weights}" if weights else loaded.origin,
            "source": f"{source.path}, {'iterable' if source.length is None else f'{source.length:,} samples'}",
            "output": str(output.location),
        }
        if rows and not complete:
            lines["resuming"] = f"after {rows:,} rows"
        console.table("Inference", lines.items())

        began = time.monotonic()
        done = _Pass(training, predictor, source, loaded.step, position, dropped=position - rows)
        if not complete:
            done.write_to(output)
        if not done.signal:
            mesh.on_rank_zero(lambda: output.finish(done.position))
        _, rows, _ = mesh.on_rank_zero(output.progress)
        if done.signal:
            console.line(f"Stopped after {rows:,} rows. The same command resumes from here.", "bold")
            stack.close()
            mesh.backend.agree([done.signal])  # a launcher may kill all ranks once one exits, before the lease is free
            exit_by_signal(done.signal)
        result = PredictResult(output.location.url, rows, done.position - rows, loaded.step)
        _warn_of_missing_rows(training, source, result)
        ending = "Nothing to do" if complete else f"Finished after {duration(time.monotonic() - began)}"
        console.line(f"{ending}: {rows:,} rows are in {output.location}", "bold")
        if complete:
            console.line("To compute them again, remove that.")
    return result


class Predictor:
    def __init__(self, function: Any, runner: ModelRunner, fetcher: BatchFetcher) -> None:
        self.runner, self.fetcher = runner, fetcher
        self._function, self._takes_context = function, takes_context(function, "predict")
        if isinstance(function, nn.Module):
            function.to(runner.mesh.device).eval()

    def bound(self, source: str, step: int) -> Any:
        """For a probe, which each rank runs alone."""
        context = self.runner.context(1, step, False, source, lambda rows: rows)
        return functools.partial(self._function, context=context) if self._takes_context else self._function

    def rows(self, batch: Batch, step: int) -> list[Row]:
        """All ranks call this. Rank 0 gets the rows of the whole global batch in source order, and the others none."""
        mesh, blocks = self.runner.mesh, []
        for part in in_sample_order(batch.parts, mesh):
            if part.data is None:
                continue
            was_read_whole = part.keys is None and isinstance(part.data, Mapping) and KEY in part.data
            keys = part.data[KEY] if was_read_whole else self.fetcher.keys([part])  # `predict` may change the batch
            function = self._function
            if self._takes_context:
                function = functools.partial(
                    function, context=self.runner.context(part.size, step, False, batch.source)
                )
            self.runner.seed_micro_batch("inference", *part.kept.positions[:1].tolist())
            returned = self.runner.run(function, self.fetcher.on_device(part))
            if part.size:
                blocks.append((part.kept.positions.tolist(), to_columns(returned, keys)))
        every = mesh.gather_data(blocks)
        rows = [] if mesh.rank else [row for each in every for block in each for row in to_rows(*block)]
        return sorted(rows, key=lambda row: row.position)


@attrs.define(eq=False)
class _Pass:
    """One pass over the source. All ranks take it in step; rank 0 gets the rows."""

    training: TrainingConfig
    predictor: Predictor
    source: BoundSource
    step: int
    position: int
    dropped: int
    unread: int = attrs.Factory(lambda self: 0 if self.source.map else self.dropped, takes_self=True)
    """The drops that are known to come from the source, and not from `map`."""
    signal: int = 0

    def write_to(self, output: Output) -> None:
        runner = self.predictor.runner
        with SignalHandler(runner.mesh.world_size, "saving the rows so far") as signals, runner.evaluating():
            output.write(self._rows(signals))  # which only drains the pass on a rank that gets no rows

    def _rows(self, signals: SignalHandler) -> Iterator[Row]:
        try:
            yield from self._all_rows(signals)
        except ReadInterrupted as interruption:
            self.signal = interruption.signal

    def _all_rows(self, signals: SignalHandler) -> Iterator[Row]:
        training, mesh, size = self.training, self.predictor.runner.mesh, self.training.batch_size_outside_training
        # From the start of a batch, and with noise by position, so that the bits are those of an unbroken job.
        resumed_at, first = self.position, self.position // size
        max_batches = max(training.num_eval_steps - first, 0) if training.num_eval_steps > 0 else None
        for number, batch in enumerate(
            self.predictor.fetcher.one_pass(
                self.source, size, max_batches, first * size, received=lambda: signals.received
            ),
            first,
        ):
            rng.seed_all(rng.derive_seed(training.seed, "inference", mesh.data_rank, number), mesh.device)
            with memory.advising("training.eval_batch_size", size, batch, training):
                rows = self.predictor.rows(batch, self.step)
            yield from (row for row in rows if row.position >= resumed_at)
            seen = [position for part in batch.parts for position in part.kept.positions[-1:].tolist()]
            dropped = [index for part in batch.parts for _, index in part.dropped if index >= resumed_at]
            own = signals.received, max([self.position - 1, *seen, *dropped]) + 1, bool(dropped)
            self.signal, self.position, any_dropped = mesh.backend.agree(own)
            if any_dropped:
                self._count_drops(dropped, min(len(dropped), sum(len(part.unread) for part in batch.parts)))
            if self.signal:
                return
            if (number + 1) % training.eval_log_every_n == 0:
                total = f" of {self.source.length:,}" if self.source.length else ""
                _log.info("Inference: %s%s samples done", f"{self.position:,}", total)

    def _count_drops(self, own: list[int], own_unread: int) -> None:
        every = self.predictor.runner.mesh.gather_data((own, own_unread))
        dropped = [index for indices, _ in every for index in indices]
        if not self.dropped:
            _log.warning("%s: sample %s was dropped, and gets no row.", self.source.path, self.source.key(min(dropped)))
        self.dropped += len(dropped)
        self.unread += sum(unread for _, unread in every)
        if self.unread and hasattr(self.source.dataset, "check_drops"):
            # As a share of the whole pass, or one bad sample near the start would be too many.
            self.source.dataset.check_drops(self.unread, self.source.length or self.position)


def _signature(
    run: specs.RunSpec,
    loaded: Loaded,
    weights: str | None,
    components: list[ComponentSpec],
    data: specs.DataSpec,
    source: BoundSource,
    predictor: Predictor,
) -> Signature:
    """What the rows depend on. Ranks, workers, the batch size and paths may change."""
    training, runner, fetcher = run.config.training, predictor.runner, predictor.fetcher
    signature = InferenceSignature(run.origin)
    signature.add("checkpoint", f"step {loaded.step} ({loaded.digest})")
    signature.add("weights", weights)
    for component in (run.model, *run.frozen.values(), *components):
        signature.add_component(component)
    add_data(signature, "inference_data", source, data, fetcher.workers)
    add_checksums(signature, "inference_data", source, fetcher.workers, runner.mesh)
    add_frozen_weights(signature, runner.frozen)
    signature.add_probe(runner, fetcher, source, predictor.bound(source.name, loaded.step), loaded.step == 0)
    if source.length and not source.iterable:  # a fingerprint need not cover the keys
        signature.add("inference_data (first and last key)", [source.key(0), source.key(source.length - 1)])
    signature.add("training.seed", training.seed)
    signature.add("training.num_eval_steps (samples)", _max_samples(training, source) or "all")
    for key, value in (run.config.signature or {}).items():
        signature.add(f"signature.{key}", value)
    return signature


def _max_samples(training: TrainingConfig, source: BoundSource) -> int | None:
    most = training.num_eval_steps * training.batch_size_outside_training
    return most if 0 < most < (source.length or most + 1) else None


def _warn_of_missing_rows(training: TrainingConfig, source: BoundSource, result: PredictResult) -> None:
    if result.dropped_samples:
        _log.warning("%s samples of %s were dropped, and have no row.", f"{result.dropped_samples:,}", source.path)
    if (most := _max_samples(training, source)) == result.rows + result.dropped_samples:
        _log.warning(
            "training.num_eval_steps ended the job after %s samples. Set it to -1 for a row for each sample.",
            f"{most:,}",
        )
