"""The config's keys. Components stay as they were written; `components` checks them against their own classes."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from drawbar.base.errors import ConfigError
from drawbar.config.steps import BatchSizes, StepSet
from drawbar.config.strict import parameters_of, structure

_POSITIVE = {"lowest": "above 0"}
_NOT_NEGATIVE = {"lowest": "0"}


class _DefaultInterval(int):
    """Gives way to an interval in epochs, which the same number in a config does not."""


_DEFAULT_INTERVAL = _DefaultInterval(1000)
_parameters_of: Callable[[Any], dict[str, inspect.Parameter]] = functools.cache(parameters_of)


def _check_fields(instance: Any) -> None:
    """Check types and then ranges, so that Python callers get the same messages and conversions as a config file."""
    for name, parameter in _parameters_of(type(instance)).items():
        value = structure(getattr(instance, name), parameter.annotation, name)
        object.__setattr__(instance, name, value)
        lowest = attrs.fields_dict(type(instance))[name].metadata if isinstance(value, int | float) else None
        if lowest == _POSITIVE and not 0 < value < math.inf:
            raise ConfigError(f"must be greater than 0, got {value}", name)
        if lowest == _NOT_NEGATIVE and not 0 <= value < 2**63:
            raise ConfigError(f"must be 0 or more, and below 2**63; got {value}", name)


def _text_of_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@attrs.frozen(kw_only=True)
class KeepBest:
    """Which checkpoints to keep besides the newest."""

    metric: str
    """A logged name, such as `eval/dev/loss`."""
    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    count: int = attrs.field(default=1, metadata=_POSITIVE)
    """How many of the best to keep."""

    def __attrs_post_init__(self) -> None:
        _check_fields(self)


@attrs.frozen(kw_only=True)
class WarmStart:
    """How `initial_checkpoint_dir` is loaded."""

    strict: bool = True
    """A name that is missing, unexpected or of another shape is an error, unless `skip` matches it."""
    skip: tuple[str, ...] = ()
    """Patterns of the names to leave as they were built, such as `head.*`."""
    optimizer: bool = False
    """Load the optimizer's state too."""


@attrs.frozen(kw_only=True)
class ForkFrom:
    """The step of another run that this one goes on from."""

    run: str = attrs.field(converter=_text_of_path)
    """Its `save_dir`, which is only read."""
    step: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """Any step that it has done. By default that of its newest checkpoint."""

    def __attrs_post_init__(self) -> None:
        _check_fields(self)


@attrs.frozen(kw_only=True)
class TrainingConfig:
    """The `training` section."""

    save_dir: str | None = attrs.field(default=None, converter=_text_of_path)
    """The run's directory, on any fsspec URL. By default `runs/<config name>`."""
    num_train_steps: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """The budget of the whole run, resumed steps included. Training needs this or `num_epochs`."""
    num_epochs: float | None = attrs.field(default=None, metadata=_POSITIVE)
    """The budget in passes over a single source that has a length, rounded up to whole steps."""
    global_batch_size: int | dict[int, int] = attrs.field(default=64, metadata=_POSITIVE)
    """Samples a step over all ranks, or a ramp of them by steps done. A source may set its own."""
    micro_batch_size: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """In place of `gradient_accumulation`: micro-batches of this size, with the same noise on any number of ranks."""
    eval_batch_size: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """The global batch of evaluation and inference. By default the largest `global_batch_size`."""
    gradient_accumulation: int = attrs.field(default=1, metadata=_POSITIVE)
    """Micro-batches that a rank splits its share of a step into."""
    seed: int = attrs.field(default=0, metadata=_NOT_NEGATIVE)
    """Of the order, augmentation, dropout, and building components."""
    model_seed: int | None = attrs.field(default=None, metadata=_NOT_NEGATIVE)
    """Of building the model. By default `seed`."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:1` or `mps`."""
    num_workers: int = attrs.field(default=0, metadata=_NOT_NEGATIVE)
    """Data processes for each rank."""
    threads: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """CPU threads for each rank. By default torch's own number, or 1 if sums are taken in a fixed order."""
    deterministic: bool = False
    """Use torch's deterministic kernels. With `micro_batch_size`, also sum in one order on any number of ranks."""
    compile: bool | Literal["step"] = False
    """`true` compiles the loss together with the model. `step` makes the whole update one graph."""
    max_grad_norm: float | None = attrs.field(default=None, metadata=_POSITIVE)
    """Clip the gradient to this global norm."""
    on_nonfinite: Literal["skip", "stop"] = "skip"
    """What a step that is not finite leads to. Ten skips in a row stop the run."""
    skip_steps: tuple[int | str, ...] = ()
    """Steps, or ranges such as "100-120", that make no update. All others keep their samples and rates."""
    skip_samples: list[int | str] | dict[str, list[int | str]] | None = None
    """Keys of training samples to drop, or such a list for each source by name. No other sample moves."""
    train_log_every_n: int = attrs.field(default=100, metadata=_POSITIVE)
    """Steps between rows of training metrics."""
    eval_every_n: int | None = attrs.field(default=_DEFAULT_INTERVAL, metadata=_POSITIVE)
    """Steps between evaluations. With `eval_every_n_epochs`, it applies only if it is set too."""
    eval_every_n_epochs: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """Epochs between evaluations, each at the step in which the epoch ends."""
    checkpoint_every_n: int | None = attrs.field(default=_DEFAULT_INTERVAL, metadata=_POSITIVE)
    """Steps between checkpoints. With `checkpoint_every_n_epochs`, it applies only if it is set too."""
    checkpoint_every_n_epochs: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """Epochs between checkpoints, each at the step in which the epoch ends."""
    checkpoint_every_in_s: float | None = attrs.field(default=None, metadata=_POSITIVE)
    """Also save once this many seconds have passed since the last save."""
    checkpoint_max_to_keep: int | None = attrs.field(default=None, metadata=_POSITIVE)
    """How many of the newest checkpoints to keep. By default all."""
    keep_best: KeepBest | None = None
    """Checkpoints to keep besides the newest. A new best is saved at once."""
    initial_checkpoint_dir: str | None = attrs.field(default=None, converter=_text_of_path)
    """A run, a checkpoint or published weights to start from, while `save_dir` has no checkpoint."""
    warm_start: WarmStart = WarmStart()
    """How `initial_checkpoint_dir` is loaded."""
    fork_from: ForkFrom | None = None
    """A step of another run to go on from, with all of its state, while `save_dir` has no checkpoint."""
    num_eval_steps: int = -1
    """Global batches for each validation set. Negative is all of it."""
    eval_log_every_n: int = attrs.field(default=5000, metadata=_POSITIVE)
    """Batches between progress lines of an evaluation."""
    eval_timeout_in_s: float = attrs.field(default=3600.0, metadata=_POSITIVE)
    """The limit on one evaluation, and on `--watch` waiting for a checkpoint."""
    artifact_mirror: str | None = attrs.field(default=None, converter=_text_of_path)
    """A second fsspec URL that gets a copy of `artifacts/` and `config.yaml`."""
    storage_retry_in_s: float = attrs.field(default=120.0, metadata=_NOT_NEGATIVE)
    """How long a failed request to a remote `save_dir` is tried again."""
    lock_lease_in_s: float = attrs.field(default=60.0, metadata=_POSITIVE)
    """How long a killed trainer's lease on a remote `save_dir` is waited out."""

    def __attrs_post_init__(self) -> None:
        _check_fields(self)
        for key in ("eval_every_n", "checkpoint_every_n"):
            if isinstance(getattr(self, key), _DefaultInterval | None):
                object.__setattr__(self, key, None if getattr(self, f"{key}_epochs") else int(_DEFAULT_INTERVAL))
        if self.num_train_steps is not None and self.num_epochs is not None:
            raise ConfigError("cannot be given together with num_train_steps. Set one of them to null.", "num_epochs")
        if self.num_eval_steps == 0:
            raise ConfigError("must be greater than 0, or negative for the whole set", "num_eval_steps")
        for key, parse in (("global_batch_size", BatchSizes), ("skip_steps", StepSet)):
            try:
                parse(getattr(self, key))
            except ConfigError as error:
                raise error.under(key) from None
        if isinstance(self.global_batch_size, dict) and len(self.global_batch_size) == 1:
            object.__setattr__(self, "global_batch_size", self.largest_batch_size)
        if self.gradient_accumulation > self.largest_batch_size:
            raise ConfigError(f"cannot exceed global_batch_size, {self.largest_batch_size}", "gradient_accumulation")
        if self.micro_batch_size and self.gradient_accumulation > 1:
            raise ConfigError("takes the place of gradient_accumulation. Leave that at 1.", "micro_batch_size")
        if self.warm_start != WarmStart() and self.initial_checkpoint_dir is None:
            raise ConfigError("has no effect without initial_checkpoint_dir", "warm_start")
        for key in ("save_dir", "initial_checkpoint_dir", "artifact_mirror"):
            if getattr(self, key) == "":
                raise ConfigError("is empty", key)

    @property
    def largest_batch_size(self) -> int:
        return max(BatchSizes(self.global_batch_size).sizes)

    @property
    def batch_size_outside_training(self) -> int:
        return self.eval_batch_size or self.largest_batch_size

    @property
    def sums_in_order(self) -> bool:
        """Whether gradients and metrics are summed so that the number of ranks changes no bit."""
        return self.deterministic and self.micro_batch_size is not None


@attrs.frozen(kw_only=True)
class Config:
    """The top-level keys. A component is a name, a mapping of `use` and options, or a live object."""

    model: Any
    """Any `torch.nn.Module`."""
    loss: Any = None
    """From `(model, batch)` to a `drawbar.LossResult`, or to a mean over the samples."""
    losses: Mapping[str, Any] | None = None
    """Further losses by name, for an `update` rule that runs several."""
    update: Any = None
    """The update rule: which passes a step makes, and which groups it steps. By default `standard`."""
    frozen: Mapping[str, Any] | None = None
    """Helper modules by name, such as a teacher: kept in eval mode, and never trained or saved."""
    train_data: Any = None
    """One source, or several by name. A source has `__len__` and `__getitem__`, or is iterable."""
    mixer: Any = None
    """Which source feeds which step or sample. Several training sources need one."""
    validation_data: Any = None
    """One validation set, or several by name."""
    optimizer: Any = None
    """By default `adamw`."""
    schedule: Any = None
    """The factor on the learning rate at each step. By default 1."""
    backend: Any = None
    """Places and wraps the model. By default `single`, or `ddp` when there are several processes."""
    precision: Any = None
    """The number format of the forward pass. By default `full`."""
    metrics: Mapping[str, Mapping[str, Any] | None] | None = None
    """Named sets of validation metrics. A metric's `use` defaults to its name."""
    which_metrics: str | list[str] | None = None
    """The sets of `metrics` to compute. By default all."""
    callbacks: Any = None
    """By name, and called in this order. `use` defaults to the name, and null removes one."""
    inference_data: Any = None
    """One source to predict on, or several by name."""
    predict: Any = None
    """For inference: from `(model, batch)` to a dict of values for each sample."""
    output: Any = None
    """For inference: the URL of a file or a folder, or a mapping of `path` and a writer's options."""
    training: TrainingConfig = attrs.Factory(TrainingConfig)
    """The budget, the batch size, intervals, and where the run is saved."""
    signature: Mapping[str, Any] | None = None
    """Your own facts that a resume must match, such as a tokenizer's version."""
    vars: Mapping[str, Any] | None = None
    """Free values to refer to, as in `${vars.width}`."""
