"""The rules that hold for every kind of component that takes part in training."""

from __future__ import annotations

import copy
import itertools
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from drawbar.assembly.builder import Assembly
from drawbar.assembly.specs import train_spec
from drawbar.assembly.training import assemble_training
from drawbar.jobs.console import Console
from drawbar.jobs.trainer import Trainer
from drawbar.rundir.directory import RunDirectory
from drawbar.testing.defaults import Keys, with_defaults, with_training
from drawbar.testing.probe import ATTRIBUTE, GENERATOR, KINDS, METRIC, STATE, WEIGHT
from drawbar.testing.rules import ContractViolation, checking, require_same
from drawbar.testing.running import FitRequest, Outcome, check_arguments, run_jobs, saved_weights
from drawbar.testing.snapshots import Observations, differences, matches
from drawbar.train.loop import Loop

ROUNDING = 2e-4
NARROW_ROUNDING = 5e-2

_STOPS = (3, 6)  # one inside a logging window, and one after an evaluation
_TIMED = ("train/steps_per_second", "train/samples_per_second")
_IGNORING = "Name in ignore= what follows the clock, or need not survive."
_SAVING = (
    "Return all that changes in state_dict() and restore it in load_state_dict(), or use rank_state_dict() for a "
    f"rank's own. Do not reset it in on_train_start. {_IGNORING}"
)


class Harness:
    """Runs of one config, each with fresh copies of its live objects. `subject` is the key of what is under test."""

    def __init__(
        self, subject: str, keys: Keys, folder: Path, ranks: int, ignore: Collection[str], timeout_in_s: float
    ) -> None:
        self.keys, self.ranks = keys, ranks
        self.stop_after: int | None = None
        """Where an uninterrupted run ends, if the budget is too long for a check."""
        self._subject, self._timeout_in_s = subject, timeout_in_s
        self._ignore = [*_TIMED, *([ignore] if isinstance(ignore, str) else ignore)]
        self._folders = (folder / str(number) for number in itertools.count())

    @cached_property
    def uninterrupted(self) -> Outcome:
        outcome = self.run()
        metrics = self.select(outcome, [METRIC])
        if not any(math.isfinite(value) for key, value in metrics.items() if key.name == "train/loss"):
            found = f"No step of {outcome.result.step} logged a finite train/loss."
            raise ContractViolation(
                "The loss is finite", found, "Look for a NaN in the loss or its gradient, or a weight of 0."
            )
        return outcome

    def run(self, keys: Keys | None = None, ranks: int = 1) -> Outcome:
        return self.run_each([keys or self.keys], ranks)[0]

    def run_each(self, configs: Sequence[Keys], ranks: int) -> list[Outcome]:
        jobs = [self._job(keys, next(self._folders), self.stop_after) for keys in configs]
        return run_jobs(jobs, ranks, self._timeout_in_s)

    def assembly(self, keys: Keys | None = None) -> closing[Assembly]:
        return closing(Trainer(**self._job(keys or self.keys, next(self._folders), None).keys)._assembly)

    @contextmanager
    def loop(self, keys: Keys | None = None) -> Iterator[Loop]:
        """All parts of a run, before its first step."""
        with self.assembly(keys) as assembly, ExitStack() as stack:
            directory = RunDirectory(assembly.save_dir, assembly.start_mesh())
            yield assemble_training(assembly, train_spec(assembly.spec), stack, directory, Console()).loop

    def select(self, outcome: Outcome, kinds: Sequence[str] = KINDS, rank: int = 0) -> Observations:
        """Earliest first."""
        observed = outcome.observed[rank]
        chosen = [key for key in observed if key.kind in kinds and not matches(key.name, self._ignore)]
        return {key: observed[key] for key in sorted(chosen, key=lambda key: (key.step, kinds.index(key.kind)))}

    def learned(self, outcome: Outcome) -> dict[Any, Any]:
        """What the hardware must not change: the losses, the gradient's norm and the last weights."""
        metrics = self.select(outcome, [METRIC]).items()
        chosen = {key: value for key, value in metrics if key.name.endswith(("/loss", "train/grad_norm"))}
        return {**chosen, **saved_weights(outcome.result)}

    @cached_property
    def tolerance(self) -> float:
        weights = self.select(self.uninterrupted, [WEIGHT]).values()
        narrow = any(getattr(each, "is_floating_point", bool)() and each.element_size() < 4 for each in weights)
        return NARROW_ROUNDING if narrow or self.keys.get("precision") else ROUNDING

    @cached_property
    def depends_on_split(self) -> bool:
        """Noise and batch statistics are per micro-batch, so with them a run rightly differs on several ranks."""
        drawn = self.select(self.uninterrupted, [GENERATOR])
        if len({(key.name, place) for key, place in drawn.items()}) > len({key.name for key in drawn}):
            return True
        with self.assembly() as assembly:
            return any(
                "BatchNorm" in type(module).__name__
                for module in assembly.build_runner(assembly.start_mesh()).model.modules()
            )

    def check_resuming(self, advice: str = _SAVING) -> None:
        """The same config gives the same run, also when it is stopped twice on the way."""
        first, again = self.select(self.uninterrupted), self.select(self.run())
        varying = {key.name for key, _, _ in differences(first, again) if key.kind == ATTRIBUTE}
        self._ignore = [*self._ignore, *(name.replace("[", "[[]") for name in varying)]  # most likely clock readings
        require_same(
            "The same config gives the same run",
            f"Seed every generator of your own, and keep no state in a class or module. {_IGNORING}",
            {
                "in one run": self.select(self.uninterrupted),
                "in the next": {f: again[f] for f in again if f.name not in varying},
            },
        )
        self._compare_resumed(
            self.uninterrupted, run_jobs(self._segments(self.uninterrupted, next(self._folders)), 1, 0), advice
        )

    def check_ranks(self, same_result: bool = True, advice: str = "") -> None:
        """Several ranks end, stay alike and resume. With `same_result`, they also learn what one process does."""
        if self.ranks == 1:
            return
        *segments, last = self._segments(self.uninterrupted, next(self._folders))
        whole = self._job(self.keys, next(self._folders), self.stop_after)
        try:
            together, *resumed = run_jobs([whole, *segments], self.ranks, self._timeout_in_s)
        except Exception:  # ranks that have drifted apart are refused a resume, and the drift is the cause to name
            self._require_ranks_alike(self.run(ranks=self.ranks), advice)
            raise
        self._require_ranks_alike(together, advice)
        if same_result and not self.depends_on_split:
            require_same(
                "Several ranks give the result of one process",
                advice or "Let nothing depend on the rank, on a rank's share of the batch, or on the process.",
                {"in one process": self.learned(self.uninterrupted), f"on {self.ranks} ranks": self.learned(together)},
                self.tolerance,
            )
        if resumed:
            self._compare_resumed(together, resumed)
        run_jobs([last], 1, 0)  # the checkpoint of several ranks must load in one

    def _require_ranks_alike(self, outcome: Outcome, advice: str) -> None:
        for rank in range(1, self.ranks):
            require_same(
                "The weights and state_dict() are the same on all ranks",
                advice or "Gather what differs before it changes either. Save a rank's own in rank_state_dict().",
                {f"on rank {each}": self.select(outcome, [STATE, WEIGHT], each) for each in (0, rank)},
            )

    def _job(self, keys: Keys, save_dir: Path, stop_after: int | None) -> FitRequest:
        try:
            fresh = copy.deepcopy(keys)
        except Exception as error:
            advice = 'Give it as {"use": TheClass, "option": value}, which each run builds anew.'
            raise ContractViolation(
                "A live object can be copied for each run", f"deepcopy says: {error}", advice
            ) from error
        return FitRequest(with_training(fresh, save_dir=save_dir), stop_after, self._subject)

    def _segments(self, uninterrupted: Outcome, save_dir: Path) -> list[FitRequest]:
        last = uninterrupted.result.step
        stops = [stop for stop in _STOPS if stop < last] or list(range(1, last))
        return [self._job(self.keys, save_dir, stop) for stop in [*stops, self.stop_after]]

    def _compare_resumed(self, uninterrupted: Outcome, segments: list[Outcome], advice: str = _SAVING) -> None:
        ranks = range(len(uninterrupted.observed))
        joined = Outcome(
            segments[-1].result, [{f: v for segment in segments for f, v in segment.observed[r].items()} for r in ranks]
        )
        stops, until = " and ".join(str(segment.result.step) for segment in segments[:-1]), segments[-1].result.step
        for rank in ranks:
            expected = {key: value for key, value in self.select(uninterrupted, rank=rank).items() if key.step <= until}
            require_same(
                "State survives a resume",
                advice,
                {"in an uninterrupted run": expected, "in this one": self.select(joined, rank=rank)},
                about=f"Stopped and resumed after step {stops}" + (f", on rank {rank}" if len(ranks) > 1 else ""),
            )


@contextmanager
def harness_for(
    kind: str, subject: str, keys: Mapping[str, Any], ranks: int, ignore: Collection[str], timeout_in_s: float
) -> Iterator[Harness]:
    complete = with_defaults(keys)
    check_arguments(complete, ranks)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, checking(kind):
        yield Harness(subject, complete, Path(folder), ranks, ignore, timeout_in_s)
