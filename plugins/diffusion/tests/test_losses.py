"""The losses against the papers' formulas, worked out from what the model was called with."""

import math

import pytest
import torch
from torch import nn

import drawbar
from diffusion_recipe import over
from drawbar_diffusion import EDM, RectifiedFlow

LOSSES = pytest.mark.parametrize("kind", [EDM, RectifiedFlow])
IMAGES, VIDEOS = (5, 2, 3, 4), (5, 6, 2, 3, 4)


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, values, level, **conditions):
        self.values, self.level, self.conditions = values, level, conditions
        self.output = (self.gain * values).sin()
        return self.output


def data(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64)


def context(training=True, **frozen):
    return drawbar.LossContext(step=0, training=training, source=None, frozen=frozen, all_gather=lambda rows: rows)


def by_the_paper(loss, spy, clean):
    """Squared errors, sigma, and the noise that must have been added."""
    if isinstance(loss, EDM):
        sigma, sigma_data = over((4 * spy.level).exp(), clean), loss.sigma_data
        c_in = 1 / (sigma**2 + sigma_data**2).sqrt()
        c_skip = sigma_data**2 / (sigma**2 + sigma_data**2)
        c_out = sigma * sigma_data / (sigma**2 + sigma_data**2).sqrt()
        weight = (sigma**2 + sigma_data**2) / (sigma * sigma_data) ** 2
        noisy = spy.values / c_in
        return weight * (c_skip * noisy + c_out * spy.output - clean) ** 2, sigma, (noisy - clean) / sigma
    time = over(spy.level / loss.time_scale, clean)
    noise = (spy.values - (1 - time) * clean) / time
    return (spy.output - (noise - clean)) ** 2, time / (1 - time), noise


@pytest.mark.parametrize(
    "make", [EDM, lambda **o: EDM(sigma_data=1.3, **o), lambda **o: RectifiedFlow(time_scale=9, **o)]
)
@pytest.mark.parametrize(("shape", "per_frame"), [(IMAGES, False), (IMAGES, True), (VIDEOS, False), (VIDEOS, True)])
def test_value_gradient_and_outputs(make, shape, per_frame):
    loss, spy, clean = make(noise_per_frame=per_frame), Spy(), data(*shape)
    result = loss(spy, {"data": clean})
    errors, sigma, _ = by_the_paper(loss, spy, clean)
    torch.testing.assert_close(result.total / result.weight, errors.mean())
    (own,), (expected,) = (torch.autograd.grad(x, spy.gain, retain_graph=True) for x in (result.total, errors.mean()))
    torch.testing.assert_close(own / result.weight, expected)
    outputs, is_video = result.outputs, shape == VIDEOS
    assert outputs.keys() == {"frame_loss", "sigma", "is_video"}
    assert outputs["is_video"] is is_video
    assert not outputs["frame_loss"].requires_grad
    torch.testing.assert_close(outputs["frame_loss"], errors.mean((-1, -2, -3)).reshape(5, -1))
    torch.testing.assert_close(outputs["sigma"], sigma.reshape((5, 6) if is_video and per_frame else 5))


@pytest.mark.parametrize(
    ("loss", "mean", "deviation"),
    [
        (EDM(), -1.2, 1.2),
        (EDM(p_mean=0.5, p_std=2), 0.5, 2),
        (RectifiedFlow(), 0, 1),
        (RectifiedFlow(logit_mean=-1, logit_std=0.5, shift=3), math.log(3) - 1, 0.5),
        (RectifiedFlow(times="uniform"), 0, math.pi / math.sqrt(3)),  # the logistic distribution
    ],
)
def test_distributions_of_level_and_noise(loss, mean, deviation):
    spy, clean = Spy(), data(40_000, 1, 1, 1)
    log_sigma = loss(spy, clean).outputs["sigma"].log()
    noise = by_the_paper(loss, spy, clean)[2]
    assert (log_sigma.mean().item(), log_sigma.std().item()) == pytest.approx((mean, deviation), abs=0.04)
    moments = noise.mean().item(), noise.std().item(), (noise * clean).mean().item()
    assert moments == pytest.approx((0, 1, 0), abs=0.02)


@LOSSES
def test_padding_and_conditioning_frames_are_not_scored(kind):
    loss, spy, clean = kind(frame_mask="length", conditioning_frames=2), Spy(), data(*VIDEOS)
    length, frame = torch.tensor([6, 4, 2, 1, 0]), torch.arange(6)
    real, given = frame < length[:, None], frame < torch.tensor([2, 2, 1, 0, 0])[:, None]
    result = loss(spy, {"data": clean.masked_fill(over(~real, clean), math.nan), "length": length})
    assert torch.equal(result.outputs["frame_mask"], real & ~given)
    assert result.weight == 8
    torch.testing.assert_close(result.total / 8, by_the_paper(loss, spy, clean)[0][real & ~given].mean())
    assert torch.autograd.grad(result.total, spy.gain)[0].isfinite()
    scale, level = (math.hypot(0.5, 0.002), math.log(0.002) / 4) if kind is EDM else (1, 0)
    torch.testing.assert_close(spy.values[given] * scale, clean[given])
    assert spy.level[given].tolist() == pytest.approx([level] * 5)


def test_conditioning_frames_by_chance_or_from_the_batch():
    clean = data(3000, 4, 1, 1, 1)
    scored = EDM(conditioning_frames=[0, 0, 2])(Spy(), clean).outputs["frame_mask"]
    assert scored.double().mean(0).tolist() == pytest.approx([2 / 3, 2 / 3, 1, 1], abs=0.03)
    known = torch.rand(3000, 4) < 0.5
    result = EDM(conditioning_frames="known")(Spy(), {"data": clean, "known": known})
    assert torch.equal(result.outputs["frame_mask"], ~known)


def test_images_need_no_frame_fields():
    result = EDM(frame_mask="length", conditioning_frames=1)(spy := Spy(), {"data": data(*IMAGES)})
    assert (result.weight, spy.level.shape) == (5, (5,))


@LOSSES
def test_frames_after_channels(kind):
    loss, spy, clean = kind(frame_dim=2, noise_per_frame=True, conditioning_frames=1), Spy(), data(5, 2, 6, 3, 4)
    result = loss(spy, (clean,))
    spy.values, spy.output = spy.values.transpose(1, 2), spy.output.transpose(1, 2)
    errors = by_the_paper(loss, spy, clean.transpose(1, 2))[0]
    torch.testing.assert_close(result.outputs["frame_loss"][:, 1:], errors.mean((2, 3, 4))[:, 1:])


def test_conditions_are_dropped_together_and_only_in_training():
    fields = {"label": "class", "text": "text", "control": "edges"}
    loss = EDM(conditions=fields, unconditional={"label": 10, "text": "empty"}, condition_dropout=0.25)
    batch = {"data": data(4000, 1), "class": torch.arange(4000) % 10, "edges": torch.rand(4000, 2)}
    batch |= {"text": torch.rand(4000, 3), "empty": -torch.ones(4000, 3)}
    loss(spy := Spy(), batch, context())
    dropped = spy.conditions["label"] == 10
    assert dropped.double().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(spy.conditions["label"][~dropped], batch["class"][~dropped])
    assert torch.equal(spy.conditions["text"], torch.where(dropped[:, None], -1.0, batch["text"]))
    assert spy.conditions["control"] is batch["edges"]
    loss(spy, batch, context(training=False))
    assert spy.conditions["label"] is batch["class"]


def test_an_autoencoder_moves_the_loss_to_its_latents():
    autoencoder = nn.Module()
    autoencoder.encode = lambda pixels: 3 * pixels[:, ::2]
    loss, spy, clean = EDM(autoencoder="vae"), Spy(), data(*VIDEOS)
    result = loss(spy, clean, context(vae=autoencoder))
    torch.testing.assert_close(result.total / 15, by_the_paper(loss, spy, 3 * clean[:, ::2])[0].mean())


@LOSSES
def test_half_precision_data_is_scored_in_full(kind):
    result = kind()(lambda values, level: values.half(), data(64, 3, 32, 32).half())
    assert result.total.dtype == result.outputs["sigma"].dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma_data": 0}, "sigma_data: must be a finite number above 0"),
        ({"sigma_max": 0.001}, "sigma_max: must be above sigma_min"),
        ({"condition_dropout": 10}, "condition_dropout: must be between 0 and 1"),
        ({"conditioning_frames": []}, "conditioning_frames: must be 0 or more"),
        ({"conditions": {"label": "y"}, "unconditional": {"lable": 0}}, "unconditional.lable: .*mean 'label'"),
        ({"data": "video"}, "loss.data: in the batch, there is no field 'video'"),
        ({"data": "bytes"}, "loss.data: expected .* floats.*got uint8"),
        ({"frame_mask": "bytes"}, r"loss.frame_mask: expected a flag for each frame, \[5, 6\]"),
        ({"conditions": {"text": "words"}, "unconditional": {"text": 0}}, "text: only a tensor can be dropped"),
        ({"conditions": {"a": "data"}, "unconditional": {"a": "bytes"}}, "unconditional.a: the field has the shape"),
        ({"autoencoder": "vae"}, "loss.autoencoder: `frozen` has no 'vae'"),
    ],
)
def test_bad_options_are_named(options, message):
    batch = {"data": data(*VIDEOS), "bytes": torch.zeros(IMAGES, dtype=torch.uint8), "words": ["a"] * 5}
    with pytest.raises(drawbar.ConfigError, match=message):
        EDM(**options)(Spy(), batch)


def test_the_models_output_is_checked():
    with pytest.raises(drawbar.ConfigError, match="must keep the shape of its input"):
        EDM()(lambda values, level: values[:, :1], data(*IMAGES))
    with pytest.raises(drawbar.ConfigError, match=r"returns a dict\. Name its field"):
        EDM()(lambda values, level: {"sample": values}, data(*IMAGES))
    named = EDM(predictions="sample")(lambda values, level: {"sample": values}, data(*IMAGES))
    assert named.total == EDM()(lambda values, level: values, data(*IMAGES)).total
