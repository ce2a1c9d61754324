"""`drawbar samples`: which samples a step trains on, and which steps train on a sample."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import TrainDataSpec, train_data_spec
from drawbar.assembly.training import count_steps, saved_state
from drawbar.base.errors import ConfigError
from drawbar.checkpoint.format import Checkpoint
from drawbar.checkpoint.store import CheckpointStore
from drawbar.components.signature import Signature
from drawbar.components.state import ComponentStates, without_changed
from drawbar.config.steps import StepSet
from drawbar.data.plan import Cursor, Planner, Samples, place_of
from drawbar.data.sample_keys import has_own_keys, indices_of, is_skipped, own_key
from drawbar.data.source import BoundSource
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
    return list(_rows(assembly, planner, cursor, planned[0]))


def steps_of(assembly: Assembly, key: str) -> Iterator[dict[str, Any]]:
    """The rows of `samples_of` that have this key, in all steps of the budget."""
    spec, training, store = train_data_spec(assembly.spec), assembly.training, CheckpointStore(assembly.save_dir)
    planner = assembly.build_planner(spec)
    wanted = {source.path: list(_find(source, key)) for source in planner.sources.values() if not source.iterable}
    if not any(wanted.values()):
        streams = " Those of an iterable source cannot be looked up." if len(wanted) < len(planner.sources) else ""
        raise ConfigError(f"no training sample has the key '{key}'.{streams}", "--key")
    if not (budget := count_steps(training, assembly.start_mesh(), planner, store.newest_committed)):
        raise ConfigError("is required to know the run's steps, or else num_epochs", "training.num_train_steps")
    changes = [
        row["step"] for row in read_rows(assembly.save_dir / "changes.jsonl") if row["key"].startswith(_ORDER_KEYS)
    ]
    if (first := max(changes, default=1)) > 1:
        _log.warning("The run's data changed at step %d. Earlier steps are left out.", first)
    cursor = planner.advance(_start(assembly, spec, planner, first), first - 1)
    while cursor is not None and cursor.step < budget and (planned := planner.plan(cursor)):
        samples, after = planned
        hits = [(np.asarray(samples.paths) == path) & np.isin(samples.indices, each) for path, each in wanted.items()]
        if (is_wanted := np.logical_or.reduce(hits)).any():
            rows = itertools.compress(_rows(assembly, planner, cursor, samples), is_wanted)
            yield from (row if str(row["key"]) == key else row | {"key": key} for row in rows)
        cursor = after
    if cursor is None or cursor.step < budget:
        _log.warning("The mixer has not decided on the steps after %d yet.", cursor.step if cursor else first - 1)


def _find(source: BoundSource, key: str) -> Iterable[int]:
    if (found := indices_of(source, {key})) or not has_own_keys(source):
        return found
    return [index for index in range(source.length or 0) if own_key(source, index) == key]


def _rows(assembly: Assembly, planner: Planner, cursor: Cursor, samples: Samples) -> Iterator[dict[str, Any]]:
    """Those of the step after `cursor`."""
    sources, places = {source.path: source for source in planner.sources.values()}, dict(cursor.places)
    is_skipped_step = cursor.step + 1 in StepSet(assembly.training.skip_steps)
    for path, position, index in samples.rows():
        source, row = sources[path], {"step": cursor.step + 1, "source": sources[path].name, "position": position}
        epoch = position // (source.length or 1)
        if source.sampler is not None:
            epoch = (place := place_of(source, cursor.consumed, places)).epoch
            if not source.has_batch_sampler:
                places[source.name] = source.sampler.take(place, 1)[1]
        if not source.iterable:
            row |= {"epoch": epoch, "index": index, "key": source.key(index)}
        dropped = is_skipped(source, index)
        dropped |= source.keys_in_samples and not source.iterable and own_key(source, index) in source.skipped_keys
        yield row | {"skipped": True} if is_skipped_step or dropped else row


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
