"""A loss that makes up per-frame losses and writes them down, and the statistics of those by plain NumPy."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import drawbar
from harness import read_metrics

SKIPPED = (3, 9, 10)
CONFIG = {
    "include": ["preset:log_sigma_loss"],
    "model": "frame_losses:model",
    "loss": "frame_losses:Loss",
    "train_data": {"use": "frame_losses:numbers", "shuffle": False},
    "callbacks": {"frame_loss": {"log_multiple": 2, "save_multiple": 4}, "sigma_loss": {"plot_multiple": 4}},
    "training": {
        "save_dir": "run",
        "device": "cpu",
        "num_train_steps": 15,
        "global_batch_size": 40,
        "gradient_accumulation": 2,
        "train_log_every_n": 2,
    },
}


def write_config():
    Path("config.json").write_text(json.dumps(CONFIG))
    return "config.json"


def model():
    return torch.nn.Linear(1, 1)


def numbers():
    return drawbar.TensorSource(torch.arange(10_000))


class Loss:
    """Micro-batches differ in kind, frames, mask and the shape of sigma. Steps 5 and 6 have no video."""

    def __call__(self, model, batch, context):
        step, random = context.step + 1, np.random.default_rng(int(batch[0]))
        is_video = bool(random.random() < 0.7) and step not in (5, 6)
        shape = len(batch), int(random.integers(1, 5)) if is_video else 1
        sigma = random.lognormal(-1, 0.5, shape if random.random() < 0.5 else (len(batch), 1)).astype("float32")
        loss = (random.lognormal(0, 0.3, shape) * (1 + np.arange(shape[1])) / (1 + sigma)).astype("float32")
        scored = random.random(shape) < random.choice([0.6, 1])
        outputs = {"frame_loss": torch.tensor(loss), "sigma": torch.tensor(sigma).squeeze(1), "is_video": is_video}
        if not scored.all():
            outputs["frame_mask"] = torch.tensor(scored)
        kind, sigma = "video" if is_video else "image", np.broadcast_to(sigma, shape)
        self.latest = [[step, kind, int(f), float(sigma[s, f]), float(loss[s, f])] for s, f in np.argwhere(scored)]
        total = model.weight.sum() * (math.nan if step in SKIPPED else len(batch))
        return drawbar.LossResult(total=total, weight=len(batch), outputs=outputs)

    @drawbar.hookimpl
    def on_step_start(self):
        self.frames = []

    @drawbar.hookimpl
    def on_batch_end(self):
        self.frames += self.latest  # a rank without samples runs the loss too, but does not get here

    @drawbar.hookimpl
    def on_step_end(self, run):
        Path(f"{run.save_dir}/seen-{run.step}-{run.rank}").write_text(json.dumps(self.frames))


def windows(save_dir, every, last):
    """For each step that closes a window: `{kind: rows of frame, sigma and loss}`."""
    seen = [row for file in Path(save_dir).glob("seen-*") for row in json.loads(file.read_text())]
    ends = sorted({*range(every, last, every), last})
    for start, end in zip([0, *ends], ends, strict=False):
        rows = [row for row in seen if start < row[0] <= end and row[0] not in SKIPPED]
        yield end, {kind: np.array([row[2:] for row in rows if row[1] == kind]) for kind in {row[1] for row in rows}}


def groups(values, keys):
    return [(int(key), values[keys == key]) for key in np.unique(keys)]


def close(value):
    return pytest.approx(value, rel=1e-9, abs=1e-7)


def moments(values):
    return {"mean": close(values[:, 2].mean()), "mean_square": close((values[:, 2] ** 2).mean())}


def summary(values):
    loss = values[:, 2]
    q1, median, q3 = (pytest.approx(value, rel=0.024) for value in np.percentile(loss, [25, 50, 75]))
    metrics = close(loss.mean()), close(loss.std()), loss.min(), q1, median, q3, loss.max()
    return dict(zip(["mean", "std", "min", "q1", "median", "q3", "max"], metrics, strict=True))


def summary_with_sigma(values):
    logs = np.log(values[:, 1])
    return summary(values) | {"log_sigma_mean": close(logs.mean()), "log_sigma_std": close(logs.std())}


def frame_table(values):
    return [{"frame": frame, "count": len(own), **moments(own)} for frame, own in groups(values, values[:, 0])]


def sigma_table(values):
    return [
        {"frame": frame, "sigma_from": close(10 ** (place / 8)), "sigma_to": close(10 ** ((place + 1) / 8))}
        | {"count": len(own), **summary(own)}
        for frame, of_frame in groups(values, values[:, 0])
        for place, own in groups(of_frame, np.floor(8 * np.log10(of_frame[:, 1])))
    ]


def assert_logged_what_was_seen(save_dir="run", last=15):
    """Every metric and table of `CONFIG`, and nothing else."""
    rows = {row["step"]: row for row in read_metrics(save_dir)}
    for name, every, metrics, table in [
        ("frame_loss", 4, moments, frame_table),
        ("sigma_loss", 2, summary_with_sigma, sigma_table),
    ]:
        expected = {step: {} for step in rows}
        for step, kinds in windows(save_dir, every, last):
            video = kinds.get("video", np.empty((0, 3)))
            frames = {f"video/frame_{frame}": own for frame, own in groups(video, video[:, 0])}
            for group, values in (kinds | frames).items():
                expected[step] |= {f"{name}/{group}/{metric}": value for metric, value in metrics(values).items()}
        assert len(expected[last]) > 2
        for step, row in rows.items():
            logged = {key: value for key, value in row.items() if key.startswith(name)}
            assert logged == expected[step], f"step {step}: {logged} is not {expected[step]}"

        folder, tables = Path(save_dir, "artifacts", name), {}
        for file in folder.glob("*/table/*.json"):
            content = json.loads(file.read_text())
            named = [dict(zip(content["columns"], row, strict=True)) for row in content["rows"]]
            tables[int(file.stem[5:]), file.parts[-3]] = named
        published = windows(save_dir, 8, last)
        assert tables == {(step, kind): table(values) for step, kinds in published for kind, values in kinds.items()}
