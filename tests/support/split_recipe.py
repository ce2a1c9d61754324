"""A small float64 language model for tensor parallelism, with every kind of layer that can be split."""

import copy
import json
import random
import shutil
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import drawbar

VOCABULARY, WIDTH = 22, 8
PLAN = {
    "tokens": "rowwise",
    "positions": "colwise",
    "bag": "rowwise",
    "blocks.*.attention.qkv": "colwise",
    "blocks.*.attention.out": "rowwise",
    "blocks.*.mlp.0": "colwise",
    "blocks.*.mlp.2": "rowwise",
    "head": "colwise",
}


def write_config(name="run", **changes):
    training = {"save_dir": name, "num_train_steps": 4, "global_batch_size": 7, "max_grad_norm": 0.3, "device": "cpu"}
    training |= {"train_log_every_n": 3, **changes.pop("training", {})}
    rows = {"use": "split_recipe:rows"}
    config = {
        "model": "split_recipe:build",
        "loss": "split_recipe:Loss",
        "train_data": rows,
        "validation_data": {"dev": rows | {"size": 9}},
        "optimizer": {"use": "adamw", "lr": 0.02, "eps": 1e-3},
        "training": training,
    }
    shutil.copy(__file__, ".")
    Path(f"{name}.json").write_text(json.dumps(config | changes))
    return f"{name}.json"


class Attention(nn.Module):
    """A whole parameter acts on each rank's own heads."""

    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.RMSNorm(2), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3, 2)).transpose(1, 2).unbind(3)
        return self.out(((self.norm(q) @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 10), activation, nn.Linear(10, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Net(nn.Module):
    """The second MLP's softmax needs all columns, and the head shares the embedding's weight."""

    def __init__(self, dropout):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH, padding_idx=12), nn.Embedding(5, WIDTH)
        self.bag = nn.EmbeddingBag(VOCABULARY, WIDTH, padding_idx=3)
        self.blocks = nn.ModuleList(map(Block, [nn.Dropout(dropout) if dropout else nn.GELU(), nn.Softmax(-1)]))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.tokens.weight

    def embed(self, tokens):
        return self.tokens(tokens) + self.positions(torch.arange(5)) + self.bag(tokens).unsqueeze(1)

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        return self.head(self.encode(self.embed(tokens)))


class NoisyAttention(nn.Module):
    """One dropout module sees whole tensors and each rank's heads. The kernel's own dropout cannot be split."""

    def __init__(self, in_kernel):
        super().__init__()
        self.qkv, self.drop, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(0.3), nn.Linear(WIDTH, WIDTH)
        self.in_kernel = in_kernel

    def forward(self, x):
        q, k, v = self.qkv(self.drop(x)).unflatten(-1, (-1, 3, 2)).transpose(1, 2).unbind(3)
        if self.in_kernel:
            heads = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.001 * self.training)
        else:
            heads = self.drop((q @ k.mT).softmax(-1)) @ v
        return self.drop(self.out(heads.transpose(1, 2).flatten(2)))


def noisy():
    model = Net(0.5)
    model.blocks[0].attention, model.blocks[1].attention = NoisyAttention(False), NoisyAttention(True)
    return model.double()


def build(dropout: float = 0.0, double: bool = True):
    return Net(dropout).double() if double else Net(dropout)


def rows(size: int = 30):
    tokens, targets = torch.randint(VOCABULARY, (2, size, 5), generator=torch.Generator().manual_seed(size))
    return drawbar.TensorSource({"tokens": tokens, "targets": targets.where(targets > 2, -100)})


class Loss:
    per_micro_batch = True  # spares the tests the check of a split batch

    def __call__(self, model, batch):
        logits, targets = model(batch["tokens"]), batch["targets"]
        total = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum", label_smoothing=0.1)
        metrics = {"accuracy": (logits.argmax(-1) == targets).sum()}
        if torch.is_grad_enabled() and getattr(logits, "is_gathered", bool)():
            raise AssertionError("the logits were gathered")
        return drawbar.LossResult(total=total, weight=(targets >= 0).sum(), metrics=metrics, outputs={"logits": logits})


def gathering(model, batch, context):
    """Contrastive over all ranks' samples, with a gradient penalty."""
    inputs = model.embed(batch["tokens"])
    left, right = model.encode(inputs)[:, :2].unbind(1)
    total = functional.cross_entropy(left @ context.all_gather(right).T, torch.arange(len(left)), reduction="sum")
    if context.training and torch.is_grad_enabled():
        total = total + torch.autograd.grad(left.sum(), inputs, create_graph=True)[0].square().sum()
    return drawbar.LossResult(total=total, weight=len(left))


gathering.couples_samples = True


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def unusual(model, batch):
    """It passes logits to a function of its own, writes through a view of them, and calls a layer of a pair alone."""
    tokens, alone = batch["tokens"], model.blocks[0].mlp[0](model.embed(batch["tokens"])).square().mean()
    (logits := model(tokens)).view(-1, VOCABULARY)[:, 3] = -5.0
    entropy = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    return entropy + alone + Reversed.apply(model(tokens)).tanh().mean()


class Unseeded:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return rows()[random.SystemRandom().randrange(30)]


class ChecksACopy:
    @drawbar.hookimpl
    def on_train_end(self, run):
        twin, tokens = copy.deepcopy(run.model), torch.ones(2, 5, dtype=torch.int64)
        with torch.no_grad():
            assert twin(tokens).equal(run.model(tokens))
            twin.blocks[0].mlp[0].weight.mul_(2)
            assert not twin(tokens).equal(run.model(tokens))


class LogitSum:
    def reset(self):
        self.total = 0.0

    def update(self, batch, result):
        self.total += result.outputs["logits"].abs().sum().item()

    def compute(self, gather):
        return sum(gather(self.total))


def predict(model, batch):
    return {"top": model(batch["tokens"]).logsumexp(-1).sum(1)}
