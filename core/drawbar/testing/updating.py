"""The checks of an update rule, an optimizer, a schedule and a precision."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch

from drawbar.assembly.specs import train_spec
from drawbar.assembly.training import count_steps
from drawbar.testing.defaults import (
    LONG_BUDGET,
    STEPS,
    network_with_spare,
    tiny,
    with_callback,
    with_training,
    with_training_defaults,
)
from drawbar.testing.harness import NARROW_ROUNDING, Harness, harness_for
from drawbar.testing.probe import GENERATOR, METRIC, WEIGHT
from drawbar.testing.rules import ContractViolation, drawing_nothing, reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S, saved_weights
from drawbar.testing.snapshots import differences
from drawbar.train.hookspecs import hookimpl
from drawbar.train.run import Run


@reporting
def check_update(
    update: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """An update rule moves the weights, does so alike under accumulation and on several ranks, and keeps its state."""
    advice = "Decide by step.number and by what step.backward and step.norm return, which are over the whole batch."
    with harness_for("update rule", "update", config | {"update": update}, ranks, ignore, timeout_in_s) as harness:
        _require_movement(harness, "An update rule", "Call step.backward(), and then step.apply().")
        if not harness.depends_on_split:
            runs = {
                f"in {count} micro-batches": harness.learned(
                    harness.run(with_training(harness.keys, gradient_accumulation=count))
                )
                for count in (1, 3)
            }
            require_same("Accumulation does not change an update", advice, runs, harness.tolerance)
        harness.check_resuming()
        harness.check_ranks(advice=advice)


@reporting
def check_optimizer(
    optimizer: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """An optimizer moves the weights, follows a schedule, passes over a missing gradient, and keeps its state."""
    keys = {"model": tiny(network_with_spare)} | config | {"optimizer": optimizer}
    with harness_for("optimizer", "optimizer", keys, ranks, ignore, timeout_in_s) as harness:
        _require_movement(harness, "An optimizer", "Update them in place.")
        if "train/lr" in harness.uninterrupted.result.metrics:
            slowed = harness.run(harness.keys | {"schedule": {"use": "piecewise", "points": {2: 0.3}}})
            if not differences(saved_weights(harness.uninterrupted.result), saved_weights(slowed.result)):
                found = "The weights are the same with a schedule as without."
                raise ContractViolation(
                    "An optimizer follows the schedule", found, 'Read group["lr"] anew in each step.'
                )
        harness.check_resuming(
            advice="Keep all that changes in self.state[parameter] or in the groups, not in attributes."
        )
        harness.check_ranks(advice="Draw from a generator of your own, seeded alike on all ranks.")


@reporting
def check_schedule(
    schedule: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A schedule gives a factor for each step of a budget of 10,000, and depends on nothing but the step."""
    keys = with_training_defaults(config | {"schedule": schedule}, num_train_steps=LONG_BUDGET)
    rule, advice = "A schedule is a function of the step", "Compute the factor from the argument, and keep no state."
    with harness_for("schedule", "schedule", keys, ranks, ignore, timeout_in_s) as harness:
        sides = {}
        for side, direction in (("when asked in order", 1), ("when asked from the last step back", -1)):
            with harness.assembly() as assembly:
                spec = train_spec(assembly.spec)
                planner = assembly.build_planner(spec.data)
                steps = range(count_steps(assembly.training, assembly.start_mesh(), planner, lambda: None))
                function = assembly.build(spec.optimizer.schedules(len(steps))[0])
            with drawing_nothing(rule, advice):
                sides[side] = factors = {f"factor {step}": function(step) for step in steps[::direction]}
            for name, factor in factors.items():
                if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
                    found = f"The {name} of {len(steps):,} is {factor!r}."
                    raise ContractViolation(
                        "A factor is a finite number, 0 or more", found, "Clamp it, and return a float."
                    )
        require_same(rule, advice, sides)
        harness.stop_after = STEPS
        harness.check_resuming()
        harness.check_ranks()


@reporting
def check_precision(
    precision: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A precision learns about what full precision does, puts torch's switches back, and keeps its loss scale."""
    keys = with_callback(config | {"precision": precision}, "overflow", _Overflow())
    with harness_for("precision", "precision", keys, ranks, ignore, timeout_in_s) as harness:
        before = _switches()
        narrow = harness.uninterrupted
        require_same(
            "A precision puts torch's global switches back",
            "Make active() a context that undoes what it set.",
            {"before the run": before, "after it": _switches()},
        )
        full = harness.run(harness.keys | {"precision": None})
        skipped = [
            f.step
            for f, value in harness.select(narrow, [METRIC]).items()
            if f.name == "train/skipped_steps" and value > 1
        ]
        sides = {
            side: {
                f: v
                for f, v in harness.select(run, [GENERATOR, METRIC]).items()
                if _is_compared(f, min(skipped, default=math.inf))
            }
            for side, run in (("in full precision", full), ("in this one", narrow))
        }
        advice = "Give scale() as the factor on the loss, and leave it to Drawbar to divide the gradient."
        require_same("A precision changes a run only by rounding", advice, sides, NARROW_ROUNDING)
        harness.check_resuming()
        harness.check_ranks(same_result=False)


def _require_movement(harness: Harness, who: str, advice: str) -> None:
    weights = harness.select(harness.uninterrupted, [WEIGHT])
    first, last = ({key.name: v for key, v in weights.items() if key.step == step} for step in (1, max(weights).step))
    if not differences(first, last):
        raise ContractViolation(f"{who} moves the weights", "They stayed as they were.", advice)


class _Overflow:
    """Makes one gradient infinite, so that a loss scale has something to remember."""

    @hookimpl
    def on_before_optimizer_step(self, run: Run) -> None:
        if run.step == 2:
            next(p.grad for p in run.model.parameters() if p.grad is not None).mul_(math.inf)


def _is_compared(key: Any, first_skip: float) -> bool:
    """A loss scale may skip steps of its own, and the runs part from there."""
    return bool(key.kind == GENERATOR or (key.step < first_skip and key.name in ("train/loss", "train/grad_norm")))


def _switches() -> dict[str, Any]:
    return {
        "the default dtype": torch.get_default_dtype(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "cuda.matmul.fp32_precision": torch.backends.cuda.matmul.fp32_precision,
        "cudnn.fp32_precision": torch.backends.cudnn.fp32_precision,
        "mkldnn.fp32_precision": torch.backends.mkldnn.fp32_precision,
    }
