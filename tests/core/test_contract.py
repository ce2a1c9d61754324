"""Core's own components pass the checks that a plugin's do."""

import json

import numpy as np
import pytest

from contracts import assert_offers_only, each
from drawbar import testing

OPTIMIZERS = {"adam": {}, "adamw": {}, "muon": {}, "sgd": {"lr": 0.1, "momentum": 0.9}}
SCHEDULES = {
    "constant": {"warmup_steps": 4},
    "cosine": {"warmup_steps": 4},
    "linear": {"warmup_steps": 4},
    "piecewise": {"points": {0: 0.5, 5: 1.0, 100: 0.1}},
    "wsd": {"warmup_steps": 4, "decay_steps": 1000},
}


def test_no_component_is_left_out():
    single = {"sources": ["tensors"], "backends": ["single"], "precisions": ["full"], "writers": ["jsonl"]}
    assert_offers_only("drawbar", updates=["standard"], optimizers=OPTIMIZERS, schedules=SCHEDULES, **single)


@pytest.mark.slow
def test_source():
    np.savez("data.npz", inputs=np.random.default_rng(0).normal(size=(30, 3)), label=np.arange(30))
    testing.check_source({"use": "tensors", "path": "data.npz"})


@pytest.mark.slow
@each(OPTIMIZERS)
def test_optimizer(entry):
    testing.check_optimizer(entry)


@pytest.mark.slow
@each(SCHEDULES)
def test_schedule(entry):
    testing.check_schedule(entry)


@pytest.mark.slow
def test_update():
    testing.check_update("standard")


def test_backend():
    testing.check_backend("single", ranks=1)


@pytest.mark.slow
def test_precision():
    testing.check_precision("full")


@pytest.mark.parametrize("read", [None, lambda path: map(json.loads, path.read_bytes().splitlines())])
def test_writer(read):
    testing.check_writer("jsonl", read=read)
