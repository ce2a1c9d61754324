"""The check of a source."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from drawbar.assembly.specs import train_data_spec
from drawbar.base import rng
from drawbar.base.loss import LossResult
from drawbar.base.tree import collate
from drawbar.components.signature import fingerprint_of
from drawbar.data.plan import span
from drawbar.data.reading import Reader
from drawbar.data.source import BoundSource, Data
from drawbar.data.stream import Stream
from drawbar.testing.defaults import tiny, with_training
from drawbar.testing.harness import Harness, harness_for
from drawbar.testing.pickling import pack
from drawbar.testing.rules import ContractViolation, checking, drawing_nothing, reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S
from drawbar.testing.snapshots import digest, flat

_MAX_READS = 32
_MAX_SHUFFLED = 1_000_000
_DETERMINISTIC = "A source is deterministic"
_SEEDING = "Draw from the global generators, which Drawbar seeds for each sample, or from one seeded by the index."


@reporting
def check_source(
    source: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A source gives the same sample in any order, in a batch, in a worker, after a resume and on any rank.

    `map`, `collate` and `shuffle` may stand beside `use`. The samples may have any form, so no model is needed.
    """
    keys = {"validation_data": None} | config | {"train_data": source}
    with harness_for("source", "train_data", keys, ranks, ignore, timeout_in_s) as harness:
        bound, other = _bound(harness), _bound(harness)
        builds = {"in one build": bound, "in the next": other}
        sides = {side: {"length": f.length, "fingerprint": fingerprint_of(f.dataset)} for side, f in builds.items()}
        require_same(
            _DETERMINISTIC, "Let neither depend on the clock, on id() or on a generator without a seed.", sides
        )
        if bound.iterable:
            sides = {side: flat(Stream(each).take(_MAX_READS)) for side, each in builds.items()}
            require_same(_DETERMINISTIC, "Start anew in __iter__, and seed every generator of your own.", sides)
        else:
            _check_reads(bound, other, _bound(harness))
            _check_order(bound, other)
        if "loss" not in config:
            harness.keys |= {"train_data": _digested(source), "loss": tiny(fit_digests)}
        harness.check_resuming()
        if not bound.iterable and sys.platform == "linux":  # elsewhere workers get pickled copies, as tried above
            with_workers = harness.run(with_training(harness.keys, num_workers=2))
            require_same(
                "Workers read what the training process does",
                "Open files in the process that reads, or use os.pread: forked workers share an open file's position.",
                {"without workers": harness.learned(harness.uninterrupted), "with them": harness.learned(with_workers)},
            )
        harness.check_ranks(
            advice="Leave it to Drawbar to divide samples among ranks. Sort sets, and do not use hash()."
        )


def digests(samples: Sequence[Any]) -> Tensor:
    """Collates any samples, each to a number between 0 and 1."""
    return torch.tensor([int(digest(sample), 16) / 16**8 for sample in samples])


def fit_digests(model: nn.Module, batch: Tensor) -> LossResult:
    errors = model(batch[:, None].expand(-1, 4)) - batch[:, None]
    return LossResult(total=errors.square().sum(), weight=len(batch))


def _digested(source: Any) -> Any:
    if isinstance(source, str | dict):
        return ({"use": source} if isinstance(source, str) else source) | {"collate": digests}
    return attrs.evolve(source, collate=digests) if isinstance(source, Data) else Data(source, collate=digests)


def _bound(harness: Harness) -> BoundSource:
    with harness.assembly() as assembly:
        return next(iter(assembly.build_planner(train_data_spec(assembly.spec)).sources.values()))


def _check_reads(bound: BoundSource, other: BoundSource, unread: BoundSource) -> None:
    length = bound.length or 0
    indices = sorted({(length - 1) * part // (_MAX_READS - 1) for part in range(_MAX_READS)})
    first = _read(bound, bound.dataset, indices)
    with checking("source, once pickled as for workers on macOS,", "Open files and make locks at the first read."):
        copy = _read(bound, pickle.loads(pack(unread.dataset)), indices)
    for side, again in (
        ("when read again", _read(bound, bound.dataset, indices)),
        ("from a new source that is read backwards", _read(bound, other.dataset, indices[::-1])),
        ("from a pickled copy", copy),
    ):
        require_same(
            _DETERMINISTIC, f"Let a sample depend only on its index. {_SEEDING}", {"at first": first, side: again}
        )
    if not bound.read_draws:
        _check_batched_reads(bound.dataset, [*indices[::-3], indices[0], indices[0]])
    if bound.collate is None:  # the default would refuse samples of different shapes
        bound.collate = list
    reader, samples = Reader({bound.path: bound}, label_batches=False), span(bound, 0, min(length, 8))
    require_same(
        "`map` and `collate` leave the source as it is",
        f"Give a copy of each sample, or change none in place. {_SEEDING}",
        {side: flat(reader.read(samples).data, "batch") for side in ("at first", "when read again")},
    )


def _read(bound: BoundSource, source: Any, indices: Sequence[int]) -> dict[str, Any]:
    read: dict[str, Any] = {}
    for index in indices:
        rule = "A source with draws_random = False draws nothing"
        with rng.seeded(index), nullcontext() if bound.read_draws else drawing_nothing(rule, "Remove that line."):
            read |= flat(source[index], f"sample {index}")
        if hasattr(source, "sample_key"):
            read[f"key {index}"] = source.sample_key(index)
    return read


def _check_batched_reads(source: Any, indices: list[int]) -> None:
    """`indices` are out of order and hold one twice, as at the turn of an epoch."""
    rule, advice = (
        "A batched read equals the single reads",
        "Keep the order, the repeats and the types of the indices' samples.",
    )
    singles, about = [source[index] for index in indices], f"Of the indices {indices}"
    if hasattr(source, "__getitems__"):
        sides = {"one by one": flat(singles), "from __getitems__": flat(list(source.__getitems__(indices)))}
        require_same(rule, advice, sides, about=about)
    if hasattr(source, "read_batch"):
        joined = getattr(source, "collate_samples", collate)(singles)
        sides = {"one by one": flat(joined), "from read_batch": flat(source.read_batch(np.array(indices)))}
        require_same(rule, advice, sides, about=about)


def _check_order(bound: BoundSource, other: BoundSource) -> None:
    if not hasattr(bound.dataset, "shuffled"):
        return
    rule = "shuffled() is a bijection that depends only on its arguments"
    advice = "Map each offset by itself, for instance with drawbar.permute."
    length = bound.length or 0
    offsets = np.arange(min(length, _MAX_SHUFFLED), dtype=np.int64)
    for epoch in (0, 1):
        with drawing_nothing(rule, advice):
            whole = np.asarray(bound.dataset.shuffled(offsets, 7, epoch))
        if (count := len(np.unique(whole[(whole >= 0) & (whole < length)]))) != len(offsets):
            raise ContractViolation(rule, f"{len(offsets):,} offsets gave {count:,} different samples.", advice)
        part = slice(len(offsets) // 3, None, 2)
        again = np.asarray(other.dataset.shuffled(offsets[part], 7, epoch))
        require_same(rule, advice, {"in a whole epoch": flat(whole[part], "index"), "in a part": flat(again, "index")})
