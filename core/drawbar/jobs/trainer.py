"""Drawbar from Python."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import attrs
from torch import nn

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import train_spec
from drawbar.assembly.torch_settings import torch_settings
from drawbar.base.errors import ConfigError
from drawbar.base.secret_text import hide_in_messages, secrets_in
from drawbar.config.loading import load_config, structure_config
from drawbar.config.origin import Origin
from drawbar.config.schema import Config, TrainingConfig
from drawbar.jobs import summaries, weight_edits
from drawbar.jobs.console import aligned
from drawbar.jobs.dry_run import dry_run
from drawbar.jobs.evaluate import evaluate
from drawbar.jobs.fit import FitResult, fit
from drawbar.jobs.fresh import note_use, unused_copy
from drawbar.jobs.past.replay import Around, ReplayResult, replay
from drawbar.jobs.predict import PredictResult, predict
from drawbar.jobs.python_errors import for_python
from drawbar.jobs.stored_run import StoredRun


class Trainer:
    """The keywords are the config's top-level keys. Each takes a live object, or what a config would say."""

    def __init__(
        self,
        *,
        model: Any,
        loss: Any = None,
        losses: Mapping[str, Any] | None = None,
        update: Any = None,
        frozen: Mapping[str, Any] | None = None,
        train_data: Any = None,
        mixer: Any = None,
        validation_data: Any = None,
        optimizer: Any = None,
        schedule: Any = None,
        backend: Any = None,
        precision: Any = None,
        metrics: Mapping[str, Mapping[str, Any]] | None = None,
        which_metrics: str | Sequence[str] | None = None,
        callbacks: Sequence[Any] | Mapping[str, Any] | None = None,
        inference_data: Any = None,
        predict: Any = None,
        output: Any = None,
        training: TrainingConfig | Mapping[str, Any] | None = None,
        signature: Mapping[str, Any] | None = None,
        vars: Mapping[str, Any] | None = None,
    ) -> None:
        keywords = {key: value for key, value in locals().items() if key != "self"}
        settings = attrs.asdict(training) if isinstance(training, TrainingConfig) else training
        origin = Origin(secrets=frozenset(secrets_in(keywords | {"training": settings})))
        with for_python():
            self._assembly = Assembly(structure_config(keywords, origin), origin)

    def __repr__(self) -> str:
        return "\n".join(["Trainer", *aligned(summaries.configured(self._assembly))])

    @property
    def config(self) -> Config:
        return self._assembly.config

    @property
    def model(self) -> nn.Module:
        """The plain model. It is built when first needed."""
        with for_python(), torch_settings(self._assembly.training):
            return self._assembly.build_runner(self._assembly.start_mesh()).model

    def fit(self, *, stop_after: int | None = None, accept_changes: bool = False, fresh: bool = False) -> FitResult:
        """Train, resuming from the newest valid checkpoint in `save_dir` if there is one.

        With `fresh` it starts over, and the old run is moved aside. On Ctrl-C or SIGTERM this saves, then raises
        `KeyboardInterrupt` or `SystemExit`.
        """
        if stop_after is not None and stop_after < 1:
            raise ConfigError(f"must be 1 or more, got {stop_after}", "stop_after")
        with self._job():
            if fresh:
                self._assembly = unused_copy(self._assembly)
            note_use(self._assembly)
            return fit(self._assembly, stop_after, accept_changes, fresh)

    def history(self) -> list[dict[str, Any]]:
        """The rows that the run has logged so far, each with its `step`. An undefined value is NaN."""
        with for_python():
            return StoredRun(self._assembly.save_dir.url, self._assembly.training.storage_retry_in_s).history()

    def check_config(self) -> None:
        """Find the code of every component of training and check its options, without building any."""
        with self._job():
            train_spec(self._assembly.spec)

    def dry_run(self, steps: int = 1) -> list[dict[str, Any]]:
        """Train the first `steps` steps, without loggers or checkpoints, and return their rows. No file is left.

        Components that were given as objects are trained too. All others are built anew for this.
        """
        if steps < 1:
            raise ConfigError(f"must be 1 or more, got {steps}", "steps")
        with self._job():
            return dry_run(self._assembly, steps)

    def evaluate(
        self,
        *,
        checkpoint: int | str | os.PathLike[str] | None = None,
        weights: str | None = None,
        sets: str | Sequence[str] = (),
        watch: bool = False,
        accept_changes: bool = False,
    ) -> dict[str, float]:
        """Evaluate a checkpoint on the validation `sets`, by default all, and return the metrics by their logged names.

        `checkpoint` is a step, "best", a URL, or by default the newest. It is loaded into the model, and stays there.
        "none" takes the model as it is, as does the default if the model is a live object and `save_dir` has no
        checkpoint. `weights` picks named weights, such as "ema". With `watch`, this follows a running job to its end.
        `accept_changes` allows a model that computes something else than the one that was trained.
        """
        chosen = [sets] if isinstance(sets, str) else sets
        with self._job():
            return evaluate(self._assembly, _text(checkpoint), weights, chosen, watch, accept_changes)

    def predict(
        self,
        *,
        checkpoint: int | str | os.PathLike[str] | None = None,
        weights: str | None = None,
        source: str | None = None,
        accept_changes: bool = False,
    ) -> PredictResult:
        """Write a row to `output` for each sample of `inference_data`, resuming where a stopped job left off.

        `source` picks one of several in `inference_data`. The other arguments are as for `evaluate`.
        """
        with self._job(set_argument="source"):
            return predict(self._assembly, _text(checkpoint), weights, source, accept_changes)

    def replay(self, step: int, *, around: Around | None = None) -> ReplayResult:
        """Do a past step of the run in `save_dir` again, in this process and with the settings that it had.

        Nothing is written. `around` is given a `Replay`, and returns a context manager that surrounds the step's passes
        and its update. A model that was given as an object is left with the weights that the replay ends with.
        """
        if step < 1:
            raise ConfigError(f"must be 1 or more, got {step}", "step")
        with self._job():
            return replay(self._assembly, step, around)

    def close(self) -> None:
        """Release what the backend holds, such as a process group."""
        self._assembly.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _job(self, set_argument: str = "sets") -> Iterator[None]:
        origin = self._assembly.spec.origin
        hide_in_messages(origin.secrets, origin.from_environment)
        with for_python(set_argument), weight_edits.tracking(), torch_settings(self._assembly.training):
            yield


def _text(checkpoint: int | str | os.PathLike[str] | None) -> str | None:
    return None if checkpoint is None else str(checkpoint) if isinstance(checkpoint, int) else os.fspath(checkpoint)


def from_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Trainer:
    """The trainer that `drawbar run PATH KEY=VALUE ...` would build."""
    trainer = Trainer.__new__(Trainer)
    with for_python():
        trainer._assembly = Assembly(*load_config(path, overrides))
    return trainer
