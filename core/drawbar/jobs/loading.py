"""What evaluation and inference share: choosing weights and loading them while a trainer may be pruning."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from drawbar.assembly.builder import Assembly
from drawbar.base.errors import CheckpointError, abridge, suggest
from drawbar.base.naming import model_state
from drawbar.base.object_state import ObjectState
from drawbar.base.protocols import TensorShard
from drawbar.base.secret_text import without_secrets
from drawbar.base.storage import Location
from drawbar.base.tensor_bytes import bytes_of
from drawbar.checkpoint.format import MANIFEST, WEIGHTS_PREFIX, Checkpoint, checksum
from drawbar.checkpoint.published import find_published
from drawbar.checkpoint.store import CheckpointStore, find_checkpoint
from drawbar.checkpoint.weights import Stored, fill_model, open_weights, read_named_weights, stored_weights
from drawbar.comm.mesh import Mesh
from drawbar.components.state import ComponentStates, NamedWeights
from drawbar.jobs import weight_edits
from drawbar.jobs.probing.trained_model import changes_of_model
from drawbar.train.model_runner import MAIN_LOSS

AS_BUILT = "none"

_MAX_TRIES = 10
_log = logging.getLogger("drawbar")


class Pruned(CheckpointError):
    """A checkpoint that was there a moment ago cannot be read."""


class Loaded(NamedTuple):
    """The weights that are now in the model."""

    step: int
    origin: str
    """For messages and records: it holds no secret."""
    digest: str
    """Follows the weights, and not where they are stored."""
    named: NamedWeights


class WeightsLoader:
    """`into_model` names the weights that the model gets, by default the regular ones.

    An evaluation gives `named`, the named weights that its sets swap in.
    """

    def __init__(
        self,
        assembly: Assembly,
        mesh: Mesh,
        into_model: str | None = None,
        named: Collection[str] | None = None,
        accept_changes: bool = False,
    ) -> None:
        self._assembly, self._mesh, self._into_model = assembly, mesh, into_model
        # A callback may ask for any weights in an evaluation, as one that draws samples from the EMA does.
        self._reads_all_named = named is not None and bool(assembly.spec.callbacks)
        self._named, self._required = set(named or ()), {*(named or ()), *filter(None, [into_model])}
        self._compared, self._accept_changes = False, accept_changes

    def find(self, which: str | None) -> str | None:
        """The URL of valid weights, the same on all ranks; `None` for the model as it stands."""
        url = self._mesh.on_rank_zero(lambda: self._find(which))
        if self._required and (url is None or find_published(Location(url))):
            raise CheckpointError(f"{url or 'the model as built'} has no weights named '{min(self._required)}'")
        return url

    def load(self, model: nn.Module, which: str | None, url: str | None) -> Loaded:
        """Load what `find` gave for `which`. If that is pruned meanwhile, find again."""
        runner, save_dir = self._assembly.build_runner(self._mesh), str(self._assembly.save_dir)
        if which is None and url is not None and (edited := weight_edits.edited(runner, save_dir)):
            raise CheckpointError(
                f"the model's weights were edited since its last job ({abridge(edited)}), and the newest checkpoint "
                f"would replace them. Take them as they are with --checkpoint {AS_BUILT}, or name the step to load."
            )
        for _ in range(_MAX_TRIES - 1):
            try:
                return self.load_exactly(model, url)
            except Pruned as error:
                if which not in (None, "best"):
                    raise
                _log.warning("%s. Looking again.", error)
                url = self.find(which)
        return self.load_exactly(model, url)

    def load_exactly(self, model: nn.Module, url: str | None) -> Loaded:
        if url is None:
            return Loaded(0, "the model as it stands", self._digest_of_model(model), {})
        location = Location(url, self._assembly.training.storage_retry_in_s)
        if find_published(location):
            self._fill(model, open_weights(location, shard_of=self._mesh.backend.shard_of)[0], str(location))
            return Loaded(0, without_secrets(str(location)), self._digest_of_model(model), {})
        loaded = None
        try:
            loaded = self._read(model, Checkpoint(location))
        except FileNotFoundError:
            pass
        except CheckpointError:
            if (location / MANIFEST).exists():  # pruning removes the manifest first
                raise
        if not all(self._mesh.gather(loaded is not None)) or loaded is None:
            raise Pruned(f"{location} was removed while it was being read")
        return loaded

    def verify(self, checkpoint: Checkpoint) -> str | None:
        """Only in what will be read: the optimizer's state is most of a checkpoint."""
        names = checkpoint.weight_names if self._reads_all_named else self._required
        return checkpoint.verify(["model", "state", *(WEIGHTS_PREFIX + name for name in names)])

    def _find(self, which: str | None) -> str | None:
        save_dir = self._assembly.save_dir
        store = CheckpointStore(save_dir)
        if which == AS_BUILT:
            return None
        if which is None and not store.resumable_steps():
            if self._assembly.spec.model.use is None:  # a live object may have its weights from anywhere
                return None
            raise CheckpointError(
                f"there is no checkpoint in {save_dir}. Train first, name one with --checkpoint URL, or take the "
                f"model as it is built with --checkpoint {AS_BUILT}."
            )
        if which and which != "best" and not which.isdecimal() and find_published(Location(which, save_dir.retry_in_s)):
            return which
        return _despite_pruning(store, lambda: find_checkpoint(save_dir, which, self.verify).folder.url)

    def _read(self, model: nn.Module, checkpoint: Checkpoint) -> Loaded:
        shard_of, offered = self._mesh.backend.shard_of, checkpoint.weight_names
        for name in self._required.difference(offered):
            raise CheckpointError(f"{checkpoint.folder} has no weights named '{name}'. {suggest(name, offered)}")
        origin, first = without_secrets(str(checkpoint.folder)), not self._compared
        if first:  # the probe was taken with the regular weights
            self._fill_unless_another_model(model, checkpoint)
        if self._into_model or not first:
            self._fill(model, stored_weights(checkpoint, self._into_model, shard_of), origin)
        self._restore_loss(checkpoint)
        named = read_named_weights(checkpoint, offered if self._reads_all_named else self._named, model, shard_of)
        return Loaded(checkpoint.step, origin, digest_of(checkpoint), named)

    def _fill(self, model: nn.Module, stored: Stored, origin: str) -> None:
        try:
            fill_model(model, stored, origin, strict=True)
        except CheckpointError as error:  # its advice is for a warm start
            raise type(error)(str(error).partition(" Skip these")[0]) from None
        runner = self._assembly.build_runner(self._mesh)
        weight_edits.filled.add(runner)
        weight_edits.take_over(runner, str(self._assembly.save_dir))

    def _restore_loss(self, checkpoint: Checkpoint) -> None:
        """A loss with state gives the metrics that it gave in training. Callbacks belong to the trainer's job."""
        loss = self._assembly.components.get(MAIN_LOSS)
        if loss is not None and any(hasattr(each.instance, "load_state_dict") for each in loss.walk()):
            section = checkpoint.section("state")
            saved = {path: entry for path, entry in section.tree["components"].items() if path.startswith("loss")}
            ComponentStates([loss]).load_state_dict(section.read(saved, device=self._mesh.device))

    def _fill_unless_another_model(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        """Another activation, say, changes what the model computes and no shape."""
        spec, shard_of, runner = (
            self._assembly.spec,
            self._mesh.backend.shard_of,
            self._assembly.build_runner(self._mesh),
        )
        backup = ObjectState({"model": model}, shard_of, all_trainable=spec.model.use is None)
        self._fill(model, stored_weights(checkpoint, None, shard_of), str(checkpoint.folder))
        listing = "".join(f"\n  {change}" for change in changes_of_model(spec, runner, checkpoint.manifest))
        if listing and not self._accept_changes:
            backup.restore()
            raise CheckpointError(
                f"{checkpoint.folder} is from a model that computes something else:{listing}\n"
                "Undo the change, or use these weights all the same with --accept-changes."
            )
        if listing:
            _log.warning("Using the weights of step %d with these changes:%s", checkpoint.step, listing)
        self._compared = True

    def _digest_of_model(self, model: nn.Module) -> str:
        """From sums of bytes. Stored results are known by it, and `weight_checksums` tells more weights apart."""
        sums = {}
        for name, value in model_state(model).items():
            if hasattr(value, "is_sparse") and not value.is_sparse:
                shard = self._mesh.backend.shard_of(value) or TensorShard(value, (), saves=self._mesh.rank == 0)
                sums[name] = int(np.frombuffer(bytes_of(shard.local), np.uint8).sum(dtype=np.uint64)) * shard.saves
        every = self._mesh.gather(sums)
        return short_digest({name: sum(each[name] for each in every) for name in sums})


def newest_committed(store: CheckpointStore) -> int | None:
    return next((step for step in reversed(store.steps()) if (store.folder(step) / MANIFEST).exists()), None)


def digest_of(checkpoint: Checkpoint) -> str:
    """The same for a step that was saved again, and for a copy of the checkpoint."""
    entries = [entry for entry in checkpoint.files.values() if entry["section"].startswith(("model", WEIGHTS_PREFIX))]
    return short_digest(sorted(entry["sha256"] for entry in [*entries, *checkpoint.frozen.values()]))


def short_digest(value: Any) -> str:
    return checksum([json.dumps(value, sort_keys=True).encode()])[:12]


def _despite_pruning(store: CheckpointStore, find: Callable[[], str]) -> str:
    """A live trainer may commit a checkpoint and remove the old ones between a listing and a read."""
    for _ in range(_MAX_TRIES - 1):
        newest = newest_committed(store)
        try:
            return find()
        except CheckpointError:
            if newest_committed(store) == newest:
                raise
    return find()
