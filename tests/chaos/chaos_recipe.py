"""The model, data and callback that job.yaml names."""

import io
import random
import tarfile

import numpy as np
import torch
from torch import nn

import drawbar
import probe
from plans import BASE_CHANGES_AT

WIDTH = 16


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.2))


class Network(nn.Module):
    """With enough `rows`, its frozen base goes to files that the checkpoints share."""

    def __init__(self, rows: int = 8, double: bool = False):
        super().__init__()
        self.base = nn.Linear(3, WIDTH).requires_grad_(False)
        self.table = nn.Parameter(torch.rand(rows, WIDTH), requires_grad=False)
        self.block, self.head = Block(), nn.Linear(WIDTH, 1)
        self.to(torch.float64 if double else torch.float32)

    def forward(self, x):
        return self.head(self.block(self.base(x.to(self.table.dtype)) + self.table.mean(0)))


def noisy_loss(model, batch):
    errors = model(batch["x"]) - batch["y"] + 0.01 * (np.random.randn() + random.gauss(0, 1))
    return drawbar.LossResult(total=errors.square().sum(), weight=len(errors), metrics={"mae": errors.abs().sum()})


noisy_loss.per_micro_batch = True  # the check of a split batch would be much of each start


def predict(model, batch):
    probe.tell("predicting")
    return {"y": model(batch["x"])}


class Points:
    def __init__(self, size: int, seed: int):
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.x[index].sum(0, keepdim=True)}


def augment(sample):
    x = torch.tensor(sample["json"])
    return {"x": x + 0.1 * (torch.randn(3) + np.random.rand() + random.random()), "y": x.sum(0, keepdim=True)}


def write_shards(folder):
    """Few enough samples that a run crosses epochs. The compressed ones are read through the cache."""
    folder.mkdir()
    names = [*(f"plain-{number}.tar" for number in range(3)), *(f"packed-{number}.tar.gz" for number in range(2))]
    for seed, name in enumerate(names):
        with tarfile.open(folder / name, "w:gz" if name.endswith("gz") else "w") as shard:
            for number, x in enumerate(Points(23 + seed, 10 + seed).x):
                member = tarfile.TarInfo(f"{seed}-{number}.json")
                member.size = len(content := str(x.tolist()).encode())
                shard.addfile(member, io.BytesIO(content))


class Diary:
    """Has state that the ranks share and state of each rank's own, and shows both in metrics and artifacts."""

    def __init__(self, same_on_all_ranks: bool = False):
        """With `micro_batch_size`, hooks draw the same on every rank."""
        self.losses, self.drawn, self._is_shared = [], torch.zeros(()), same_on_all_ranks

    @drawbar.hookimpl
    def on_step_end(self, run):
        self.drawn += torch.rand(())
        if is_heard := run.rank == 0 or not self._is_shared:
            run.record("train/drawn", self.drawn)
        if run.step == BASE_CHANGES_AT:
            run.model.table.data.mul_(0.5)
        if run.step % 5 == 0 and is_heard:
            run.publish(drawbar.Text(f"drawn/{run.rank}", repr(self.drawn.item())))

    @drawbar.hookimpl
    def on_eval(self, run, name, metrics):
        self.losses.append([run.step, metrics["loss"]])
        if name == "packed" and run.mode == "train":
            run.publish(drawbar.Table("losses", ["step", "loss"], self.losses))

    def state_dict(self):
        return {"losses": self.losses} | ({"drawn": self.drawn} if self._is_shared else {})

    def load_state_dict(self, state):
        self.losses, self.drawn = state["losses"], state.get("drawn", self.drawn)

    def rank_state_dict(self):
        return {"drawn": self.drawn}

    def load_rank_state_dicts(self, states):
        self.drawn = self.drawn if self._is_shared else sum(state["drawn"] for state in states)
