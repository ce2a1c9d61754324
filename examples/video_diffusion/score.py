"""Samples clips from a trained stage, and has a classifier of real frames say which digits they show."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import webdataset
from recipe import Controlled, UNet, with_edges
from sklearn.svm import SVC

import drawbar
from drawbar_diffusion import RectifiedFlow, Sampler


def read(folder: Path, field: str, count: int) -> list[dict[str, torch.Tensor]]:
    """A batch for each aspect ratio."""
    shards = webdataset.WebDataset([str(path) for path in sorted(folder.glob("*.tar"))], shardshuffle=False)
    by_shape = defaultdict(list)
    for sample in shards.decode("l8").rename(pixels=field, label="cls").slice(count):
        by_shape[sample["pixels"].shape].append(with_edges(sample))
    return [torch.utils.data.default_collate(samples) for samples in by_shape.values()]


def centred(batches: list[torch.Tensor]) -> np.ndarray:
    """Each frame as a row: the square around its ink, so that the classifier need not learn every place."""
    rows = []
    for frames in batches:
        places = np.indices(frames.shape[-2:])
        for ink in (frames.clamp(-1, 1).flatten(0, -3).numpy() + 1) / 2:
            middle = (places * ink).sum((1, 2)) / max(ink.sum(), 1e-6)
            rows.append(np.roll(ink, np.round(len(ink) / 2 - middle).astype(int), (0, 1))[:, : len(ink)].ravel())
    return np.array(rows)


def score(runs: Path, shards: Path, count: int) -> None:
    images, clips = read(shards / "images", "png", 4500), read(shards / "held_out", "npy", count)
    image_labels, labels = (torch.cat([batch["label"] for batch in each]).numpy() for each in (images, clips))
    classifier = SVC(C=10).fit(centred([batch["data"] for batch in images]), image_labels)

    def report(name: str, samples: list[torch.Tensor]) -> None:
        right = classifier.predict(centred(samples)).reshape(len(labels), -1) == labels[:, None]
        errors = [(each - batch["data"]).square().flatten() for each, batch in zip(samples, clips, strict=True)]
        error = torch.cat(errors).mean()
        print(f"{name:<20} frames right {right.mean():6.1%}   clips right {right.all(1).mean():6.1%}   mse {error:.3f}")

    report("real", [batch["data"] for batch in clips])
    for stage, model, control in (("base", UNet(), {}), ("control", Controlled(), {"control": "edges"})):
        drawbar.load_weights(model.eval(), runs / stage, weights="ema")
        loss = RectifiedFlow(shift=3, conditions={"label": "label"} | control, unconditional={"label": 10})
        for guidance in (1, 3):
            torch.manual_seed(0)
            sample = Sampler(loss, steps=8, guidance=guidance)
            report(f"{stage}, guidance {guidance}", [sample(model, batch) for batch in clips])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/video_diffusion"))
    parser.add_argument("--shards", type=Path, default=Path("runs/moving_digits"))
    parser.add_argument("--count", type=int, default=200, help="how many held-out clips to draw samples for")
    score(**vars(parser.parse_args()))
