"""The models `hf_causal_lm` and `hf_classifier`: transformers' own classes, or peft's around them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.peft_utils import find_adapter_config_file

import drawbar
from drawbar_hf.labels import Labels, class_names
from drawbar_hf.loading import loading, refuse_pickles
from drawbar_hf.tokenizer import TokenizerChoice, TokenizerOptions, load_tokenizer, pad_id

Dtype = Literal["float32", "bfloat16", "float16", "auto"]


def causal_lm(
    name: str | Path,
    *,
    revision: str | None = None,
    tokenizer: TokenizerChoice | None = None,
    config: Mapping[str, Any] | None = None,
    dtype: Dtype = "float32",
    lora: Mapping[str, Any] | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    trust_remote_code: bool = False,
    new_weights: Sequence[str] = (),
) -> nn.Module:
    """A pretrained causal language model of transformers. Only .safetensors weights are read.

    Args:
        name: A name on the Hugging Face Hub, or a folder.
        revision: A branch, tag or commit on the Hub.
        tokenizer: By default the model's own. It is kept as `model.tokenizer`, for generation and export.
        config: Keys of the model's config.json to change.
        dtype: The type that the weights are held in. "auto" is the one that they were saved in.
        lora: Options of peft's LoraConfig; {} takes its defaults. All else is then frozen.
        attn_implementation: As in `from_pretrained`.
        gradient_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        trust_remote_code: Run the Python code that comes with the model.
        new_weights: Patterns of the weights that `name` may lack or have in another shape. They start at random.
    """
    origin = _Origin(name, revision, trust_remote_code, new_weights)
    model = origin.model(transformers.AutoModelForCausalLM, origin.config(config), dtype, attn_implementation)
    return _prepared(model, origin.tokenizer(tokenizer), "CAUSAL_LM", lora, gradient_checkpointing)


def classifier(
    name: str | Path,
    *,
    labels: Labels | None = None,
    revision: str | None = None,
    tokenizer: TokenizerChoice | None = None,
    config: Mapping[str, Any] | None = None,
    dtype: Dtype = "float32",
    lora: Mapping[str, Any] | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    trust_remote_code: bool = False,
    new_weights: Sequence[str] = (),
) -> nn.Module:
    """A pretrained model with a head that sorts a text into one of `labels`, by default the classes that it has.

    `name`, `revision`, `tokenizer`, `config`, `dtype`, `lora`, `attn_implementation`, `gradient_checkpointing`,
    `trust_remote_code` and `new_weights` are as for `hf_causal_lm`. With `lora`, the head is trained whole.
    """
    origin = _Origin(name, revision, trust_remote_code, new_weights)
    settings = origin.config(config)
    trained = [name for _, name in sorted(settings.id2label.items())]
    new_head = not _is_classifier(settings) or bool({"num_labels", "id2label"} & {*(config or ())})
    if labels is not None:
        names = class_names(labels)
        new_head |= names != trained
        _refuse_swapped(names, trained)
        settings.id2label = dict(enumerate(names))
        settings.label2id = {label: number for number, label in enumerate(names)}
        settings.problem_type = "single_label_classification"
    auto = transformers.AutoModelForSequenceClassification
    model, loaded = origin.model(auto, settings, dtype, attn_implementation, new_head), origin.tokenizer(tokenizer)
    # A decoder classifies by its last non-padding token. Set earlier, this would freeze that token's embedding.
    model.config.get_text_config().pad_token_id = pad_id(loaded)
    return _prepared(model, loaded, "SEQ_CLS", lora, gradient_checkpointing)


def base_of(model: Any) -> Any:
    """The transformers model, whether or not peft is around it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_fully_sharded(model: nn.Module) -> bool:
    """Whether calling it gathers weights under `fsdp`."""
    return any(type(module).__name__.startswith("FSDP") for module in model.modules())


def is_sharded(model: nn.Module) -> bool:
    return is_fully_sharded(model) or any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def tokenizer_of(model: Any) -> Any:
    if (tokenizer := getattr(model, "tokenizer", None)) is None:
        raise drawbar.ConfigError("has no tokenizer. Set `model.tokenizer` to one where you build it.", "model")
    return tokenizer


def end_tokens(model: Any, tokenizer: Any) -> Any:
    """Training ended each text with the tokenizer's last token, which need not be one that the base model stops at."""
    own = model.generation_config.eos_token_id
    listed = [] if own is None else [own] if isinstance(own, int) else own
    return own if tokenizer.eos_token_id in (None, *listed) else [*listed, tokenizer.eos_token_id]


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """For a pass without gradients, perhaps inside a training pass. Not by `train()`, which may change weights."""
    switched = [module for module in model.modules() if module.training != training]
    for module in switched:
        module.training = training
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.clear_autocast_cache()  # weights that were cast without a graph
        for module in switched:
            module.training = not training


@contextmanager
def without_router_logits(model: Any) -> Iterator[None]:
    """They serve the load balancing loss, which fails on the attention mask of cached generation."""
    config = base_of(model).config
    configs = [each for each in (config, config.get_text_config()) if getattr(each, "output_router_logits", False)]
    for each in configs:
        each.output_router_logits = False
    try:
        yield
    finally:
        for each in configs:
            each.output_router_logits = True


@attrs.frozen
class _Origin:
    name: str | Path
    revision: str | None
    trust_remote_code: bool
    new_weights: Sequence[str]

    def config(self, changes: Mapping[str, Any] | None) -> Any:
        with loading(self.name, "name") as name:
            if find_adapter_config_file(name, revision=self.revision):
                raise drawbar.ConfigError(f"{name} is an adapter. Name its base, or an export of both merged.", "name")
            settings, unused = transformers.AutoConfig.from_pretrained(
                name, **self._where(), **(changes or {}), return_unused_kwargs=True
            )
        for key in (changes or {}).keys() & unused.keys():
            raise drawbar.ConfigError(f"unknown key. {drawbar.suggest(key, settings.to_dict())}", f"config.{key}")
        return settings

    def model(self, auto: Any, config: Any, dtype: Dtype, attention: str | None, new_head: bool = False) -> Any:
        if nn.LayerNorm(1).weight.is_meta:  # a layer that draws nothing
            raise drawbar.ConfigError("would lose its pretrained weights under backend.build_on_meta. Turn that off.")
        # Or else transformers asks the Hub to convert a model that has only pickled weights, in a public pull request.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        with loading(self.name, "name") as name:
            refuse_pickles(name, self.revision, config)
            model, report = auto.from_pretrained(
                name,
                config=config,
                dtype=dtype,
                attn_implementation=attention,
                use_safetensors=True,
                ignore_mismatched_sizes=True,  # refused below, unless they are meant to be new
                output_loading_info=True,
                **self._where(),
            )
        self._refuse_random_weights(model, report, new_head)
        return model

    def _refuse_random_weights(self, model: Any, report: Mapping[str, Any], new_head: bool) -> None:
        """transformers initializes what it does not find at random, and only logs that."""
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if new_head:  # the head and the pooler are what fine-tuning adds
            body = f"{model.base_model_prefix}."
            absent = {name for name in absent if name.startswith(body) and "pooler" not in name}
        if names := sorted(name for name in absent if not any(fnmatchcase(name, each) for each in self.new_weights)):
            unused = (
                f" It has unused ones, such as {min(report['unexpected_keys'])}." if report["unexpected_keys"] else ""
            )
            raise drawbar.ConfigError(
                f"{self.name} lacks {len(names):,} of the weights of a {type(model).__name__}, or has them in another "
                f"shape, such as {names[0]}.{unused} To start them from random values, list them in `new_weights`.",
                "name",
            )

    def tokenizer(self, choice: TokenizerChoice | None) -> Any:
        choice = TokenizerOptions() if choice is None else choice
        if isinstance(choice, TokenizerOptions) and choice.name is None:
            revision, trusted = choice.revision or self.revision, choice.trust_remote_code or self.trust_remote_code
            choice = attrs.evolve(choice, name=self.name, revision=revision, trust_remote_code=trusted)
        return load_tokenizer(choice)

    def _where(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def _is_classifier(config: Any) -> bool:
    """Whether it was saved with a trained head. Any other config has classes too, named LABEL_0 and so on."""
    named = any(name != f"LABEL_{number}" for number, name in config.id2label.items())
    return named or any("Classifi" in name for name in config.architectures or ())


def _refuse_swapped(names: list[str], trained: list[str]) -> None:
    """The head is kept, so it would give one class under the name of another."""
    given, known = ([str(name).lower() for name in each] for each in (names, trained))
    if given != known and sorted(given) == sorted(known):
        raise drawbar.ConfigError(f"must have the classes of the model's head in their order: {trained}", "labels")


def _prepared(model: Any, tokenizer: Any, task: str, lora: Mapping[str, Any] | None, checkpointing: bool) -> nn.Module:
    model.tokenizer = tokenizer
    if checkpointing:
        if not model.supports_gradient_checkpointing:
            raise drawbar.ConfigError(f"a {type(model).__name__} does not support it", "gradient_checkpointing")
        model.activation_checkpointing_enable()
    prepared: nn.Module = model if lora is None else _with_lora(model, task, lora)
    return prepared.train()


def _with_lora(model: Any, task: str, options: Mapping[str, Any]) -> Any:
    import peft  # which takes seconds

    known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init}
    for key in options.keys() - known:
        raise drawbar.ConfigError(f"unknown key. {drawbar.suggest(key, known)}", f"lora.{key}")
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    defaults = {"task_type": task, "target_modules": "all-linear", "fan_in_fan_out": transposed}
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**{**defaults, **options}))
    except (ValueError, TypeError) as error:
        raise drawbar.ConfigError(str(error)[:600], "lora") from None
