"""Saves a run's model, optimizers and named stateful objects, and loads them again."""

from __future__ import annotations

import functools
import logging
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from drawbar.base.codec import Encoder
from drawbar.base.errors import CheckpointError
from drawbar.base.naming import model_state
from drawbar.base.storage import check_guards
from drawbar.checkpoint.format import WEIGHTS_PREFIX, Checkpoint
from drawbar.checkpoint.frozen import FrozenFiles, without
from drawbar.checkpoint.retention import Retention
from drawbar.checkpoint.saver import RANK_SECTION, Saver, Snapshot
from drawbar.checkpoint.weights import RESIZED, fill_model, read_named_weights, stored_weights
from drawbar.components.state import without_changed
from drawbar.optim.container import Optimizers
from drawbar.train.run import Job

_SETS_RATES = re.compile(r"(optimizer\..*\.)?schedule\b.*|optimizer(\.groups\.[^.]+)?(\.lr|\.match)?")
_log = logging.getLogger("drawbar")


class Stateful(Protocol):
    """State that is the same on all ranks."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class RankStateful(Protocol):
    """Each rank's own state. If the number of ranks changed, a rank may get several saved states, or none."""

    def rank_state_dict(self) -> Any: ...

    def load_rank_state_dicts(self, states: list[Any], /) -> None: ...


class CheckpointManager:
    def __init__(
        self,
        job: Job,
        optimizers: Optimizers,
        states: Mapping[str, Stateful],
        rank_states: Mapping[str, RankStateful],
        retention: Retention,
        manifest: Mapping[str, Any],
        before_commit: Callable[[bool], object],
    ) -> None:
        """`manifest` has what is the same for every save. `before_commit` is told whether the run is finished."""
        self.retention = retention
        self.last_path: str | None = None
        self.describe: Callable[[], Mapping[str, Any]] = dict
        """Gives further entries of the manifest. All ranks call it at each save."""
        self._job, self._optimizers, runner = job, optimizers, job.runner
        self._states: Mapping[str, Stateful] = {**states, "modes": runner.modes}
        own = {"generators": runner.generators, "buffers": runner.buffers, "shapes": runner.shapes}
        self._rank_states: Mapping[str, Any] = {**rank_states, **own}
        self._manifest, self._before_commit = manifest, before_commit
        self._mesh, self._model, self._progress = job.runner.mesh, job.runner.model, job.progress
        self.saver = Saver(retention.store, self._mesh, self._committed)
        self._frozen = FrozenFiles(retention.store, self._mesh)
        self._saved = self._mark()
        self._revisions: dict[int, int] = {}
        self._interval_in_s, self._saved_at = job.config.training.checkpoint_every_in_s, time.monotonic()

    def begin(self) -> None:
        """Before the first step. State that cannot be stored should fail now, not at the first save."""
        for state in (self._job.states.state_dict(), self._job.states.rank_state_dict()):
            Encoder().encode(state)
        Encoder().encode(self._optimizers.state_dict(), "optimizer")
        self._job.runner.modes.begin()
        self._saved_at = time.monotonic()
        if not self._progress.resumed:
            self._frozen.begin(model_state(self._model))

    def prepare(self) -> None:
        """After the job's first step, which has made the optimizer's state. Frozen parameters need no buffer."""
        trained = {
            name: each for name, each in model_state(self._model).items() if getattr(each, "requires_grad", False)
        }
        self.saver.prepare(self._weight_sections(trained), set(map(id, self._learned_tensors())))

    def is_saved(self) -> bool:
        """Whether the newest checkpoint holds all that has happened."""
        return self._mark() == self._saved

    def is_overdue(self) -> bool:
        """By this rank's clock. Not while a save is being written, since the next would have to wait for it."""
        interval = self._interval_in_s
        return interval is not None and time.monotonic() - self._saved_at >= interval and not self.saver.busy

    def save(self, consumed: Mapping[str, int], prune: bool = True) -> None:
        """Copy the state aside. It is written, committed and pruned after in the background."""
        self.saver.wait()
        self._mesh.on_rank_zero(
            lambda: check_guards(self.retention.store.root)
        )  # no rank writes once the lease is lost
        step, finished, metrics = self._progress.step, self._progress.finished, self._progress.metrics()
        self.retention.add(step, metrics)
        shared = {name: each.state_dict() for name, each in self._states.items()}
        frozen = self._frozen.update(weights := self._eval_weights())
        manifest = {
            "finished": finished,
            "consumed": dict(consumed),
            "world_size": self._mesh.world_size,
            "metrics": {name: value if math.isfinite(value) else None for name, value in metrics.items()},
            "keep_best": self.retention.rule,
            "scores_since": self.retention.since,
            **self._manifest,
            **self.describe(),
            "frozen": frozen,
        }
        if self._mesh.tensor_size > 1:
            manifest["tensor_size"] = self._mesh.tensor_size
        if resized := self._job.runner.buffers.resized("model"):
            manifest[RESIZED] = resized
        sections = {
            **self._weight_sections(without(weights, frozen)),
            "state": shared | {"elapsed": self._progress.timings.elapsed, "weights": self._job.states.weight_owners()},
            RANK_SECTION: {name: each.rank_state_dict() for name, each in self._rank_states.items()},
        }
        revision = self._revisions.get(step, -1) + 1
        self._saved, self._revisions = self._mark(), {step: revision}
        self.saver.save(
            Snapshot(step, sections, set(map(id, self._learned_tensors())), manifest, revision),
            lambda: self._before_commit(finished),
            lambda checkpoint: self.retention.prune(checkpoint, keep_all=not prune),
        )
        self._saved_at = time.monotonic()

    def load(self, checkpoint: Checkpoint, changed: Sequence[str], accept_misfit: bool) -> None:
        """This only reads. `changed` are the keys in which the signature differs: what they affect starts anew."""
        mesh, fits = self._mesh, self._load_model_and_optimizers(checkpoint, changed, accept_misfit)
        shared = checkpoint.read("state", device=mesh.device)
        shared["progress"] |= {"step": checkpoint.step, "elapsed": shared["elapsed"]}
        of_ranks = [checkpoint.read(RANK_SECTION, rank, mesh.device) for rank in self._predecessors(checkpoint)]
        if not of_ranks:  # a new rank takes rank 0's buffers, as it does those of the model's state dict
            of_first = checkpoint.section(RANK_SECTION)
            of_ranks = [{"components": {}, "buffers": of_first.read(of_first.tree.get("buffers", {}))}]
        shared["components"] = without_changed(shared["components"], changed)
        if not accept_misfit:
            self._refuse_lost_state(checkpoint, shared, of_ranks)
        if any(key.startswith(("model", "loss", "frozen")) for key in changed):
            for state in (shared, *of_ranks):
                for name in ("modes", "generators", "buffers"):
                    state.pop(name, None)
        if any(key.startswith(("mixer", "train_data")) for key in changed):
            shared["data"]["carry"] = None
        for stream in shared["data"]["streams"].values() if accept_misfit else ():
            stream.pop("last", None)  # the sample by which a stream that is read again knows its position
        for name, each in self._states.items():
            if name in shared:  # an earlier release may not have saved it
                each.load_state_dict(shared[name])
        for owner, names in self._job.states.match_weight_owners(shared["weights"]) if fits else ():
            owner.load_named_weights(read_named_weights(checkpoint, names, self._model, mesh.backend.shard_of))
        for name, own in self._rank_states.items():
            own.load_rank_state_dicts([state[name] for state in of_ranks if name in state])
        self._optimizers.set_rates(checkpoint.step - 1)  # this step may still have to be logged
        self.retention.resume(checkpoint, mesh.on_rank_zero(self.retention.stored_scores))
        self._saved, self._revisions = self._mark(), {checkpoint.step: checkpoint.manifest["revision"]}
        self.last_path = checkpoint.folder.url

    def _predecessors(self, checkpoint: Checkpoint) -> range:
        """The ranks whose own state this one takes over. Ranks that share their samples must get the same."""
        mesh, saved_size = self._mesh, checkpoint.manifest.get("tensor_size", 1)
        first = mesh.data_rank * saved_size + (mesh.tensor_rank if saved_size == mesh.tensor_size else 0)
        return range(first, checkpoint.manifest["world_size"], mesh.data_size * saved_size)

    def _load_model_and_optimizers(self, checkpoint: Checkpoint, changed: Sequence[str], accept_misfit: bool) -> bool:
        """Returns whether the saved weights fit the model."""
        model, shard_of = self._model, self._mesh.backend.shard_of
        stored = stored_weights(checkpoint, None, shard_of)
        same_model = not any(key.startswith("model") for key in changed)
        report = fill_model(model, stored, str(checkpoint.folder), strict=False, any_shape=same_model)
        if not report.fits and not accept_misfit:
            message = f"the model has changed since {checkpoint.folder}: {report}. To go on, use --accept-changes."
            raise CheckpointError(message)
        if not report.fits:
            _log.warning("The model changed: %s", report)
        self._frozen.begin(model_state(model), checkpoint if same_model and report.fits else None)
        section = checkpoint.section("optimizer", shard_of)
        read = functools.partial(section.read, device=self._mesh.device)
        same_options = report.fits and not any(key.startswith("optimizer") for key in changed)
        self._optimizers.load_state_dict(section.tree, read, set(report.loaded), same_options)
        if not any(_SETS_RATES.fullmatch(key) for key in changed):
            self._optimizers.load_schedulers(section.tree, read)
        return report.fits

    def _refuse_lost_state(self, checkpoint: Checkpoint, shared: Any, of_ranks: list[Any]) -> None:
        saved = [shared["components"], shared["weights"], *(state["components"] for state in of_ranks)]
        if lost := self._mesh.on_rank_zero(lambda: self._job.states.lost(*saved)):
            advice = "Restore the name, or use --accept-changes to start its state anew."
            raise CheckpointError(f"{checkpoint.folder} has state that would be lost: {'; '.join(lost)}. {advice}")

    def _eval_weights(self) -> dict[str, Any]:
        """The model's state, as an export or an evaluation should get it."""
        state = model_state(self._model)
        if not self._optimizers.with_modes:
            return state
        with self._optimizers.eval_weights():
            copies = {id(parameter): parameter.detach().clone() for parameter in self._optimizers.parameters}
        return {name: copies.get(id(value), value) for name, value in state.items()}

    def _weight_sections(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        named = {WEIGHTS_PREFIX + name: dict(each) for name, each in self._job.states.named_weights().items()}
        return {"model": weights, "optimizer": self._optimizers.state_dict(), **named}

    def _learned_tensors(self) -> list[Tensor]:
        states = [state for state in self._optimizers.state.values() if isinstance(state, Mapping)]
        weights = [*self._optimizers.parameters, *self._optimizers.masters.of.values()]
        return [*weights, *(v for each in states for v in each.values() if isinstance(v, Tensor))]

    def _mark(self) -> object:
        return self._progress.step, self._progress.logged_rows, self._progress.finished

    def _committed(self, step: int, path: str) -> None:
        self.last_path = path
        self._job.hooks.call("on_checkpoint", run=self._job.run, step=step, path=path)
