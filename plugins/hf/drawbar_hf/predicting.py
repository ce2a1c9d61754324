"""Functions for the config's `predict`."""

from __future__ import annotations

from typing import Any

import torch

import drawbar
from drawbar_hf.forward import inputs_of
from drawbar_hf.models import end_tokens, is_sharded, tokenizer_of, without_router_logits
from drawbar_hf.tokenizer import pad_id


@torch.compiler.disable  # type: ignore[untyped-decorator]
def generate(model: Any, batch: Any, *, max_new_tokens: int = 128, **options: Any) -> dict[str, list[str]]:
    """The `completion` of each prompt of `hf_prompts`. The options are those of transformers' `generate`."""
    inputs, tokenizer = inputs_of(batch), tokenizer_of(model)
    if "labels" in batch or _is_padded(inputs, at=-1):
        raise drawbar.DataError("generation needs prompts that are padded on the left, as the source hf_prompts gives")
    known = model.generation_config.to_dict()
    for key in options.keys() - known.keys():
        raise drawbar.ConfigError(f"unknown key. {drawbar.suggest(key, known)}", f"predict.{key}")
    if options.get("num_return_sequences", 1) != 1:
        raise drawbar.ConfigError("must be 1, since a prompt gets one row", "predict.num_return_sequences")
    width, most = inputs["input_ids"].shape[1], getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    if width + max_new_tokens > (most or 0) > 0:
        message = f"{max_new_tokens:,} after a prompt of {width:,} tokens exceed the model's {most:,} positions"
        raise drawbar.ConfigError(message, "predict.max_new_tokens")
    ends = end_tokens(model, tokenizer)
    settings = {"pad_token_id": pad_id(tokenizer), "eos_token_id": ends, "tokenizer": tokenizer, **options}
    settings |= {"num_return_sequences": 1, "return_dict_in_generate": False}  # whatever the model's defaults are
    # The ranks of a sharded model gather each layer together, so all continue until the last has finished.
    with without_router_logits(model):
        tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, synced_gpus=is_sharded(model), **settings)
    return {"completion": tokenizer.decode(tokens[:, width:].tolist(), skip_special_tokens=True)}


def classify(model: Any, batch: Any) -> dict[str, Any]:
    """The most likely `label` of each text of `hf_classes`, and the `probabilities` of all by name."""
    inputs, names = inputs_of(batch), model.config.id2label
    if len(names) < 2 or model.config.problem_type not in (None, "single_label_classification"):
        raise drawbar.ConfigError("does not choose one of several classes. Write a `predict` of your own.", "model")
    if _is_padded(inputs, at=0):
        raise drawbar.DataError("classifying needs texts that are padded on the right, as the source hf_classes gives")
    probabilities = model(**inputs).logits.float().softmax(-1)
    return {
        "label": [names[number] for number in probabilities.argmax(-1).tolist()],
        "probabilities": {name: probabilities[:, number] for number, name in names.items()},
    }


def _is_padded(inputs: dict[str, torch.Tensor], at: int) -> bool:
    return "attention_mask" in inputs and not inputs["attention_mask"][:, at].all()
