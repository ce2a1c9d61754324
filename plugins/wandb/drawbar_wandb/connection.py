"""One W&B run, whose failures are warnings."""

from __future__ import annotations

import logging
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import wandb

_FLUSH_EVERY_IN_S = 1.0  # how soon a row is in the client's own file, from which it can be uploaded later
_GRACE_IN_S = 5 * _FLUSH_EVERY_IN_S

_log = logging.getLogger("drawbar.wandb")


class Connection:
    def __init__(self, settings: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self._run: wandb.Run | None = None
        self._warned: set[tuple[str, type]] = set()
        try:
            self._start(settings, config)
        except Exception as error:
            with self._warn_on_failure("start, not even offline, and gets nothing of this job"):
                _reset_client(self._run)  # the failed start still holds the id
                self._start({**settings, "mode": "offline"}, config)
                _log.warning(
                    "W&B could not start online, and logs offline: %s %s", _sentence(error), self._how_to_sync()
                )

    def log(self, step: int, what: str, values: Callable[[], Mapping[str, Any]]) -> None:
        if self._run is not None:
            with self._warn_on_failure(f"log {what}"):
                # W&B would drop a row whose own `step=` goes back, as that of a resume may.
                self._run.log({**values(), "step": step})

    def finish(self, failed: bool) -> None:
        if (run := self._run) is None:
            return
        # The client's own time limit does not begin while megabytes are queued for an unreachable server.
        limit = run.settings.finish_timeout + _GRACE_IN_S if run.settings.finish_timeout else None
        with self._warn_on_failure("finish", self._how_to_sync()):
            if not _done_within(limit, lambda: run.finish(exit_code=int(failed))):
                _reset_client(run)
                raise TimeoutError("The server did not take all rows in time")

    def _start(self, settings: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        # The run is `wandb.run`, for the user's own calls, unless they have started one themselves.
        reinit = "default" if wandb.run is None else "create_new"
        defaults = {"reinit": reinit, "x_transaction_log_flush_interval": _FLUSH_EVERY_IN_S}
        with _without_command_line():
            self._run = wandb.init(config=dict(config), settings={**defaults, **settings})
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def _how_to_sync(self) -> str:
        return f"To upload the run later: wandb sync {shlex.quote(self._run.settings.sync_dir)}" if self._run else ""

    @contextmanager
    def _warn_on_failure(self, action: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (action, type(error)) not in self._warned:
                self._warned.add((action, type(error)))
                _log.warning("%s", f"W&B could not {action}: {_sentence(error)} {advice}".rstrip())


@contextmanager
def _without_command_line() -> Iterator[None]:
    """The client uploads the arguments, where an override may hold a secret, and has no setting to leave them out."""
    argv, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = argv


def _done_within(seconds: float | None, work: Callable[[], object]) -> bool:
    """Work that takes longer is left behind, on a thread that does not keep Python from ending."""
    errors = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    thread.join(seconds)
    if errors:
        raise errors[0]
    return not thread.is_alive()


def _reset_client(own: wandb.Run | None) -> None:
    """This ends all runs of the process, and so is skipped if the user has one."""
    if wandb.run in (None, own):
        with suppress(Exception, SystemExit):  # raised if the client's helper process has died
            wandb.teardown()


def _sentence(error: Exception) -> str:
    return f"{(str(error) or type(error).__name__).rstrip('. ')}."
