"""What every topic shares: taking turns, and the rows that it adds to the table."""

from __future__ import annotations

import gc
import multiprocessing
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).parents[1]

T = TypeVar("T")


def cpu_time() -> float:
    """Of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def peak_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(work: Callable[..., T], *arguments: object) -> T:
    """So that each contender has its own peak of memory, and only one holds any at a time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work, *arguments).result()


@dataclass(frozen=True)
class Row:
    """Drawbar's value and the one that it is held against, once a round. The figure is the median of their ratios."""

    what: str
    ours: Sequence[float]
    theirs: Sequence[float]
    unit: str

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def figure(self) -> float:
        return statistics.median(self.ratios)


@dataclass(frozen=True)
class Bench:
    """What a topic's `rows(bench)` is given."""

    folder: Path
    """Empty, and removed afterwards."""
    tiny: bool = False
    """Only show that it runs: the figures mean nothing."""
    rounds: int | None = None
    clock: Callable[[], float] = time.perf_counter
    device: str = "cpu"
    """Only the topics of benchmarks/gpu.py take another."""
    offline: bool = False
    """Use random weights in place of pretrained ones, and leave TRL out if it is not installed."""
    failures: list[str] = field(default_factory=list)

    def size(self, full: T, tiny: T) -> T:
        return tiny if self.tiny else full

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """An error in here costs only the rows in here, and the table says so."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{what}: {type(error).__name__}")

    def take_turns(
        self, contenders: Mapping[str, Callable[[], T]], rounds: int, warm_up: int = 1
    ) -> dict[str, list[T]]:
        """What each contender returns in each round. The order turns round, so that a drift favours none."""
        results: dict[str, list[T]] = {name: [] for name in contenders}
        for turn in range(-self.size(warm_up, 0), self.rounds or self.size(rounds, 1)):
            for name in reversed(results) if turn % 2 else results:
                gc.collect()
                result = contenders[name]()
                if turn >= 0:
                    results[name].append(result)
        return results

    def timed(self, work: Callable[[], object]) -> Callable[[], float]:
        """A contender that returns the seconds that `work` takes."""

        def seconds() -> float:
            start = self.clock()
            work()
            return self.clock() - start

        return seconds
