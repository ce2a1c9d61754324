"""Fixtures for the tests of core and of every plugin."""

import fnmatch
import gc
import os
import re
from pathlib import Path

import pytest
import torch

from s3_server import S3Server

# Tests run side by side, and OpenMP threads that wait for a busy core make a tiny step a hundred times slower.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def s3_server():
    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of an empty bucket. This process and the commands that it starts are pointed at the server."""
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    lines = (Path(__file__).parent / "tests/extended.txt").read_text().splitlines()
    patterns = [line.replace("[", "[[]") for line in lines if line and not line.startswith("#")]
    listed = re.compile("|".join(map(fnmatch.translate, patterns)))
    for item in items:
        if listed.match(item.nodeid):
            item.add_marker(pytest.mark.extended)


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # the other tests compare with plain loops on the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # modules stay to the end, and searching them for garbage again and again takes seconds


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `-m gpu`")
