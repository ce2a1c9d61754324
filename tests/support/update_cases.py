"""A small float64 job for each update rule, and the plain torch loop that it must equal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import drawbar

STEPS, BATCH, MAX_NORM = 4, 11, 0.5  # neither ranks nor micro-batches divide the batch


def data(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(STEPS * BATCH, 3, generator=generator, dtype=dtype) for name in "xy"}


def mlp(outputs):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs))


class Pair(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = mlp(3), mlp(outputs)
        self.scale = nn.Parameter(torch.tensor(1.5))


def regression(model, batch):
    return (model.second(model.first(batch["x"])) * model.scale - batch["y"]).square().mean()


def critic(model, batch):
    return (F.softplus(model.second(model.first(batch["x"]))) + F.softplus(-model.second(batch["y"]))).mean()


def penalised_critic(model, batch):
    between = ((model.first(batch["x"]) + batch["y"]) / 2).detach().requires_grad_()
    (slope,) = torch.autograd.grad(model.second(between).sum(), between, create_graph=True)
    return critic(model, batch) + (slope.norm(dim=1) - 1).square().mean()


def generator(model, batch):
    return F.softplus(-model.second(model.first(batch["x"]) * model.scale)).mean()


def info_nce(model, batch, context=None):
    """With a learned temperature, and two gathers."""
    gather = context.all_gather if context else lambda rows: rows
    queries, keys = model.first(batch["x"]), model.second(batch["y"])
    partners = torch.arange(len(queries), device=queries.device)
    sides = (queries @ gather(keys).T, keys @ gather(queries).T)
    return sum(F.cross_entropy(logits * model.scale, partners) for logits in sides)


info_nce.couples_samples = True


def descend(loss, parameters):
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient
    return loss


def plain_gan(model, batches, critic=critic):
    players = [(critic, [*model.second.parameters()], 1), (generator, [model.scale, *model.first.parameters()], 2)]
    optimizers = [torch.optim.AdamW(parameters, lr=0.05) for _, parameters, _ in players]
    for number, batch in enumerate(batches, 1):
        for (loss, parameters, period), optimizer in zip(players, optimizers, strict=True):
            if number % period == 0:
                descend(loss(model, batch), parameters)
                nn.utils.clip_grad_norm_(parameters, MAX_NORM)
                optimizer.step()


def plain_sam(model, batches, adaptive=False):
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=0.05)
    for batch in batches:
        descend(regression(model, batch), parameters)
        start = nn.utils.parameters_to_vector(parameters).detach()
        size = start.abs() if adaptive else torch.ones_like(start)
        ascent = size * torch.cat([parameter.grad.flatten() for parameter in parameters])
        nn.utils.vector_to_parameters(start + 0.1 * size * ascent / ascent.norm(), parameters)
        descend(regression(model, batch), parameters)
        nn.utils.vector_to_parameters(start, parameters)
        nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()


LBFGS = {"lr": 0.5, "max_iter": 3, "line_search_fn": "strong_wolfe"}


def plain_lbfgs(model, batches):
    optimizer = torch.optim.LBFGS(parameters := list(model.parameters()), **LBFGS)
    for batch in batches:
        optimizer.step(lambda batch=batch: descend(regression(model, batch), parameters))


def plain_contrastive(model, batches):
    optimizer = torch.optim.AdamW(parameters := list(model.parameters()), lr=0.05)
    for batch in batches:
        descend(info_nce(model, batch), parameters)
        nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()


class Case(NamedTuple):
    keys: dict
    plain: Callable
    outputs: int = 3
    max_norm: float | None = MAX_NORM

    def config(self, dtype=torch.float64, training=None, **keys):
        settings = {"num_train_steps": STEPS, "global_batch_size": BATCH, "max_grad_norm": self.max_norm}
        return {
            "model": Pair(self.outputs).to(dtype),
            "train_data": drawbar.Data(drawbar.TensorSource(data(dtype)), shuffle=False),
            "validation_data": None,
            "loss": None,
            "optimizer": {"use": "adamw", "lr": 0.05},
            "training": settings | {"device": "cpu", "gradient_accumulation": 3} | (training or {}),
            **self.keys,
            **keys,
        }

    def expected(self):
        model, rows = Pair(self.outputs).double(), data()
        self.plain(model, [{name: each.split(BATCH)[step] for name, each in rows.items()} for step in range(STEPS)])
        return dict(model.state_dict())


def gan(critic):
    groups = {"critic": {"match": "second.*"}, "generator": {"match": ["first.*", "scale"]}}
    keys = {
        "losses": {"critic": critic, "generator": generator},
        "update": {"use": "alternating", "players": {"critic": {}, "generator": {"every_n": 2}}},
        "optimizer": {"use": "adamw", "lr": 0.05, "groups": groups},
    }
    return Case(keys, lambda model, batches: plain_gan(model, batches, critic), outputs=1)


CASES = {
    "alternating": gan(critic),
    "gradient_penalty": gan(penalised_critic),
    "sam": Case({"loss": regression, "update": {"use": "sam", "rho": 0.1}}, plain_sam),
    "adaptive_sam": Case(
        {"loss": regression, "update": {"use": "sam", "rho": 0.1, "adaptive": True}},
        lambda model, batches: plain_sam(model, batches, adaptive=True),
    ),
    "closure": Case(
        {"loss": regression, "update": "closure", "optimizer": {"use": "torch.optim:LBFGS", **LBFGS}},
        plain_lbfgs,
        max_norm=None,
    ),
    "grad_cache": Case({"loss": info_nce, "update": "grad_cache"}, plain_contrastive),
}
