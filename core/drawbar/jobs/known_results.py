"""Which stored evaluation result, if any, is of these weights, this data and this code."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from drawbar.assembly.builder import Assembly
from drawbar.assembly.signatures import add_frozen_weights, add_source, validation_signature
from drawbar.assembly.specs import ValidationSpec
from drawbar.components.signature import Signature, code_checksum
from drawbar.data.source import BoundSource
from drawbar.jobs.loading import Loaded, short_digest
from drawbar.jobs.probing.comparison import Comparison
from drawbar.jobs.probing.outputs import weight_checksums
from drawbar.jobs.probing.probe import Probe
from drawbar.rundir.eval_log import EvalLog
from drawbar.train.evaluation import Evaluator, ValidationSet
from drawbar.train.model_runner import MAIN_LOSS
from drawbar.train.run import Job


class KnownResults:
    """All ranks call this alike."""

    def __init__(self, assembly: Assembly, spec: ValidationSpec, job: Job, evaluator: Evaluator, log: EvalLog) -> None:
        self._runner, self._log = job.runner, log
        self._settings = {name: _settings(assembly, spec, name, each) for name, each in evaluator.sets.items()}
        self._signatures, self._probes = dict[str, Signature](), dict[str, Probe]()
        of_frozen = Signature(assembly.spec.origin)
        add_frozen_weights(of_frozen, job.runner.frozen)
        metrics = {name: each.instance for name, each in evaluator.metrics.items()}
        for name, each in evaluator.sets.items():
            data = spec.sets[name]
            signature = validation_signature(assembly.spec, data, each, {}, job.fetcher.workers, job.runner.mesh)
            signature.checksums |= of_frozen.checksums
            if isinstance(each.data, BoundSource):
                self._probes[name] = Probe(job, validation=[each.data], metrics=metrics)
            else:  # it may write, so it is not called for a probe
                signature.checksums["code"] = code_checksum(data.source.target) or ""
            self._signatures[name] = signature

    def place_of(self, name: str, loaded: Loaded) -> tuple[str, dict[str, Any]]:
        """The identity of the set's result for the weights now in the model, and the facts to store with it.

        Measurements agree only up to rounding, so they cannot be hashed. Results that differ in nothing else are
        numbered, and the first that matches or is free counts.
        """
        signature, probe, mesh = self._signatures[name], self._probes.get(name), self._runner.mesh
        if loaded.step == 0:
            signature.checksums["weights"] = weight_checksums(self._runner)
        for number in itertools.count():
            identity = short_digest([loaded.step, loaded.digest, name, self._settings[name], *range(number)])
            stored = mesh.on_rank_zero(functools.partial(self._log.result_of, identity)) or {}
            if "signature" in stored and signature.changes_from(stored["signature"]):
                continue
            record = probe.measure(like=stored.get("probe")) if probe else None
            comparison = Comparison(stored.get("probe"), record)
            if not any(comparison.validation_changes(path) for path in (record["sources"] if record else ())):
                break
        return identity, {"signature": signature.to_json(), "probe": record}


def _settings(assembly: Assembly, spec: ValidationSpec, name: str, each: ValidationSet) -> dict[str, Any]:
    """What a set's metrics depend on besides the checkpoint, as far as the config and a fingerprint tell."""
    run, training, data = assembly.spec, assembly.training, spec.sets[name]
    signature = Signature(run.origin)
    signature.add("weights", each.weights)
    signature.add_component(run.model)
    if isinstance(each.data, BoundSource):
        add_source(signature, data.path, each.data, data, probe=None)
        signature.add("most samples", max(training.num_eval_steps, 0) * training.batch_size_outside_training)
        signature.add("components", {"map": data.map, "collate": data.collate, "loss": run.losses[MAIN_LOSS]})
        signature.add("metrics", spec.metrics)
    else:
        signature.add_component(data.source)
    return signature.identity()
