"""The checks of a callback and of a metric."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from drawbar.testing.defaults import Keys, with_callback, with_training
from drawbar.testing.harness import Harness, harness_for
from drawbar.testing.probe import GENERATOR, METRIC, MODE, WEIGHT
from drawbar.testing.rules import ContractViolation, reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S, Outcome
from drawbar.testing.snapshots import Observations

_NAME = "checked"


@reporting
def check_callback(
    callback: Any,
    *,
    changes_training: bool = False,
    ranks: int = 2,
    ignore: Collection[str] = (),
    timeout_in_s: float = TIMEOUT_IN_S,
    **config: Any,
) -> None:
    """A callback leaves training as it would be, keeps its state over a resume, and works on several ranks.

    With `changes_training`, it may change the weights and draw from training's generators.
    """
    keys = with_callback(config, _NAME, callback)
    subject = "callbacks" if isinstance(keys["callbacks"], list) else f"callbacks.{_NAME}"
    with harness_for("callback", subject, keys, ranks, ignore, timeout_in_s) as harness:
        if not changes_training:
            _check_only_observes(harness, harness.keys | {"callbacks": config.get("callbacks")})
        harness.check_resuming()
        harness.check_ranks(same_result=not changes_training)


@reporting
def check_metric(
    metric: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A metric starts anew at each evaluation, and gives the same for any batch size and number of ranks."""
    keys = config | {"metrics": {"main": {_NAME: metric}}}
    with harness_for("metric", "metrics", keys, ranks, ignore, timeout_in_s) as harness:
        harness.keys = with_training(
            harness.keys, num_train_steps=2, num_epochs=None, eval_every_n=1, num_eval_steps=-1
        )
        metrics = _metrics(harness, harness.run(with_training(harness.keys, eval_every_n=2)))
        if not any(map(math.isfinite, metrics.values())):
            found = f"It gave {list(metrics.values())}."
            raise ContractViolation(
                "A metric gives a value", found, "Give the check validation_data on which it is defined."
            )
        require_same(
            "A metric starts anew at each evaluation",
            "Clear all of its sums in reset().",
            {"at a first evaluation": metrics, "at a second": _metrics(harness, harness.uninterrupted)},
        )
        still = with_training(harness.keys | {"optimizer": {"use": "sgd", "lr": 0.0}}, num_train_steps=1)
        one_by_one = with_training(still, global_batch_size=1, gradient_accumulation=1)
        whole = _metrics(harness, harness.run(still))
        require_same(
            "A metric does not depend on the batch size",
            "Keep sums and counts in update(), and divide only in compute().",
            {"in batches": whole, "sample by sample": _metrics(harness, harness.run(one_by_one))},
            harness.tolerance,
        )
        # With one sample a batch, only rank 0 gets any.
        for outcome in harness.run_each([still, one_by_one], ranks) if ranks > 1 else ():
            for rank in range(ranks):
                require_same(
                    "A metric does not depend on the number of ranks",
                    "In compute(), add up the sums of all ranks from gather(), and divide afterwards.",
                    {"in one process": whole, f"on rank {rank} of {ranks}": _metrics(harness, outcome, rank)},
                    harness.tolerance,
                )


def _check_only_observes(harness: Harness, without: Keys) -> None:
    plain, last = harness.run(without), harness.uninterrupted.result.step
    unless = "If that is its purpose, say changes_training=True."
    for kinds, rule, advice in (
        (
            [GENERATOR],
            "Training's generators are left alone",
            "Draw inside run.evaluating(), or from your own generator.",
        ),
        ([MODE, WEIGHT], "A callback leaves the model as it found it", "Run the model inside run.evaluating()."),
    ):
        expected = {key: value for key, value in harness.select(plain, kinds).items() if key.step <= last}
        sides = {"without the callback": expected, "with it": harness.select(harness.uninterrupted, kinds)}
        require_same(rule, f"{advice} {unless}", sides)


def _metrics(harness: Harness, outcome: Outcome, rank: int = 0) -> Observations:
    """The metric's, at the last evaluation."""
    metrics = harness.select(outcome, [METRIC], rank).items()
    return {f: v for f, v in metrics if f.step == outcome.result.step and f.name.split("/")[2:3] == [_NAME]}
