"""What the ranks of a job must have in common. Ranks that differ would hang, or each take a share of other data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from drawbar.assembly.builder import Assembly
from drawbar.assembly.training import Training
from drawbar.comm.mesh import Mesh
from drawbar.comm.rank_consistency import require_same
from drawbar.data.source import BoundSource

_MAY_DIFFER_IN_TRAINING = ("device", "num_workers", "threads", "compile", "storage_retry_in_s")
_SAME_IN_EVERY_MODE: tuple[str, ...] = ("save_dir", "seed", "global_batch_size", "eval_batch_size", "num_eval_steps")
_SAME_IN_EVERY_MODE += ("gradient_accumulation", "micro_batch_size", "deterministic")


def for_training(assembly: Assembly, built: Training) -> None:
    """All that the run computes, and all that decides when ranks meet. Where a node keeps its data may differ."""
    loop, training = built.loop, attrs.asdict(assembly.training)
    values: dict[str, Any] = {f"training.{k}": v for k, v in training.items() if k not in _MAY_DIFFER_IN_TRAINING}
    values |= built.signature.values | {"--stop-after": loop.stop_after, "metrics": list(loop.evaluator.metrics)}
    values |= {"train_data": list(loop.loader.planner.sources), "validation_data": list(loop.evaluator.sets)}
    for spec in (assembly.spec.precision, *assembly.spec.callbacks):
        values[spec.path] = type(assembly.components[spec.path].instance).__name__
    for_sources(assembly, loop.job.runner.mesh, [each.data for each in loop.evaluator.sets.values()], values)
    for source in loop.loader.planner.sources.values():
        loop.job.fetcher.compare_ranks(source)


def for_sources(assembly: Assembly, mesh: Mesh, sources: Iterable[object], more: Mapping[str, Any]) -> None:
    if mesh.world_size == 1:
        return
    values = {f"training.{key}": getattr(assembly.training, key) for key in _SAME_IN_EVERY_MODE} | dict(more)
    for each in sources:
        if isinstance(each, BoundSource):
            values |= {f"{each.path} (samples)": each.length, f"{each.path} (content)": each.fingerprint}
            values |= {each.path + suffix: value for suffix, value in each.order_settings().items()}
    require_same(mesh, values)
