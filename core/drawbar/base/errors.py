"""The errors that Drawbar reports as one message, without a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

# What other trainers call a key or a hook. By spelling alone, `eval_steps` would lead to `num_eval_steps`.
_OUR_NAMES = {
    "accumulate_grad_batches": "gradient_accumulation",
    "eval_steps": "eval_every_n",
    "gradient_clip_val": "max_grad_norm",
    "learning_rate": "lr",
    "logging_steps": "train_log_every_n",
    "max_steps": "num_train_steps",
    "on_train_batch_end": "on_batch_end",
    "on_train_batch_start": "on_step_start",
    "on_validation_end": "on_eval",
    "per_device_train_batch_size": "micro_batch_size",
    "output_dir": "save_dir",
    "save_steps": "checkpoint_every_n",
    "save_total_limit": "checkpoint_max_to_keep",
    "val_check_interval": "eval_every_n",
}


class DrawbarError(Exception):
    """A failure while running whose message says all that there is to say. The command exits with 1."""

    exit_code = 1


class ConfigError(DrawbarError):
    """A mistake in the config. The command exits with 2.

    A component passes the name of its own option as `key`; Drawbar puts the component's path in front.
    """

    exit_code = 2

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message, key)
        self.message = message
        self.key = key

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message

    def under(self, path: str) -> ConfigError:
        """The same error, with `path` in front of its key."""
        return ConfigError(self.message, join_key(path, self.key))


class DataError(DrawbarError):
    """Input that cannot be read: a file, a shard or a sample. The command exits with 2."""

    exit_code = 2


class CheckpointError(DrawbarError):
    """A checkpoint that is missing, damaged or does not fit the model. The command exits with 2."""

    exit_code = 2


class StorageError(DrawbarError, OSError):
    """A store that stays unreachable, or a disk that is full. The command exits with 1."""


def join_key(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def suggest(name: object, valid: Iterable[object]) -> str:
    """A sentence that offers the valid name nearest to `name`, or lists the valid names."""
    names = sorted(map(str, valid))
    if (ours := _OUR_NAMES.get(str(name))) in names:
        return f"Did you mean '{ours}'?"
    folded = {each.lower(): each for each in names}
    if nearest := difflib.get_close_matches(str(name).lower(), folded, n=1):
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"Valid names: {abridge(names, 24)}." if names else "There are none to choose from."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def abridge(names: Iterable[str], most: int = 6) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
