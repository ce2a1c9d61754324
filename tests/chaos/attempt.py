"""One start of a run: listens to its ranks, strikes when a fault's moment has come, and sees the job out."""

import errno
import json
import resource
import select
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

import plans
import processes
from whereabouts import Event, Whereabouts

_HARMLESS = (plans.SLOW_WRITE, plans.OUTAGE)
_LESS_THAN_A_CHECKPOINT = 5000  # bytes; the state of torch's generator alone is more
_LONGEST_DELAY_IN_S = 1.0


@dataclass(frozen=True)
class Blow:
    """A fault that struck."""

    kind: str
    place: str
    rank: int | None = None
    step: int = 0
    aimed: bool = True
    in_training: bool = False
    """Whether all whom it hit were between `on_train_start` and `on_train_end`."""
    note: str = ""
    real: bool = False
    """Of a full disk: whether it was one, or a limit on the size of files."""

    def __str__(self):
        who = "" if self.rank is None else f"rank {self.rank}"
        return f"{self.kind} ({', '.join(filter(None, [self.place, who, self.note]))})"


class Attempt:
    def __init__(self, job, setup, start, proxy, disk, faults=(), on_leaving=None):
        self.job, self.setup, self.start = job, setup, start
        self.blows, self.ranks = [], Whereabouts(start.mode)
        self._proxy, self._disk, self._faults, self._on_leaving = proxy, disk, list(faults), on_leaving
        self._seen, self._filling, self._later, self._held = 0, None, [], []

    def see_out(self, listener, limits):
        """Returns once all of the job's processes are gone. One that hangs or stays behind is an AssertionError."""
        if self._faults and self._faults[0].nth == 0:
            # New interpreters take much longer to start.
            self._strike_after(self._faults[0].delay * (10 if self.start.launcher else 1))
        heard_at, ended_at = time.monotonic(), None
        try:
            while ended_at is None or processes.alive():
                ready = select.select([listener, self.job.pipe], [], [], 0.002 if self._later else 0.03)[0]
                now = time.monotonic()
                if self.job.pipe in ready:
                    self.job.read_output()
                if listener in ready:
                    self._answer(listener.accept()[0])
                    heard_at = now
                elif ended_at is None and None not in self.job.codes:
                    ended_at = now
                due, self._later = self._later, []
                self._later += [each for each in due if not each()]
                if ended_at is None and now - heard_at > limits.silence_in_s:
                    self._show_stacks()
                    self.job.read_output()
                    raise AssertionError(f"the job hangs: it has done nothing for {limits.silence_in_s:g} s")
                if ended_at and now - ended_at > limits.lingering_in_s:
                    assert not (left := processes.alive()), f"processes were left behind: {left}"
        finally:
            for line in self._held:
                line.close()
            self._proxy.come_back()
            self._disk.make_room()

    def _answer(self, line):
        """The rank goes on when the line is closed."""
        with suppress(ConnectionError):
            if message := line.recv(4096):
                event = Event(**json.loads(message))
                self._consider(event, self.ranks.note(event), line)
        if line not in self._held:
            line.close()

    def _consider(self, event, place, line):
        is_filling = self._filling == event.rank or (self._filling is not None and self._disk.is_mounted)
        if is_filling and event.failed and event.action != "read":
            self._filling = None
            self.blows.append(Blow(plans.FULL_DISK, place, event.rank, note=event.path, real=self._disk.is_mounted))
        fault = self._faults[0] if self._faults else None
        if fault is None or fault.nth == 0 or event.rank != fault.rank:
            return
        if fault.place in (plans.START_UP, plans.RESUME) and event.what == "started":
            self._arm_next()
        elif not self._suits(fault, event):
            return
        elif fault.lured and fault.delay is None and event.path.startswith(plans.FROZEN) and event.action != "read":
            self._strike(place, event, line)
        elif fault.place in (place, None):
            self._seen += self.ranks.steps_taken(event.rank) >= fault.after_steps
            if self._seen == fault.nth and fault.delay is not None:
                self._strike_after(fault.delay)
            elif self._seen == fault.nth:
                self._strike(place, event, line)

    def _suits(self, fault, event):
        if fault.kind == plans.FULL_DISK:
            return event.what == "begin" and event.action in ("write", "append")
        if fault.kind in plans.IN_WRITING:
            return event.what == ("begin" if self.setup.on_s3 else "call") and event.action != "read"
        if fault.kind in plans.OF_THE_STORE:
            return event.what == "begin"
        return True

    def _arm_next(self):
        self._faults, self._seen = self._faults[1:], 0

    def _strike_after(self, seconds):
        due, self._seen = time.monotonic() + seconds, float("inf")
        self._later.append(lambda: time.monotonic() >= due and (self._strike() or True))

    def _strike(self, place=None, event=None, line=None):
        fault = self._faults[0]
        self._arm_next()
        if any(code is not None for code in self.job.codes):
            return
        strike = {
            plans.SIGKILL: self._signal,
            plans.SIGTERM: self._signal,
            plans.KILLED_RANK: self._signal,
            plans.KILLED_WORKER: self._kill_worker,
            plans.FAILED_WRITE: self._cut_off_store if self.setup.on_s3 else self._fail_call,
            plans.OUTAGE: self._cut_off_store,
            plans.LOST_STORE: self._cut_off_store,
            plans.SLOW_WRITE: self._hold_up,
            plans.FULL_DISK: self._fill_disk,
        }[fault.kind]
        if strike(fault, place, event, line) and fault.kind not in _HARMLESS:
            leaving = fault.kind == plans.SIGTERM and self._on_leaving and self.blows[-1].in_training
            self._faults, self._on_leaving = [self._on_leaving] if leaving else [], None

    def _signal(self, fault, place, event, line):
        number = signal.SIGTERM if fault.kind == plans.SIGTERM else signal.SIGKILL
        one = fault.kind == plans.KILLED_RANK or (fault.kind == plans.SIGTERM and fault.nth and fault.chance < 0.3)
        if not one:
            self.job.signal(number, whole_groups=fault.chance > 0.6)
        elif not processes.send(self.ranks.pids[fault.rank], number):
            return False
        rank, hit = (fault.rank, [fault.rank]) if one else (None, range(self.setup.ranks))
        step, in_training = min(self.ranks.steps.values(), default=0), all(map(self.ranks.is_training, hit))
        where, path = place or self.ranks.place(rank), event.path if event else ""
        self.blows.append(Blow(fault.kind, where, rank, step, bool(place), in_training, path))
        return True

    def _kill_worker(self, fault, place, event, line):
        workers = processes.alive(self.ranks.pids[fault.rank])
        if not workers or not processes.send(workers[int(fault.chance * len(workers))].pid, signal.SIGKILL):
            return False
        self.blows.append(Blow(fault.kind, place or self.ranks.place(fault.rank), fault.rank, aimed=bool(place)))
        return True

    def _fail_call(self, fault, place, event, line):
        line.send(b"%d" % errno.EIO)
        self.blows.append(Blow(fault.kind, place, fault.rank, note=f"{event.action} {event.path}"))
        return True

    def _cut_off_store(self, fault, place, event, line):
        """For good, or until some requests have been refused. The job is held, so its request is sure to fail."""
        enough = self._proxy.refused + 1 + int(fault.chance * 3)
        self._proxy.go_away()
        if fault.kind == plans.OUTAGE:
            self._later.append(lambda: self._proxy.refused >= enough and (self._proxy.come_back() or True))
        self.blows.append(Blow(fault.kind, place, fault.rank, note=f"{event.action} {event.path}"))
        return True

    def _hold_up(self, fault, place, event, line):
        """For a moment, or until training has come to the next save and has had to wait there."""
        step, until = self.ranks.steps.get(fault.rank, 0), time.monotonic() + _LONGEST_DELAY_IN_S * fault.chance**3
        next_save, index = (step // plans.SAVE_EVERY + 1) * plans.SAVE_EVERY, len(self.blows)
        self.blows.append(Blow(fault.kind, place, fault.rank, note=event.path))
        self._held.append(line)

        def let_go():
            if time.monotonic() < until:
                return False
            if self.ranks.steps.get(fault.rank, 0) >= next_save:
                self.blows[index] = Blow(fault.kind, place, fault.rank, note=f"{event.path} outlasted the next save")
            line.close()
            return True

        self._later.append(let_go)
        return True

    def _fill_disk(self, fault, place, event, line):
        """The kernel writes up to the limit, and then refuses. It counts as a blow once a write has failed."""
        room = int(_LESS_THAN_A_CHECKPOINT * fault.chance**2)
        if self._disk.is_mounted:
            self._disk.fill(room)
        else:
            with suppress(ProcessLookupError):
                resource.prlimit(event.pid, resource.RLIMIT_FSIZE, (room, room))
        self._filling = fault.rank
        return True

    def _show_stacks(self):
        for pid in self.ranks.pids.values():
            processes.send(pid, signal.SIGUSR1)
            time.sleep(0.3)
