"""How long each rank waits for its data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import drawbar
from drawbar_callbacks.common import report_ranks

_SUMS = ("steps", "waited", "step_time")


class DataWait:
    """Logs the mean and the worst wait for data in seconds, for each rank and over all, and the slowest rank."""

    only_observes = True

    def __init__(self) -> None:
        self._totals = _merged([])

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        waited = run.timings.data_wait
        step = {"steps": 1, "waited": waited, "step_time": run.timings.step, "worst": waited}
        self._totals = _merged([self._totals, step])

    @drawbar.hookimpl
    def on_before_metrics(self, run: drawbar.Run) -> None:
        totals, self._totals = run.gather(self._totals), _merged([])
        whole = _merged(totals)
        if run.rank != 0 or not whole["steps"]:
            return
        ranks = [{"mean": t["waited"] / t["steps"], "worst": t["worst"]} if t["steps"] else {} for t in totals]
        run.record("data_wait/mean", whole["waited"], whole["steps"])
        run.record("data_wait/worst", whole["worst"])
        run.record("data_wait/share", whole["waited"], whole["step_time"])
        run.record("data_wait/slowest_rank", max(range(len(ranks)), key=lambda rank: ranks[rank].get("mean", 0)))
        report_ranks(run, "data_wait", ranks)

    @drawbar.hookimpl
    def on_train_end(self) -> None:
        self._totals = _merged([])

    def rank_state_dict(self) -> dict[str, float]:
        return self._totals

    def load_rank_state_dicts(self, states: Iterable[Mapping[str, float]]) -> None:
        self._totals = _merged(list(states))


def _merged(totals: Sequence[Mapping[str, float]]) -> dict[str, float]:
    worst = max((each["worst"] for each in totals), default=0.0)
    return {name: sum(each[name] for each in totals) for name in _SUMS} | {"worst": worst}
