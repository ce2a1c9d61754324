"""The callback `mlflow`."""

from __future__ import annotations

import os
from collections.abc import Mapping

import attrs
from attrs.validators import gt, lt
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import drawbar
from drawbar_mlflow.remote_run import RemoteRun
from drawbar_mlflow.uploader import Uploader


@attrs.define(eq=False, kw_only=True)
class MLflow:
    """Logs the config, metrics and artifacts to MLflow, as one run over all resumes. Training never waits for it."""

    only_observes = True

    tracking_uri: str | None = None
    """By default MLFLOW_TRACKING_URI."""
    experiment: str | None = None
    """It is created if it is missing. By default MLFLOW_EXPERIMENT_NAME, or else `Default`."""
    name: str | None = None
    """By default the last part of `save_dir`."""
    tags: dict[str, str] = attrs.Factory(dict)
    """Set on the run at each start."""
    timeout_in_s: float = attrs.field(default=60.0, validator=[gt(0), lt(1e9)])
    """The wait for the last uploads at the end."""

    _uploader: Uploader | None = attrs.field(init=False, default=None)

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        if run.rank == 0:
            self._started(run)

    @drawbar.hookimpl
    def on_metrics(self, run: drawbar.Run, step: int, metrics: Mapping[str, float]) -> None:
        if run.rank == 0:
            self._started(run).add_row({**metrics, "step": step})

    @drawbar.hookimpl
    def on_artifact(self, run: drawbar.Run, artifact: drawbar.Artifact) -> None:
        if run.rank == 0:
            self._started(run).add_file(*drawbar.artifact_file(artifact, run.step))

    @drawbar.hookimpl
    def on_job_end(self, run: drawbar.Run, error: BaseException | None) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader is not None:
            is_over = error is None and (run.finished or run.mode != "train")
            uploader.close(
                "FINISHED" if is_over else "FAILED" if isinstance(error, Exception) else "KILLED", self.timeout_in_s
            )

    def _started(self, run: drawbar.Run) -> Uploader:
        if self._uploader is None:
            stored = drawbar.StoredRun(run.save_dir, run.config.training.storage_retry_in_s)
            remote = self.remote_run(stored.save_dir, run.config_yaml, training=run.mode == "train")
            self._uploader = Uploader(remote, stored.history() if run.mode == "train" else [])
        return self._uploader

    def remote_run(self, save_dir: drawbar.Location, config_yaml: str, training: bool) -> RemoteRun:
        """An evaluation job has its own, since it may run beside training and must not end training's."""
        folder, suffix = (save_dir, "") if training else (save_dir / "eval", "-eval")
        return RemoteRun(
            self._client(),
            experiment=self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default",
            name=(self.name or os.path.basename(save_dir.path)) + suffix,
            identity=drawbar.persistent_id(folder / "mlflow.json"),
            tags={key: drawbar.printable(value) for key, value in self.tags.items()},
            config_yaml=config_yaml,
            steps_in_order=training,
        )

    def _client(self) -> MlflowClient:
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # it would print the URL's password
        try:
            return MlflowClient(self.tracking_uri)
        except (MlflowException, ImportError):
            advice = (
                "Give the URL of a server. A local database, which is MLflow's default, needs `pip install mlflow`."
            )
            raise drawbar.ConfigError(
                f"is not one that MLflow can use. {advice}", "callbacks.mlflow.tracking_uri"
            ) from None
