"""The command `drawbar mlflow`."""

from __future__ import annotations

import click
import yaml
from mlflow.exceptions import MlflowException

import drawbar
from drawbar_mlflow.callback import MLflow


@click.command()
@click.argument("save_dir")
@click.option("--tracking-uri", metavar="URL", help="By default MLFLOW_TRACKING_URI.")
@click.option("--experiment", metavar="NAME", help="By default the one in the run's config.")
def mlflow(save_dir: str, tracking_uri: str | None, experiment: str | None) -> None:
    """Send a run that has ended to MLflow, or what the server lacks of it."""
    stored = drawbar.StoredRun(save_dir)
    if not stored.exists():
        raise drawbar.ConfigError(f"{stored.save_dir} is not a run. Give the run's training.save_dir.")
    config = stored.config()
    callbacks = config.get("callbacks")
    options = (callbacks.get("mlflow") if isinstance(callbacks, dict) else None) or {}
    # The stored address is not used: a folder from elsewhere must not decide where your login is sent.
    logger = MLflow(
        tracking_uri=tracking_uri, experiment=experiment or options.get("experiment"), name=options.get("name")
    )
    remote = logger.remote_run(stored.save_dir, config_yaml := yaml.safe_dump(config, sort_keys=False), training=True)
    try:
        remote.open()
        remote.log_rows(stored.history(), are_new=False)
        remote.log_file("config.yaml", config_yaml.encode())
        for path in (artifacts := stored.save_dir / "artifacts").files():
            remote.log_file(path, (artifacts / path).read())
        remote.end("FINISHED" if stored.is_finished() else "KILLED")
    except MlflowException as error:
        raise drawbar.DrawbarError(f"MLflow did not take the run: {error}") from None
    click.echo(drawbar.printable(f"MLflow has {stored.save_dir} as {remote.name}, in {remote.experiment}."))
