"""`draw_samples` in real runs. The grids are cut up again, and their cells compared with direct computations."""

import itertools
import math

import numpy as np
import PIL.ImageDraw
import pytest
import torch
from torch import nn

import drawbar
import tiny
from diffusion_recipe import Denoiser, Halved, pictures, source
from drawbar_diffusion import EDM, DrawSamples, RectifiedFlow, Sampler
from harness import read_metrics

OPTIONS = {"conditions": {"label": "label", "control": "edges"}, "unconditional": {"label": 3}}
SIDE = 48  # of a frame of 4 by 4 pixels in a grid


class Published:
    def __init__(self):
        self.artifacts = {}

    @drawbar.hookimpl
    def on_artifact(self, run, artifact):
        self.artifacts[artifact.name, run.step] = artifact


def train(*callbacks, steps=2, frames=3, training=None, stop_after=None, **keys):
    torch.manual_seed(0)
    defaults = {"model": Denoiser(0.2), "loss": RectifiedFlow(**OPTIONS), "train_data": source(frames=frames)}
    keys, published, seen = defaults | keys, Published(), tiny.Seen()
    named = {f"c{place}": each for place, each in enumerate([*callbacks, published, seen])}
    training = {"global_batch_size": 4} | (training or {})
    tiny.trainer(steps, training, callbacks=named, **keys).fit(stop_after=stop_after)
    return published.artifacts, keys["model"].eval(), seen.batches


def draw(**options):
    return DrawSamples(**{"every_n": 2, "steps": 3, "samples": 3} | options)


def cells(pixels, rows):
    """The frames of each row of a grid, left to right, as [rows, frames, 4, 4]. They are found by the white between."""
    body = pixels[-rows * (SIDE + 6) :, :, 0]
    ink = (body != 255).any(0)
    runs = [list(group) for inked, group in itertools.groupby(range(len(ink)), ink.__getitem__) if inked]
    runs = list(itertools.dropwhile(lambda run: len(run) < SIDE, runs))  # the rows' labels
    lefts = [run[0] for run in runs if len(run) == SIDE]
    assert len(lefts) == len(runs)
    tops = range(0, len(body), SIDE + 6)
    return np.array([[body[top : top + SIDE : 12, left : left + SIDE : 12] for left in lefts] for top in tops])


def shades(values, low=-4, high=4):
    """As the cells of a row: [samples, frames, 4, 4] bytes."""
    return ((values - low) / (high - low)).clamp(0, 1).mul(255).round().reshape(len(values), -1, 4, 4).numpy()


WIDE = {"value_range": (-4, 4), "control_range": (-4, 4)}  # so that no cell is white


def rows_of(batch, rows):
    return {name: values[rows] for name, values in batch.items()}


def fixed_noise(like, seed=0):
    seeds = [drawbar.derive_seed("draw_samples", seed, row) for row in range(len(like))]
    return torch.stack([torch.randn(like.shape[1:], generator=torch.Generator().manual_seed(each)) for each in seeds])


def expected_cells(loss, model, batch, guidance=(1, 2, 4), seed=0, **options):
    noise = fixed_noise(batch["data"], seed)
    samples = [Sampler(loss, steps=3, guidance=scale)(model, batch, noise=noise, **options) for scale in guidance]
    return np.concatenate([shades(column) for column in (batch["data"], batch["edges"], *samples)], axis=1)


@pytest.mark.parametrize("kind", [EDM, RectifiedFlow])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_clips_as_image_and_video(kind, accumulation):
    loss, training = kind(conditioning_frames=[0, 1], **OPTIONS), {"gradient_accumulation": accumulation}
    published, model, batches = train(draw(fps=3, **WIDE), steps=3, loss=loss, training=training)
    assert set(published) == {(f"samples/regular/{name}", step) for name in ("clips", "video") for step in (2, 3)}
    expected = expected_cells(loss, model, rows_of(pictures(frames=3), batches[0][:3]), conditioning_frames=1)
    np.testing.assert_allclose(cells(published["samples/regular/clips", 3].pixels, 3), expected, atol=1)
    video = published["samples/regular/video", 3]
    assert (len(video.frames), video.fps) == (3, 3)
    for time, frame in enumerate(video.frames):
        np.testing.assert_allclose(cells(frame, 3), expected[:, time::3], atol=1)


def test_images_of_the_current_batch_with_other_weights():
    callback = draw(batch="current", weights="half", guidance=[1.5], seed=7, **WIDE)
    published, model, batches = train(callback, half := Halved(), steps=4, frames=None)
    assert set(published) == {("samples/half/images", 2), ("samples/half/images", 4)}
    model.load_state_dict(half.weights, strict=False)
    for step in (2, 4):
        expected = expected_cells(RectifiedFlow(**OPTIONS), model, rows_of(pictures(), batches[step - 1][:3]), [1.5], 7)
        np.testing.assert_allclose(cells(published["samples/half/images", step].pixels, 3), expected, atol=1)


@pytest.mark.parametrize("eval_every_n", [2, 3])
def test_a_validation_set(eval_every_n, caplog):
    sets = {"other": source(frames=3, seed=1), "dev": source(2, frames=3, seed=2)}
    callback, training = draw(validation_set="dev", **WIDE), {"eval_every_n": eval_every_n}
    published, model, _ = train(callback, steps=6, validation_data=sets, training=training)
    assert {step for _, step in published} == ({2, 4, 6} if eval_every_n == 2 else {4, 6})
    assert ("no batch of 'dev'" in caplog.text) == (eval_every_n == 3)
    expected = expected_cells(RectifiedFlow(**OPTIONS), model, pictures(2, frames=3, seed=2))
    np.testing.assert_allclose(cells(published["samples/regular/clips", 6].pixels, 2), expected, atol=1)


@pytest.mark.parametrize("kind", [EDM, RectifiedFlow])
def test_x0_and_its_errors(kind):
    callback = draw(x0=True, levels=3, sigma_range=(0.1, 10), **WIDE)
    data = pictures(frames=3) | {"length": torch.full([16], 2)}
    loss, training = kind(frame_mask="length", **OPTIONS), {"save_dir": "x0", "gradient_accumulation": 2}
    published, model, batches = train(callback, loss=loss, train_data=drawbar.TensorSource(data), training=training)
    batch = rows_of(data, batches[0][:3])
    clean, noise, estimates = batch["data"], fixed_noise(batch["data"]), []
    for sigma in (0.1, 1, 10):
        if kind is EDM:
            noisy, deviation, level = clean + sigma * noise, math.hypot(sigma, 0.5), math.log(sigma) / 4
            output = model(noisy / deviation, torch.full([3], level), batch["label"], batch["edges"])
            estimates.append((0.25 / deviation**2 * noisy + 0.5 * sigma / deviation * output).detach()[:, :2])
        else:
            time = sigma / (1 + sigma)
            noisy = (1 - time) * clean + time * noise
            output = model(noisy, torch.full([3], time), batch["label"], batch["edges"])
            estimates.append((noisy - time * output).detach()[:, :2])
    errors = [(estimate - clean[:, :2]).square().mean().item() for estimate in estimates]
    np.testing.assert_allclose(published["x0/regular/clips_error", 2].rows, np.c_[[0.1, 1, 10], errors], rtol=1e-4)
    logged = [read_metrics("x0")[-1][f"x0/regular/clips/mse_at_sigma_{sigma}"] for sigma in (0.1, 1, 10)]
    assert logged == pytest.approx(errors, rel=1e-4)
    expected = np.concatenate([shades(each[:, :2]) for each in (clean, batch["edges"], *estimates)], axis=1)
    np.testing.assert_allclose(cells(published["x0/regular/clips", 2].pixels, 3), expected, atol=1)


def test_drawing_leaves_no_trace():
    _, plain, _ = train(steps=5)
    _, watched, _ = train(draw(every_n=1), draw(x0=True, batch="current"), draw(weights="half"), Halved(), steps=5)
    tiny.assert_same_weights(watched, plain)


@pytest.mark.parametrize("stop_after", [2, 3, 6])
def test_the_fixed_batch_survives_a_resume(stop_after):
    def run(save_dir, **options):  # a sample a step, so that the batch is still filling at the early stops
        training = {"save_dir": save_dir, "global_batch_size": 1}
        return train(draw(samples=5, every_n=8), steps=8, training=training, **options)[0]

    run("broken", stop_after=stop_after)
    resumed, whole = (run(name)["samples/regular/video", 8].frames for name in ("broken", "whole"))
    np.testing.assert_array_equal(resumed, whole)


def test_another_control_after_a_resume_takes_a_new_batch():
    data = pictures(frames=3) | {"depth": torch.zeros(16, 4, 4)}
    keys = {"steps": 4, "training": {"save_dir": "run"}, "train_data": drawbar.TensorSource(data)}
    train(draw(), stop_after=2, **keys)
    published, _, batches = train(draw(control="depth", **WIDE), **keys)
    found = cells(published["samples/regular/clips", 4].pixels, 3)
    np.testing.assert_array_equal(found[:, :3], shades(data["data"][batches[0][:3]]))
    assert (found[:, 3] == 128).all()


class Alternate:
    def bind(self, sizes, seed):
        self.names = list(sizes)

    def choose(self, step, size, carry):
        return drawbar.MixerChoice(self.names[step % len(self.names)])


def test_images_and_clips_of_several_lengths():
    sources = {"stills": source(), "long": source(frames=5), "short": source(frames=2)}
    callbacks = draw(every_n=3, samples=6), draw(every_n=3, source="short", name="short")
    published, _, _ = train(*callbacks, steps=3, train_data=sources, mixer=Alternate())
    names = "samples/regular/images", "samples/regular/clips", "samples/regular/video", "short/clips", "short/video"
    assert set(published) == {(name, 3) for name in names}
    frames = published["samples/regular/video", 3].frames
    assert (len(frames), len(published["short/video", 3].frames)) == (5, 2)
    last_rows = frames[:, -2 * (SIDE + 6) :]
    assert [np.array_equal(frame, last_rows[-1]) for frame in last_rows] == [False, True, True, True, True]


def test_latents_colours_captions_and_frames_after_channels():
    class Model(nn.Linear):
        def forward(self, noisy, level, text):
            assert len(text["words"]) == len(text["tokens"]) == len(noisy)
            return super().forward(noisy) * (1 if self.training else math.nan)

    class Autoencoder(nn.Module):
        def encode(self, pixels):
            return pixels[:, :1, ::3]

        def decode(self, latents):
            return latents.repeat(1, 3, 3, 1, 1)

    clip = torch.tensor([1.0, 0, -1])[:, None, None, None].expand(3, 6, 4, 4)
    data = [(clip, {"words": f"clip {n}", "tokens": torch.ones(5)}) for n in range(8)]
    loss = EDM(frame_dim=2, autoencoder="vae", conditions={"text": 1})
    published, _, _ = train(draw(), model=Model(4, 4), loss=loss, train_data=data, frozen={"vae": Autoencoder()})
    frames = published["samples/regular/video", 2].frames
    assert frames[:, -20, [20, 80]].tolist() == [[[255, 128, 0], [255, 0, 255]]] * 6  # NaN is magenta


def test_two_callbacks_of_one_name_are_refused():
    with pytest.raises(drawbar.ConfigError, match="name: another callback also publishes 'samples/regular'"):
        train(draw(), draw(seed=1))


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"weights": "ema"}, {}, "no component offers weights named 'ema'"),
        ({"control": "edge"}, {}, "c0.control: in the batch, there is no field 'edge'. Did you mean 'edges'"),
        ({"control": "label", "batch": "current"}, {}, "c0.control: can only draw batches of images or clips"),
        ({"conditioning_frames": 1}, {}, "c0.conditioning_frames: needs a loss that trains with"),
        ({"guidance": [1, 2]}, {"loss": EDM()}, "c0.guidance: can only be 1"),
        ({"validation_set": "dev"}, {}, "c0.validation_set: the config has no 'dev'"),
        ({"source": "clip"}, {"train_data": {"clips": source()}}, "c0.source: .*Did you mean 'clips'"),
        ({}, {"loss": tiny.masked_loss}, "c0: needs the loss `edm` or `rectified_flow`"),
        ({"guidance": []}, {}, "guidance: must be a list of at least one"),
        ({"sigma_range": (0, 1)}, {}, "sigma_range: must be two numbers above 0"),
        ({"validation_set": "dev", "batch": "current"}, {}, "validation_set: cannot be given together"),
    ],
)
def test_mistakes_show_in_the_first_step(options, keys, message):
    with pytest.raises(drawbar.DrawbarError, match=message):
        train(draw(every_n=5000, **options), steps=5000, stop_after=1, **keys)


def test_each_row_is_labelled_with_its_conditions(monkeypatch):
    texts, text = [], PIL.ImageDraw.ImageDraw.text
    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", lambda *given: texts.append(given[2]) or text(*given))
    _, _, batches = train(draw(), frames=None)
    expected = [f"label: {label}" for label in pictures(frames=None)["label"][batches[0][:3]].tolist()]
    assert [each for each in texts if each.startswith("label")] == expected


def test_a_second_fit_of_one_trainer_keeps_no_sample_twice():
    published, seen = Published(), tiny.Seen()
    keys = {"model": Denoiser(), "loss": RectifiedFlow(**OPTIONS), "train_data": source()}
    trainer = tiny.trainer(
        4, {"save_dir": "run", "global_batch_size": 1}, callbacks=[draw(samples=4, **WIDE), published, seen], **keys
    )
    trainer.fit(stop_after=2)
    trainer.fit()
    truth = cells(published.artifacts["samples/regular/images", 4].pixels, 4)[:, :1]
    np.testing.assert_array_equal(truth, shades(pictures()["data"][[row for (row,) in seen.batches]]))
