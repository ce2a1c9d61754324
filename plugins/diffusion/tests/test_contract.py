import pytest

from contracts import assert_offers_only, each
from drawbar import testing

CONDITIONS = {"conditions": {"label": "label", "control": "edges"}, "unconditional": {"label": 3}}
LOSSES = {"edm": CONDITIONS, "rectified_flow": CONDITIONS | {"conditioning_frames": [0, 1], "noise_per_frame": True}}
CALLBACKS = {
    "draw_samples": {"every_n": 4, "steps": 2, "samples": 2, "guidance": [2]},
    "frame_loss": {"log_multiple": 2},
    "sigma_loss": {"log_multiple": 2},
}
PRESETS = {
    "log_sigma_loss": {},
    # The EMA is another plugin's, so other named weights replace it.
    "viz_online_sampling": {"ema": "diffusion_recipe:Halved", "samples_ema": {"weights": "half"}},
}
CLIPS = {"model": "diffusion_recipe:Denoiser", "train_data": {"use": "diffusion_recipe:source", "frames": 2}}
RUN = CLIPS | {"loss": {"use": "rectified_flow"} | CONDITIONS}


def test_no_component_is_left_out():
    assert_offers_only("drawbar-diffusion", losses=LOSSES, callbacks=CALLBACKS, presets=PRESETS)


@pytest.mark.slow
@each(LOSSES)
def test_loss(entry):
    testing.check_loss(entry, **CLIPS)


@pytest.mark.slow
@each(CALLBACKS)
def test_callback(entry):
    data = {"train_data": "diffusion_recipe:source"} if entry["use"] == "sigma_loss" else {}  # half as much to plot
    testing.check_callback(entry, ignore=["_first_step"], **RUN | data)  # where this process began


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_preset(name):
    testing.check_preset(name, callbacks=PRESETS[name], **RUN)
