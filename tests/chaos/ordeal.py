"""One run, started again after each fault until it finishes, and then compared with one that was never broken."""

import fcntl
import json
import random
import socket
import tempfile
import traceback
import uuid
from contextlib import closing
from dataclasses import astuple, dataclass, field, replace
from itertools import count
from pathlib import Path

import fsspec

import plans
import promises
import report
from attempt import Attempt, Blow
from disks import Disk
from flaky_proxy import FlakyProxy
from plans import Fault, Setup, Start
from planted import BUGS
from probe import ADDRESS
from processes import Job
from run_files import RunFiles, damage, flipped, folder_of, resumable_steps, valid_steps

_BROKEN_STARTS, _LATE_STARTS = 15, 2
_BROKEN_SCORINGS = {"evaluate": 2, "inference": 3}


@dataclass(frozen=True)
class Limits:
    silence_in_s: float = 120.0
    lingering_in_s: float = 30.0


@dataclass(frozen=True)
class Rig:
    """What all runs of a campaign share."""

    folder: Path
    s3_port: int
    s3_environment: dict
    bucket: str
    bug: str | None = None
    """The name of one in planted.py."""
    limits: Limits = Limits()
    seed: int = 0


@dataclass
class Outcome:
    number: int
    setup: Setup
    blows: list = field(default_factory=list)
    """Each with the start that it befell, and that start's setup."""
    starts: int = 0
    refusals: int = 0
    history: list = field(default_factory=list)
    failure: str | None = None


def undergo(rig, seed, number):
    return _checked(
        replace(rig, seed=seed), Outcome(number, Setup.draw(seed, number)), lambda run: run.suffer(f"{seed}/{number}")
    )


def provoke(rig):
    """A short run, with just the fault that brings out the planted bug."""
    outcome = Outcome(0, Setup(1, "single", variant=0, large_base=False))
    return _checked(rig, outcome, lambda run: run.suffer_once(BUGS[rig.bug].kind, BUGS[rig.bug].needs_damage))


def _checked(rig, outcome, suffer):
    try:
        unbroken = _unbroken(rig, outcome)
        folder = Path(tempfile.mkdtemp(prefix=f"{rig.bug or outcome.number}-", dir=rig.folder))
        with closing(_Run(rig, outcome, folder)) as run:
            suffer(run)
            promises.check_result(run.files, unbroken, outcome.setup, run.last_found)
            if not rig.bug:
                run.score(f"{rig.seed}/{outcome.number}")
                promises.check_scores(run.files, unbroken, outcome.setup)
    except AssertionError as error:
        outcome.failure = str(error)
    except Exception:  # such as a file that is not there to be checked; the other runs go on
        outcome.failure = traceback.format_exc()
    return outcome


def _unbroken(rig, outcome):
    """On disk and without workers. The first run that needs it makes it."""
    setup, rig = outcome.setup.plain(), replace(rig, bug=None, limits=Limits())
    folder = _folder_of(rig, "unbroken", setup)
    with (
        open(f"{folder}.lock", "w") as lock,
        closing(_Run(rig, Outcome(0, setup, history=outcome.history), folder)) as run,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := folder / "done").exists():
            for mode in ("train", *_BROKEN_SCORINGS):
                promises.check_ending(run.attempt(Start(mode=mode)), run.files)
            if setup.fork_at:
                whole = _unbroken(rig, replace(outcome, setup=replace(setup, fork_at=0)))
                promises.check_fork(run.files, whole)
            done.touch()
        outcome.history.clear()
        return run.directory.read()


def _parent(rig, setup):
    """The first steps of the unbroken run, with all of their checkpoints."""
    setup, rig = replace(setup.plain(), fork_at=0), replace(rig, bug=None, limits=Limits())
    folder = _folder_of(rig, "parent", setup)
    with open(f"{folder}.lock", "w") as lock, closing(_Run(rig, Outcome(0, setup), folder)) as run:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "disk/run").exists():
            arguments = f"--stop-after={plans.PARENT_STEPS}", "training.checkpoint_max_to_keep=null"
            promises.check_ending(run.attempt(Start(), arguments=arguments), run.files, may_pause=True)
        return run.url


def _folder_of(rig, kind, setup):
    return rig.folder / "-".join(map(str, [kind, *astuple(setup)]))


class _Run:
    def __init__(self, rig, outcome, folder):
        self._rig, self._outcome, self._setup, self._folder = rig, outcome, outcome.setup, folder
        folder.mkdir(exist_ok=True)
        self._proxy = FlakyProxy(rig.s3_port)
        self._disk = Disk(folder / "disk", self._setup.small_disk)
        self.url = f"{rig.bucket}/{uuid.uuid4().hex}/run" if self._setup.on_s3 else f"{self._disk.folder}/run"
        self.directory = RunFiles(*fsspec.url_to_fs(self.url))
        fork = self._setup.fork_at and {"run": _parent(rig, self._setup), "step": self._setup.fork_at}
        self._fork = [f"training.fork_from={json.dumps(fork)}"] if fork else []
        self.files, self.last_found = {}, []
        """The checkpoints that the last start that trained found."""

    def close(self):
        self._proxy.stop()
        self._disk.close()

    def suffer(self, seed):
        for number in count():
            # Each start has its own dice, so that a fault that lands a little later changes no other draw.
            dice, left = random.Random(f"{seed}/{number}"), _BROKEN_STARTS - number
            self._setup = self._setup.at_start(dice)
            start, spared = Start.draw(dice, self._setup), left <= 0
            if dice.random() < 0.15 and not spared:
                self._damage(random.Random(f"{seed}/{number}/damage"), start)
            from_step = max(resumable_steps(self.files), default=self._setup.fork_at)
            faults = plans.draw_faults(dice, self._setup, start, from_step, late=left <= _LATE_STARTS)
            if not self._checked_attempt(start, *() if spared else faults).blows:
                return

    def score(self, seed):
        """Evaluate the finished run and predict with it, through faults and then to the end."""
        for mode, broken in _BROKEN_SCORINGS.items():
            for number in range(broken + 1):
                dice = random.Random(f"{seed}/{mode}/{number}")
                self._setup = self._setup.at_start(dice)
                start = replace(Start.draw(dice, self._setup), mode=mode, launcher=False)
                faults = [plans.draw_scoring_fault(dice, self._setup, start)] if number < broken else []
                promises.check_ending(attempt := self.attempt(start, faults), self.files)
                if not attempt.blows:
                    break

    def suffer_once(self, kind, with_damage):
        fault = Fault(kind, plans.STEP, nth=1, after_steps=13, rank=0, delay=None, chance=0.0)
        self._checked_attempt(Start(workers=1), [fault])
        if with_damage:
            path = f"{folder_of(valid_steps(self.files)[-1])}/optimizer-00000.safetensors"
            self.directory.put(path, flipped(self.files[path], at=len(self.files[path]) - 4, bit=0))
            self.files = self.directory.read()
        self._checked_attempt(Start())

    def _checked_attempt(self, start, *faults):
        before, attempt = self.files, self.attempt(start, *faults)
        promises.check_ending(attempt, self.files)
        promises.check_progress(attempt, before, self.files)
        if attempt.ranks.began_at is not None:
            self.last_found = resumable_steps(before)
        return attempt

    def attempt(self, start, *faults, arguments=()):
        setup, rig, address = self._setup, self._rig, str(self._rig.folder / f"{uuid.uuid4().hex[:8]}.socket")
        shards = f"{rig.bucket}/shards" if setup.remote_shards else rig.folder / "shards"
        arguments = [*setup.overrides(), *start.overrides(), *self._fork, *arguments]
        arguments = ["run", plans.CONFIG, f"training.save_dir={self.url}", f"vars.shards={shards}", *arguments]
        arguments += [f"callbacks.bug={{use: 'planted:Planter', bug: {rig.bug}}}"] * bool(rig.bug)
        env = {key: self._proxy.endpoint if "ENDPOINT" in key else value for key, value in rig.s3_environment.items()}
        # The client's own retries would only make an outage slow.
        env |= {
            "AWS_MAX_ATTEMPTS": 1,
            ADDRESS: address,
            "XDG_CACHE_HOME": self._folder / "cache",
            "TMPDIR": self._folder,
        }
        self._outcome.starts += 1
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            with closing(Job(arguments, setup.ranks, start.launcher, self._folder, env)) as job:
                attempt = Attempt(job, setup, start, self._proxy, self._disk, *faults)
                try:
                    attempt.see_out(listener, rig.limits)
                finally:
                    job.read_output()
                    self._outcome.blows += [(blow, start, setup) for blow in attempt.blows]
                    self._outcome.history.append((report.of_start(attempt), job.output))
        Path(address).unlink()
        self.files = self.directory.read()
        return attempt

    def _damage(self, dice, start):
        """Spoil the newest checkpoints. If none is left, see the run refuse to go on, and restore a backup."""
        valid, backup = valid_steps(self.files), self.files
        if ".no-checkpoint-yet" in self.files:  # until this is gone, a lost manifest is a first save that was cut off
            return
        harms = {}
        for step in valid[::-1][: dice.choice([1, 1, 1, 2, len(valid)])]:
            kind, path, content = damage(backup, step, dice)
            harms[path] = kind, content
            if path.startswith(plans.FROZEN) and step < plans.BASE_CHANGES_AT:
                break  # the run will go on from this one, so it would never make an older one again
        for path, (kind, content) in harms.items():
            self.directory.put(path, content)
            self._outcome.blows.append((Blow(kind, plans.AT_REST, note=path), start, self._setup))
            self._outcome.history.append((f"{kind}: {path}", ""))
        self.files = damaged = self.directory.read()
        if valid and not resumable_steps(damaged):
            promises.check_refusal(self.attempt(replace(start, patient=True)), damaged, self.files)
            self._outcome.refusals += 1
            for path in [
                path for path in backup if path.startswith("checkpoints/") and damaged.get(path) != backup[path]
            ]:
                self.directory.put(path, backup[path])
            self.files = self.directory.read()
