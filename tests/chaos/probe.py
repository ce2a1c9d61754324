"""The campaign's ear inside each rank. It tells what the rank is about to do, and waits to be let go on.

That is how a fault is aimed, how a write is made slow, and how it is known where a fault from outside landed.
"""

import faulthandler
import functools
import json
import os
import signal
import socket
import stat
import sys
import threading

import drawbar

ADDRESS = "CHAOS_SOCKET"
_CHANGES = {"os.rename", "os.link", "os.remove", "os.rmdir"}


_installed = []


def tell(what):
    _installed[0]._tell(what)


class Probe:
    only_observes = True

    def __init__(self):
        self._pid, self._rank = os.getpid(), int(os.environ.get("RANK", 0))
        self._address, self._inside = os.environ[ADDRESS], threading.local()
        _installed.append(self)
        if len(_installed) > 1:  # a fork builds its callbacks again for the parent's steps
            return
        for name in ("read", "write", "append", "remove"):
            setattr(drawbar.Location, name, self._announced(name, getattr(drawbar.Location, name)))
        sys.addaudithook(self._before_system_call)
        os.fsync = functools.partial(self._sync, os.fsync)
        faulthandler.register(signal.SIGUSR1, 2)  # shows where a job hangs
        self._tell("built")

    @drawbar.hookimpl
    def on_train_start(self, run):
        self._tell("started", step=run.step)

    @drawbar.hookimpl
    def on_step_end(self, run):
        self._tell("step", step=run.step)

    @drawbar.hookimpl
    def on_eval_batch(self):
        self._tell("evaluating")

    @drawbar.hookimpl
    def on_eval(self):
        self._tell("evaluated")

    @drawbar.hookimpl
    def on_checkpoint(self, step):
        self._tell("committed", step=step)

    @drawbar.hookimpl
    def on_train_end(self):
        self._tell("ended")

    def _announced(self, action, method):
        def announced(location, *arguments, **options):
            renewal = threading.current_thread().name == "drawbar-lease"
            if renewal or "/run/" not in location.url or getattr(self._inside, "request", None):
                return method(location, *arguments, **options)
            request = {"action": action, "path": location.url.rpartition("/run/")[2]}
            self._tell("begin", **request)
            self._inside.request, failed = request, True
            try:
                result = method(location, *arguments, **options)
                failed = False
                return result
            finally:
                self._inside.request = None
                self._tell("end", **request, failed=failed)

        return announced

    def _before_system_call(self, name, arguments):
        changes = name in _CHANGES or (name == "open" and (arguments[2] & os.O_ACCMODE) != os.O_RDONLY)
        if changes and (request := getattr(self._inside, "request", None)):
            self._tell("call", **request)

    def _sync(self, fsync, descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            self._tell("call", **getattr(self._inside, "request", None) or {"action": "sync", "path": ""})
        fsync(descriptor)

    def _tell(self, what, **facts):
        if os.getpid() != self._pid:
            return
        event = {"what": what, "rank": self._rank, "pid": self._pid, "thread": threading.get_ident(), **facts}
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            line.connect(self._address)
            line.send(json.dumps(event).encode())
            if error_number := line.recv(8):
                raise OSError(int(error_number), os.strerror(int(error_number)))
