"""The tiny model, data and loss, and the config that they make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from drawbar.base.loss import LossResult
from drawbar.config.schema import TrainingConfig
from drawbar.data.tensor_source import TensorSource

Keys = dict[str, Any]
"""The top-level keys of a config."""

STEPS = 8
LONG_BUDGET = 10_000
"""Leaves room for a warm-up. A run with it is stopped after `STEPS`."""
_TRAINING = {
    "num_train_steps": STEPS,
    "global_batch_size": 9,  # two ranks get uneven shares
    "device": "cpu",
    "train_log_every_n": 2,
    "eval_every_n": 2,
}


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def network_with_spare() -> nn.Module:
    """It has a parameter that gets no gradient."""
    model = network()
    model.register_parameter("spare", nn.Parameter(torch.ones(3)))
    return model


def samples(size: int = 40, seed: int = 0) -> TensorSource:
    """Two yes-or-no tasks. Samples differ in how much of them counts, and every fifth does not count at all."""
    generator = torch.Generator().manual_seed(seed)
    inputs, noise = torch.randn(size, 4, generator=generator), torch.randn(size, 2, generator=generator)
    mask = torch.rand(size, 2, generator=generator) < 0.8
    mask[1::5] = False
    return TensorSource({"inputs": inputs, "targets": (inputs[:, :2] + noise > 0).float(), "mask": mask})


def masked_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> LossResult:
    logits, targets, mask = model(batch["inputs"]), batch["targets"], batch["mask"]
    losses = nn.functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
    outputs = {"logits": logits, "predictions": logits.sigmoid(), "targets": targets, "mask": mask}
    return LossResult(total=(losses * mask).sum(), weight=mask.sum(), outputs=outputs)


def tiny(component: Any, **options: Any) -> dict[str, Any]:
    """One of these functions as a config would name it."""
    return {"use": f"{component.__module__}:{component.__name__}", **options}


def with_defaults(keys: Mapping[str, Any]) -> Keys:
    defaults = {
        "model": tiny(network),
        "loss": tiny(masked_loss),
        "train_data": tiny(samples),
        "validation_data": {"dev": tiny(samples, size=19, seed=1)},  # its last batch leaves the second rank nothing
        "optimizer": {"use": "sgd", "lr": 0.1, "momentum": 0.5},
    }
    training, given = dict(_TRAINING), _training_of(keys)
    if "train_data" in keys and "validation_data" not in keys:
        data = keys["train_data"]
        defaults["validation_data"] = data if isinstance(data, dict) and "use" not in data else {"dev": data}
        training["num_eval_steps"] = 3
    if given.get("num_epochs") is not None:
        del training["num_train_steps"]
    return defaults | dict(keys) | {"training": training | given}


def with_training(keys: Mapping[str, Any], **settings: Any) -> Keys:
    return dict(keys) | {"training": _training_of(keys) | settings}


def with_training_defaults(keys: Mapping[str, Any], **settings: Any) -> Keys:
    return dict(keys) | {"training": settings | _training_of(keys)}


def with_callback(keys: Mapping[str, Any], name: str, callback: Any) -> Keys:
    """`callback` comes last. In a list it keeps the name that Drawbar gives it."""
    others = keys.get("callbacks") or {}
    added = [*others, callback] if isinstance(others, list | tuple) else {**others, name: callback}
    return dict(keys) | {"callbacks": added}


def _training_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    training = keys.get("training") or {}
    if isinstance(training, TrainingConfig):
        plain = TrainingConfig()
        settings = attrs.asdict(training, recurse=False)
        return {name: value for name, value in settings.items() if value != getattr(plain, name)}
    return dict(training)
