"""What language models add to the cross-entropy: the load balancing loss of experts, and the z-loss.

transformers takes both as means over one forward pass. Here they do not depend on how a step's batch is split.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from drawbar_hf.models import base_of, in_mode


def setting(model: Any, *names: str) -> Any:
    """The first of `names` that the model or its config has. Architectures keep them in either place."""
    base = base_of(model)
    values = (getattr(owner, name, None) for owner in (base, base.config.get_text_config()) for name in names)
    return next((value for value in values if value is not None), None)


def balance_coefficient(model: Any) -> float:
    """0 unless the model is a mixture of experts whose config asks for the load balancing loss."""
    if not setting(model, "output_router_logits"):
        return 0.0
    return float(setting(model, "router_aux_loss_coef", "aux_loss_coef") or 0)


def z_loss_coefficient(model: Any) -> float:
    """Only the model's attribute counts: some configs have such a key, which their model ignores."""
    return float(getattr(base_of(model), "z_loss_coefficient", 0))


def z_loss(logits: Tensor) -> Tensor:
    """One value for each row of `logits`."""
    return widened(logits).logsumexp(-1).square()


def routing_by_row(model: Any, router_logits: Sequence[Tensor], inputs: Mapping[str, Tensor], wanted: Tensor) -> Tensor:
    """[rows, 3, experts]: how often each expert was chosen, its summed probability, and the number of routings.

    A row is one document of a packed sample. `wanted` marks the targets. Padding is left out.
    """
    top_k = setting(model, "num_experts_per_tok")
    chosen = probabilities = torch.zeros((), device=wanted.device)
    for logits in router_logits:
        layer = logits.flatten(0, -2).softmax(-1)
        chosen = chosen + torch.zeros_like(widened(layer)).scatter_(1, layer.topk(top_k).indices, 1.0)
        probabilities = probabilities + widened(layer)
    tokens = torch.stack([chosen, probabilities, torch.full_like(chosen, len(router_logits))], 1)
    tokens = torch.where(_real_tokens(inputs, wanted).reshape(-1, 1, 1), tokens, 0.0)
    return _sum_by_row(tokens, inputs)


def targets_by_row(inputs: Mapping[str, Tensor], wanted: Tensor) -> Tensor:
    return _sum_by_row(wanted.flatten().long(), inputs)


def batch_balance(routing: Tensor, all_gather: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The load balancing loss of all rows together, on all ranks."""
    own = routing.sum(0, keepdim=True)
    return balance((own if all_gather is None else all_gather(own)).sum(0))


def balance(routing: Tensor) -> Tensor:
    """Equation 4 of Fedus et al., Switch Transformers."""
    chosen, probabilities, count = routing.unbind(-2)
    return (chosen * probabilities / count.clamp(min=1).square()).sum(-1) * routing.shape[-1]


class OwnLoss(NamedTuple):
    """What the loss that a model computes from `labels` has beside the cross-entropy."""

    balances: bool = True
    """Some models give their routers' logits, and have a coefficient in their config, yet add no such term."""
    has_unknown_term: bool = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def own_loss(model: Any, device: torch.device, training: bool) -> OwnLoss:
    """Measured on a few tokens. The caller puts RNGs and buffers back."""
    tokens = torch.arange(11, 19, device=device).view(2, 4) % model.config.get_text_config().vocab_size
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    output = _output(model, {**inputs, "labels": tokens, "use_cache": False}, training)
    if getattr(output, "loss", None) is None or not output.loss.isfinite():
        return OwnLoss()
    loss, logits = float(output.loss), widened(output.logits)
    z_term, balance_term = z_loss_coefficient(model) * float(z_loss(logits).mean()), 0.0
    if (coefficient := balance_coefficient(model)) and getattr(output, "router_logits", None):
        if any(each.shape[:-1].numel() != tokens.numel() for each in output.router_logits):
            return OwnLoss(has_unknown_term=True)  # not one choice among the experts for each token
        routing = routing_by_row(model, output.router_logits, inputs, torch.ones_like(tokens, dtype=torch.bool))
        balance_term = coefficient * float(batch_balance(routing))
    # The decoders of translation models expect labels that are shifted already.
    pairs = (logits[:, :-1], tokens[:, 1:]), (logits, tokens)
    # Flat, since CUDA's kernel for more dimensions is not deterministic.
    rests = [loss - z_term - float(cross_entropy(values.flatten(0, 1), targets.flatten())) for values, targets in pairs]
    with_balance, without = (min(abs(rest - term) for rest in rests) for term in (balance_term, 0.0))
    balances = getattr(output, "aux_loss", None) is not None or with_balance <= without
    # With 16-bit logits the cross-entropy is mostly taken in float32, but the other terms are not.
    tolerance = _rounding(output.loss) * max(loss, 1.0) + _rounding(output.logits) * (z_term + balance_term)
    return OwnLoss(balances, (with_balance if balances else without) > tolerance)


def _output(model: Any, inputs: Mapping[str, Any], training: bool) -> Any:
    """A model may add a term only in train mode."""
    if training:
        with suppress(ValueError), in_mode(model, training=True):  # Reformer trains only on one length
            return model(**inputs)
    return model(**inputs)


def _rounding(values: Tensor) -> float:
    return 1e-4 if values.itemsize >= 4 else 2e-2


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _is_packed(inputs: Mapping[str, Tensor]) -> bool:
    return "position_ids" in inputs and "attention_mask" not in inputs


def _row_numbers(inputs: Mapping[str, Tensor]) -> Tensor:
    """For each token of a packed batch."""
    starts = inputs["position_ids"].expand_as(inputs["input_ids"]) == 0
    starts[:, 0] = True
    return starts.flatten().cumsum(0) - 1


def _sum_by_row(values: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    if not _is_packed(inputs):
        return torch.unflatten(values, 0, inputs["input_ids"].shape).sum(1)
    # As many rows as tokens, most of them empty: counting them would make the host wait for the device.
    return torch.zeros_like(values).index_add(0, _row_numbers(inputs), values)


def _real_tokens(inputs: Mapping[str, Tensor], wanted: Tensor) -> Tensor:
    """A packed batch has no mask. Its padding takes the form of rows without a target."""
    if _is_packed(inputs):
        return targets_by_row(inputs, wanted)[_row_numbers(inputs)] > 0
    return inputs["attention_mask"] != 0 if "attention_mask" in inputs else torch.ones_like(wanted)
