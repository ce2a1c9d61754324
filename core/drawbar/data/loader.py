"""Hands out this rank's micro-batches, reading ahead where there are workers."""

from __future__ import annotations

import functools
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from drawbar.base.errors import ConfigError, DrawbarError
from drawbar.base.tree import copied
from drawbar.comm.mesh import Mesh
from drawbar.comm.rank_consistency import require_same_samples
from drawbar.data.dummy_batches import DummyBatches
from drawbar.data.plan import Cursor, Planner, Samples, span
from drawbar.data.reading import BatchPart, Given, Key
from drawbar.data.sample_content import digest
from drawbar.data.sample_keys import is_skipped
from drawbar.data.source import BoundSource
from drawbar.data.split import Splitter
from drawbar.data.stream import Stream
from drawbar.data.transfer import Transfer
from drawbar.data.waiting import wait_for_reads
from drawbar.data.workers import Workers

_READS_AHEAD_PER_WORKER = 2

_log = logging.getLogger("drawbar.data")

Pending = list[Callable[[], BatchPart]]


class Batch(NamedTuple):
    """This rank's share of one global batch."""

    parts: list[BatchPart]
    source: str | None
    """`None` if the batch mixes sources."""
    shares: list[range] | None = None
    """With `micro_batch_size`, the numbers of each rank's micro-batches. Further parts are dummy batches."""


class BatchFetcher:
    """Turns global batches into this rank's micro-batches, for training and evaluation alike."""

    def __init__(
        self, workers: Workers, splitter: Splitter, device: torch.device, in_step: bool, mesh: Mesh | None = None
    ) -> None:
        self.mesh = mesh
        self._passes: dict[str, Stream] = {}
        self._compared: set[str] = set()
        self._shared_batches: Counter[str] = Counter()
        self.workers, self.sources = workers, workers.reader.sources
        self.current = Batch([], None)
        """The batch that was last handed out."""
        self.splitter, self._on_cpu, self._in_step = splitter, device.type == "cpu", in_step
        self._transfer = Transfer(device)
        self._dummy_batches = DummyBatches(workers, splitter)

    @property
    def source(self) -> str | None:
        return self.current.source

    @contextmanager
    def keeping_current(self) -> Iterator[None]:
        outer = self.current
        try:
            yield
        finally:
            self.current = outer

    def start(self, samples: Samples, given: Given | None = None, accumulate: bool = True) -> Pending:
        parts = self.splitter.split(samples, accumulate)
        if given is None:
            return [self.workers.submit("read", part) for part in parts]
        return [functools.partial(self.workers.reader.read, part, given) for part in parts]

    def finish(self, samples: Samples, pending: Pending, given: Given | None = None, training: bool = True) -> Batch:
        parts = [wait() for wait in pending]
        unmixed = isinstance(samples.paths, str)
        source = self.sources[str(samples.paths) if unmixed else samples.paths[0]]
        empty = [number for number, part in enumerate(parts) if not part.size]
        # Ranks must run the model equally often. A single process needs one pass, to take the step that ranks would.
        if not self._in_step:
            empty = empty[:1] if len(empty) == len(parts) else []
        for number in empty:
            data = self._dummy_batches.from_step(parts, samples, given) if training and self._in_step else None
            data = self._dummy_batches.from_source(source, samples) if data is None else data
            parts[number] = parts[number]._replace(data=data)
        if given and self._dummy_batches.lacks(source):
            self._dummy_batches.keep(source, parts[0].data)
        if self.mesh and self.mesh.tensor_size > 1:
            self._compare_shared(self.mesh, source, parts)
        self.current = Batch(
            parts, source.name if unmixed else None, self.splitter.shares(samples) if training else None
        )
        return self.current

    def _compare_shared(self, mesh: Mesh, source: BoundSource, parts: list[BatchPart]) -> None:
        """Ranks that split a layer each read the batch. Early ones are compared, and then one in a hundred."""
        count = self._shared_batches[source.path] = self._shared_batches[source.path] + 1
        if count.bit_count() == 1 or count % 100 == 0:
            digests = mesh.gather(digest([part.data for part in parts]))
            if any(each != digests[rank - rank % mesh.tensor_size] for rank, each in enumerate(digests)):
                advice = "Draw from torch's, NumPy's or Python's global generator, which are seeded for each sample."
                raise ConfigError(f"gives different batches to ranks that split a layer. {advice}", source.path)

    def on_device(self, part: BatchPart) -> Any:
        # A dummy batch is used again, so the loss gets containers of its own.
        return part.data if self._on_cpu and part.size else self._transfer(part.data)

    def keys(self, parts: list[BatchPart]) -> list[Key]:
        return [
            self.sources[path].key(index) if key is None else key
            for part in parts
            for (path, _, index), key in zip(part.kept.rows(), part.keys or itertools.repeat(None), strict=False)
        ]

    def compare_ranks(self, source: BoundSource) -> None:
        """Once for each indexed source without a fingerprint. A stream compares its samples as they pass."""
        if self.mesh and self._in_step and source.path not in self._compared:
            self._compared.add(source.path)
            if not source.iterable and source.fingerprint is None:
                require_same_samples(self.mesh, source.path, self.workers.submit("seeded_probe", source.path)())

    def has_room(self, reads_under_way: int) -> bool:
        return reads_under_way < _READS_AHEAD_PER_WORKER * self.workers.count

    def one_pass(
        self,
        source: BoundSource,
        batch_size: int,
        max_batches: int | None = None,
        start: int = 0,
        accumulate: bool = True,
        received: Callable[[], int] | None = None,
    ) -> Iterator[Batch]:
        """Each sample of `source` once from position `start`, in global batches of which the last may be short.

        If `received` gives a signal on any rank while a worker keeps one waiting, all raise `ReadInterrupted`.
        """
        if source.iterable:
            yield from itertools.islice(self._stream_pass(source, batch_size, start, accumulate), max_batches)
            return
        self.compare_ranks(source)

        def finish_next() -> Batch:
            if self.mesh and received:
                wait_for_reads(ahead[0][1], self.mesh, received)
            return self._finish_in_pass(*ahead.popleft())

        ahead: deque[tuple[Samples, Pending]] = deque()
        for first, count in itertools.islice(source.batches(batch_size, start), max_batches):
            samples = span(source, first, count)
            ahead.append((samples, self.start(samples, None, accumulate)))
            if not self.has_room((len(ahead) - 1) * len(ahead[0][1])):
                yield finish_next()
        while ahead:
            yield finish_next()

    def _stream_pass(self, source: BoundSource, batch_size: int, start: int, accumulate: bool) -> Iterator[Batch]:
        if source.path not in self._passes:
            self._passes[source.path] = Stream(source, self.mesh)
        stream, position = self._passes[source.path], 0
        stream.rewind()
        while position < start and (skipped := stream.take(min(batch_size, start - position), repeat=False)):
            position += len(skipped)
        while taken := stream.take(batch_size, repeat=False):
            given = {(source.path, position + number): sample for number, sample in enumerate(taken)}
            samples = span(source, position, len(taken))
            yield self._finish_in_pass(samples, self.start(samples, given, accumulate), given)
            position += len(taken)

    def _finish_in_pass(self, samples: Samples, pending: Pending, given: Given | None = None) -> Batch:
        """No optimizer step is taken here, so a dummy batch is needed only to keep ranks in step."""
        source = self.sources[str(samples.paths)]
        if self._in_step and self._dummy_batches.lacks(source):
            self._dummy_batches.keep_whole(source, samples, given)
        if self._in_step and not self._dummy_batches.lacks(source):
            return self.finish(samples, pending, given, training=False)
        self.current = Batch([wait() for wait in pending], source.name)
        return self.current


class Loader:
    """The training data, step by step. Its state is the position consumed, however far it has read ahead."""

    def __init__(self, planner: Planner, fetcher: BatchFetcher, last_step: int, skipped: Container[int] = ()) -> None:
        """The samples of the `skipped` steps are passed over without being read."""
        self.planner, self.fetcher, self.skipped_steps = planner, fetcher, skipped
        self.cursor = Cursor(0, {})
        self.dropped: Counter[str] = Counter()
        self.kept_samples: tuple[Samples, Given | None] | None = None
        """Of the first step read since this was `None`, with copies of what was taken from streams."""
        self._last_step = last_step
        self._ahead: deque[tuple[Samples, Pending, Cursor]] = deque()
        self._streams = {
            source.path: Stream(source, fetcher.mesh) for source in planner.sources.values() if source.iterable
        }
        self._unread: Counter[str] = Counter()  # the drops that came from a read, and not from `map`
        self._unreduced: tuple[Counter[str], Counter[str]] = Counter(), Counter()
        self._warned: set[str] = set()

    def epochs_done(self) -> float | None:
        """`None` if the run has no epochs."""
        name = self.planner.epoch_source
        return None if name is None else self.planner.epochs_done(self.cursor, name)

    def next(self) -> Batch:
        given = None
        if self._ahead:
            samples, pending, self.cursor = self._ahead.popleft()
        elif planned := self.planner.plan(self.cursor):
            samples, self.cursor = planned
            given = self._take_from_streams(samples) if self._streams else None
            pending = self._start(samples, self.cursor.step, given)
        else:
            raise DrawbarError(f"the mixer has not decided on step {self.cursor.step + 1}, which is next")
        if self.fetcher.workers.count and not self._streams:
            self._read_ahead(len(pending) or 1)
        if not pending:
            name = self.fetcher.sources[samples.paths].name if isinstance(samples.paths, str) else None
            self.fetcher.current = Batch([], name)
            return self.fetcher.current
        self.kept_samples = self.kept_samples or (samples, copied(given))
        batch = self.fetcher.finish(samples, pending, given)
        for part in batch.parts:
            for path, index in part.dropped:
                self._count_drop(self.fetcher.sources[path], index)
            for path in part.unread:
                self._unreduced[1][self.fetcher.sources[path].name] += 1
        return batch

    def next_reads(self) -> Pending:
        """What the workers have to finish before `next` can return."""
        if not self._ahead and self.fetcher.workers.count and not self._streams:
            self._read_ahead(_READS_AHEAD_PER_WORKER * self.fetcher.workers.count)  # one step
        return self._ahead[0][1] if self._ahead else []

    def reduce_drops(self, gather: Callable[[Any], list[Any]]) -> None:
        """Add up what the ranks dropped since the last call."""
        for dropped, unread in gather(self._unreduced):
            self.dropped.update(dropped)
            self._unread.update(unread)
        self._unreduced = Counter(), Counter()
        for name, source in self.planner.sources.items():
            if self._unread[name] and hasattr(source.dataset, "check_drops"):
                source.dataset.check_drops(self._unread[name], self.cursor.consumed[name])

    def state_dict(self) -> dict[str, Any]:
        streams = {self.fetcher.sources[path].name: stream.state_dict() for path, stream in self._streams.items()}
        return {
            **self.cursor.to_state(),
            "dropped": dict(self.dropped),
            "unread": dict(self._unread),
            "streams": streams,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor = Cursor.from_state(state)
        if "steps" not in state:  # release 1 did not count them
            self.cursor = self.cursor._replace(steps=self.planner.steps_for(self.cursor.consumed))
        self.dropped, self._unread = Counter(state["dropped"]), Counter(state["unread"])
        self._ahead.clear()
        for path, stream in self._streams.items():
            if (name := self.fetcher.sources[path].name) in state["streams"]:
                stream.load_state_dict(state["streams"][name])

    def _read_ahead(self, reads_per_step: int) -> None:
        cursor = self._ahead[-1][2] if self._ahead else self.cursor
        while cursor.step < self._last_step and self.fetcher.has_room(len(self._ahead) * reads_per_step):
            if (planned := self.planner.plan(cursor)) is None:
                return
            samples, cursor = planned
            self._ahead.append((samples, self._start(samples, cursor.step), cursor))

    def _start(self, samples: Samples, step: int, given: Given | None = None) -> Pending:
        return [] if step in self.skipped_steps else self.fetcher.start(samples, given)

    def _take_from_streams(self, samples: Samples) -> Given:
        given: dict[tuple[str, int], Any] = {}
        for path, stream in self._streams.items():
            places = [(path, position) for each, position, _ in samples.rows() if each == path]
            given.update(zip(places, stream.take(len(places)), strict=True))
        return given

    def _count_drop(self, source: BoundSource, index: int) -> None:
        self._unreduced[0][source.name] += 1
        if source.name not in self._warned and not is_skipped(source, index):
            self._warned.add(source.name)
            _log.warning(
                "%s: sample %s was dropped. train/dropped_samples counts all drops.", source.path, source.key(index)
            )
