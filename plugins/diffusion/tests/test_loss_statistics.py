"""frame_loss and sigma_loss in one process."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import drawbar
import frame_losses
import tiny
from drawbar_diffusion import EDM, FrameLoss, RectifiedFlow, SigmaLoss, loss_watcher, sigma_plots
from drawbar_diffusion.loss_cells import Cells
from harness import read_metrics, saved_tensors


def fit(*overrides, **options):
    return drawbar.from_config(frame_losses.write_config(), overrides).fit(**options)


def cells_of(loss, sigma=1.0, frame=0):
    loss, sigma, frame = np.broadcast_arrays(np.array(loss, float), np.array(sigma, float), frame)
    return Cells().joined(Cells.of(np.ones_like(frame), frame, loss, sigma))


@pytest.fixture
def no_drawing(monkeypatch):
    for name in ("heat_map", "curves"):
        monkeypatch.setattr(sigma_plots, name, lambda cells, title: np.zeros((1, 1, 3)))


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(sigma_plots, "_pixels", drawn.append)
    return drawn


def test_every_metric_equals_a_direct_computation():
    fit()
    frame_losses.assert_logged_what_was_seen()
    rows = {row["step"]: row for row in read_metrics("run")}
    assert not any("video" in name for name in rows[6]), "a window of images alone"
    assert not any("sigma_loss" in name for name in rows[10]), "a window of skipped steps alone"
    for kind, width in [("image", 600), ("video", 1200)]:
        for name in ("heat_map", "curves"):
            with PIL.Image.open(f"run/artifacts/sigma_loss/{kind}/{name}/step-000000008.png") as picture:
                assert picture.size == (width, 450)
                assert len(np.unique(np.array(picture))) > 100


@pytest.mark.usefixtures("no_drawing")
def test_stops_and_early_transfers_change_no_bit(monkeypatch):
    fit("training.save_dir=unbroken")
    monkeypatch.setattr(loss_watcher, "_MAX_VALUES", 100)
    for step in (1, 5, 6, 11, None):
        fit(stop_after=step)
    assert read_metrics("run") == read_metrics("unbroken")
    torch.testing.assert_close(saved_tensors("run", "rank"), saved_tensors("unbroken", "rank"), rtol=0, atol=0)
    frame_losses.assert_logged_what_was_seen()


@pytest.mark.usefixtures("no_drawing")
def test_a_failed_fit_leaves_nothing_behind_in_the_trainer():
    failures = [7]
    fail = tiny.on("on_batch_end", lambda run: run.step + 1 in failures and failures.pop() / 0)
    callbacks = [FrameLoss(log_multiple=2, save_multiple=4), SigmaLoss(plot_multiple=4), fail]
    data = drawbar.Data(frame_losses.numbers(), shuffle=False)
    training = frame_losses.CONFIG["training"] | {"checkpoint_every_n": 5}
    keys = {"loss": frame_losses.Loss(), "train_data": data, "callbacks": callbacks}
    trainer = drawbar.Trainer(model=frame_losses.model(), training=training, **keys)
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    trainer.fit()
    frame_losses.assert_logged_what_was_seen()


@pytest.mark.parametrize("step", [6, 7], ids=["at a logging step", "between two"])
def test_a_run_that_a_hook_ends_publishes_its_open_window(step):
    stop = tiny.on("on_step_end", lambda run: run.step == step and run.request_stop(finish=True))
    training = {"save_dir": "run", "train_log_every_n": 2}
    keys = {"model": Denoiser(), "loss": EDM(), "train_data": drawbar.TensorSource(torch.ones(24, 1, 2, 2))}
    tiny.trainer(20, training, callbacks=["frame_loss", stop], **keys).fit()
    (file,) = Path("run/artifacts/frame_loss/image/table").iterdir()
    assert file.name == f"step-{step:09d}.json"
    assert json.loads(file.read_text())["rows"][0][:2] == [0, 12 * step]


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, values, level):
        return self.gain * values


@pytest.mark.usefixtures("no_drawing")
@pytest.mark.parametrize("loss", [EDM(conditioning_frames=1), RectifiedFlow(noise_per_frame=True)], ids=["edm", "flow"])
def test_the_mean_over_frames_is_the_training_loss_and_training_is_unchanged(loss):
    clips = drawbar.TensorSource(torch.randn(24, 3, 1, 2, 2, generator=torch.Generator().manual_seed(0)))
    for save_dir, callbacks in {"plain": [], "run": ["frame_loss", "sigma_loss"]}.items():
        keys = {"model": Denoiser(), "loss": loss, "train_data": clips, "callbacks": callbacks}
        tiny.trainer(4, {"save_dir": save_dir}, **keys).fit()
    (row,) = read_metrics("run")
    assert row["frame_loss/video/mean"] == pytest.approx(row["train/loss"], rel=1e-6)
    assert row["sigma_loss/video/mean"] == pytest.approx(row["train/loss"], rel=1e-6)
    assert ("frame_loss/video/frame_0/mean" in row) == (loss.conditioning_frames == 0)
    torch.testing.assert_close(saved_tensors("run"), saved_tensors("plain"), rtol=0, atol=0)


@pytest.mark.parametrize("watcher", [FrameLoss, SigmaLoss])
def test_no_value_is_read_between_logging_steps(watcher):
    """A meta tensor has no values, so reading one raises."""
    callback, loss = watcher(), torch.empty(4, 3, device="meta")
    outputs = {"frame_loss": loss, "sigma": loss[:, 0], "frame_mask": loss > 0, "is_video": True}
    for _ in range(100):
        callback.on_batch_end(SimpleNamespace(outputs=outputs))
        callback.on_step_end(SimpleNamespace(outcome=SimpleNamespace(skipped=loss.sum() > 0)))
    with pytest.raises(NotImplementedError, match="meta tensor"):
        callback.rank_state_dict()


def test_a_skip_that_only_the_device_knows_of_is_left_out():
    callback = FrameLoss()
    for value, skipped in [(2.0, False), (50.0, True), (4.0, False)]:
        callback.on_batch_end(SimpleNamespace(outputs={"frame_loss": torch.full((1, 1), value), "is_video": False}))
        callback.on_step_end(SimpleNamespace(outcome=SimpleNamespace(skipped=torch.tensor(skipped))))
    assert Cells(**callback.rank_state_dict()["cells"]["own"]).moments() == {"mean": 3, "mean_square": 10}


def test_memory_does_not_grow_with_a_window_that_never_closes():
    callback, generator = SigmaLoss(), torch.Generator().manual_seed(0)
    for _ in range(30):
        loss, sigma = 1 + 9 * torch.rand(2, 50_000, 2, generator=generator)
        callback.on_batch_end(SimpleNamespace(outputs={"frame_loss": loss, "sigma": sigma, "is_video": True}))
        callback.on_step_end(SimpleNamespace(outcome=SimpleNamespace(skipped=False)))
        assert sum(values[0].numel() for _, values in callback._windows.pending) <= 1_000_000
    cells = Cells(**callback.rank_state_dict()["cells"]["own"])
    assert cells.count == 3_000_000
    assert len(cells) <= 2 * 9 * 101  # frames, and the bins of a decade of sigma and of loss


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-9, 1e9) | st.floats(1, 1.1) | st.just(0.0), min_size=1, max_size=60), st.booleans())
def test_quartiles_are_within_one_bin(losses, negative):
    losses = np.array(losses) * (-1 if negative else 1)
    summary = cells_of(losses, sigma=1.0 + np.arange(len(losses))).summary()
    assert (summary["min"], summary["max"]) == (losses.min(), losses.max())
    found = [summary[name] for name in ("q1", "median", "q3")]
    assert found == pytest.approx(np.percentile(losses, [25, 50, 75]), rel=0.024)


def test_the_plots_show_the_values_on_labelled_axes(figures):
    cells = cells_of(loss=[1, 3, 10, 20], sigma=[1.1, 1.1, 1.1, 2.0], frame=[0, 0, 1, 1])
    sigma_plots.heat_map(cells, "title")
    sigma_plots.curves(cells, "title")
    (often, means, *_), (overall, frames, _) = (figure.axes for figure in figures)
    assert [panel.get_ylabel() for panel in (often, means, overall, frames)] == ["loss", "frame", "loss", "mean loss"]
    assert {panel.get_xlabel() for panel in (often, means, overall, frames)} == {"noise level (sigma)"}
    assert often.collections[0].get_array().sum(0).tolist() == [3, None, 1]
    assert means.collections[0].get_array().tolist() == [[2, None, None], [10, None, 20]]
    drawn = [line.get_ydata() for line in (*overall.lines, *frames.lines)]
    np.testing.assert_equal(drawn, [[3, np.nan, 20], [14 / 3, np.nan, 20], [2], [10, np.nan, 20]])
    assert overall.lines[0].get_xdata() == pytest.approx(10 ** (np.array([0.5, 1.5, 2.5]) / 8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [{"loss": [1]}, {"loss": [0, 0], "frame": 3}, {"loss": [-2, 1e30], "sigma": [0, np.inf], "frame": [0, 1]}],
    ids=["one value", "zeros of one frame", "extremes"],
)
def test_odd_values_can_be_drawn(values):
    heat_map, curves, table = SigmaLoss().artifacts("video", cells_of(**values), 1)
    assert heat_map.pixels.shape == curves.pixels.shape
    assert sum(row[table.columns.index("count")] for row in table.rows) == len(values["loss"])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"frame_loss": None}, "sigma_loss needs a tensor `frame_loss` in its outputs"),
        ({"frame_loss": torch.ones(12)}, r"`frame_loss` to have the shape \[samples, frames\], not \[12\]"),
        ({"sigma": torch.ones(3)}, r"`sigma` to have the shape \[12, 3\] or \[12\], not \[3\]"),
        ({"frame_mask": torch.ones(12, 2)}, "`frame_mask` to have the shape"),
        ({"is_video": None}, "True or False as `is_video`"),
    ],
)
def test_a_loss_with_other_outputs_is_refused_at_the_first_step(outputs, message):
    outputs = {"frame_loss": torch.ones(12, 3), "sigma": torch.ones(12), "is_video": True} | outputs

    def loss(model, batch):
        return drawbar.LossResult(total=model(batch["x"]).sum(), weight=1, outputs=outputs)

    with pytest.raises(drawbar.ConfigError, match=message):
        tiny.trainer(loss=loss, callbacks=["sigma_loss"]).fit()


@pytest.mark.parametrize("key", ["frame_loss.log_multiple", "frame_loss.save_multiple", "sigma_loss.plot_multiple"])
def test_a_multiple_must_be_positive(key):
    with pytest.raises(drawbar.ConfigError, match=f"callbacks.{key}"):
        fit(f"callbacks.{key}=0")
    assert not Path("run/metrics.jsonl").exists()
