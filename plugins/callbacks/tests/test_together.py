"""Options, presets, the manual, and all callbacks in one run."""

import json
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import yaml
from torch.overrides import TorchFunctionMode

import drawbar
import drawbar_callbacks
import tiny
from drawbar.testing import as_on_an_accelerator
from harness import ROOT, read_metrics, saved_tensors

TOY = str(*ROOT.glob("tests/support/toy/*.yaml"))
POINTS = metadata.distribution("drawbar-callbacks").entry_points
OBSERVERS = {name: {} for name in POINTS.select(group="drawbar.callbacks").names - {"load_base_model"}} | {
    "early_stop": {"metric": "train/loss", "patience": 99},
    "time_limit": {"limit_in_s": 1e6},
    "manual_gc": {"every_n": 4},
}


def toy(overrides=(), include=(), **keys):
    Path("run.json").write_text(json.dumps({"include": [TOY, *include], **keys}))
    return drawbar.from_config("run.json", overrides)


def test_observers_change_no_bit_also_over_a_resume():
    toy(["training.save_dir=bare"]).fit()
    for stop_after in (11, None):
        toy(callbacks=OBSERVERS).fit(stop_after=stop_after)
    for section in ("model", "optimizer", "rank"):
        torch.testing.assert_close(saved_tensors("run", section), saved_tensors("bare", section), rtol=0, atol=0)
    for row, bare in zip(read_metrics("run"), read_metrics("bare"), strict=True):
        assert row.items() >= bare.items()


class Waits(TorchFunctionMode):
    """Notes the steps at which this plugin does what, on an accelerator, would wait for it."""

    def __init__(self):
        super().__init__()
        self.step, self.steps = 0, set()

    @drawbar.hookimpl
    def on_step_start(self, run):
        self.step = run.step + 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = {"item", "tolist", "numpy", "cpu", "nonzero", "tensor", "__bool__", "__float__", "__int__", "__index__"}
        if function.__name__ in reads and sys._getframe(1).f_globals["__name__"].startswith("drawbar_callbacks"):
            self.steps.add(self.step)
        return function(*args, **(kwargs or {}))


def test_nothing_is_read_from_the_device_between_logging_steps():
    callbacks = OBSERVERS | {"speed": {"token_field": "mask", "padding": 0}, "profiler": None, "spike_skip": None}
    with as_on_an_accelerator(), Waits() as waits:
        tiny.trainer(12, {"train_log_every_n": 5}, callbacks={"waits": waits} | callbacks).fit()
    assert waits.steps - {0} == {5, 10, 12}


def test_presets_combine_and_are_overridden_key_by_key():
    overrides = ["callbacks.grad_stats.depth=2", "callbacks.manual_gc=null", "training.num_train_steps=3"]
    presets = ["preset:basic", "preset:cluster_speed"]
    result = toy(overrides, presets, callbacks={"speed": {"tokens_per_sample": 3}}).fit()
    assert {name.split("/")[0] for name in result.metrics} == {"train", "eval", "grad", "speed", "device", "data_wait"}
    assert {"grad/clipped", "speed/tokens_per_second"} <= result.metrics.keys()
    assert Path("run/heartbeat.json").exists()
    overrides = ["callbacks.load_base_model.path=run", "training.save_dir=next", "training.max_grad_norm=null"]
    second = toy([*overrides, "training.num_train_steps=1", "optimizer.lr=0"], [*presets, "preset:load_base_model"])
    assert "grad/clipped" not in second.fit().metrics
    assert torch.equal(saved_tensors("next")["0.weight"], saved_tensors("run")["0.weight"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ema", {"decay": 1}, "decay: must be at least 0 and below 1"),
        ("ema", {"decay": float("nan")}, "decay: "),
        ("ema", {"relative_width": 0.3}, "relative_width: must be above 0"),
        ("ema", {"relative_width": 0}, "relative_width: must be above 0"),
        ("ema", {"decay": 0.9, "relative_width": 0.1}, "relative_width: cannot be given together with decay"),
        ("ema", {"name": "../x"}, "name: may hold only"),
        ("grad_stats", {"depth": 0}, "depth: must be greater than 0"),
        ("speed", {"peak_flops": 1e12}, "peak_flops: needs flops_per_sample"),
        ("speed", {"flops_per_token": 1e6}, "flops_per_token: needs token_field"),
        ("speed", {"padding": 0}, "padding: has no effect"),
        ("heartbeat", {"path": "nowhere://beat"}, "path: cannot open"),
        ("heartbeat", {"every_in_s": -1}, "every_in_s: must be greater than 0"),
        ("manual_gc", {"every_n": 0}, "every_n: must be greater than 0"),
        ("watchdog", {"timeout_in_s": 0}, "timeout_in_s: must be greater than 0"),
        ("profiler", {"every_n": 2}, "every_n: must be at least `steps`"),
        ("early_stop", {}, "metric: is required"),
        ("early_stop", {"metric": "train/loss", "min_delta": -1}, "min_delta: must be 0 or more"),
        ("time_limit", {"limit_in_s": 0}, "limit_in_s: must be greater than 0"),
        ("spike_report", {"window": 1}, "window: must be 3 or more"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(drawbar.ConfigError, match=f"^callbacks.{name}.{message}"):
        tiny.trainer(callbacks={name: options}).fit()


def test_the_manual_names_every_callback_preset_and_option_and_its_examples_are_valid():
    manual = (ROOT / "plugins/callbacks/README.md").read_text("utf-8")
    for point in POINTS:
        options = [field.name for field in getattr(point.load(), "__attrs_attrs__", ())]
        assert point.group == "drawbar.api" or all(f"`{name}`" in manual for name in [point.name, *options]), point
    assert len(POINTS.select(group="drawbar.callbacks")) == len(drawbar_callbacks.__all__)
    for block in re.findall("```yaml\n(.*?)```", manual, re.DOTALL):
        for key, options in yaml.safe_load(block).get("callbacks", {}).items():
            if options is not None:
                POINTS.select(group="drawbar.callbacks")[options.pop("use", key)].load()(**options)
