"""What two records of a probe say about the code in between."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from drawbar.base.errors import abridge
from drawbar.components.signature import Change, Signature
from drawbar.jobs.probing.layers import layer_changes
from drawbar.jobs.probing.outputs import model_changes, rounded
from drawbar.jobs.probing.probe import Record
from drawbar.jobs.probing.sandbox import tolerance

_log = logging.getLogger("drawbar")


class Comparison:
    """Without a stored record, as from release 1, nothing differs and nothing is confirmed."""

    def __init__(self, before: Record | None, after: Record | None) -> None:
        self._before, self._after = before, after
        self._confirmed: set[str] = set()
        """The config paths of what is known to compute the same."""

    def training_changes(self, sources: Iterable[str]) -> list[Change]:
        before, after = self._before, self._after
        if before is None or after is None:
            return []
        of_losses = [change for path in sources for change in self._loss_changes(path, ["loss"])]
        of_model = model_changes(before["model"], after["model"], (before["setup"], after["setup"]))
        if of_model == []:
            self._confirmed.add("model")
        same = "model" in self._confirmed and not (of_losses or of_model)
        changes = layer_changes(before["layers"], after["layers"], only_torch=same) + (of_model or [])
        return self._unless_set_by_hooks((changes or of_losses[:3]) + self._schedule_changes())

    def validation_changes(self, path: str, names: Collection[str] | None = None) -> list[Change]:
        """In the metrics of these `names`, by default all that both records have."""
        return self._unless_set_by_hooks(self._loss_changes(path, names))

    def without_renamings(self, signature: Signature, changes: Iterable[Change]) -> list[Change]:
        """Call this last: it leaves out new names and paths of what the other methods found to compute the same."""
        return [
            change
            for change in changes
            if not signature.is_renaming(change)
            or not any(f"{change.key}.".startswith(f"{path}.") for path in self._confirmed)
        ]

    def _loss_changes(self, source: str, names: Collection[str] | None) -> list[Change]:
        before, after = self._before, self._after
        if not before or not after or source not in before["sources"] or source not in after["sources"]:
            return []
        old, new, changes = before["sources"][source], after["sources"][source], []
        for path in [path for path in old["losses"] if path in new["losses"]]:
            pairs = list(self._pairs(old["losses"][path], new["losses"][path], names))
            for name, a, b, _ in [pair for pair in pairs if not pair[3]][:1]:
                if old["batch"] != new["batch"]:
                    key = f"{source} (its samples, map or collate, by the {name} of a probe batch)"
                else:
                    key = f"{path if name == 'loss' else 'metrics'} ({name} of a probe batch of {source})"
                changes.append(Change(key, rounded(a), rounded(b)))
            if pairs and all(same for *_, same in pairs):
                self._confirmed |= {path, "model", "frozen", "metrics"}
                if old["batch"]:  # in a signature, the only source has a name too
                    self._confirmed |= {
                        f"{key}.{part}" for key in (source, f"{source}.main") for part in ("map", "collate")
                    }
        return changes

    def _pairs(
        self, before: Sequence[Any], after: Sequence[Any], names: Collection[str] | None
    ) -> Iterable[tuple[str, float, float, bool]]:
        """Each value that can be compared: its name, both sides, and whether they agree."""
        assert self._before is not None
        assert self._after is not None
        for old, new in zip(before, after, strict=False):
            if (relative := tolerance(old, new, (self._before["setup"], self._after["setup"]))) is not None:
                for name in old["values"] if names is None else names:
                    if (a := old["values"].get(name)) is not None and (b := new["values"].get(name)) is not None:
                        yield name, a, b, math.isclose(a, b, rel_tol=relative, abs_tol=relative / 100)

    def _schedule_changes(self) -> list[Change]:
        assert self._before is not None
        assert self._after is not None
        changes = []
        for path, factors in self._after["schedules"].items():
            saved = self._before["schedules"].get(path, {})
            pairs = [(step, saved[step], now) for step, now in factors.items() if None not in (saved.get(step), now)]
            differing = [(step, a, b) for step, a, b in pairs if not math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)]
            changes += [
                Change(f"{path} (factor at step {step})", rounded(a), rounded(b)) for step, a, b in differing[:1]
            ]
            if pairs and not differing:
                self._confirmed.add(path)
        return changes

    def _unless_set_by_hooks(self, changes: list[Change]) -> list[Change]:
        """A hook may have changed what cannot be set again for the probe, and that would explain any difference."""
        records = [each for each in (self._before, self._after) if each]
        unknown = [path for each in records for path, value in each["set_by_hooks"].items() if value is None]
        if changes and unknown:
            _log.warning("Taken for an effect of the run's own changes to %s: %s", abridge(unknown, 3), changes[0])
        return [] if unknown else changes
