"""A small float64 problem for each loss of drawbar-losses, and each loss again as plain torch on a whole batch."""

import math

import torch
from torch import nn
from torch.nn import functional

import drawbar

ROWS = 26
BATCH = 13


def table():
    """Most labels are in the first rows of each batch, so that some micro-batches and ranks have none."""
    generator = torch.Generator().manual_seed(0)
    x, y, other = torch.randn(3, ROWS, 3, generator=generator, dtype=torch.float64)
    early = torch.arange(ROWS) % BATCH < 5
    mask = early[:, None] & (torch.rand(ROWS, 3, generator=generator) < 0.7)
    labels = (x + y > 0).double()
    return {
        "inputs": x,
        "view": x + other / 2,
        "targets": y,
        "sparse": y.where(mask, math.nan),
        "mask": mask,
        "classes": x.argmax(1).where(~early, -100),
        "labels": labels.where(mask | torch.tensor([True, False, False]), math.nan),
        "weight": torch.rand(ROWS, generator=generator),
        "group": torch.arange(ROWS) // 11,
    }


def data():
    return drawbar.TensorSource(table())


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def small_outputs(model, batch, power=2):
    return model(batch["inputs"]).abs().pow(power).mean()


def masked_l1(model, batch, context):
    errors = model(batch["inputs"]) - context.frozen["teacher"](batch["inputs"])
    return drawbar.LossResult(total=errors[batch["mask"]].abs().sum(), weight=batch["mask"].sum())


masked_l1.weight_of = lambda batch: batch["mask"].sum()

LOSSES = {
    "mse": {"use": "mse"},
    "masked_mse": {"use": "masked_mse", "targets": "sparse"},
    "cross_entropy": {"use": "cross_entropy", "targets": "classes", "label_smoothing": 0.1},
    "multitask_bce": {
        "use": "multitask_bce",
        "targets": "labels",
        "tasks": ["a", "b", "c"],
        "task_weights": {"b": 2.0},
        "pos_weight": {"c": 3.0},
        "sample_weights": "weight",
    },
    "distillation": {"use": "distillation", "temperature": 2.0, "targets": "classes"},
    "contrastive": {"use": "contrastive", "views": ["inputs", "view"], "temperature": 0.5},
}
LOSSES["weighted_sum"] = {
    "use": "weighted_sum",
    "terms": {name: loss for name, loss in LOSSES.items() if name != "contrastive"}
    | {"small": {"use": "loss_cases:small_outputs", "power": 3}, "l1": {"use": "loss_cases:masked_l1"}},
    "weights": {"mse": 0.5, "multitask_bce": 0.25, "l1": 2.0},
}
LOSSES["coupled_sum"] = {
    "use": "weighted_sum",
    "terms": {name: LOSSES[name] for name in ("contrastive", "masked_mse")},
}
COUPLED = ("contrastive", "coupled_sum")


def config(name, **training):
    return {
        "model": {"use": "loss_cases:network"},
        "frozen": {"teacher": {"use": "loss_cases:network", "seed": 1}},
        "loss": LOSSES[name],
        "train_data": {"use": "loss_cases:data", "shuffle": False},
        "validation_data": {"dev": {"use": "loss_cases:data"}},
        "optimizer": {"use": "sgd", "lr": 0.1, "momentum": 0.0},
        "training": {"num_train_steps": 4, "global_batch_size": BATCH, "train_log_every_n": 1} | training,
    }


def plain_losses(model, batch):
    out, teacher_logits, mask = model(batch["inputs"]), network(1)(batch["inputs"]).detach(), batch["mask"]
    classed, partners = batch["classes"] >= 0, torch.arange(len(out))
    similar = functional.cosine_similarity(out[:, None], model(batch["view"])[None], dim=-1) / 0.5

    def task(column, pos_weight):
        rows = ~batch["labels"][:, column].isnan()
        weights, labels = batch["weight"][rows].double(), batch["labels"][rows, column]
        loss = nn.BCEWithLogitsLoss(weights, reduction="sum", pos_weight=torch.tensor(pos_weight))
        return loss(out[rows, column], labels) / weights.sum()

    soft = (out[classed] / 2).log_softmax(1), (teacher_logits[classed] / 2).softmax(1)
    losses = {
        "mse": functional.mse_loss(out, batch["targets"]),
        "masked_mse": functional.mse_loss(out[mask], batch["sparse"][mask]),
        "cross_entropy": functional.cross_entropy(out, batch["classes"], label_smoothing=0.1),
        "multitask_bce": task(0, 1.0) + 2 * task(1, 1.0) + task(2, 3.0),
        "distillation": 4 * functional.kl_div(*soft, reduction="batchmean"),
        "contrastive": sum(functional.cross_entropy(each, partners) for each in (similar, similar.T)) / 2,
        "small": out.abs().pow(3).mean(),
        "l1": functional.l1_loss(out[mask], teacher_logits[mask]),
    }
    for name in ("weighted_sum", "coupled_sum"):
        losses[name] = sum(
            LOSSES[name].get("weights", {}).get(term, 1) * losses[term] for term in LOSSES[name]["terms"]
        )
    return losses


def plain_training(name, steps=4, size=BATCH):
    """The weights at the end, and each step's loss."""
    model, rows, seen = network(), table(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        chosen = torch.arange(step * size, (step + 1) * size) % ROWS
        loss = plain_losses(model, {key: value[chosen] for key, value in rows.items()})[name]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return model.state_dict(), seen
