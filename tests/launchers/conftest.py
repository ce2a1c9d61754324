"""Real launchers listen on every interface, so `make launchers` gives these tests a network with only loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    if [name for name, facts in psutil.net_if_stats().items() if facts.isup] != [
        "lo"
    ] or socket.gethostname() != "localhost":
        pytest.skip("run it with `make launchers`")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def start():
    """Starts a command that writes to launchers.log, and ends with the test."""
    started = []

    def start(*command):
        with open("launchers.log", "a") as log:
            started.append(psutil.Popen([*map(str, command)], stdout=log, stderr=subprocess.STDOUT))
        return started[-1]

    yield start
    for process in reversed(started):
        if process.poll() is None:
            for each in [*process.children(recursive=True), process]:
                each.kill()
    print(Path("launchers.log").read_text()[-6000:])
