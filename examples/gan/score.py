"""Scores a run of gan.yaml beside the same GAN trained by a plain torch loop."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from recipe import GAN, critic_loss, generator_loss, read_digits
from sklearn.neural_network import MLPClassifier
from torch import Tensor

import drawbar


def plain_loop(images: Tensor, steps: int, batch_size: int, seed: int) -> GAN:
    torch.manual_seed(seed)
    model = GAN()
    turns = []
    for loss, part in ((critic_loss, model.critic), (generator_loss, model.generator)):
        optimizer = torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999), fused=True)
        turns.append((loss, part, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)))
    order = torch.cat([torch.randperm(len(images)) for _ in range(steps * batch_size // len(images) + 1)])
    for rows in order.split(batch_size)[:steps]:
        for loss, part, optimizer, scheduler in turns:
            model.requires_grad_(False).zero_grad()
            part.requires_grad_(True)
            loss(model, {"image": images[rows]}).backward()
            optimizer.step()
            scheduler.step()
    return model


class Judge:
    """A digit classifier that has seen half of the real digits. The other half is what samples are compared with."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.classifier = MLPClassifier([64], early_stopping=True, random_state=0)
        self.classifier.fit(images[::2].flatten(1).numpy(), labels[::2].numpy())
        self.real = self.features(images[1::2])

    def features(self, images: Tensor) -> np.ndarray:
        hidden = images.flatten(1).double().numpy() @ self.classifier.coefs_[0] + self.classifier.intercepts_[0]
        return hidden.clip(min=0)

    def frechet_distance(self, images: Tensor) -> float:
        ours = self.features(images)
        one, other = np.cov(ours.T), np.cov(self.real.T)
        cross = np.sqrt(np.linalg.eigvals(one @ other).real.clip(min=0)).sum()
        return float(np.square(ours.mean(0) - self.real.mean(0)).sum() + np.trace(one + other) - 2 * cross)

    def rarest_digit(self, images: Tensor) -> float:
        """Its share, which is 0 if the generator has lost a digit."""
        return np.bincount(self.classifier.predict(images.flatten(1).numpy()), minlength=10).min() / len(images)


@torch.no_grad()
def samples_of(model: GAN) -> Tensor:
    torch.manual_seed(0)
    return model.eval().sample(2500)


def score(save_dir: Path) -> dict[str, tuple[float, float]]:
    training = yaml.safe_load((save_dir / "config.yaml").read_text())["training"]
    images, labels = read_digits()
    drawbar.load_weights(trained := GAN(), save_dir)
    began = time.perf_counter()
    by_hand = plain_loop(images, training["num_train_steps"], training["global_batch_size"], training["seed"])
    print(f"The plain loop took {time.perf_counter() - began:.0f} s.")
    sets = {"real digits": images[::2], "Drawbar": trained, "plain loop": by_hand, "untrained": GAN()}
    sets = {name: each if isinstance(each, Tensor) else samples_of(each) for name, each in sets.items()}
    judge = Judge(images, labels)
    return {name: (judge.frechet_distance(each), judge.rarest_digit(each)) for name, each in sets.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("save_dir", nargs="?", type=Path, default=Path("runs/gan"))
    scores = score(parser.parse_args().save_dir)
    print(f"{'':<12}{'Fréchet distance':>18}{'rarest digit':>14}")
    for name, (distance, share) in scores.items():
        print(f"{name:<12}{distance:>18.2f}{share:>14.1%}")
