"""What each rank of a job is doing, from what its probe has told."""

from dataclasses import dataclass

from plans import ENDING, EVALUATION, INFERENCE, PRUNING, RESUME, SAVE, START_UP, STEP

_PHASE_AFTER = {"built": START_UP, "started": STEP, "evaluating": EVALUATION, "evaluated": STEP, "ended": ENDING}
_PHASE_AFTER["predicting"] = INFERENCE


@dataclass(frozen=True)
class Event:
    what: str
    rank: int
    pid: int
    thread: int
    step: int = 0
    action: str = ""
    path: str = ""
    failed: bool = False


class Whereabouts:
    def __init__(self, mode="train"):
        self._trains = mode == "train"
        self.pids, self.phases, self.steps = {}, {}, {}
        self.began_at = None
        """The step that training went on from."""
        self.committed = 0
        self._requests = {}

    def note(self, event):
        """Returns the place of the event."""
        rank, thread = event.rank, (event.rank, event.thread)
        self.pids[rank] = event.pid
        if self._trains or event.what != "evaluated":
            self.phases[rank] = _PHASE_AFTER.get(event.what) or self.phases[rank]
        phase = self.phases[rank]
        in_checkpoint = event.path.startswith("checkpoints/")
        if event.what in ("started", "step"):
            self.steps[rank] = event.step
        if event.what == "started":
            self.began_at = event.step
        elif event.what == "committed":
            self.committed = event.step
        elif phase == START_UP and in_checkpoint:
            phase = self.phases[rank] = RESUME
        if phase in (START_UP, RESUME) or not in_checkpoint or event.action == "read":
            return phase
        place = PRUNING if event.action == "remove" else SAVE
        self._requests[thread] = None if event.what == "end" else place
        return place

    def place(self, rank=None):
        """Of one rank or of the job. Only a write or removal in a checkpoint that is under way counts as one."""
        for (its_rank, _), place in self._requests.items():
            if place and rank in (None, its_rank):
                return place
        return self.phases.get(rank or 0, START_UP)

    def is_training(self, rank):
        return self._trains and self.phases.get(rank) in (STEP, EVALUATION)

    def steps_taken(self, rank):
        return self.steps[rank] - self.began_at if rank in self.steps else 0
