"""MLflow logging for Drawbar."""

from drawbar_mlflow.callback import MLflow

__all__ = ["MLflow"]
