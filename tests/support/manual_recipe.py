"""Stands in for the reader's `recipe.py`: tiny versions of whatever the manual's blocks name."""

import io
import tarfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import drawbar


class Block(nn.Linear):
    pass


def mlp(hidden_dim=8, outputs=2):
    return nn.Sequential(Block(4, hidden_dim), nn.Tanh(), Block(hidden_dim, outputs))


def resnet(depth):
    return mlp(depth, outputs=4)


class Classifier(nn.Module):
    def __init__(self, classes=2, encoder=None, use=None):
        super().__init__()
        self.base, self.norm, self.head = encoder or mlp(outputs=4), nn.LayerNorm(4), nn.Linear(4, classes)

    def forward(self, inputs):
        return self.head(self.norm(self.base(inputs)))


class TwoTowers(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, image, text):
        return super().forward(image), super().forward(text), self.bias[0].exp()


class MyNetwork(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, noisy, level, label=None):
        return super().forward(noisy)


def language_model():
    return nn.Embedding(2, 2)


def trained_model():
    return mlp()


def _fields(size=16, seed=0):
    draws = torch.Generator().manual_seed(seed)
    x, classes = torch.randn(size, 4, generator=draws), torch.arange(size) % 2
    y, tokens = (x[:, :2] > 0).float(), (x > 0).long()
    return {
        **dict.fromkeys(["inputs", "x", "image", "text", "crop_a", "crop_b"], x),
        **dict.fromkeys(["label", "class", "country", "source", "title"], classes),
        **dict.fromkeys(["tokens", "attention_mask"], tokens),
        "targets": y,
        "y": y,
        "mask": y >= 0,
        "weight": torch.ones(size),
        "video": torch.randn(size, 2, 1, 4, 4, generator=draws),
    }


def rows(size=16, seed=0, targets=None, **whatever):
    """`targets` names the field to give under that name."""
    fields = _fields(size, seed)
    if targets == "tasks":
        return drawbar.TensorSource(fields | {"targets": (fields["x"][:, :3] > 0).float()})
    return drawbar.TensorSource(fields | {"targets": fields[targets or "targets"]})


corpus = Code = Prose = Photos = rows


def augment(sample):
    return sample | {"inputs": sample["inputs"] + torch.randn(4)}


def crop(sample):
    return {"inputs": sample["image"][0, 0, :4], "targets": torch.full([2], float(sample["label"]))}


def loss(model, batch):
    return (model(batch["inputs"])[:, :2] - batch["targets"]).square().mean()


def smoothness(model, batch):
    return model(batch["inputs"]).square().mean()


def predict(model, batch):
    return {"scores": model(batch["inputs"])}


def save_rows(path):
    safetensors.torch.save_file({name: _fields()[name] for name in ("inputs", "targets")}, path)


def save_run(save_dir, model, **more):
    training = {"num_train_steps": 1, "save_dir": save_dir}
    drawbar.Trainer(model=model, loss=loss, train_data=rows(), training=training, **more).fit()


def train(config):
    drawbar.from_config(config).fit()


def save_shard(path):
    import PIL.Image

    PIL.Image.new("RGB", (4, 4)).save(image := io.BytesIO(), "png")
    with tarfile.open(path, "w") as shard:
        for name, content in {"0.png": image.getvalue(), "0.cls": b"1"}.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            shard.addfile(member, io.BytesIO(content))


def save_clicks(path):
    header = "impression_id,feature_1,feature_2,feature_3,feature_4,click,like,country"
    Path(path).write_text(f"{header}\na,0.1,0.2,0.3,0.4,1,0,de\nb,0.4,0.3,0.2,0.1,0,1,fr\n")
