"""torch's process-wide settings that a config asks for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

from drawbar.config.schema import TrainingConfig


@contextmanager
def torch_settings(training: TrainingConfig) -> Iterator[None]:
    """Surrounds a whole job, since building a model computes too."""
    with ExitStack() as undo:
        if threads := training.threads or (1 if training.sums_in_order else None):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if training.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once
            was_on, warned = (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=warned)
            torch.use_deterministic_algorithms(True)
            # Filling each new tensor with NaN only helps to find code that reads one before it writes.
            for owner, name in (
                (torch.backends.cudnn, "benchmark"),
                (torch.utils.deterministic, "fill_uninitialized_memory"),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, False)
        yield
