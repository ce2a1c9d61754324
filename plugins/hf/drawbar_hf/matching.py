"""Refuses sources that do not fit the model, where training would silently learn something else."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

import drawbar
from drawbar_hf.forward import predict_tokens
from drawbar_hf.models import base_of
from drawbar_hf.preferences import PreferenceSource
from drawbar_hf.sources import ClassSource, TextSource, TokenSource
from drawbar_hf.tokenizer import digest_of


class ChecksSources:
    """The hooks of a loss. They run once, before the first batch of training or of an evaluation job."""

    _reads: type[TokenSource]
    _checked = False

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        self._check(run)

    @drawbar.hookimpl
    def on_eval_start(self, run: drawbar.Run) -> None:
        if run.mode != "train" and not self._checked:
            self._check(run)

    def _check(self, run: drawbar.Run) -> None:
        sources = {key: source for key, source in run.sources.items() if isinstance(source, TokenSource)}
        tokenizer = getattr(run.model, "tokenizer", None)
        digest = None if tokenizer is None else digest_of(tokenizer)
        for key, source in sources.items():
            if not isinstance(source, self._reads):
                raise drawbar.ConfigError(f"is a {type(source).__name__}; the loss reads a {self._reads.__name__}", key)
            if digest not in (None, source.corpus.tokenizer_digest):
                message = "differs from the model's in its tokens or its chat template. Give model.tokenizer the same."
                raise drawbar.ConfigError(message, f"{key}.tokenizer")
            _check_sizes(base_of(run.model), source, key)
        if texts := {
            key: source for key, source in sources.items() if isinstance(source, TextSource | PreferenceSource)
        }:
            _check_attention(run, packed=[key for key, source in texts.items() if source.packed])
        self._check_model(run)
        self._checked = True

    def _check_model(self, run: drawbar.Run) -> None:
        """Refuse a model for which the loss would be wrong."""


def _check_sizes(model: Any, source: TokenSource, key: str) -> None:
    config, corpus = model.config.get_text_config(), source.corpus
    if corpus.highest_token >= (known := model.get_input_embeddings().weight.shape[0]):
        message = f"gives the token {corpus.highest_token:,}, but the model has embeddings for only {known:,}"
        raise drawbar.ConfigError(message, f"{key}.tokenizer")
    if corpus.longest > (most := getattr(config, "max_position_embeddings", None) or corpus.longest) > 0:
        message = f"lets through {corpus.longest:,} tokens, but the model has positions for only {most:,}"
        raise drawbar.ConfigError(message, f"{key}.max_length")
    if isinstance(source, ClassSource):
        classes = [name for _, name in sorted(model.config.id2label.items())]
        if source.labels != classes:
            raise drawbar.ConfigError(f"must be the model's classes, in their order: {classes}", f"{key}.labels")
        # A decoder classifies by its last non-padding token, and recognizes padding by its id.
        if (expected := getattr(config, "pad_token_id", None)) not in (None, source.pad_id):
            message = f"pads with the token {source.pad_id}, but the model's config.pad_token_id is {expected}"
            raise drawbar.ConfigError(message, f"{key}.tokenizer")


def _check_attention(run: drawbar.Run, packed: list[str]) -> None:
    """No attribute says which tokens attend to which, so this probes the model."""
    kind = type(base_of(run.model))
    with run.evaluating():
        if any(run.gather(run.call(_looks_ahead, run.device))):
            advice = "Choose a decoder, or set `config: {is_decoder: true}`."
            raise drawbar.ConfigError(f"this {kind.__name__} sees the tokens that it is to predict. {advice}", "model")
        takes_positions = "position_ids" in inspect.signature(kind.forward).parameters
        if packed and (not takes_positions or any(run.gather(run.call(_mixes_documents, run.device)))):
            message = f"a {kind.__name__} would let packed documents see each other. Turn this off."
            raise drawbar.ConfigError(message, f"{packed[0]}.pack")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _looks_ahead(model: Any, device: torch.device) -> bool:
    """The same start must get the same logits whatever follows."""
    tokens = torch.tensor([[11, 12, 13, 14], [11, 12, 15, 16]], device=device)
    one, other = _scores(model, input_ids=tokens, attention_mask=torch.ones_like(tokens))
    return _differ(one[:2], other[:2], scale=one[2:] - other[2:])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mixes_documents(model: Any, device: torch.device) -> bool:
    """Two documents must get the same logits whichever comes first."""
    tokens = torch.tensor([[11, 12, 13, 14], [13, 14, 11, 12]], device=device)
    one, other = _scores(model, input_ids=tokens, position_ids=torch.tensor([[0, 1, 0, 1]] * 2, device=device))
    return _differ(one, other.roll(2, 0), scale=one - other)


def _scores(model: Any, input_ids: Tensor, **inputs: Tensor) -> Tensor:
    inputs["input_ids"] = input_ids % model.config.get_text_config().vocab_size
    logits, _ = predict_tokens(model, inputs, torch.ones_like(input_ids, dtype=torch.bool))
    return logits.view(*input_ids.shape, -1)


def _differ(one: Tensor, other: Tensor, scale: Tensor) -> bool:
    """Beyond rounding, next to `scale`, which is what another token does to the logits."""
    return bool((one - other).abs().mean() > (1e-3 if one.itemsize >= 4 else 0.05) * scale.abs().mean())
