"""Small float32 jobs whose every bit must be the same on any number of ranks."""

import torch
import torch.nn.functional as F
from torch import nn

import diffusion_recipe
import drawbar
from update_cases import CASES as RULES

STEPS = 8
FIXED = {"global_batch_size": 13, "micro_batch_size": 2, "deterministic": True, "gradient_accumulation": 1}
TRAINING = {**FIXED, "num_train_steps": STEPS, "device": "cpu", "max_grad_norm": 0.5}
TRAINING |= {"train_log_every_n": 3, "eval_every_n": 4}


def sequences(size=40, seed=0):
    tokens = torch.randint(11, (size, 7), generator=torch.Generator().manual_seed(seed))
    targets = tokens[:, 1:].masked_fill(torch.arange(6) > tokens[:, :1], -100)
    return drawbar.TensorSource({"inputs": tokens[:, :-1], "targets": targets})


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    return nn.Sequential(nn.Embedding(11, 8), layer, nn.Linear(8, 11))


class Stateful(nn.Module):
    """All kinds of state that a forward pass moves, a sparse table, and a layer that few micro-batches reach."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8, sparse=True), nn.BatchNorm1d(6)
        self.rare, self.head = nn.Linear(8, 8), nn.Linear(8, 11)
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.calls, self.generator = 0, torch.Generator().manual_seed(1)

    def forward(self, inputs):
        hidden = self.norm(self.table(inputs)) + torch.rand(8, generator=self.generator)
        hidden = hidden + self.level + self.seen.sum() / 10 + self.calls / 10
        if self.training:
            self.calls += 1
            self.level += hidden.detach().std() / 10
            self.seen = torch.cat([self.seen, hidden.detach().std()[None]])
        is_rare = inputs[:, :1, None] == 3
        return self.head(torch.where(is_rare, self.rare(hidden), hidden) if is_rare.any() else hidden)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class TwoTerms:
    def term_weights(self, batch):
        return {"fit": batch["targets"].clamp(min=0).sum() / 7, "size": len(batch["inputs"])}

    def __call__(self, model, batch):
        logits, weights = model(batch["inputs"]), self.term_weights(batch)
        fit = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        size = logits.square().mean((1, 2)).sum()
        return drawbar.LossResult.from_terms({"fit": (fit, weights["fit"]), "size": (size, weights["size"])})


class GradientNoise:
    @drawbar.hookimpl
    def on_before_optimizer_step(self, run):
        run.model.head.bias.grad += torch.randn(11) / 100


def thin_out(sample):
    return None if torch.rand(()) < 0.4 else sample


def language(**keys):
    metrics = {"all": {"perplexity": {}, "accuracy": {}, "calibration_error": {}}}
    defaults = {"model": {"use": transformer}, "loss": "cross_entropy", "metrics": metrics}
    return defaults | {"train_data": sequences(), "validation_data": sequences(17, 1), "training": TRAINING} | keys


CASES = {
    "transformer": lambda: language(
        train_data={"a": sequences(), "b": drawbar.Data(sequences(9, 2), map=thin_out)},
        mixer={"use": "weighted", "weights": {"a": 1, "b": 2}, "per": "sample"},
        validation_data={"live": sequences(17, 1), "ema": drawbar.Data(sequences(17, 1), weights="ema")},
        callbacks={"ema": {"decay": 0.5}, "spike_skip": {"window": 3, "threshold": 0.5}},
        training=TRAINING | {"global_batch_size": {0: 5, 3: 13}, "skip_steps": [2], "skip_samples": {"a": [3]}},
    ),
    "bf16": lambda: language(precision="bf16"),
    "fp16": lambda: language(precision={"use": "fp16", "initial_scale": 2.0**22, "growth_interval": 2}),
    "state": lambda: language(
        model={"use": Stateful},
        loss=TwoTerms(),
        metrics=None,
        optimizer={"use": "sgd", "lr": 0.05},
        callbacks=[GradientNoise()],
    ),
    "diffusion": lambda: {
        "model": {"use": diffusion_recipe.Denoiser, "dropout": 0.1},
        "loss": {"use": "edm", "conditions": {"label": "label", "control": "edges"}},
        "train_data": diffusion_recipe.source(),
        "validation_data": diffusion_recipe.source(7),
        "training": TRAINING,
    },
    **{
        name: lambda case=RULES[name]: case.config(torch.float32, FIXED | {"num_train_steps": STEPS})
        for name in ("gradient_penalty", "sam", "closure", "grad_cache")
    },
}


def fit(name, save_dir, stop_after=None, backend=None, **training):
    keys = CASES[name]()
    keys |= {"backend": backend, "training": keys["training"] | training | {"save_dir": f"{save_dir}/{name}"}}
    with drawbar.Trainer(**keys) as trainer:
        trainer.fit(stop_after=stop_after)
