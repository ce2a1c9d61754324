"""The losses `hf_next_token` and `hf_classification`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import drawbar
from drawbar_hf import auxiliary
from drawbar_hf.forward import Call, Prediction, inputs_of, labels_of, next_tokens, predict
from drawbar_hf.matching import ChecksSources
from drawbar_hf.models import base_of
from drawbar_hf.scoring import score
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
        self._balances = True
        self._regroups: bool | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"regroups": self._regroups, "balances": self._balances}  # a resume's probe precedes the hooks

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._regroups, self._balances = state["regroups"], state["balances"]

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        """Dropout's masks follow the rows' grouping, so a stored run without this state goes on with whole batches."""
        if self._regroups is None:
            self._regroups = run.step == 0
        super().on_train_start(run)

    @drawbar.hookimpl
    def on_model_built(self, model: Any) -> None:
        self.couples_samples = self.balance_over == "batch" and bool(auxiliary.balance_coefficient(model))

    def __call__(self, model: Any, batch: Any, context: drawbar.LossContext | None = None) -> drawbar.LossResult:
        inputs, following = inputs_of(batch), next_tokens(labels_of(batch, "hf_text", 2))
        prediction = predict(model, inputs, wanted := following != IGNORED, regroup=self._regroups is not False)
        targets = following[wanted]
        z_coefficient, weight = auxiliary.z_loss_coefficient(model), wanted.sum()
        total, correct = score(prediction.head, prediction.hidden, targets, summed=True, z_coefficient=z_coefficient)
        coefficient = auxiliary.balance_coefficient(model)
        if coefficient and self._balances and getattr(prediction.calls[0].output, "router_logits", None):
            total = total + coefficient * self._balance(model, prediction.calls, weight, context)
        outputs = drawbar.LazyOutputs({"logits": lambda: _logits(prediction), "targets": lambda: targets})
        return drawbar.LossResult(total=total, weight=weight, metrics={"accuracy": correct.sum()}, outputs=outputs)

    def _balance(self, model: Any, calls: list[Call], weight: Tensor, context: drawbar.LossContext | None) -> Tensor:
        routing = torch.cat(
            [auxiliary.routing_by_row(model, c.output.router_logits, c.inputs, c.wanted) for c in calls]
        )
        if self.balance_over == "batch":
            return auxiliary.batch_balance(routing, context.all_gather if context else None) * weight
        targets = torch.cat([auxiliary.targets_by_row(call.inputs, call.wanted) for call in calls])
        return (auxiliary.balance(routing) * targets).sum()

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
            found = run.gather([*run.call(partial(auxiliary.own_loss, training=run.mode == "train"), run.device)])
        self._balances = any(balances for balances, _ in found)
        if any(differs for _, differs in found):
            raise drawbar.ConfigError(
                f"a {type(base_of(run.model)).__name__} has a term in its own loss that hf_next_token does not "
                "compute. Turn that term off in model.config, or write a loss that passes `labels` to the model.",
                "loss",
            )


class ClassificationLoss(ChecksSources):
    """Cross-entropy of a sequence classifier against the class numbers in `labels`. Logs accuracy."""

    _reads = ClassSource

    def __call__(self, model: Any, batch: Any) -> drawbar.LossResult:
        inputs, labels = inputs_of(batch), labels_of(batch, "hf_classes, with its option `labels`,", 1)
        logits = model(**inputs).logits
        return drawbar.LossResult(
            total=functional.cross_entropy(auxiliary.widened(logits), labels, reduction="sum"),
            weight=(labels != IGNORED).sum(),
            metrics={"accuracy": (logits.detach().argmax(-1) == labels).sum()},
            outputs={"logits": logits, "targets": labels},
        )

    def _check_model(self, run: drawbar.Run) -> None:
        if (problem := auxiliary.setting(run.model, "problem_type")) not in (None, "single_label_classification"):
            advice = "Give model.labels to train it as one that does, or write a loss of your own."
            raise drawbar.ConfigError(f"is made for {problem}, and does not choose one class. {advice}", "model")


def _logits(prediction: Prediction) -> Tensor:
    """A head with dropout must not draw more noise because a hook looks on."""
    head, hidden, _ = prediction
    if head.layer is None:
        return hidden
    with torch.random.fork_rng([hidden.device] if hidden.is_cuda else []):
        return head.logits(hidden)
