"""`--watch`: waits for each newest checkpoint of a running job."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import yaml
from torch import nn

from drawbar.assembly.builder import Assembly
from drawbar.base.errors import DrawbarError
from drawbar.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint
from drawbar.checkpoint.store import CheckpointStore
from drawbar.comm.mesh import Mesh
from drawbar.jobs.loading import Loaded, Pruned, WeightsLoader, digest_of, newest_committed
from drawbar.train.signals import SignalHandler

_SHORTEST_PAUSE_IN_S, _LONGEST_PAUSE_IN_S = 0.1, 10.0
_log = logging.getLogger("drawbar")


class Newest(NamedTuple):
    step: int
    digest: str
    revision: int
    final: bool


class Watcher:
    """Rank 0 looks and decides. All ranks call alike."""

    def __init__(
        self,
        assembly: Assembly,
        mesh: Mesh,
        loader: WeightsLoader,
        signals: SignalHandler,
        stop: Callable[[int], NoReturn],
    ) -> None:
        self._stop = stop
        self._save_dir, self._store, self._mesh = assembly.save_dir, CheckpointStore(assembly.save_dir), mesh
        self._loader, self._signals, self._timeout = loader, signals, assembly.training.eval_timeout_in_s
        self._failed: Newest | None = None
        self._unreadable: set[int] = set()

    def checkpoints(self) -> Iterator[Newest]:
        """Those that were replaced while the caller was busy are skipped."""
        _log.info("Watching %s for checkpoints.", self._save_dir)
        latest = None
        while latest is None or not latest.final or latest == self._failed:
            yield (latest := self._wait_for_another(latest))
        _log.info("Step %s is the final checkpoint.", f"{latest.step:,}")

    def load(self, model: nn.Module, newest: Newest) -> Loaded | None:
        """`None` if it is damaged, or was pruned meanwhile."""
        folder = self._store.folder(newest.step)
        try:
            if (problem := self._mesh.on_rank_zero(lambda: self._problem_with(newest))) is None:
                return self._loader.load_exactly(model, folder.url)
        except Pruned as error:
            problem = str(error)
        self._failed = newest
        _log.warning("%s. Continuing with the next checkpoint.", problem)
        return None

    def _problem_with(self, newest: Newest) -> str | None:
        folder = self._store.folder(newest.step)
        try:
            problem = self._loader.verify(Checkpoint(folder))
        except DamagedCheckpoint as error:
            problem = str(error)
        if problem is None:
            return None
        if not (folder / MANIFEST).exists():
            return f"{folder} was removed while it was being read"
        if newest.final:
            raise DamagedCheckpoint(f"the final checkpoint, {folder}, is damaged: {problem}")
        return f"{folder} is damaged: {problem}"

    def _wait_for_another(self, latest: Newest | None) -> Newest:
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            signal, late = self._mesh.backend.agree([self._signals.received, waited >= self._timeout])
            if signal:
                self._stop(signal)
            found = self._mesh.on_rank_zero(self._look)
            if found is not None and Newest(*found) != latest:
                return Newest(*found)
            if late:
                since = f"since step {latest.step:,}" if latest else "yet"
                raise DrawbarError(
                    f"no new checkpoint came to {self._save_dir} in {self._timeout:g} s: there has been none {since}. "
                    "Is the trainer running? If it saves less often, raise training.eval_timeout_in_s."
                )
            self._sleep(min(waited / 10, _LONGEST_PAUSE_IN_S, self._timeout - waited))

    def _look(self) -> Newest | None:
        if (step := newest_committed(self._store)) is None:
            return None
        try:
            checkpoint = Checkpoint(self._store.folder(step))
            return Newest(step, digest_of(checkpoint), checkpoint.manifest["revision"], self._is_final(checkpoint))
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if step not in self._unreadable:
                self._unreadable.add(step)
                _log.warning("%s: %s. Waiting for the next checkpoint.", self._store.folder(step), error)
            return None

    def _is_final(self, checkpoint: Checkpoint) -> bool:
        """Not if a trainer has since been started with a greater budget, which its config.yaml shows."""
        if not checkpoint.manifest["finished"]:
            return False
        try:
            config: Any = yaml.safe_load((self._save_dir / "config.yaml").read())
            budget = int(config["training"]["num_train_steps"])
        except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError, ValueError):
            return True
        return budget <= checkpoint.step or checkpoint.section("state").tree["progress"]["cut_short_of"] == budget

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while True:
            time.sleep(_SHORTEST_PAUSE_IN_S)
            if self._signals.received or time.monotonic() >= end:
                return
