"""The loss `hf_dpo`: direct preference optimization (Rafailov et al., 2023)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import PreTrainedConfig

import drawbar
from drawbar_hf import auxiliary
from drawbar_hf.forward import inputs_of, labels_of, next_tokens, predict
from drawbar_hf.matching import ChecksSources
from drawbar_hf.models import in_mode
from drawbar_hf.preferences import PreferenceSource
from drawbar_hf.scoring import score
from drawbar_hf.sources import IGNORED
from drawbar_hf.tokenizer import digest_of

_NOISE = ("dropout", "dropout_prob", "layerdrop", "jitter_noise")
_OF_ADAPTER = ("lora_", "modules_to_save", "trainable_tokens")
_INITIALIZERS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_USE_FROZEN = "Put a copy of the model under `frozen.reference`."


class DPOLoss(ChecksSources):
    """Raises the chosen answer's probability against the rejected one's, relative to a reference model.

    The reference is `frozen.reference`, or else the model with its adapter off. Each pair has the same weight.

    Args:
        beta: The higher, the closer the model stays to the reference.
    """

    _reads = PreferenceSource

    def __init__(self, beta: float = 0.1) -> None:
        if not 0 < beta < math.inf:
            raise drawbar.ConfigError(f"must be greater than 0, got {beta}", "beta")
        self.beta = beta

    @drawbar.hookimpl
    def on_model_built(self, model: nn.Module) -> None:
        """Dropout would move the model away from the reference, by noise as large as the margins."""
        configs = [
            module.config for module in model.modules() if isinstance(vars(module).get("config"), PreTrainedConfig)
        ]
        for owner in (*model.modules(), *configs):
            for name, value in list(vars(owner).items()):
                is_rate = name == "p" if isinstance(owner, nn.Dropout) else name.endswith(_NOISE)
                if is_rate and isinstance(value, float):
                    setattr(owner, name, 0.0)

    def __call__(self, model: Any, batch: Any, context: drawbar.LossContext | None = None) -> drawbar.LossResult:
        inputs = {name: values.flatten(0, 1) for name, values in inputs_of(batch).items()}
        following = next_tokens(labels_of(batch, "hf_preferences", 3).flatten(0, 1))
        with _reference(model, context.frozen if context else {}) as reference:
            baseline = _log_probabilities(reference, inputs, following)
        chosen, rejected = (self.beta * (_log_probabilities(model, inputs, following) - baseline)).view(-1, 2).unbind(1)
        margins = chosen - rejected
        metrics = {"accuracy": margins > 0, "margin": margins, "chosen_reward": chosen, "rejected_reward": rejected}
        return drawbar.LossResult(
            total=-logsigmoid(margins).sum(),
            weight=len(margins),
            metrics={name: values.detach().sum() for name, values in metrics.items()},
            outputs={"margins": margins},
        )

    def _check_model(self, run: drawbar.Run) -> None:
        if auxiliary.balance_coefficient(run.model):
            message = "asks for a load balancing loss, which hf_dpo does not add. Set it to false."
            raise drawbar.ConfigError(message, "model.config.output_router_logits")
        if "reference" not in run.frozen:
            _check_adapter(run.model)
            return
        tokenizers = [getattr(each, "tokenizer", None) for each in (run.model, run.frozen["reference"])]
        if len({digest_of(each) for each in tokenizers if each is not None}) > 1:
            raise drawbar.ConfigError("has another tokenizer or chat template than the model", "frozen.reference")


def _log_probabilities(model: Any, inputs: Mapping[str, Tensor], following: Tensor) -> Tensor:
    """Of each row's targets together."""
    head, hidden, _ = predict(model, inputs, wanted := following != IGNORED)
    losses = score(head, hidden, following[wanted], summed=False).losses
    return -losses.new_zeros(wanted.shape).masked_scatter(wanted, losses).sum(1)


@contextmanager
def _reference(model: Any, frozen: Mapping[str, nn.Module]) -> Iterator[Any]:
    if "reference" in frozen:
        with torch.no_grad():
            yield frozen["reference"]
        return
    if not hasattr(model, "disable_adapter"):
        raise drawbar.ConfigError(f"needs a reference, and the model has no adapter to turn off. {_USE_FROZEN}", "loss")
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        with in_mode(model, training=False), model.disable_adapter():
            yield model
    finally:  # peft freezes the adapter meanwhile, and then makes all of it trainable
        for parameter, flag in trainable.items():
            parameter.requires_grad_(flag)


def _check_adapter(model: Any) -> None:
    """With the adapter off, the model must be the base as it was loaded."""
    for config in getattr(model, "peft_config", {}).values():
        if (start := getattr(config, "init_lora_weights", True)) not in _INITIALIZERS_THAT_KEEP_THE_BASE:
            raise drawbar.ConfigError(
                f"starts its adapter by '{start}', which changes the base. {_USE_FROZEN}", "model"
            )
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not any(part in name for part in _OF_ADAPTER):
                raise drawbar.ConfigError(f"trains {name}, which is part of the base. {_USE_FROZEN}", "model")
