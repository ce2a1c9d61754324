"""Config values that depend on the step: a batch ramp, and the steps to skip."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from drawbar.base.errors import ConfigError


class BatchSizes:
    """The global batch size by the number of steps done. Nothing here takes longer for a later step."""

    def __init__(self, sizes: int | Mapping[int, int]) -> None:
        stages = sorted(sizes.items()) if isinstance(sizes, Mapping) else [(0, sizes)]
        if not stages or stages[0][0] != 0:
            raise ConfigError("a ramp maps steps done to sizes, and must begin at 0, as in {0: 32, 1000: 64}")
        for _, size in stages:
            if size < 1:
                raise ConfigError(f"must be greater than 0, got {size}")
        self._starts, self.sizes = [start for start, _ in stages], [size for _, size in stages]

    def at(self, steps_done: int) -> int:
        return self.sizes[bisect.bisect_right(self._starts, steps_done) - 1]

    def stages(self, steps: range) -> Iterator[tuple[range, int]]:
        """`steps`, which count from 1, cut where the size changes, each part with its size."""
        edges = [steps.start, *(start + 1 for start in self._starts if start + 1 in steps[1:]), steps.stop]
        for first, stop in itertools.pairwise(edges) if steps else ():
            yield range(first, stop), self.at(first - 1)

    def step_reaching(self, steps_done: int, samples: float) -> int:
        """The step by which that many more samples have been taken."""
        for stop in [*(start for start in self._starts if start > steps_done), math.inf]:
            size = self.at(steps_done)
            if (last := steps_done + math.ceil(round(samples / size, 6))) <= stop:
                break
            steps_done, samples = int(stop), samples - (stop - steps_done) * size
        return last


class StepSet:
    """Steps, and ranges such as "100-120" that include both ends."""

    def __init__(self, entries: Iterable[int | str]) -> None:
        self._ranges: list[list[int]] = []
        for first, last in sorted(map(_first_and_last, entries)):
            if self._ranges and first <= self._ranges[-1][1] + 1:
                self._ranges[-1][1] = max(last, self._ranges[-1][1])
            else:
                self._ranges.append([first, last])

    def __contains__(self, step: Any) -> bool:
        before = bisect.bisect_right(self._ranges, [step, math.inf])
        return bool(before and step <= self._ranges[before - 1][1])

    def up_to(self, step: float = math.inf) -> list[int | str]:
        """In the config's form, and the same for equal sets."""
        pairs = [(first, int(min(last, step))) for first, last in self._ranges if first <= step]
        return [first if first == last else f"{first}-{last}" for first, last in pairs]


def _first_and_last(entry: int | str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", str(entry))
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise ConfigError(f'expected a step from 1 on, or a range such as "100-120"; got {entry!r}')
    return int(match[1]), int(match[2] or match[1])
