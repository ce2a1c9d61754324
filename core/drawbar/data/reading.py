"""Reads, maps and collates one micro-batch. This runs in a worker, or in the training process if there are none."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from drawbar.base import rng, tree
from drawbar.base.errors import DataError, abridge
from drawbar.base.rng import derive_seed
from drawbar.comm.mesh import Mesh
from drawbar.data import row_order
from drawbar.data.generators import Generators
from drawbar.data.plan import Samples
from drawbar.data.sample_content import content, digest, private_copy
from drawbar.data.sample_keys import is_skipped
from drawbar.data.source import BoundSource

_PROBED_SAMPLES = 8

Key = str | int
Given = Mapping[tuple[str, int], Any]
"""Samples already taken from iterable sources, by source and position."""


class BatchPart(NamedTuple):
    data: Any
    size: int
    """0 if it holds no sample that counts. `data` is then `None`, or a dummy batch that keeps the ranks in step."""
    kept: Samples
    keys: list[Key | None] | None = None
    """The samples' own `__key__`, where they have one."""
    dropped: Sequence[tuple[str, int]] = ()
    unread: Sequence[str] = ()
    """The source of each sample whose read, and not whose `map`, gave `None`."""
    singles: Sequence[BatchPart] = ()
    """For inference, a batch for each sample, if `collate` does not keep their order."""


def in_sample_order(parts: list[BatchPart], mesh: Mesh) -> list[BatchPart]:
    """Parts whose rows are in the order of their samples. All ranks get as many, as a sharded model requires."""
    ordered = [each for part in parts for each in part.singles or [part]]
    (most,) = mesh.backend.agree([len(ordered)])
    last = ordered[-1]
    return ordered + [last._replace(data=tree.copied(last.data), size=0) for _ in range(most - len(ordered))]


class Reader:
    def __init__(self, sources: Mapping[str, BoundSource], label_batches: bool, inference: bool = False) -> None:
        self.sources = sources
        self._label_batches, self._inference = label_batches, inference
        self._generators: dict[str, Generators] = {}

    def without_iterables(self) -> Reader:
        """All that a worker needs."""
        indexed = {path: source for path, source in self.sources.items() if not source.iterable}
        return Reader(indexed, self._label_batches, self._inference)

    def read(self, samples: Samples, given: Given | None = None) -> BatchPart:
        if not samples.skips:
            return self._read(samples, given)
        # Before they are read, which may be what fails. Other keys are known only from the samples themselves.
        rows = [(path, index) for path, _, index in samples.rows()]
        skipped = np.array([is_skipped(self.sources[path], index) for path, index in rows], bool)
        part = self._read(samples.select(np.flatnonzero(~skipped)), given)
        return part._replace(dropped=[*itertools.compress(rows, skipped), *part.dropped])

    def _read(self, samples: Samples, given: Given | None) -> BatchPart:
        if not len(samples):
            return BatchPart(None, 0, samples)
        source = self._source_of(samples)
        if isinstance(samples.paths, str) and source.reads_batches and not (samples.skips and source.keys_in_samples):
            try:
                data = source.dataset.read_batch(samples.indices)
            except Exception as error:
                raise _located(error, source, samples.indices.tolist()) from error.__cause__
            return BatchPart(self._labelled(data, samples), len(samples), samples)
        rows = samples.rows()
        sources = [self.sources[path] for path in dict.fromkeys(path for path, _, _ in rows)]
        drawing = [source for source in sources if source.read_draws or source.map_draws or source.collate_draws]
        with self._leaving_generators(drawing):
            return self._assemble(samples, rows, {**self._read_together(sources, rows), **(given or {})})

    def probe(self, path: str) -> str | None:
        """A digest of a few samples spread over the source; `None` if two reads of them differ."""
        digests = [hashlib.sha256(), hashlib.sha256()]
        for each in digests:
            for sample in self._spread(path, rng.seed_host):
                for field, leaf in sorted(tree.leaves(sample), key=lambda item: item[0]):
                    each.update(field.encode() + content(leaf))
        return digests[0].hexdigest()[:16] if digests[0].digest() == digests[1].digest() else None

    def seeded_probe(self, path: str) -> str | None:
        """As `probe`, which checkpoints hold, but the source's own generators are seeded and file names count."""
        seed = self._generators_of(self.sources[path]).seed
        with self._leaving_generators([self.sources[path]]):
            first, second = (digest([digest(sample) for sample in self._spread(path, seed)]) for _ in range(2))
        return first if first == second else None

    def describe(self, subject: Samples | str) -> str:
        """What a worker was asked to read. By index: a stuck source might not give keys either."""
        if isinstance(subject, str):
            return subject
        indices = defaultdict(list)
        for path, _, index in subject.rows():
            indices[path].append(str(index))
        return "; ".join(f"{path}, samples {', '.join(each)}" for path, each in indices.items())

    def _spread(self, path: str, seed: Callable[[int], None]) -> Iterator[Any]:
        source = self.sources[path]
        last = (source.length or 1) - 1
        for index in sorted({last * part // (_PROBED_SAMPLES - 1) for part in range(_PROBED_SAMPLES)}):
            sample = None
            may_be_broken = suppress(Exception) if is_skipped(source, index) else nullcontext()
            with rng.preserved(), _reading(source, [index]), may_be_broken:
                seed(index)
                sample = source.dataset[index]
            yield sample

    @contextmanager
    def _leaving_generators(self, sources: list[BoundSource]) -> Iterator[None]:
        with ExitStack() as stack:
            if sources:
                stack.enter_context(rng.preserved())
            for source in sources:
                stack.enter_context(self._generators_of(source).preserved())
            yield

    def _generators_of(self, source: BoundSource) -> Generators:
        if source.path not in self._generators:
            dataset = None if source.iterable else source.dataset  # a stream's own go on from sample to sample
            self._generators[source.path] = Generators(dataset, source.map, source.collate)
        return self._generators[source.path]

    def call(self, path: str, function: Callable[[BoundSource], Any]) -> Any:
        """Lets `Workers` run a function of a source where the source is read."""
        return function(self.sources[path])

    def _read_together(self, sources: list[BoundSource], rows: list[tuple[str, int, int]]) -> Given:
        read: dict[tuple[str, int], Any] = {}
        for source in sources:
            if not source.iterable and not source.read_draws and hasattr(source.dataset, "__getitems__"):
                indices = {(path, position): index for path, position, index in rows if path == source.path}
                with _reading(source, list(indices.values())):
                    read.update(zip(indices, source.dataset.__getitems__(list(indices.values())), strict=True))
        return read

    def _assemble(self, samples: Samples, rows: list[tuple[str, int, int]], given: Given) -> BatchPart:
        kept, slots, keys, dropped, unread = [], [], [], [], []
        for slot, (path, position, index) in enumerate(rows):
            source = self.sources[path]
            if source.read_draws or source.map_draws:
                self._generators[path].seed(derive_seed(source.seed, position))
            try:
                sample = given[path, position] if (path, position) in given else source.dataset[index]
                key = sample.get("__key__") if isinstance(sample, Mapping) else None
                if (source.map or source.collate) and not source.iterable:  # a stream's samples are copies already
                    sample = private_copy(sample)
                if sample is None:
                    unread.append(path)
                elif samples.skips and key is not None and str(key) in source.skipped_keys:
                    sample = None
                elif source.map is not None:
                    sample = source.apply_map(sample)
            except Exception as error:
                raise _located(error, source, [index]) from error.__cause__
            if sample is None:
                dropped.append((path, index))
            else:
                kept.append(sample)
                slots.append(slot)
                keys.append(key)
        samples = samples.select(np.array(slots, np.int64)) if dropped else samples
        part = BatchPart(None, len(kept), samples, keys, dropped, unread)
        if not kept:
            return part
        if self._source_of(samples).collate is None:
            return part._replace(data=self._labelled(self._collate(kept, samples), samples))
        return self._collate_for_inference(part, kept) if self._inference else self._collate_in_any_order(part, kept)

    def _collate_in_any_order(self, part: BatchPart, kept: list[Any]) -> BatchPart:
        """The part follows the batch's rows, as far as the batch's keys or a sort in place show their order."""
        assert part.keys is not None
        data = self._collate(handed := list(kept), part.kept)
        order = row_order.order_by_keys(data, part.keys)
        if order is None and any(map(operator.is_not, handed, kept)):
            order = row_order.order_of(handed, kept, id)
        if order is not None:
            part = part._replace(kept=part.kept.select(np.array(order)), keys=[part.keys[slot] for slot in order])
        return part._replace(data=self._labelled(data, part.kept))

    def _collate_for_inference(self, part: BatchPart, kept: list[Any]) -> BatchPart:
        """Rows are matched to samples by their place in the batch, so a `collate` is checked for keeping that."""
        part = part._replace(data=self._collate(private_copy(kept), part.kept))
        if len(kept) == 1:
            return part
        try:
            of_varied = self._collate(private_copy(row_order.varied(kept)), part.kept)
        except Exception:  # it may insist on a batch size
            return part
        if not row_order.is_reordered(part.data, of_varied, len(kept)):
            return part
        each = [part.kept.select(slice(slot, slot + 1)) for slot in range(len(kept))]
        singles = [
            BatchPart(self._collate([sample], own), 1, own, [key])
            for sample, own, key in zip(kept, each, part.keys or (), strict=True)
        ]
        return part._replace(singles=singles)

    def _source_of(self, samples: Samples) -> BoundSource:
        return self.sources[samples.paths if isinstance(samples.paths, str) else samples.paths[0]]

    def _collate(self, kept: list[Any], samples: Samples) -> Any:
        paths = [samples.paths] if isinstance(samples.paths, str) else samples.paths
        source = self.sources[paths[0]]
        if source.collate_draws:
            self._generators[source.path].seed(derive_seed(source.seed, "collate", int(samples.positions[0])))
        try:
            if source.collate is not None:
                return source.collate(kept)
            return tree.collate(kept, mark_fields=self._inference, gather=private_copy)
        except Exception as error:
            own = [index for path, _, index in samples.rows() if path == source.path]
            raise _located(error, source, own, mixed_with=sorted(set(paths) - {source.path})) from error.__cause__

    def _labelled(self, data: Any, samples: Samples) -> Any:
        if self._label_batches and isinstance(data, MutableMapping):
            paths = [samples.paths] if isinstance(samples.paths, str) else samples.paths
            names = [self.sources[path].name for path in paths]
            data["dataloader_name"] = names[0] if isinstance(samples.paths, str) else names
        return data


@contextmanager
def _reading(source: BoundSource, indices: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _located(error, source, indices) from error.__cause__


def _located(
    error: Exception, source: BoundSource, indices: Sequence[int], mixed_with: Sequence[str] = ()
) -> Exception:
    """`error`, saying which samples of which source it came from."""
    keys: Sequence[Key] = indices
    with suppress(Exception):  # the source that just failed may not be able to say
        keys = [source.key(index) for index in indices]
    where = f"{source.path}, {'samples' if len(indices) > 1 else 'sample'} {abridge(map(str, keys))}"
    where += f", mixed with {abridge(mixed_with)}" if mixed_with else ""
    if isinstance(error, DataError):
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"Raised while reading {where}.")
    return error
