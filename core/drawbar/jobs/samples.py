"""`drawbar samples`: which samples a step trains on."""

from __future__ import annotations

import logging
from typing import Any

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import TrainDataSpec, train_data_spec
from drawbar.assembly.training import saved_state
from drawbar.base.errors import ConfigError
from drawbar.checkpoint.format import Checkpoint
from drawbar.checkpoint.store import CheckpointStore
from drawbar.components.signature import Signature
from drawbar.components.state import ComponentStates, without_changed
from drawbar.data.plan import Cursor, Planner, place_of
from drawbar.rundir.metrics_log import read_rows

_MIXTURE_KEYS = ("mixer", "train_data")
_ORDER_KEYS = (*_MIXTURE_KEYS, "training.seed", "training.global_batch_size")
_log = logging.getLogger("drawbar")


def samples_of(assembly: Assembly, step: int) -> list[dict[str, Any]]:
    spec = train_data_spec(assembly.spec)
    planner = assembly.build_planner(spec)
    cursor = planner.advance(_start(assembly, spec, planner, step), step - 1)
    if cursor is None or (planned := planner.plan(cursor)) is None:
        raise ConfigError(f"has not decided on step {step} yet. It depends on how training goes until then.", "mixer")
    sources = {source.path: source for source in planner.sources.values()}
    rows, places = [], dict(cursor.places)
    for path, position, index in planned[0].rows():
        source, row = sources[path], {"step": step, "source": sources[path].name, "position": position}
        epoch = position // (source.length or 1)
        if source.sampler is not None:
            epoch = (place := place_of(source, cursor.consumed, places)).epoch
            if not source.has_batch_sampler:
                places[source.name] = source.sampler.take(place, 1)[1]
        if not source.iterable:
            row |= {"epoch": epoch, "index": index, "key": source.key(index)}
        rows.append(row)
    return rows


def _start(assembly: Assembly, spec: TrainDataSpec, planner: Planner, step: int) -> Cursor:
    """The data position of the last checkpoint before `step`, after accepted changes. Also restores the mixer."""
    checkpoints = CheckpointStore(assembly.save_dir).committed()
    earlier = [checkpoint for checkpoint in checkpoints if checkpoint.step < step]
    if checkpoints:
        if pending := _changed_since(checkpoints[-1], assembly, spec, planner):
            _log.warning("The run has another %s. These samples are what the present config would give.", pending[0])
        if spec.mixer:
            saved = without_changed(saved_state(checkpoints[-1], "components"), pending)
            ComponentStates([assembly.components["mixer"]]).load_state_dict(saved)
    since = earlier[-1].step if earlier else 0
    accepted = [row for row in read_rows(assembly.save_dir / "changes.jsonl") if row["key"].startswith(_ORDER_KEYS)]
    if unseen := [row["step"] for row in accepted if row["step"] > since + 1]:
        _log.warning(
            "The run's data changed at step %d. These samples are what the present config would give.", unseen[-1]
        )
    if not earlier:
        return Cursor(0, {})
    cursor = Cursor.from_state(saved_state(earlier[-1], "data"))
    changed = [
        *_changed_since(earlier[-1], assembly, spec, planner),
        *(row["key"] for row in accepted if row["step"] == since + 1),
    ]
    restarted = any(key.startswith(_MIXTURE_KEYS) for key in changed)
    return cursor._replace(carry=None) if restarted else cursor


def _changed_since(checkpoint: Checkpoint, assembly: Assembly, spec: TrainDataSpec, planner: Planner) -> list[str]:
    """The keys that decide the order and differ from the checkpoint's, as far as that shows without reading data."""
    signature = Signature(assembly.spec.origin)
    if spec.mixer:
        signature.add_component(spec.mixer)
    for name, source in planner.sources.items():
        signature.add(f"train_data.{name} (samples)", source.length)
        for suffix, value in source.order_settings().items():
            signature.add(f"train_data.{name}{suffix}", value)
    for key in ("seed", "global_batch_size"):
        signature.add(f"training.{key}", getattr(assembly.training, key))
    keys = [change.key for change in signature.changes_from(checkpoint.manifest["signature"])]
    of_sources = [key for key in keys if key.endswith((" (samples)", " (first epoch)"))]
    return [key for key in keys if key in signature.values or key.startswith("mixer") or key in of_sources]
