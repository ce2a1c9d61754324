"""An accelerator's code path through a step, for tests that have none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from torch import Tensor

from drawbar.train import accumulator, scalars


@contextmanager
def as_on_an_accelerator() -> Iterator[None]:
    """Runs of this process keep a step's numbers as tensors, `run.outcome` included, though they stay on the CPU."""
    with (
        mock.patch.object(scalars, "reads_on_host", return_value=False),
        mock.patch.object(accumulator, "_on_device", lambda value: isinstance(value, Tensor)),
    ):
        yield
