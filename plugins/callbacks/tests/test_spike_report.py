import json
import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import drawbar
import tiny
from drawbar.testing import as_on_an_accelerator
from harness import read_metrics

RIPPLE = [1 + 0.1 * math.sin(step) for step in range(1, 41)]


@pytest.fixture(params=["host", "device"])
def _on_host_and_device(request):
    with as_on_an_accelerator() if request.param == "device" else nullcontext():
        yield


def train(losses, options=None, stops=(), **keys):
    """A run whose losses are given. Returns each step's samples."""

    def loss(model, batch, context):
        return model(batch["x"]).sum() * 0 + losses[context.step]

    callbacks = {"spike_report": options or {}, "seen": (seen := tiny.Seen())}
    training = {"save_dir": "run", "train_log_every_n": 10} | keys.pop("training", {})
    for stop_after in (*stops, None):
        tiny.trainer(len(losses), training, loss=loss, callbacks=callbacks, **keys).fit(stop_after=stop_after)
    return dict(enumerate(seen.batches, 1))


def changed(losses, changes):
    return [changes.get(step, loss) for step, loss in enumerate(losses, 1)]


def reported():
    steps = {}
    for path in sorted(Path("run/artifacts/spike_report").glob("*")):
        table = json.loads(path.read_text())
        for row in (dict(zip(table["columns"], row, strict=True)) for row in table["rows"]):
            steps.setdefault(row["step"], row | {"keys": [], "at": int(path.stem[5:])})["keys"].append(row["key"])
    return steps


@pytest.mark.usefixtures("_on_host_and_device")
@pytest.mark.parametrize("stops", [(), (15, 26)])
def test_spikes_and_skipped_steps_are_named_with_their_samples(stops, caplog):
    losses = changed(RIPPLE, {3: 50, 7: math.nan, 25: 9, 33: -9})
    batches, found = train(losses, stops=stops), reported()
    assert {step: (each["reason"], each["at"], each["keys"]) for step, each in found.items()} == {
        7: ("skipped", 10, batches[7]),
        25: ("spike", 30, batches[25]),
    }
    assert found[25]["loss"] == pytest.approx(9)
    assert found[25]["usual_loss"] == pytest.approx(torch.tensor(losses[:24]).nanquantile(0.5).item())
    assert [row["spike_report/spikes"] for row in read_metrics("run")] == [0, 0, 1, 1]
    assert caplog.text.count("The loss spiked at step 25.") == 1


@pytest.mark.parametrize(("deviations", "expected"), [(3.9, []), (4.1, [31])])
def test_the_threshold_counts_robust_deviations_in_the_window(deviations, expected):
    recent = torch.tensor(RIPPLE[9:30], dtype=torch.float64)
    level = recent.median() + deviations * 1.4826 * (recent - recent.median()).abs().median()
    train([0.5] * 9 + RIPPLE[9:30] + [level.item()], {"threshold": 4, "window": 21})
    assert list(reported()) == expected


def test_a_constant_loss_may_fluctuate():
    train([2.0] * 25 + [2.01, 3.0])
    assert list(reported()) == [27]


def test_each_source_has_a_usual_loss_of_its_own():
    class Rarely:
        def bind(self, sizes, seed):
            pass

        def choose(self, step, size, carry):
            return drawbar.MixerChoice("clips" if step % 4 == 0 else "images")

    losses = [loss * (30 if step % 4 == 0 else 1) for step, loss in enumerate(RIPPLE, 1)]
    data = {name: drawbar.TensorSource(tiny.tensors()) for name in ("images", "clips")}
    train(changed(losses, {37: 20, 40: 200}), {"window": 7}, train_data=data, mixer=Rarely())
    assert {step: each["source"] for step, each in reported().items()} == {37: "images", 40: "clips"}


@pytest.mark.usefixtures("_on_host_and_device")
def test_the_step_that_ends_a_run_is_reported_with_what_came_before_it():
    with pytest.raises(drawbar.DrawbarError, match="step 24 has a loss"):
        train(changed(RIPPLE, {22: 9, 24: math.inf}), training={"on_nonfinite": "stop"})
    found = reported()
    tiny.trainer(24, callbacks=[seen := tiny.Seen()]).fit()
    assert {step: (each["reason"], each["keys"]) for step, each in found.items()} == {
        22: ("spike", seen.batches[21]),
        24: ("failed", seen.batches[23]),
    }
