"""What a training run stores about its code and data at each save, and how a resume compares that."""

from __future__ import annotations

import logging
import re
from typing import Any, NamedTuple

from drawbar.assembly.builder import Assembly
from drawbar.assembly.signatures import add_checksums, add_frozen_weights, validation_signature
from drawbar.assembly.specs import validation_spec
from drawbar.assembly.training import Training
from drawbar.base.errors import ConfigError
from drawbar.checkpoint.format import Checkpoint
from drawbar.components.signature import Change
from drawbar.data.source import BoundSource
from drawbar.jobs import skips
from drawbar.jobs.probing.comparison import Comparison
from drawbar.jobs.probing.layers import layer_changes, layers_of
from drawbar.jobs.probing.probe import Probe
from drawbar.jobs.split_check import checked_split
from drawbar.train.hooks import implementations_of

_PROBED = {"model", "loss", "losses", "frozen", "train_data", "weights"}
_UNREPEATABLE = (
    "gives different samples for the same index and seed, so it cannot be compared with the data that was trained on, "
    "and a resume cannot be exact. Draw from torch's, NumPy's or Python's global generator, or else resume with "
    "--accept-changes."
)
_log = logging.getLogger("drawbar")


class Changes(NamedTuple):
    training: list[Change]
    validation: dict[str, list[Change]]
    """By the name of each set that has some."""


class RunChecks:
    """All ranks call this alike."""

    def __init__(self, assembly: Assembly, built: Training) -> None:
        loop, job, keep = built.loop, built.loop.job, assembly.training.keep_best
        self._loop = loop
        self._assembly, self._signature, self._runner = assembly, built.signature, job.runner
        self._sources, self._sets = loop.loader.planner.sources, loop.evaluator.sets
        self._checkpoints = loop.checkpoints
        self.ranked_set = next((name for name in self._sets if keep and keep.metric.startswith(f"eval/{name}/")), None)
        self._ranked_metric = keep.metric.removeprefix(f"eval/{self.ranked_set}/") if keep else ""
        add_frozen_weights(self._signature, job.runner.frozen)
        self._unrepeatable = []
        for name, source in self._sources.items():
            if not add_checksums(self._signature, f"train_data.{name}", source, job.fetcher.workers, job.runner.mesh):
                self._unrepeatable.append(source)
        spec = validation_spec(assembly.spec)
        ranked = {name: each for name, each in spec.metrics.items() if name == self._ranked_metric.partition("/")[0]}
        self._unranked = tuple(f"{each.path}." for name, each in spec.metrics.items() if name not in ranked)
        self._validation = {
            name: validation_signature(
                assembly.spec, spec.sets[name], each, spec.metrics, job.fetcher.workers, job.runner.mesh
            )
            for name, each in self._sets.items()
        }
        schedules = {
            path: component.instance
            for path, component in assembly.components.items()
            if path == "schedule" or (path.startswith("optimizer.") and path.endswith(".schedule"))
            if not hasattr(component.instance, "state_dict") and not implementations_of(component.instance, path)
        }
        schedules |= {path: each.factors() for (path, _), each in loop.optimizers.schedulers.items()}
        validation = [each.data for each in self._sets.values() if isinstance(each.data, BoundSource)]
        metrics = {name: loop.evaluator.metrics[name].instance for name in ranked}
        self.probe = Probe(job, list(self._sources.values()), validation, metrics, schedules)

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """Once the run's state is loaded, and before any hook. From here on each save is described."""
        self.probe.begin(checkpoint.manifest.get("probe") if checkpoint else None)
        self._checkpoints.describe = self.describe

    def describe(self) -> dict[str, Any]:
        """The entries of a checkpoint's manifest."""
        return {
            "signature": self._signature.to_json(),
            "validation": {name: each.to_json() for name, each in self._validation.items()},
            "probe": self.probe.measure(),
            "checked_split": checked_split(self._loop),
            "skips": skips.described(self._assembly.training),
        }

    def check_repeatable(self, checkpoint: Checkpoint | None) -> None:
        """Refuse to resume from `checkpoint` on data that is random in its own way. Without one, announce that."""
        for source in self._unrepeatable:
            if checkpoint and "probe" in checkpoint.manifest and not hasattr(source.dataset, "load_state_dict"):
                raise ConfigError(_UNREPEATABLE, source.path)
            _log.warning("%s %s", source.path, _UNREPEATABLE)

    def before_loading(self, checkpoint: Checkpoint) -> list[Change]:
        """The changes that no probe can excuse."""
        saved = checkpoint.manifest.get("probe")
        changes = [change for change in self._config_changes(checkpoint) if not (saved and self._may_rename(change))]
        if saved and any(change.key.startswith("model") for change in changes):
            changes += layer_changes(saved["layers"], layers_of({"model": self._runner.model}), only_torch=True)
        return changes + skips.changes_to_the_past(checkpoint, self._assembly.training)

    def after_loading(self, checkpoint: Checkpoint, known: list[Change]) -> Changes:
        """All changes, the `known` ones included."""
        saved = checkpoint.manifest.get("probe")
        comparison = Comparison(saved, saved and self.probe.measure(like=saved))
        found = comparison.training_changes(source.path for source in self._sources.values())
        renamed = [change for change in self._config_changes(checkpoint) if change not in known]
        # What a known change explains is not listed again.
        parts = {re.split("[. ]", change.key)[0] for change in known}
        parts |= _PROBED if parts & _PROBED else set()
        found = [change for change in found if re.split("[. ]", change.key)[0] not in parts]
        training = [*known, *comparison.without_renamings(self._signature, renamed), *found]
        validation = {}
        for name, stored in checkpoint.manifest.get("validation", {}).items():
            if signature := self._validation.get(name):
                path = getattr(self._sets[name].data, "path", "")
                found = comparison.validation_changes(path, ["loss", self._ranked_metric])
                validation[name] = comparison.without_renamings(signature, signature.changes_from(stored)) or found
        return Changes(training, {name: changes for name, changes in validation.items() if changes})

    def of_scores(self, changes: Changes) -> list[Change]:
        """Those that make the scores of `keep_best` measure something else."""
        of_set = changes.validation.get(self.ranked_set or "", [])
        return [change for change in of_set if not f"{change.key}.".startswith(self._unranked)]

    def _config_changes(self, checkpoint: Checkpoint) -> list[Change]:
        changes = self._signature.changes_from(checkpoint.manifest["signature"])
        # A hook may update a frozen module, as a moving average of the model.
        updated = (checkpoint.manifest.get("probe") or {}).get("set_by_hooks", ())
        modules = {".".join(path.split(".")[:2]) for path in updated if path.startswith("frozen.")}
        return [change for change in changes if change.key.removesuffix(" (weights)") not in modules]

    def _may_rename(self, change: Change) -> bool:
        """Saved state goes only to a class of the same name, so a component that has some must keep its name."""
        every = [each for component in self._assembly.components.values() for each in component.walk()]
        instance: Any = next((each.instance for each in every if each.path == change.key), None)
        has_state = hasattr(instance, "load_state_dict") and not change.key.startswith(("model", "frozen"))
        same_name = str(change.before).rpartition(":")[2] == str(change.after).rpartition(":")[2]
        return self._signature.is_renaming(change) and (same_name or not has_state or not instance.state_dict())
