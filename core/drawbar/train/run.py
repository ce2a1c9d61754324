"""`Job`, the parts that every mode has, and `Run`, the view of them that hooks get."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypeVar

import attrs
import torch
from torch import Tensor, nn

from drawbar.base.artifacts import Artifact
from drawbar.base.errors import DrawbarError, suggest
from drawbar.base.loss import BUILT_IN_METRICS, Number
from drawbar.base.naming import model_state, names_by_tensor
from drawbar.base.protocols import TensorShard
from drawbar.components.state import ComponentStates
from drawbar.config.schema import Config
from drawbar.data.loader import BatchFetcher
from drawbar.optim.container import Optimizers
from drawbar.train.accumulator import MetricAccumulator
from drawbar.train.hooks import Hooks
from drawbar.train.model_runner import MAIN_LOSS, ModelRunner
from drawbar.train.progress import Progress, Requests, StepOutcome, Timings

T = TypeVar("T")
Mode = Literal["train", "evaluate", "inference"]

_RESERVED_NAMES = {"", "step", *(f"train/{name}" for name in BUILT_IN_METRICS)}


@attrs.frozen(eq=False, kw_only=True)
class Job:
    """It holds no state itself. Each part owns its own."""

    mode: Mode
    config: Config
    config_yaml: str
    runner: ModelRunner
    fetcher: BatchFetcher
    hooks: Hooks
    states: ComponentStates
    optimizers: Optimizers | None = None
    total_steps: int | None = None
    progress: Progress = attrs.Factory(Progress)
    accumulator: MetricAccumulator = attrs.Factory(
        lambda job: MetricAccumulator(exact=job.config.training.sums_in_order), takes_self=True
    )
    requests: Requests = attrs.Factory(Requests)
    run: Run = attrs.Factory(lambda job: Run(job), takes_self=True)


class Run:
    """What a hook may see of the job and ask of it."""

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def step(self) -> int:
        """The steps done."""
        return self._job.progress.step

    @property
    def total_steps(self) -> int | None:
        """The budget; `None` outside training."""
        return self._job.total_steps

    @property
    def epochs(self) -> float | None:
        """The epochs done; `None` unless this is training on a single source that has a length."""
        return self._job.progress.epochs

    @property
    def is_eval_step(self) -> bool:
        """Whether `eval_every_n` or `eval_every_n_epochs` falls on `step`. The last step is evaluated regardless."""
        training = self._job.config.training
        return self._job.progress.is_at_interval(training.eval_every_n, training.eval_every_n_epochs)

    @property
    def rank(self) -> int:
        return self._job.runner.mesh.rank

    @property
    def world_size(self) -> int:
        return self._job.runner.mesh.world_size

    @property
    def data_rank(self) -> int:
        """This rank's place among the `data_size` ranks that see different samples."""
        return self._job.runner.mesh.data_rank

    @property
    def data_size(self) -> int:
        return self._job.runner.mesh.data_size

    @property
    def device(self) -> torch.device:
        return self._job.runner.mesh.device

    @property
    def model(self) -> nn.Module:
        """Unwrapped."""
        return self._job.runner.model

    @property
    def optimizer(self) -> Any:
        """The torch optimizer. Of several: an object with their `param_groups`, `state` and `optimizers`."""
        every = self._job.optimizers
        return every.optimizers[0] if every and len(every.optimizers) == 1 else every

    @property
    def loss(self) -> Any:
        """The top-level `loss`; `None` if the config has none."""
        return self._job.runner.losses.get(MAIN_LOSS)

    @property
    def losses(self) -> Mapping[str, Any]:
        """Every loss function, by the name that `Step.backward` takes. The top-level one is "loss"."""
        return {path.removeprefix("losses."): loss for path, loss in self._job.runner.losses.items()}

    @property
    def frozen(self) -> Mapping[str, nn.Module]:
        return self._job.runner.frozen

    @property
    def sources(self) -> Mapping[str, Any]:
        """The sources that this job reads, by config key, such as "train_data.main". Workers read from copies."""
        return {path: source.dataset for path, source in self._job.fetcher.sources.items()}

    @property
    def config(self) -> Config:
        """The top-level keys as attributes. It may hold secrets from the environment: log `config_yaml` instead."""
        return self._job.config

    @property
    def config_yaml(self) -> str:
        """The text of the run's config.yaml."""
        return self._job.config_yaml

    @property
    def mode(self) -> Mode:
        return self._job.mode

    @property
    def save_dir(self) -> str:
        return str(self._job.config.training.save_dir).rstrip("/")

    @property
    def resumed(self) -> bool:
        return self._job.progress.resumed

    @property
    def finished(self) -> bool:
        """For `on_train_end`: whether the run is over, rather than paused or failed."""
        return self._job.progress.finished

    @property
    def source(self) -> str | None:
        """Where the current batch is from; `None` if it mixes sources."""
        return self._job.fetcher.source

    @property
    def sample_keys(self) -> list[str | int]:
        """This rank's samples of the current batch, by key or else by index."""
        return self._job.fetcher.keys(self._job.fetcher.current.parts)

    @property
    def sample_count(self) -> int:
        """How many those are, without looking up their keys."""
        return sum(part.size for part in self._job.fetcher.current.parts)

    @property
    def outcome(self) -> StepOutcome | None:
        """The latest step's `loss`, `weight`, `grad_norm` and `skipped`; `None` before this process has taken one."""
        return self._job.progress.outcome

    @property
    def timings(self) -> Timings:
        """`step`, `data_wait` and `elapsed`, in seconds."""
        return self._job.progress.timings

    def parameters(self) -> dict[str, Tensor]:
        """The model's, under the names that checkpoints and named weights use. A tied one comes once."""
        return {names[0]: parameter for parameter, names in names_by_tensor(self.model).items()}

    def shard_of(self, tensor: Tensor) -> TensorShard | None:
        """This rank's part of a sharded parameter or gradient; `None` if every rank holds all of it."""
        return self._job.runner.mesh.backend.shard_of(tensor)

    def record(self, name: str, total: Number, weight: Number = 1) -> None:
        """Log Σtotal / Σweight over the window and the data ranks as `name`. They may record different names.

        What is recorded in the evaluation hooks goes into that evaluation's row.
        """
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(f"cannot record under the name {name!r}, which is Drawbar's own or no name at all")
        self._job.accumulator.add(name, _own_copy(name, total), _own_copy(name, weight))

    def publish(self, artifact: Artifact) -> None:
        """Hand an `Image`, `Video`, `Table` or `Text` to `artifacts/` and to every `on_artifact`, by the step's end.

        Any rank may publish. Of one name in one step, the lowest rank's last is kept.
        """
        if not isinstance(artifact, Artifact):
            raise TypeError(f"expected a drawbar.Image, Video, Table or Text, got a {type(artifact).__name__}")
        self._job.requests.artifacts.append(artifact)

    def gather(self, value: T) -> list[T]:
        """Every rank's tree of tensors and JSON values, with the tensors on the CPU. All ranks must call this."""
        return self._job.runner.mesh.gather(value)

    def gather_data(self, value: T) -> list[T]:
        """As `gather`, with one value for each data rank: for what was counted or kept of a rank's samples."""
        return self.gather(value)[:: self._job.runner.mesh.tensor_size]

    @contextmanager
    def weights(self, name: str | None) -> Iterator[nn.Module]:
        """Swap named weights, such as "ema", into the model for a while. `None` keeps the live ones."""
        offered = self._job.states.named_weights() if name is not None else {}
        if name is not None and name not in offered:
            raise DrawbarError(f"no component offers weights named '{name}'. {suggest(name, offered)}")
        own = model_state(self.model)
        pairs = {own[key]: tensor for key, tensor in offered.get(name or "", {}).items()}
        live = {target: target.detach().clone() for target in pairs}
        _copy_all(pairs)
        try:
            yield self.model
        finally:
            _copy_all(live)

    def evaluating(self, seed: int = 0) -> AbstractContextManager[None]:
        """Eval mode, no gradients and the same noise each time. RNGs, buffers and modes are put back afterwards."""
        return self._job.runner.evaluating(self._job.config.training.seed, seed)

    def call(self, function: Callable[[Any, Any], T], data: Any = None) -> T:
        """`function(model, data)` under the run's precision and sharding. With a sharded model all ranks must call."""
        result: T = self._job.runner.run(function, data)
        return result

    def request_stop(self, finish: bool = False) -> None:
        """Save and exit at the end of this step; the same command resumes from there.

        With `finish`, the run ends as if its budget were spent, and resumes only if the budget is changed.
        """
        self._job.requests.stop = True
        self._job.requests.finish |= finish

    def request_skip(self) -> None:
        """In `on_gradient_norm`: leave out the update that is about to be made, on all ranks, and count a skip."""
        self._job.requests.skip = True

    def request_checkpoint(self) -> None:
        """Save at the end of this step."""
        self._job.requests.checkpoint = True


def _own_copy(name: str, value: Number) -> Number:
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise ValueError(f"'{name}' must be recorded as one number, not as a tensor of shape {list(value.shape)}")
    return value if value.is_cpu else value.detach().clone()  # it is read later, and the caller may reuse it


@torch.no_grad()
def _copy_all(pairs: Mapping[Tensor, Tensor]) -> None:
    for target, source in pairs.items():
        target.copy_(source)
