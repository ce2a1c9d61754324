"""A run's `checkpoints` folder: finding a valid checkpoint, and pruning old ones."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from drawbar.base.deletion import delete_file, delete_files, delete_if_empty
from drawbar.base.errors import CheckpointError, DataError, abridge
from drawbar.base.storage import Location, read_record
from drawbar.checkpoint import ownership
from drawbar.checkpoint.format import FROZEN, MANIFEST, SET_ASIDE, Checkpoint, DamagedCheckpoint
from drawbar.config.schema import KeepBest

_FOLDER = re.compile(r"step-(\d{9}|[1-9]\d{9,})")
_log = logging.getLogger("drawbar")


class CheckpointStore:
    def __init__(self, save_dir: Location) -> None:
        self.root = save_dir / "checkpoints"
        self.frozen = self.root / FROZEN
        # Distinguishes an interrupted first save from a checkpoint that has lost its manifest.
        self._nothing_committed = save_dir / ".no-checkpoint-yet"
        # So that a prune does not ask the store again about every folder. A pruned one stays if it holds other files.
        self._committed: set[int] = set()
        self._pruned: set[int] = set()
        self._frozen_in_use: set[str] | None = None

    def folder(self, step: int) -> Location:
        return self.root / f"step-{step:09d}"

    def steps(self) -> list[int]:
        """Of every folder, committed or not, oldest first."""
        return sorted(int(match[1]) for name in self.root.names() if (match := _FOLDER.fullmatch(name)))

    def committed(self) -> list[Checkpoint]:
        """Those with a valid manifest, oldest first. Their files are not checked."""
        found = []
        for step in self.steps():
            with suppress(DamagedCheckpoint):
                found.append(Checkpoint(self.folder(step)))
        return found

    def newest_committed(self) -> Checkpoint | None:
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpoint):
                return Checkpoint(self.folder(step))
        return None

    def resumable_steps(self) -> list[int]:
        steps = self.steps()
        if self._nothing_committed.exists() and not any((self.folder(step) / MANIFEST).exists() for step in steps):
            return []
        return steps

    def newest_valid(self, steps: list[int], verify: Callable[[Checkpoint], str | None]) -> Checkpoint | None:
        """`None` only if there are no `steps`: a run never starts over because its checkpoints are damaged."""
        problems: list[str] = []
        for step in reversed(steps):
            try:
                if (problem := verify(checkpoint := Checkpoint(self.folder(step)))) is None:
                    for problem in problems:
                        _log.warning("Checkpoint %s. Using step %d instead.", problem, step)
                    return checkpoint
            except DamagedCheckpoint as error:
                problem = str(error)
            problems.append(f"{self.folder(step).name} is {self.status_of(step)}: {problem}")
        if problems:
            raise CheckpointError(
                f"no checkpoint in {self.root} is valid. {'; '.join(problems[:5])}. "
                "Restore one from a backup, or remove the folder to start over."
            )
        return None

    def status_of(self, step: int) -> str:
        """A word for a folder that is not valid. One without a manifest is most likely an interrupted save."""
        return "damaged" if {MANIFEST, SET_ASIDE} & set(self.folder(step).names()) else "incomplete"

    def refuse_link(self, step: int) -> None:
        """A link to another run's checkpoint can be resumed from, but nothing behind it is ever changed."""
        if (folder := self.folder(step)).is_link():
            raise CheckpointError(
                f"{folder} is a link, and this run has to write that step. Remove the link, or replace it with a copy."
            )

    def truncate_after(self, step: int) -> None:
        """Make sure that nothing later than `step` is offered again. The files of a damaged checkpoint stay."""
        later = {other: self.folder(other) for other in self.steps() if other > step}
        for other, folder in later.items():
            self.refuse_link(other)
            ownership.refuse_foreign_checkpoint(folder)
        if step == 0:
            self._nothing_committed.write(b"")
        for folder in later.values():
            if (manifest := read_record(folder / MANIFEST)) is not None:
                (folder / SET_ASIDE).write(manifest)
                delete_file(folder / MANIFEST)
            elif SET_ASIDE not in folder.names():
                self._delete(folder)  # an interrupted save

    def prune(self, checkpoint: Checkpoint, max_to_keep: int | None, best: Collection[int]) -> None:
        """After the commit of `checkpoint`, delete what an earlier try left in its folder, and old checkpoints."""
        delete_file(self._nothing_committed)
        folder, released = checkpoint.folder, set()
        if not folder.is_link() and (left := ownership.own_files(folder, ignoring={MANIFEST, *checkpoint.files})):
            released |= ownership.listed(folder, "frozen")
            delete_files(folder, left)
        if max_to_keep is not None:
            released |= self._delete_old(checkpoint.step, max_to_keep, best)
        if released - checkpoint.frozen.keys() or checkpoint.frozen.keys() != self._frozen_in_use:
            self._delete_unused_frozen(checkpoint, released)
            self._frozen_in_use = set(checkpoint.frozen)

    def _delete_old(self, newest: int, max_to_keep: int, best: Collection[int]) -> set[str]:
        """Returns the frozen files that the deleted checkpoints used."""
        older = [step for step in self.steps() if step < newest and step not in self._pruned]
        kept, released = 1, set()
        for step in reversed(older):
            if kept < max_to_keep and (step in self._committed or (self.folder(step) / MANIFEST).exists()):
                self._committed.add(step)
                kept += 1
            elif step not in best and not self.folder(step).is_link():
                released |= ownership.listed(self.folder(step), "frozen")
                self._delete(self.folder(step))
                self._pruned.add(step)
        return released

    def _delete(self, folder: Location) -> None:
        files = ownership.own_files(folder)
        if MANIFEST in files:
            delete_file(folder / MANIFEST)  # first, so that half a checkpoint is never offered
        delete_files(folder, [name for name in files if name != MANIFEST])
        delete_if_empty(folder)

    def _delete_unused_frozen(self, newest: Checkpoint, released: Collection[str]) -> None:
        unused = set() if self.frozen.is_link() else set(self.frozen.names()) - newest.frozen.keys()
        unused = {name for name in unused if name in released or ownership.is_frozen_file(self.frozen / name)}
        # Of any folder: a checkpoint that was renamed, to keep it from being pruned, needs its files too.
        for folder in self.root.names() if unused else ():
            for manifest in (MANIFEST, SET_ASIDE):
                with suppress(DataError):  # too large to be a manifest
                    # Not parsed, since a damaged checkpoint keeps its files too.
                    text = read_record(self.root / folder / manifest) or b""
                    unused = {name for name in unused if name.encode() not in text}
            if not unused:
                return
        delete_files(self.frozen, sorted(unused))

    def scores(self, metric: str) -> dict[int, float]:
        """Without those from before a change of the validation set or the loss, which measure something else."""
        committed = self.committed()
        since = committed[-1].manifest.get("scores_since", 0) if committed else 0
        return {each.step: each.metrics[metric] for each in committed if metric in each.metrics and each.step >= since}


def best_steps(scores: Mapping[int, float], keep: KeepBest) -> list[int]:
    """Best first. Of equal scores the earlier wins, and an undefined one never counts."""
    sign = 1 if keep.mode == "min" else -1
    ranked = sorted((sign * score, step) for step, score in scores.items() if math.isfinite(score))
    return [step for _, step in ranked[: keep.count]]


def find_checkpoint(
    path: Location, which: int | str | os.PathLike[str] | None, verify: Callable[[Checkpoint], str | None]
) -> Checkpoint:
    """A valid checkpoint. `path` is one, or a run; `which` is None for the newest, a step, "best" or a URL."""
    if which is not None and which != "best" and not str(which).isdecimal():
        path, which = Location(str(which), path.retry_in_s), None
    if not _FOLDER.fullmatch(path.name) and not (path / MANIFEST).exists():
        store = CheckpointStore(path.parent if path.name == "checkpoints" else path)
        steps = store.resumable_steps()
        if not steps:
            raise CheckpointError(f"there is no checkpoint in {path}")
        if which is None and (newest := store.newest_valid(steps, verify)):
            return newest
        step = best_step(store) if which == "best" else int(str(which))
        if step not in steps:
            raise CheckpointError(
                f"{path} has no checkpoint of step {step}. It has: {abridge(map(str, steps[::-1]), 12)}."
            )
        path = store.folder(step)
    if not path.names():
        raise CheckpointError(f"there is no checkpoint in {path}")
    try:
        if problem := verify(checkpoint := Checkpoint(path)):
            left_behind = bool(checkpoint.frozen) and not checkpoint.frozen_folder.names()
            advice = f". A copy of a checkpoint needs the run's {FROZEN}/ beside it." if left_behind else ""
            raise DamagedCheckpoint(problem + advice)
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error}") from None
    return checkpoint


def best_step(store: CheckpointStore) -> int:
    settings = [each.manifest["keep_best"] for each in store.committed() if each.manifest["keep_best"]]
    if settings and (best := best_steps(store.scores(settings[-1]["metric"]), KeepBest(**settings[-1]))):
        return best[0]
    raise CheckpointError(
        f"no checkpoint in {store.root} is marked best. That takes training.keep_best and an evaluation."
    )
