"""The callback `wandb`."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import wandb
import yaml

import drawbar
from drawbar_wandb.coarse_means import CoarseMeans
from drawbar_wandb.connection import Connection
from drawbar_wandb.media import key_of, media_of

_SETTING_OF_OPTION = {
    **{option: option for option in ("project", "entity", "mode")},
    **{option: f"run_{option}" for option in ("name", "group", "tags", "id")},
}


@attrs.define(eq=False, kw_only=True)
class WandB:
    """Logs metrics, artifacts and the config to Weights & Biases, as one run over all resumes.

    An option that is left out follows W&B's own environment variable. `coarse_multiple` also logs the training means
    over that many log intervals. `timeout_in_s` limits the wait for the server at the start and at the end.
    """

    only_observes = True

    project: str | None = None
    """As in `wandb.init`."""
    entity: str | None = None
    """As in `wandb.init`."""
    name: str | None = None
    """By default the last part of `save_dir`."""
    group: str | None = None
    """As in `wandb.init`."""
    tags: list[str] | None = None
    """As in `wandb.init`."""
    id: str | None = None
    """By default the one that the run has stored, or a new one."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """By default `online`."""
    coarse_multiple: int | None = None
    timeout_in_s: float = 60.0
    settings: dict[str, Any] = attrs.Factory(dict)
    """More fields of `wandb.Settings`."""

    _connection: Connection | None = attrs.field(init=False, default=None)
    _coarse: CoarseMeans = attrs.field(init=False, factory=CoarseMeans)

    def __attrs_post_init__(self) -> None:
        if self.coarse_multiple is not None and self.coarse_multiple < 2:
            raise drawbar.ConfigError(f"must be 2 or more, or null; got {self.coarse_multiple}", "coarse_multiple")
        if not 0 < self.timeout_in_s < math.inf:
            raise drawbar.ConfigError(f"must be a finite number above 0; got {self.timeout_in_s}", "timeout_in_s")
        if "api_key" in self.settings:
            advice = "would be uploaded with the config. Use `wandb login` or WANDB_API_KEY."
            raise drawbar.ConfigError(advice, "settings.api_key")
        for option, setting in _SETTING_OF_OPTION.items():
            if setting in self.settings:
                raise drawbar.ConfigError(f"is set through the option `{option}`", f"settings.{setting}")
            if (value := getattr(self, option)) is not None:
                _check_setting(setting, value, option)
        for setting, value in self.settings.items():
            _check_setting(setting, value, f"settings.{setting}")

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if run.rank == 0:
            self._connected(run)

    @drawbar.hookimpl
    def on_metrics(
        self, run: drawbar.Run, step: int, metrics: Mapping[str, float], weights: Mapping[str, float]
    ) -> None:
        row = dict(metrics)
        if self.coarse_multiple and "train/loss" in metrics:
            self._coarse.add(metrics, weights)
            interval = run.config.training.train_log_every_n
            if step % (interval * self.coarse_multiple) == 0 or step % interval != 0 or step == run.total_steps:
                row |= self._close_coarse(run)
        if run.rank == 0:
            self._connected(run).log(step, "metrics", lambda: {key_of(name, "metrics"): row[name] for name in row})

    @drawbar.hookimpl
    def on_artifact(self, run: drawbar.Run, artifact: drawbar.Artifact) -> None:
        if run.rank == 0:
            name = artifact.name
            self._connected(run).log(run.step, repr(name), lambda: {key_of(name, "artifacts"): media_of(artifact)})

    @drawbar.hookimpl
    def on_train_end(self, run: drawbar.Run) -> None:
        """A hook may have ended the run after its last training row."""
        if run.finished and run.rank == 0 and self.coarse_multiple and (row := self._close_coarse(run)):
            self._connected(run).log(run.step, "metrics", lambda: row)

    @drawbar.hookimpl
    def on_job_end(self, error: BaseException | None) -> None:
        connection, self._connection, self._coarse = self._connection, None, CoarseMeans()
        if connection is not None:
            connection.finish(failed=isinstance(error, Exception))

    def state_dict(self) -> dict[str, Any]:
        return {"coarse": self._coarse.sums if self.coarse_multiple else {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._coarse = CoarseMeans(dict(state["coarse"]))

    def _close_coarse(self, run: drawbar.Run) -> dict[str, float]:
        steps = run.config.training.train_log_every_n * (self.coarse_multiple or 1)
        return {name.replace("train/", f"train@{steps}/", 1): mean for name, mean in self._coarse.close().items()}

    def _connected(self, run: drawbar.Run) -> Connection:
        if self._connection is None:
            self._connection = Connection(self._settings_for(run), yaml.safe_load(run.config_yaml))
        return self._connection

    def _settings_for(self, run: drawbar.Run) -> dict[str, Any]:
        save_dir = drawbar.Location(run.save_dir, run.config.training.storage_retry_in_s)
        # An evaluation job may run beside training, and a W&B run takes one writer at a time.
        folder, suffix = (save_dir, "") if run.mode == "train" else (save_dir / "eval", "-eval")
        given_id = self.id or os.environ.get("WANDB_RUN_ID")
        if given_id and (fork := run.config.training.fork_from):
            of_parent = (drawbar.Location(fork.run) / "wandb.json").read_if_present() or b""
            if json.dumps(given_id).encode() in of_parent:
                raise drawbar.ConfigError(
                    f"is that of {fork.run}, whose W&B run the fork would continue. Give another.", "id"
                )
        name = self.name or os.environ.get("WANDB_NAME") or os.path.basename(save_dir.path)
        defaults = {
            "WANDB_JOB_TYPE": ("run_job_type", run.mode),
            "WANDB_DIR": ("root_dir", folder.path if folder.is_local else None),
            "WANDB_RESUME": ("resume", "allow"),
            "WANDB_CONSOLE": ("console", "off"),  # it would capture every redraw of the progress bar
            "WANDB_QUIET": ("quiet", True),
        }
        settings = {
            **dict(setting for variable, setting in defaults.items() if variable not in os.environ),
            **{setting: getattr(self, option) for option, setting in _SETTING_OF_OPTION.items()},
            "run_id": drawbar.persistent_id(folder / "wandb.json", given_id and given_id + suffix),
            "run_name": name + suffix,
            "init_timeout": self.timeout_in_s,
            "finish_timeout": self.timeout_in_s,
            "finish_timeout_raises": True,
        }
        return {setting: value for setting, value in settings.items() if value is not None} | self.settings


def _check_setting(setting: str, value: Any, key: str) -> None:
    if setting not in (known := wandb.Settings.model_fields):
        raise drawbar.ConfigError(f"W&B has no such setting. {drawbar.suggest(setting, known)}", key)
    try:
        wandb.Settings(**{setting: value})
    except (ValueError, TypeError, wandb.Error) as error:
        problems = [each["msg"] for each in error.errors()] if hasattr(error, "errors") else [str(error)]
        # A setting may be a secret, such as a proxy's URL or an HTTP header.
        shown = "the value" if key.startswith("settings.") else repr(value)
        problem = problems[0].replace(str(value), "...") if key.startswith("settings.") else problems[0]
        raise drawbar.ConfigError(f"W&B refuses {shown}: {problem}", key) from None
