"""Several losses as one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import drawbar
from drawbar_losses.base import OutputLoss, run_model
from drawbar_losses.contrastive import Contrastive
from drawbar_losses.tensors import check_factors, count_samples, first_tensor

Number = Tensor | float


@attrs.frozen(kw_only=True)
class WeightedSum:
    """The sum of `terms` times their `weights`. Each term is a mean over its own denominator, and is logged apart."""

    terms: dict[str, drawbar.Loss]
    weights: dict[str, float] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        if not self.terms:
            raise drawbar.ConfigError("must name at least one loss", "terms")
        for name, loss in self.terms.items():
            _check_term(loss, f"terms.{name}")
        check_factors(self.weights, self.terms, "term", "weights")

    @property
    def couples_samples(self) -> bool:
        return any(getattr(loss, "couples_samples", False) for loss in self.terms.values())

    @property
    def per_micro_batch(self) -> bool:
        return any(getattr(loss, "per_micro_batch", False) for loss in self.terms.values())

    def term_weights(self, batch: Any) -> dict[str, Number]:
        weights: dict[str, Number] = {}
        for name, loss in self.terms.items():
            with _errors_under(name):
                if hasattr(loss, "term_weights"):
                    weights |= {f"{name}/{part}": weight for part, weight in loss.term_weights(batch).items()}
                else:
                    weights[name] = _weight_of(loss, batch)
        return weights

    def __call__(self, model: nn.Module, batch: Any, context: drawbar.LossContext | None = None) -> drawbar.LossResult:
        results = self._results(model, batch, context)
        terms: dict[str, tuple[Tensor, Number]] = {}
        metrics: dict[str, tuple[Number, Number]] = {}
        outputs: dict[str, Callable[[], Any]] = {}  # a term's may be lazy
        for name, result in results.items():
            parts = {f"{name}/{part}": term for part, term in result.terms.items()}
            for part, (total, weight) in (parts or {name: (result.total.reshape(()), result.weight)}).items():
                terms[part] = total * self.weights.get(name, 1.0), weight
                if self.weights.get(name, 1.0) != 1:
                    metrics[f"unweighted/{part}"] = total.detach(), weight
            for key, value in result.metrics.items():
                metrics[f"{name}/{key}"] = value if isinstance(value, tuple) else (value, result.weight)
            outputs |= {f"{name}/{key}": functools.partial(result.outputs.get, key) for key in result.outputs}
        if len(labelled := [result for result in results.values() if "targets" in result.outputs]) == 1:
            # Also under their plain names, so that metrics need no `term` option.
            outputs |= {key: functools.partial(labelled[0].outputs.get, key) for key in labelled[0].outputs}
        is_lazy = any(isinstance(result.outputs, drawbar.LazyOutputs) for result in results.values())
        given = drawbar.LazyOutputs(outputs) if is_lazy else {key: read() for key, read in outputs.items()}
        return drawbar.LossResult.from_terms(terms, metrics=metrics, outputs=given)

    def _results(
        self, model: nn.Module, batch: Any, context: drawbar.LossContext | None
    ) -> dict[str, drawbar.LossResult]:
        sharing = {name: loss for name, loss in self.terms.items() if isinstance(loss, OutputLoss) and _shares(loss)}
        used = {}
        for name, shared in sharing.items():
            with _errors_under(name):
                used[name] = shared.used_samples(batch)
        passes: dict[str, Any] = {}
        results = {}
        for name, loss in self.terms.items():
            with _errors_under(name):
                if name not in sharing:
                    results[name] = _run(loss, model, batch, context)
                    continue
                if name not in passes:
                    inputs = sharing[name].inputs
                    group = [other for other in sharing if sharing[other].inputs == inputs]
                    output = run_model(model, batch, inputs, _used_by_any([used[other] for other in group]))
                    passes |= dict.fromkeys(group, output)
                results[name] = sharing[name].score(passes[name], batch, context)
        return results


def _check_term(loss: Any, key: str) -> None:
    if isinstance(loss, str):
        raise drawbar.ConfigError(f'expected a loss, as in {{use: "{loss}"}}', key)
    if isinstance(loss, Mapping):
        raise drawbar.ConfigError("is required", f"{key}.use")
    if not callable(loss) or isinstance(loss, type) or type(loss).__module__ == "torch.nn.modules.loss":
        raise drawbar.ConfigError(f"expected a function of (model, batch), got {loss!r:.60}", key)
    if isinstance(loss, nn.Module) and (own := [name for name, p in loss.named_parameters() if p.requires_grad]):
        raise drawbar.ConfigError(f"has the trainable parameter '{own[0]}'. Move it into the model.", key)
    signature = _signature(loss)
    try:
        signature.bind(None, None, **({"context": None} if "context" in signature.parameters else {}))
    except TypeError:
        raise drawbar.ConfigError(
            f"must take (model, batch) or (model, batch, context), not {signature}", key
        ) from None


def _signature(loss: Any) -> inspect.Signature:
    return inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)


def _shares(loss: OutputLoss) -> bool:
    """Whether all that the loss does is score one forward pass."""
    return loss.views is None if type(loss) is Contrastive else type(loss).__call__ is OutputLoss.__call__


def _used_by_any(used: list[Tensor | None]) -> Tensor | None:
    partial = [each for each in used if each is not None]
    return functools.reduce(torch.logical_or, partial) if len(partial) == len(used) else None


def _weight_of(loss: Any, batch: Any) -> Number:
    return loss.weight_of(batch) if hasattr(loss, "weight_of") else count_samples(batch)


def _run(loss: Any, model: nn.Module, batch: Any, context: drawbar.LossContext | None) -> drawbar.LossResult:
    """Call any loss, and check its weight against the one that it declared."""
    with _on_device_and_in_mode(loss, batch, context) if isinstance(loss, nn.Module) else nullcontext():
        result = loss(model, batch, context=context) if "context" in _signature(loss).parameters else loss(model, batch)
    total = result.total if isinstance(result, drawbar.LossResult) else result
    if not isinstance(total, Tensor) or total.numel() != 1:
        got = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else f"a {type(total).__name__}"
        raise drawbar.ConfigError(f"must return a drawbar.LossResult or a tensor with one number, got {got}", "loss")
    if not isinstance(result, drawbar.LossResult):
        result = drawbar.LossResult.from_mean(total, weight=_weight_of(loss, batch))
    elif not result.terms:
        given, declared = float(result.weight), float(_weight_of(loss, batch))
        if abs(given - declared) > 1e-4 * abs(declared):
            source = "its weight_of(batch) gave" if hasattr(loss, "weight_of") else "the number of samples is"
            raise drawbar.ConfigError(
                f"has the weight {given:g}, but {source} {declared:g}. A term's denominator must be known before the "
                "forward pass: give the loss an attribute weight_of(batch) that returns its weight.",
                "loss",
            )
    if bool(result.terms) != hasattr(loss, "term_weights"):
        raise drawbar.ConfigError(
            "must both return LossResult.from_terms and have term_weights(batch), or neither", "loss"
        )
    return result


@contextmanager
def _on_device_and_in_mode(loss: nn.Module, batch: Any, context: drawbar.LossContext | None) -> Iterator[None]:
    """What Drawbar does for a loss that is a module: it is on the device, and in eval mode during an evaluation."""
    loss.to(first_tensor(batch).device)
    modes = {module: module.training for module in loss.modules()}
    if context is not None and not context.training:
        loss.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _errors_under(name: str) -> Iterator[None]:
    """A loss names its options `loss.OPTION`, which here are under `loss.terms.NAME`."""
    try:
        yield
    except drawbar.ConfigError as error:
        if error.key.split(".")[0] != "loss":
            raise
        raise drawbar.ConfigError(error.message, f"loss.terms.{name}{error.key.removeprefix('loss')}") from None
