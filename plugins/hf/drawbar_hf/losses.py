"""The losses `hf_next_token` and `hf_classification`."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

from torch import Tensor
from torch.nn import functional

import drawbar
from drawbar_hf import auxiliary
from drawbar_hf.forward import inputs_of, predict_tokens
from drawbar_hf.matching import ChecksSources
from drawbar_hf.models import base_of
from drawbar_hf.sources import IGNORED, ClassSource, TextSource


class NextTokenLoss(ChecksSources):
    """Cross-entropy of a causal language model, with the same weight for every target of a step. Logs accuracy.

    As in transformers, `labels` are aligned with `input_ids`, and are -100 where there is no target. The model's own
    load balancing loss and z-loss are added.

    Args:
        balance_over: For a mixture of experts: balance the load over the step's whole batch, as transformers does, or
            within each row, which allows gradient accumulation.
    """

    _reads = TextSource

    def __init__(self, balance_over: Literal["batch", "row"] = "batch") -> None:
        if balance_over not in ("batch", "row"):
            raise drawbar.ConfigError(f"must be 'batch' or 'row', got {balance_over!r}", "balance_over")
        self.balance_over = balance_over
        self.couples_samples = False

    @drawbar.hookimpl
    def on_model_built(self, model: Any) -> None:
        self.couples_samples = self.balance_over == "batch" and bool(auxiliary.balance_coefficient(model))

    def __call__(self, model: Any, batch: Any, context: drawbar.LossContext | None = None) -> drawbar.LossResult:
        inputs, following = inputs_of(batch), functional.pad(_labels(batch, "hf_text", 2)[:, 1:], (0, 1), value=IGNORED)
        wanted = following != IGNORED
        logits, output = predict_tokens(model, inputs, wanted)
        result = _scored(logits, following[wanted])
        total = result.total
        if coefficient := auxiliary.z_loss_coefficient(model):
            total = total + coefficient * auxiliary.z_loss(logits).sum()
        if (coefficient := auxiliary.balance_coefficient(model)) and getattr(output, "router_logits", None):
            routing = auxiliary.routing_by_row(model, output.router_logits, inputs, wanted)
            if self.balance_over == "row":
                balance = (auxiliary.balance(routing) * auxiliary.targets_by_row(inputs, wanted)).sum()
            else:
                balance = auxiliary.batch_balance(routing, context.all_gather if context else None) * result.weight
            total = total + coefficient * balance
        return dataclasses.replace(result, total=total)

    def _check_model(self, run: drawbar.Run) -> None:
        training = run.config.training
        if (
            self.couples_samples
            and run.mode == "train"
            and (training.gradient_accumulation > 1 or training.micro_batch_size)
        ):
            raise drawbar.ConfigError(
                "the model's load balancing loss is over the whole batch, so gradient accumulation would change it. "
                "Set this to `row`, or train without accumulation.",
                "loss.balance_over",
            )
        with run.evaluating():
            differs = any(run.gather(run.call(auxiliary.has_unknown_term, run.device)))
        if differs:
            raise drawbar.ConfigError(
                f"a {type(base_of(run.model)).__name__} has a term in its own loss that hf_next_token does not "
                "compute. Turn that term off in model.config, or write a loss that passes `labels` to the model.",
                "loss",
            )


class ClassificationLoss(ChecksSources):
    """Cross-entropy of a sequence classifier against the class numbers in `labels`. Logs accuracy."""

    _reads = ClassSource

    def __call__(self, model: Any, batch: Any) -> drawbar.LossResult:
        inputs, labels = inputs_of(batch), _labels(batch, "hf_classes, with its option `labels`,", 1)
        return _scored(model(**inputs).logits, labels)

    def _check_model(self, run: drawbar.Run) -> None:
        if (problem := auxiliary.setting(run.model, "problem_type")) not in (None, "single_label_classification"):
            advice = "Give model.labels to train it as one that does, or write a loss of your own."
            raise drawbar.ConfigError(f"is made for {problem}, and does not choose one class. {advice}", "model")


def _labels(batch: Any, source: str, dimensions: int) -> Tensor:
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != dimensions:
        raise drawbar.DataError(f"the loss needs a batch with `labels`, such as the source {source} gives")
    return labels


def _scored(logits: Tensor, targets: Tensor) -> drawbar.LossResult:
    return drawbar.LossResult(
        total=functional.cross_entropy(auxiliary.widened(logits), targets, reduction="sum"),
        weight=(targets != IGNORED).sum(),
        metrics={"accuracy": (logits.detach().argmax(-1) == targets).sum()},
        outputs={"logits": logits, "targets": targets},
    )
