import pytest
import safetensors.torch
import torch

from contracts import assert_offers_only, each
from drawbar import testing

OBSERVERS = {
    "data_wait": {},
    "device_monitor": {},
    "early_stop": {"metric": "eval/dev/loss", "patience": 3, "min_delta": 1},
    "ema": {},
    "grad_stats": {},
    "heartbeat": {},
    "manual_gc": {"every_n": 2},
    "profiler": {"start_step": 5, "steps": 1},
    "speed": {"token_field": "mask", "padding": 0},
    "spike_report": {},
    "time_limit": {"limit_in_s": 3600},
    "watchdog": {},
}
PRESETS = ["basic", "cluster_speed", "load_base_model"]
IGNORED = {
    "data_wait": ["data_wait/*", "waited", "step_time", "worst"],
    "device_monitor": ["device/*"],
    "speed": ["speed/*"],
    "manual_gc": ["_eval_batches"],  # a new process has no garbage yet
    "profiler": ["_first_step"],  # of a trace, and no trace outlives its process
}


class Based(torch.nn.Linear):
    def load_base_model(self):
        return self.load_state_dict({"weight": torch.eye(2, 4), "bias": torch.zeros(2)})


def test_no_component_is_left_out():
    assert_offers_only("drawbar-callbacks", callbacks=[*OBSERVERS, "load_base_model", "spike_skip"], presets=PRESETS)


@pytest.mark.slow
@each(OBSERVERS)
def test_observer(entry):
    testing.check_callback(entry, ignore=IGNORED.get(entry["use"], ()))


@pytest.mark.slow
def test_load_base_model():
    safetensors.torch.save_file({"0.weight": torch.eye(8, 4)}, "base.safetensors")
    entry = {"use": "load_base_model", "path": "base.safetensors", "freeze": "0.weight"}
    testing.check_callback(entry, changes_training=True)


@pytest.mark.slow
def test_spike_skip():
    testing.check_callback("spike_skip", changes_training=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_preset(name):
    measured = [*IGNORED["data_wait"], *IGNORED["device_monitor"], *IGNORED["speed"]]
    testing.check_preset(name, model={"use": Based, "in_features": 4, "out_features": 2}, ignore=measured)
