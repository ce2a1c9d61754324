"""The signature of each kind of job: all that its result depends on."""

from __future__ import annotations

import logging

from torch import nn

from drawbar.assembly.specs import DataSpec, RunSpec, TrainSpec
from drawbar.components.signature import Signature, fingerprint_of
from drawbar.data.plan import Planner
from drawbar.data.source import BoundSource
from drawbar.data.workers import Workers
from drawbar.train.step import standard

_log = logging.getLogger("drawbar")


def training_signature(
    run: RunSpec, spec: TrainSpec, model: nn.Module, planner: Planner, workers: Workers, total_steps: int
) -> Signature:
    signature, training = Signature(run.origin), run.config.training
    update = None if spec.update.target is standard else spec.update
    for component in filter(None, (run.model, *run.losses.values(), update, spec.data.mixer, *run.frozen.values())):
        signature.add_component(component)
    signature.add_model(model)
    for name, source in planner.sources.items():
        add_data(signature, f"train_data.{name}", source, spec.data.sources[name], workers)
    for component in spec.optimizer.specs(total_steps):
        signature.add_optimizer(component)
    for name, patterns in spec.optimizer.patterns().items():
        signature.add(f"optimizer.groups.{name}.match", patterns)
    for key in ("seed", "global_batch_size", "max_grad_norm"):
        signature.add(f"training.{key}", getattr(training, key))
    if training.model_seed is not None:
        signature.add("training.model_seed", training.model_seed)
    for key, value in (run.config.signature or {}).items():
        signature.add(f"signature.{key}", value)
    return signature


def add_data(signature: Signature, key: str, source: BoundSource, spec: DataSpec, workers: Workers) -> None:
    add_source(signature, key, source, spec, _probe(source, workers))
    for part, component in (("map", spec.map), ("collate", spec.collate)):
        if component is not None:
            signature.add_component(component, key=f"{key}.{part}")


def add_source(signature: Signature, key: str, source: BoundSource, spec: DataSpec, probe: str | None) -> None:
    signature.add(f"{key} (samples)", source.length)
    signature.add(f"{key}.shuffle", source.shuffle)
    for suffix, value in source.order_settings().items():
        signature.add(key + suffix, value)
    if spec.sampler is not None:
        signature.add_component(spec.sampler, key=f"{key}.sampler")
    if (fingerprint := fingerprint_of(source.dataset)) is None:
        signature.add_movable(spec.source, key)
    signature.add(f"{key} (content)", fingerprint or probe)


def _probe(source: BoundSource, workers: Workers) -> str | None:
    """A digest of a few samples, for a source that has no fingerprint."""
    if source.iterable or fingerprint_of(source.dataset) is not None:
        return None
    # In a worker if there is one: a source may open files when first read, and forks must not share those.
    digest: str | None = workers.submit("probe", source.path)()
    if digest is None and workers.submit("seeded_probe", source.path)() is None:
        _log.warning(
            "%s gives different samples for the same index and seed, so a resume cannot be exact. "
            "Draw from torch's, NumPy's or Python's global generator.",
            source.path,
        )
    return digest
