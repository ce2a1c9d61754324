"""Batches for a rank that has no sample. They count for nothing, and only let it run the model when the others do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, cast

from drawbar.base.errors import DataError
from drawbar.base.tree import copied
from drawbar.data.plan import Samples, span
from drawbar.data.reading import BatchPart, Given
from drawbar.data.source import BoundSource
from drawbar.data.split import Splitter
from drawbar.data.workers import Workers

_SIZE = 2  # batch norm refuses a single sample
_MAX_SEARCHED = 10_000


class DummyBatches:
    def __init__(self, workers: Workers, splitter: Splitter) -> None:
        self._workers, self._splitter = workers, splitter
        self._kept: dict[str, Any] = {}

    def from_step(self, parts: list[BatchPart], samples: Samples, given: Given | None) -> Any:
        """A weight of 0 does not cancel NaN. If the step's own samples give it, one process would skip the step too."""
        for part in parts:
            if part.data is not None:
                return copied(part.data)  # the loss may work in place
        others, data, start = self._splitter.of_other_ranks(samples), None, 0
        for end in range(_SIZE, len(others) + _SIZE, _SIZE):
            part = self._read(others.select(slice(start, end)), given)
            data = part.data
            if not part.size:  # a lone sample that is kept is read again with the next few
                start = end
            elif part.size >= _SIZE:
                break
        return data

    def from_source(self, source: BoundSource, samples: Samples) -> Any:
        """`None` if a stream has given none since a resume. No rank has a sample then, and so none runs the model."""
        if source.path not in self._kept:
            if source.iterable and samples.positions[0]:
                return None
            best = None
            for part in () if source.iterable else self._candidates(source):
                best = part if part.size else best
                if part.size >= min(_SIZE, source.length or _SIZE):
                    break
            if best is None:
                raise DataError(f"{source.path}: every sample that was tried is dropped. Does `map` return its result?")
            self._kept[source.path] = best.data
        return self._kept[source.path]

    def lacks(self, source: BoundSource) -> bool:
        """A stream cannot be searched for one later, so one is kept as it passes."""
        return source.iterable and source.path not in self._kept

    def keep(self, source: BoundSource, data: Any) -> None:
        if data is not None:
            self._kept[source.path] = copied(data)

    def keep_whole(self, source: BoundSource, samples: Samples, given: Given | None) -> None:
        """Every rank reads the whole batch, so all find their dummy batch in the same one."""
        self.keep(source, self._read(samples, given).data)

    def _candidates(self, source: BoundSource) -> Iterator[BatchPart]:
        for start, count in itertools.islice(source.batches(_SIZE), _MAX_SEARCHED // _SIZE):
            yield self._read(span(source, start, min(_SIZE, count)), None)

    def _read(self, samples: Samples, given: Given | None) -> BatchPart:
        """Leaves a stream's samples fit to be read again, although `map` may work in place."""
        if given is None:
            return cast(BatchPart, self._workers.submit("read", samples)())
        places = [(path, position) for path, position, _ in samples.rows()]
        return self._workers.reader.read(samples, {place: copied(given[place]) for place in places if place in given})
