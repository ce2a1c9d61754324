"""Turns running out of memory into advice on which key to lower."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from drawbar.base.errors import DrawbarError, counted
from drawbar.config.schema import TrainingConfig
from drawbar.data.loader import Batch

SMALLER_MODEL = "Shard the model over more ranks with backend=fsdp, or train fewer of its parameters."

_OUT_OF_MEMORY = re.compile("DefaultCPUAllocator: |out of memory")


class OutOfMemoryError(DrawbarError, torch.OutOfMemoryError):
    """A program that catches torch's error catches this one too."""

    def __init__(self, cause: RuntimeError, doing: str, advice: str) -> None:
        first_sentences = ". ".join(str(cause).split(". ")[:2]).rstrip(".")
        super().__init__(f"out of memory {doing}. {advice}\ntorch says: {first_sentences}.")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DrawbarError, self.args


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an error class for it."""
    is_torchs = isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
    return is_torchs and not isinstance(error, DrawbarError)


def in_training(error: RuntimeError, training: TrainingConfig, size: int, coupled: bool) -> OutOfMemoryError:
    """`size` is that of the micro-batch. A `coupled` loss needs a rank's samples in one."""
    if size == 1:
        advice = f"No batch is smaller. Try precision=bf16 or backend.recompute. {SMALLER_MODEL}"
    elif coupled:
        advice = (
            f"The loss couples samples, so lower training.global_batch_size to {training.largest_batch_size // 2}, or "
            f"keep it with update=grad_cache and training.micro_batch_size={size // 2}."
        )
    elif training.micro_batch_size:
        advice = f"Lower training.micro_batch_size to {size // 2}. The global batch stays the same."
    elif training.gradient_accumulation > 1:
        advice = f"Raise training.gradient_accumulation to {2 * training.gradient_accumulation}."
    else:
        advice = (
            f"Lower training.micro_batch_size, which is not set, to {size // 2}; or raise "
            f"training.gradient_accumulation to {2 * training.gradient_accumulation}. Either keeps the global batch."
        )
    return OutOfMemoryError(error, f"on a micro-batch of {counted(size, 'sample')}", advice)


@contextmanager
def advising(key: str, batch_size: int, batch: Batch, training: TrainingConfig) -> Iterator[None]:
    """Around a batch of evaluation or inference, whose global `batch_size` is set by `key`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        size = max(1, *(part.size for part in batch.parts))
        lower = (size if size == training.micro_batch_size else batch_size) // 2
        advice = f"Lower {key} to {lower}." if size > 1 else f"No batch is smaller. {SMALLER_MODEL}"
        raise OutOfMemoryError(error, f"on {counted(size, 'sample')} outside training", advice) from error
