"""What each kind of component must offer. Nothing here needs to be inherited."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from drawbar.base.loss import LossResult


class Loss(Protocol):
    """`(model, batch)` or `(model, batch, context)` to a `LossResult`, or to a scalar mean over the samples.

    Optional members:

    - `couples_samples = True`: a sample's loss depends on the others. Accumulation above 1 is refused.
    - `per_micro_batch = True`: it is meant to depend on the split, as mixup does, and is not checked for that.
    - `term_weights(batch) -> {name: weight}`: required of a loss that returns `LossResult.from_terms`.
    """

    def __call__(self, model: Any, batch: Any, /) -> LossResult | Tensor: ...


class Source(Protocol):
    """A dataset that can be read at any index.

    Optional members:

    - `fingerprint`: a string, or a method that gives one, that follows the content and not its path. It replaces
      all of the source's options in a run's signature.
    - `checksum`: a string or `None`, or a method that gives one, that covers more of the content than `fingerprint`
      and may take longer. Rank 0 takes it once a job. It is compared only if the stored run has one too.
    - `draws_random = False`: reading uses no global RNG, so reads are not seeded and may be batched.
    - `__getitems__(indices) -> list`: many samples in one read. Needs `draws_random = False`.
    - `read_batch(indices) -> batch`: a whole collated batch. Needs `draws_random = False`, and no `map` or `collate`.
    - `collate_samples(samples) -> batch`: the source's own way to join samples, as by padding. `collate` replaces it.
    - `apply_map(function, sample) -> sample`: called in place of `function(sample)`, so that `map` can be a transform
      of one field.
    - `sample_key(index) -> str`: a sample's name, for messages, `run.sample_keys` and `drawbar samples`.
    - `shuffled(offsets, seed, epoch) -> indices`: the source's own order in place of the uniform one. It maps an
      int64 array of offsets into an epoch to indices, and is a bijection that depends on nothing but its arguments.
    - `lanes`: a count. Offset `o` of a shuffled epoch is in lane `o % lanes`, and a lane stays with one rank as
      long as there are no more ranks than lanes.
    - `lane_places`: a permutation of `range(lanes)`, each lane's place in storage. Ranks then get lanes that are
      adjacent, and so share less of what they fetch.
    - `check_drops(dropped, read)`: called at logging steps and before saves once reads gave `None`, with the run's
      counts over all ranks. What `map` drops is not counted. It may raise.

    A read that gives `None` drops the sample, as a `map` that returns `None` does.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Sampler(Protocol):
    """A source's order, as a torch sampler or batch sampler gives it. All ranks draw the same, and Drawbar splits it.

    Each epoch is drawn whole from a copy of the sampler, after the global generators and those among its attributes
    were seeded for that epoch. Its class gets the source as `dataset` or `data_source`, and the size of a step as
    `batch_size`, if it has such parameters and the config leaves them out.

    Optional members:

    - `set_epoch(epoch)`: called before each epoch, which counts from 0.
    - `__len__()`: how many indices or batches an epoch has. `drawbar samples` uses it to reach a far step quickly.
    """

    def __iter__(self) -> Iterator[int] | Iterator[Sequence[int]]:
        """One epoch: indices into the source, or a list of them for each step."""


class MixerChoice(NamedTuple):
    """A mixer's answer for one step."""

    sources: str | Sequence[str]
    """One name for the whole step, or a name for each of its samples."""
    carry: Any = None
    """A JSON value that comes back in the call for the next step."""


class Mixer(Protocol):
    """Says which source feeds which position of the run.

    Optional member:

    - `tally(steps, size, carry) -> (counts, carry) | None`: what `choose` would give over a `range` of steps, as the
      number of samples from each source and the last carry. `drawbar samples` uses it to reach a far step quickly.
    """

    def bind(self, sizes: Mapping[str, int | None], seed: int) -> None:
        """Learn the sources' names and lengths (`None` for an iterable), and refuse options that do not fit."""

    def choose(self, step: int, size: int, carry: Any) -> MixerChoice | None:
        """The sources of the `size` samples of `step`, which counts from 1; `None` if that is not yet decided.

        `size` is the step's `global_batch_size`. A step that goes to one source has that source's own size, if any.

        The loader asks ahead of training, so this must not change the mixer: what runs on from step to step goes into
        the carry. That is `None` at the first step, and after a change of the mixer or the sources was accepted.
        """


class Schedule(Protocol):
    """The factor on the learning rate, given the number of steps done. It is called with 0 for the first step."""

    def __call__(self, step: int, /) -> float: ...


class Metric(Protocol):
    """A value over a whole validation set."""

    def reset(self) -> None: ...

    def update(self, batch: Any, result: LossResult) -> None:
        """Take in one micro-batch of this rank. A rank may get none."""

    def compute(self, gather: Callable[[Any], list[Any]]) -> float | Mapping[str, float]:
        """The value over all ranks, or several by name; NaN where it is undefined.

        `gather` takes a tree of tensors and JSON values and returns every rank's. All ranks must call it alike.
        """


class TensorShard(NamedTuple):
    """The part of a tensor that this rank holds."""

    local: Tensor
    """A plain tensor that shares its memory, so that writing to it fills the part."""
    offset: tuple[int, ...]
    saves: bool = True
    """False on all but one of the ranks that hold the same part."""


class Backend(Protocol):
    """Places and wraps the model, and carries what the ranks tell each other.

    Optional members:

    - `data_size`: how many groups of adjacent ranks see different samples, if ranks share them. `all_reduce`,
      `all_gather`, `all_to_all` and the mean of the gradients then take one rank of each group. `all_reduce` also takes
      `everywhere=True`, for all ranks.
    - `announce_failure()`: this rank has an error, and will call `fail` after its closing hooks.
    - `all_to_all(rows, counts)`: sends `rows[r]` to rank r, and returns what all ranks sent here, in their order.
      `counts` are the rows that each sends. Without it, sums in a fixed order take an `all_gather` of everything.
    """

    rank: int
    world_size: int
    device: torch.device

    def start(self, device: torch.device) -> None:
        """Join the other ranks and set the three attributes. `device` has no index unless the config gave one."""

    def close(self) -> None: ...

    def fail(self, error: Exception, show: Callable[[Exception, int | None], None]) -> int:
        """End the job on all ranks, and give their exit code. One of them calls `show` with the cause and its rank."""

    def build_model(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Call `build`, for instance on the meta device."""

    def wrap(self, objective: nn.Module, model: nn.Module) -> nn.Module:
        """Put `model` on the device, and wrap `objective`, which holds it and whose forward runs the loss.

        Every rank starts from rank 0's weights.
        """

    def accumulating(self) -> AbstractContextManager[object]:
        """Surrounds the forward and backward pass of each micro-batch but a step's last."""

    def backward(self, total: Tensor) -> Collection[Tensor]:
        """Add the gradient of `total`, which may be a constant. Outside `accumulating`, leave the ranks' mean.

        Returns the trainable parameters that this pass did not reach, if the mean gives them a gradient all the same.
        """

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors on the device with rank 0's."""

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over ranks of a small tensor on the device."""

    def all_gather(self, rows: Tensor) -> list[Tensor]:
        """Every rank's tensor, differentiably. Their first dimensions may differ."""

    def agree(self, counts: Sequence[int]) -> Sequence[int]:
        """The greatest of each number over ranks, without waiting for the device."""

    def exchange(self, payload: bytes) -> list[bytes]:
        """Every rank's payload, in rank order."""

    def shard_of(self, tensor: Tensor) -> TensorShard | None:
        """This rank's part of a sharded tensor; `None` for a plain one."""


class LossScaler(Protocol):
    """Keeps small gradients from vanishing in a narrow float type.

    Optional member:

    - `max_gradient`: the scaled gradient at which that type overflows. A split batch is then skipped as a whole one is.
    """

    def scale(self) -> Tensor:
        """The factor on this step's loss: a scalar on the device, the same on every rank."""

    def update(self, overflowed: Tensor, weight: Tensor) -> Tensor:
        """Adapt after a step of total `weight`. Returns whether a skip of that step only served to find the scale."""


class Precision(Protocol):
    """The number format of the forward pass."""

    def active(self, device: torch.device) -> AbstractContextManager[LossScaler | None]:
        """Surrounds a whole job, state restore included: sets global switches and gives the scaler, if there is one."""

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        """Surrounds each forward pass."""
