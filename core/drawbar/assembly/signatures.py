"""The signature of each kind of job: all that its result depends on."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from drawbar.assembly.specs import DataSpec, RunSpec, TrainSpec
from drawbar.base.naming import model_state
from drawbar.checkpoint.digests import checksums
from drawbar.comm.mesh import Mesh
from drawbar.components.signature import Signature, fingerprint_of
from drawbar.components.spec import ComponentSpec
from drawbar.data.checksums import checksum_of, file_checksum, folder_checksum, sample_checksums
from drawbar.data.plan import Planner, span
from drawbar.data.source import BoundSource
from drawbar.data.workers import Workers
from drawbar.train.evaluation import ValidationSet
from drawbar.train.step import standard


def training_signature(
    run: RunSpec, spec: TrainSpec, model: nn.Module, planner: Planner, workers: Workers, total_steps: int
) -> Signature:
    signature, training = Signature(run.origin), run.config.training
    update = None if spec.update.target is standard else spec.update
    for component in filter(None, (run.model, *run.losses.values(), update, spec.data.mixer, *run.frozen.values())):
        signature.add_component(component)
    for component in filter(None, (update, spec.data.mixer)):
        signature.add_code(component)
    signature.add_model(model)
    for name, source in planner.sources.items():
        add_data(signature, f"train_data.{name}", source, spec.data.sources[name], workers)
    for component in spec.optimizer.specs(total_steps):
        signature.add_optimizer(component)
    for key, value in spec.optimizer.settings().items():
        signature.add(key, value)
    for key in ("seed", "global_batch_size", "max_grad_norm"):
        signature.add(f"training.{key}", getattr(training, key))
    for key in ("model_seed", "micro_batch_size"):
        if getattr(training, key) is not None:
            signature.add(f"training.{key}", getattr(training, key))
    for key, value in (run.config.signature or {}).items():
        signature.add(f"signature.{key}", value)
    return signature


def validation_signature(
    run: RunSpec,
    spec: DataSpec,
    validation: ValidationSet,
    metrics: Mapping[str, ComponentSpec],
    workers: Workers,
    mesh: Mesh,
) -> Signature:
    """What a set's metrics depend on besides the model and the loss."""
    signature, training = Signature(run.origin), run.config.training
    signature.add(f"{spec.path}.weights", validation.weights)
    if not isinstance(source := validation.data, BoundSource):
        signature.add_component(spec.source)
        signature.add_code(spec.source)
        if (content := fingerprint_of(source, "fingerprint")) is not None:
            signature.add(f"{spec.path} (content)", content)
        return signature
    add_data(signature, spec.path, source, spec, workers)
    add_checksums(signature, spec.path, source, workers, mesh)
    most = max(training.num_eval_steps, 0) * (source.batch_size or training.batch_size_outside_training)
    signature.add("training.num_eval_steps (samples)", most if 0 < most < (source.length or most + 1) else "all")
    given = set(signature.values)
    for metric in metrics.values():
        signature.add_component(metric)
    signature.defaults |= signature.values.keys() - given  # a metric that comes or goes changes no other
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
    if (fingerprint := source.fingerprint) is None:
        signature.add_movable(spec.source, key)
    if probe is not None:
        signature.allow_move(key)
    signature.add(f"{key} (content)", fingerprint or probe)


def add_checksums(signature: Signature, key: str, source: BoundSource, workers: Workers, mesh: Mesh) -> bool:
    """After `add_source`. Returns whether a sample is the same each time that it is read with the same seed.

    This may read much of the source, so only rank 0 does it.
    """

    def compute() -> tuple[dict[str, Any], dict[str, str | None], bool]:
        sums, evidence = dict[str, Any](), dict[str, str | None]()
        with suppress(TypeError):  # a method of that name that takes arguments is not for Drawbar
            sums[f"{key} (checksum)"] = fingerprint_of(source.dataset, "checksum")
        if source.fingerprint is not None:
            return sums, evidence, True
        if not source.iterable:
            if repeatable := signature.values[f"{key} (content)"] is not None or _reads_alike(source, workers):
                sums[f"{key} (content)"] = workers.submit("call", source.path, sample_checksums)()
            return sums, evidence, repeatable
        for option, paths in signature.locations.items():
            if option.startswith(f"{key}."):
                sums[f"{option} (content)"] = content = file_checksum(paths)
                evidence[option] = content or folder_checksum(paths[0])
        return sums, evidence, True

    sums, evidence, repeatable = mesh.on_rank_zero(compute)
    signature.checksums |= {name: each for name, each in sums.items() if each}
    signature.evidence |= {name: each for name, each in evidence.items() if each}
    if not source.iterable:
        signature.allow_move(key)
    return repeatable


def add_frozen_weights(signature: Signature, frozen: Mapping[str, nn.Module]) -> None:
    """No checkpoint holds them. Every rank has all of them, and the same."""
    for name, module in frozen.items():
        signature.checksums[f"frozen.{name} (weights)"] = checksums(model_state(module), lambda _: None, lambda x: [x])


def _reads_alike(source: BoundSource, workers: Workers) -> bool:
    samples = span(source, 0, min(source.length or 1, 8))
    return len({checksum_of(workers.submit("read", samples)().data) for _ in range(2)}) == 1


def _probe(source: BoundSource, workers: Workers) -> str | None:
    """A digest of a few samples, for a source that has no fingerprint; `None` if two reads of them differ."""
    if source.iterable or source.fingerprint is not None:
        return None
    # In a worker if there is one: a source may open files when first read, and forks must not share those.
    digest: str | None = workers.submit("probe", source.path)()
    return digest
