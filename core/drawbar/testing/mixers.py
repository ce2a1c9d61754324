"""The check of a mixer."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from drawbar.assembly.specs import train_data_spec
from drawbar.base.codec import from_bytes, to_bytes
from drawbar.base.protocols import Mixer
from drawbar.testing.defaults import samples, tiny
from drawbar.testing.harness import Harness, harness_for
from drawbar.testing.rules import ContractViolation, drawing_nothing, reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S
from drawbar.testing.snapshots import flat

_STEPS = 64
_RULE = "A mixer's choice depends only on the step, the size and the carry"
_ADVICE = (
    "Change neither the mixer nor the given carry in choose(): the loader asks ahead of training. Return what runs on "
    "as a new carry, and seed a generator of your own with drawbar.derive_seed(seed, step)."
)


@reporting
def check_mixer(
    mixer: Any,
    *,
    sources: Sequence[str] = ("a", "b"),
    ranks: int = 2,
    ignore: Collection[str] = (),
    timeout_in_s: float = TIMEOUT_IN_S,
    **config: Any,
) -> None:
    """A mixer's choice depends only on its arguments, and is the same after a resume and on all ranks.

    `sources` name the tiny training sources, and a validation set for each.
    """
    data = {name: tiny(samples, size=20 + 10 * number, seed=number) for number, name in enumerate(sources)}
    keys = {"train_data": data} | config | {"mixer": mixer}
    with harness_for("mixer", "mixer", keys, ranks, ignore, timeout_in_s) as harness:
        _check_choices(harness)
        harness.check_resuming()
        harness.check_ranks(advice="Let the choice depend on neither the rank nor the process, as hash() and sets do.")


def _check_choices(harness: Harness) -> None:
    (mixer, size), (other, _) = _bound(harness), _bound(harness)
    carries, choices = [None], []
    with drawing_nothing(_RULE, _ADVICE):
        for step in range(1, _STEPS + 1):
            given = copy.deepcopy(carries[-1])
            if (choice := mixer.choose(step, size, given)) is None:
                break
            sides = {"before": flat(carries[-1], "carry"), "after": flat(given, "carry")}
            require_same(_RULE, _ADVICE, sides, about=f"The call for step {step}")
            choices.append(copy.deepcopy(choice))
            carries.append(from_bytes(to_bytes(choice.carry)))
    if not choices:
        raise ContractViolation(
            "A mixer decides the first step", "choose(1, ...) gave None.", "Return a drawbar.MixerChoice."
        )
    for side, asked in (("when asked again", mixer), ("from a new mixer that is asked backwards", other)):
        for step in range(len(choices), 0, -1):
            again = asked.choose(step, size, copy.deepcopy(carries[step - 1]))
            sides = {"at first": flat(choices[step - 1]._asdict()), side: flat(again and again._asdict())}
            require_same(_RULE, _ADVICE, sides, about=f"For step {step}")
    if hasattr(other, "tally"):
        start = len(choices) // 3
        names = [[c.sources] * size if isinstance(c.sources, str) else c.sources for c in choices[start:]]
        counts, carry = other.tally(range(start + 1, len(choices) + 1), size, carries[start]) or ({}, None)
        sides = {
            "by choose()": flat({"counts": Counter(name for each in names for name in each), "carry": carries[-1]}),
            "by tally()": flat({"counts": +Counter(counts), "carry": carry}),
        }
        about = f"Over steps {start + 1} to {len(choices)}"
        require_same("tally() gives what choose() would", "Fix it, or leave it out.", sides, 1e-9, about)


def _bound(harness: Harness) -> tuple[Mixer, int]:
    with harness.assembly() as assembly:
        planner = assembly.build_planner(train_data_spec(assembly.spec))
    assert planner.mixer is not None
    return planner.mixer, planner.batch_sizes.at(0)
