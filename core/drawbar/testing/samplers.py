"""The check of a sampler."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import attrs

from drawbar.assembly.specs import train_data_spec
from drawbar.data.sampler import SamplerOrder
from drawbar.data.source import Data
from drawbar.testing.defaults import samples, tiny
from drawbar.testing.harness import Harness, harness_for
from drawbar.testing.rules import reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S
from drawbar.testing.snapshots import flat

_EPOCHS = 4
_RULE = "A sampler's order depends only on the seed and the epoch"
_ADVICE = (
    "Draw from the global generators or from one that is the sampler's attribute, and take the epoch from set_epoch(). "
    "Keep no state in a class or module, and let nothing depend on the rank or the process, as hash() and sets do."
)


@reporting
def check_sampler(
    sampler: Any,
    *,
    source: Any = None,
    ranks: int = 2,
    ignore: Collection[str] = (),
    timeout_in_s: float = TIMEOUT_IN_S,
    **config: Any,
) -> None:
    """A sampler gives the same epochs in any order of asking, after a resume and on all ranks.

    `source` is what it orders: by default the 40 tiny samples, which have `inputs`, `targets` and `mask`.
    """
    source = tiny(samples) if source is None else source
    if isinstance(source, dict):
        data: Any = source | {"sampler": sampler}
    else:
        data = attrs.evolve(source if isinstance(source, Data) else Data(source), sampler=sampler)
    keys = {"validation_data": None} | config | {"train_data": data}
    with harness_for("sampler", "train_data", keys, ranks, ignore, timeout_in_s) as harness:
        forwards, backwards = _bound(harness), _bound(harness)
        sides = {
            "at first": flat({f"epoch {n}": forwards.epoch(n).digest() for n in range(_EPOCHS)}),
            "from a new sampler that is asked backwards": flat(
                {f"epoch {n}": backwards.epoch(n).digest() for n in reversed(range(_EPOCHS))}
            ),
        }
        require_same(_RULE, _ADVICE, sides)
        harness.check_resuming(_ADVICE)
        harness.check_ranks(advice=_ADVICE)


def _bound(harness: Harness) -> SamplerOrder:
    with harness.assembly() as assembly:
        (source,) = assembly.build_planner(train_data_spec(assembly.spec)).sources.values()
    assert source.sampler is not None
    return source.sampler
