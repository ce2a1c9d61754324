"""Refuses a loss whose gradient would depend on how the batch is split, before the run's first update.

Take two groups of samples, a and b. A loss that is a sum over samples has the same gradient on the batches ab and ba as
on aa and bb. All four have one shape, so they get the same noise and the same kernels, and the comparison is tight.
A second, looser one of aa and bb with a and b finds a loss that depends on the batch's size.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from drawbar.base.errors import ConfigError
from drawbar.base.tree import copied
from drawbar.comm.sharing import read_once
from drawbar.data.plan import Samples
from drawbar.data.reading import BatchPart, Given
from drawbar.data.row_selection import RowSelection
from drawbar.jobs.additivity import LOSS_ADVICE
from drawbar.train.loop import Loop
from drawbar.train.probe import LossProbe, Measurement, ProbeFailed

_MAX_GROUP = 8
_GROUPS = 5
_SEEDS = 8
# Relative errors of the gradient that are put down to rounding, in 32 bits and in fewer.
_SAME_SHAPE, _OTHER_SHAPE = (1e-3, 2e-2), (2e-2, 0.25)

_log = logging.getLogger("drawbar")

T = TypeVar("T")
Rows = list[int]


def check_before_first_step(loop: Loop, passed_with: object) -> None:
    """`passed_with` is what `checked_split` gave for the checkpoint that the run resumes from unchanged, if any."""
    if passed_with != _split_of(loop):
        loop.updater.check_losses = lambda: _refusals(loop)


def checked_split(loop: Loop) -> object:
    """How the batch was split in this job's updates, if all losses passed the check."""
    return _split_of(loop) if loop.updater.losses_passed else None


def _split_of(loop: Loop) -> list[int]:
    training = loop.job.config.training
    return [loop.job.runner.mesh.data_size, training.gradient_accumulation, training.micro_batch_size or 0]


def _refusals(loop: Loop) -> dict[str, Exception]:
    job, mesh = loop.job, loop.job.runner.mesh
    accumulation, fixed = job.config.training.gradient_accumulation, job.config.training.micro_batch_size
    paths = [
        path
        for path, loss in job.runner.losses.items()
        if not (getattr(loss, "couples_samples", False) or getattr(loss, "per_micro_batch", False))
    ]
    if not paths or loop.loader.kept_samples is None:
        return {}
    samples, given = loop.loader.kept_samples
    sizes = [len(samples), *loop.loader.planner.batch_sizes.sizes[1:]]
    if (max(sizes) <= fixed) if fixed else (accumulation * mesh.data_size == 1):
        return {}
    micro_batch = min(fixed or math.ceil(len(samples) / (accumulation * mesh.data_size)), len(samples))
    # A power of two keeps neighbours together, such as a pair of answers. Two groups fit a micro-batch of 4 or more.
    group = min(2 ** max(micro_batch.bit_length() - 2, 1), micro_batch, _MAX_GROUP)
    chosen = samples if given else job.fetcher.splitter.nearby(samples, at_least=4)
    pool, size, single = read_once(lambda: _read_pool(loop, chosen.select(slice(group * _GROUPS)), given), mesh)
    try:
        select = RowSelection(pool, size, single)
    except Exception as error:
        _log.debug("The losses are not checked on a split batch: %r", error)
        size = 0
    if mesh.backend.agree([size < 2])[0]:
        return {}
    is_even = micro_batch == 1 or all(size % (fixed or accumulation * mesh.data_size) == 0 for size in sizes)
    may_gather = (accumulation == 1 and not fixed) or loop.updater.joins_micro_batches
    refusals: dict[str, Exception] = {}
    for path in paths:
        for training in (False, True):  # some models give their loss only in train mode
            probe = LossProbe(job, path, training)
            try:
                found = _Comparison(loop, probe, select).run(size, min(group, size // 2), is_even)
            except ProbeFailed as error:  # if the loss is at fault, the step raises the same
                _log.debug("%s is not checked on a split batch: %s", path, error)
                continue
            if found and not probe.shuffles and not (probe.gathers and may_gather):
                refusals[path] = ConfigError(f"does not add up over a split batch: {found}. {LOSS_ADVICE}", path)
            break
    return refusals


def _read_pool(loop: Loop, samples: Samples, given: Given | None) -> tuple[Any, int, Any]:
    """A batch of `samples`, its size, and a batch of one of them."""
    workers = loop.job.fetcher.workers

    def read(chosen: Samples) -> BatchPart:
        return workers.reader.read(chosen, copied(given)) if given else workers.submit("read", chosen)()

    try:
        pool = read(samples)
        return pool.data, pool.size, read(pool.kept.select(slice(1))).data
    except Exception as error:  # if a sample cannot be read, its own rank reports that
        _log.debug("The losses are not checked on a split batch: %r", error)
        return None, 0, None


class _Comparison:
    def __init__(self, loop: Loop, probe: LossProbe, select: RowSelection) -> None:
        self._probe, self._select, self._mesh = probe, select, loop.job.runner.mesh

    def run(self, size: int, group: int, is_even: bool) -> str | None:
        """What differs, if anything."""
        groups = [list(range(start, start + group)) for start in range(0, size - group + 1, group)]
        a, b = groups[:2]
        # A mean with a constant weight is right only as long as all micro-batches have one size.
        large, small = ([a + a, b + b], [a, b]) if is_even else ([a + a, b], [a, a, b])
        second, first = self._measure(small), self._measure(large)  # a loss that needs larger groups fails here
        for a, b in itertools.pairwise(groups):
            mixed, doubled = self._measure([a + b, b + a]), self._measure([a + a, b + b])
            if self._agree(doubled.statistics[0] != doubled.statistics[1]):
                return None  # it keeps running statistics, which are per micro-batch as batch norm's are
            same_noise = all(each == mixed.draws[0] for each in [*mixed.draws, *doubled.draws])
            if self._agree(same_noise) and (found := self._compare([a + b, b + a], mixed, doubled, _SAME_SHAPE)):
                return f"the same samples in other micro-batches give {found}"
        if self._agree(any(first.draws + second.draws)):
            found = self._compare_over_seeds(large, small)
        else:
            found = self._compare(large, first, second, _OTHER_SHAPE)
        return found and f"the same samples in smaller micro-batches give {found}"

    def _compare(self, rows: list[Rows], one: Measurement, other: Measurement, limits: Sequence[float]) -> str | None:
        """`rows` are what `one` was measured on."""
        limit, error = limits[self._probe.is_narrow], _distance(one, other)
        # Noise from a generator that is out of reach shows in a repetition.
        if not self._agree(error > limit) or not self._agree(_distance(one, self._measure(rows)) < error / 20):
            return None
        return self._agree(f"a gradient that differs by {error:.1%}, and a loss of {other.loss:.6g} for {one.loss:.6g}")

    def _compare_over_seeds(self, large: list[Rows], small: list[Rows]) -> str | None:
        """Batches of different sizes get different noise, so the losses must be further apart than they scatter."""
        ones, others = [], []
        for seed in range(_SEEDS):
            ones.append(self._measure(large, seed).loss)
            others.append(self._measure(small, seed).loss)
            gap = max(min(ones) - max(others), min(others) - max(ones))
            scatter = max(max(ones) - min(ones), max(others) - min(others))
            if not self._agree(gap > max(scatter / 2, 0.1 * abs(ones[0]), 1e-6)):
                return None
        return self._agree(f"a loss of about {others[0]:.3g} for {ones[0]:.3g}")

    def _measure(self, batches: list[Rows], seed: int = 0) -> Measurement:
        return self._probe.measure([(self._select(rows), len(rows)) for rows in batches], seed)

    def _agree(self, value: T) -> T:
        """Rank 0 decides, so that all ranks run the same passes."""
        return self._mesh.on_rank_zero(lambda: value)


def _distance(one: Measurement, other: Measurement) -> float:
    """NaN if a gradient is not finite or has no weight. A gradient near zero is all rounding."""
    floor = 1e-5 * math.sqrt(len(one.gradient) or 1)
    return float((one.gradient - other.gradient).norm()) / max(one.magnitude, other.magnitude, floor)
