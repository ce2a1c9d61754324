"""Which checkpoints a run keeps: the newest few, and the best by a metric."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from drawbar.checkpoint.format import Checkpoint
from drawbar.checkpoint.store import CheckpointStore, best_steps
from drawbar.config.schema import KeepBest


class Retention:
    def __init__(self, store: CheckpointStore, max_to_keep: int | None, keep_best: KeepBest | None) -> None:
        self.store, self._max_to_keep, self._keep = store, max_to_keep, keep_best
        self.rule = attrs.asdict(keep_best) if keep_best else None
        self.since = 0
        """The first step whose score counts. Earlier ones are from another validation set or loss."""
        self._scores: dict[int, float] = {}
        self._metric_changed = False

    def is_among_best(self, step: int, metrics: Mapping[str, float]) -> bool:
        return bool(score := self._score(step, metrics)) and step in self._best(self._scores | score)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """`step` is being saved."""
        self._scores |= self._score(step, metrics)
        self._scores = {best: self._scores[best] for best in self._best(self._scores)}

    def stored_scores(self) -> dict[int, float]:
        return self.store.scores(self._keep.metric) if self._keep else {}

    def resume(self, checkpoint: Checkpoint, scores: Mapping[int, float], since: int | None = None) -> None:
        self.since = checkpoint.manifest.get("scores_since", 0) if since is None else since
        self._scores = {step: score for step, score in scores.items() if step <= checkpoint.step}
        self._metric_changed = bool(self._keep and checkpoint.manifest["keep_best"] and not self._scores)

    def prune(self, newest: Checkpoint, keep_all: bool = False) -> None:
        best = self._best(self._scores)
        # A new metric may be a typo, so what the old one kept stays until the new one has a value.
        keep_all = keep_all or (self._metric_changed and not best)
        self.store.prune(newest, None if keep_all else self._max_to_keep, best)

    def finish_pruning(self, resumed: Checkpoint) -> None:
        """A kill may have come between a commit and its pruning. Under a new rule, that waits for the next save."""
        if resumed.manifest["keep_best"] == self.rule and (self._scores or not self._keep):
            self.prune(resumed)

    def _score(self, step: int, metrics: Mapping[str, float]) -> dict[int, float]:
        keep = self._keep
        return {step: metrics[keep.metric]} if keep and keep.metric in metrics and step >= self.since else {}

    def _best(self, scores: Mapping[int, float]) -> list[int]:
        return best_steps(scores, self._keep) if self._keep else []
