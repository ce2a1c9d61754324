"""What the seed decides: each run's setup, each start's options, and the faults."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

CONFIG = Path(__file__).with_name("job.yaml")
TRAINING = yaml.safe_load(CONFIG.read_text())["training"]
STEPS, SAVE_EVERY = TRAINING["num_train_steps"], TRAINING["checkpoint_every_n"]
BASE_CHANGES_AT = 18
"""Before this step, the model as built can replace a lost file of frozen parameters. From it on, nothing can."""
FROZEN = "checkpoints/frozen/"

PLACES = START_UP, RESUME, STEP, EVALUATION, INFERENCE, SAVE, PRUNING, ENDING, AT_REST = (
    "start-up",
    "resume",
    "step",
    "evaluation",
    "inference",
    "save",
    "pruning",
    "ending",
    "at rest",
)
FROM_OUTSIDE = SIGKILL, SIGTERM, KILLED_WORKER, KILLED_RANK = "SIGKILL", "SIGTERM", "killed worker", "killed rank"
IN_WRITING = FAILED_WRITE, SLOW_WRITE, FULL_DISK = "failed write", "slow write", "full disk"
OF_THE_STORE = OUTAGE, LOST_STORE = "brief outage", "lost store"
OF_FILES = DAMAGED, MISSING = "damaged file", "missing file"
KINDS = *FROM_OUTSIDE, *IN_WRITING, *OF_THE_STORE, *OF_FILES

_WEIGHTS = {"plain": 2, "packed": 1}
_BEST = {"metric": "eval/plain/loss"}
# A mixer, how many checkpoints are kept, and which besides.
_VARIANTS = [
    ({"use": "adaptive", "weights": _WEIGHTS, "lag": 3}, 2, _BEST | {"mode": "max", "count": 2}),
    ({"use": "weighted", "weights": _WEIGHTS, "per": "sample"}, 1, None),
    ({"use": "scheduled", "weights": {0: _WEIGHTS, STEPS: {"plain": 1, "packed": 3}}}, 3, _BEST),
]
_BACKENDS = {"fsdp": {"use": "fsdp", "units": "Block"}}
_SPLIT = {"tensor_parallel": 2, "tensor_plan": {"base": "colwise", "block.0": "colwise"}}
_BACKENDS |= {"ddp+tp": {"use": "ddp"} | _SPLIT, "fsdp+tp": _BACKENDS["fsdp"] | _SPLIT}
# What a start may draw. Other numbers of ranks keep the bits, and other layouts the result to rounding.
SAME_BITS, SAME_RESULT = "ranks", "layouts"
_LAYOUTS = {
    SAME_BITS: [(1, "single"), (1, "single"), (2, "ddp"), (2, "ddp"), (3, "ddp")],
    SAME_RESULT: [(1, "single"), (1, "single"), (2, "ddp"), (2, "fsdp"), (2, "ddp+tp"), (2, "fsdp+tp"), (4, "fsdp+tp")],
}
PARENT_STEPS = 12


@dataclass(frozen=True)
class Setup:
    ranks: int
    backend: str
    variant: int
    large_base: bool
    on_s3: bool = False
    remote_shards: bool = False
    launcher_share: float = 0.0
    """How often it is started as a user does: in new interpreters, with `--nproc`."""
    changing: str | None = None
    """A key of `_LAYOUTS`, from which each start draws its ranks and backend."""
    update: str = "standard"
    fork_at: int = 0
    small_disk: bool = False

    @classmethod
    def draw(cls, seed, number):
        """Ranks and stores take turns, so that a few runs cover them."""
        dice, ranks, on_s3 = random.Random(f"{seed}/{number}"), (2, 1, 3, 1, 2)[number % 5], number % 4 == 1
        backend = "single" if ranks == 1 else dice.choice(["ddp", "ddp", "fsdp"])
        remote_shards, launcher_share = on_s3 and dice.random() < 0.3, 0.25 * (number % 7 == 6)
        variant = dice.randrange(len(_VARIANTS))
        setup = cls(ranks, backend, variant, dice.random() < 0.4, on_s3, remote_shards, launcher_share)
        if changing := {3: SAME_BITS, 4: SAME_RESULT}.get(number % 6):
            setup = replace(setup, ranks=1, backend="single", changing=changing)
        update, fork_at = dice.choice(["standard", "standard", "sam", "closure"]), dice.choice([0, 0, 0, 0, 8, 10])
        return replace(setup, update=update, fork_at=fork_at, small_disk=not on_s3 and dice.random() < 0.6)

    def at_start(self, dice):
        ranks, backend = dice.choice(_LAYOUTS[self.changing]) if self.changing else (self.ranks, self.backend)
        return replace(self, ranks=ranks, backend=backend)

    def plain(self):
        """The same computation, saved on disk. The shards stay: where they lie decides which rank reads which."""
        return replace(self, on_s3=False, launcher_share=0.0, small_disk=False)

    @property
    def most_kept(self):
        return _VARIANTS[self.variant][1]

    def overrides(self):
        mixer, most_kept, keep_best = _VARIANTS[self.variant]
        settings = {
            "backend": _BACKENDS.get(self.backend, self.backend),
            "update": self.update,
            "model.rows": 2**14 if self.large_base else 8,
            "mixer": mixer,
            "training.checkpoint_max_to_keep": most_kept,
            "training.keep_best": keep_best,
        }
        if self.changing:
            settings |= {"training.micro_batch_size": 4, "callbacks.diary.same_on_all_ranks": True}
            settings["training.deterministic" if self.changing == SAME_BITS else "model.double"] = True
        return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


@dataclass(frozen=True)
class Start:
    """What may differ from one start of a run to the next."""

    workers: int = 0
    launcher: bool = False
    patient: bool = True
    """Whether it waits for a store that is away."""
    mode: str = "train"

    @classmethod
    def draw(cls, dice, setup):
        return cls(dice.choice([0, 1, 1, 2]), dice.random() < setup.launcher_share, dice.random() < 0.5)

    def overrides(self):
        settings = {"training.num_workers": self.workers, "training.storage_retry_in_s": 300 * self.patient}
        return [f"{key}={value}" for key, value in (settings | {"--mode": self.mode}).items()]


@dataclass(frozen=True)
class Fault:
    kind: str
    place: str | None
    """It waits for the `nth` event there, from `after_steps` steps into the job. With `None`, any event counts."""
    nth: int
    after_steps: int
    rank: int
    delay: float | None
    """If set, the job is not held: the fault comes that many seconds after the event, or after the start."""
    chance: float
    """From 0 to 1: settles whom a signal goes to, how slow a write is, and the like."""
    lured: bool = False
    """Whether it also strikes where a file of frozen parameters changes, which is too rare to wait for."""


def draw_faults(dice, setup, start, from_step, late):
    """The faults for one start, each armed once the one before has struck or its moment has passed.

    `late` ones wait for the last step.
    """
    writing = [FAILED_WRITE, FAILED_WRITE, FULL_DISK, FULL_DISK]
    if setup.on_s3:
        writing = [OUTAGE] * 4 if start.patient else [FAILED_WRITE] * 3 + [LOST_STORE]
    kinds = [SIGKILL] * 5 + [SIGTERM] * 4 + [SLOW_WRITE] * 2 + writing
    kinds += [KILLED_WORKER] * 2 * bool(start.workers) + [KILLED_RANK] * 3 * (setup.ranks > 1)
    faults = [
        _draw(dice, setup, dice.choice(kinds), early=index == 0 and not late, resumes=from_step > 0)
        for index in range(4)
    ]
    if late:
        faults = [_at_the_end(dice, fault, STEPS - from_step) for fault in faults]
    # A scheduler loses patience, or the disk fills up, just as the job saves to leave.
    second = dice.choice([SIGKILL, SIGKILL, SIGTERM, *writing[1:3]])
    on_leaving = Fault(second, SAVE, dice.randint(1, 5), 0, dice.randrange(setup.ranks), None, dice.random())
    return faults, on_leaving if dice.random() < 0.3 else None


def draw_scoring_fault(dice, setup, start):
    """For a job that evaluates or predicts. Only rank 0 writes."""
    writing = [OUTAGE if start.patient else LOST_STORE] if setup.on_s3 else [FAILED_WRITE, FULL_DISK]
    kinds = [SIGKILL, SIGKILL, SIGTERM, SIGTERM, *writing, *[KILLED_RANK] * (setup.ranks > 1)]
    kind = dice.choice(kinds + [KILLED_WORKER] * bool(start.workers))
    rank, nth = (dice.randrange(setup.ranks), dice.randint(1, 12)) if kind in FROM_OUTSIDE else (0, dice.randint(1, 3))
    return Fault(kind, EVALUATION if start.mode == "evaluate" else INFERENCE, nth, 0, rank, None, dice.random())


def _draw(dice, setup, kind, early, resumes):
    places = [SAVE, SAVE, STEP] + [PRUNING] * (kind != FULL_DISK)  # pruning needs no room
    if from_outside := kind in FROM_OUTSIDE:
        places += [EVALUATION, EVALUATION, None, None, None, None]
    if early:
        places += [START_UP] + [RESUME] * (2 + from_outside) * resumes
    place = dice.choice([SAVE, SAVE, PRUNING] if kind == SLOW_WRITE else places)
    events = {SAVE: 6, PRUNING: 3, EVALUATION: 7, RESUME: 25 if from_outside or setup.on_s3 else 3, None: 40}
    nth = dice.randint(1, events.get(place, 2) * (4 if place in (SAVE, PRUNING) and from_outside else 1))
    nth = (nth + 1) // 2 if setup.on_s3 and place in (SAVE, PRUNING) else nth
    delay = dice.uniform(0, 0.03) if place is None else None
    if place == START_UP and kind in (SIGKILL, SIGTERM) and dice.random() < 0.6:
        nth, delay = 0, dice.uniform(0, 0.3)
    # Only rank 0 prunes, and writes anything but its part of a checkpoint.
    rank = 0 if place == PRUNING or (place != SAVE and not from_outside) else dice.randrange(setup.ranks)
    after_steps = 0 if place in (START_UP, RESUME) else dice.randint(0, 4)
    return Fault(kind, place, nth, after_steps, rank, delay, dice.random(), lured=dice.random() < 0.5)


def _at_the_end(dice, fault, steps_left):
    if fault.kind in (SIGKILL, SIGTERM, KILLED_RANK) and dice.random() < 0.4:
        return replace(fault, place=ENDING, nth=1, after_steps=0, delay=None)
    return replace(fault, nth=dice.randint(1, min(fault.nth, 6)), after_steps=steps_left)
