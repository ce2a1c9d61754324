"""The `tokenizer` option of models and sources."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import transformers
import webencodings
from transformers import PreTrainedTokenizerBase

import drawbar
from drawbar_hf.loading import loading


@attrs.frozen(kw_only=True)
class TokenizerOptions:
    name: str | Path | None = None
    """A name on the Hugging Face Hub, or a folder. A model may leave it out, for its own."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    chat_template: Path | None = None
    """A Jinja file that replaces the tokenizer's own template."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the tokenizer."""


TokenizerChoice: TypeAlias = str | Path | TokenizerOptions | PreTrainedTokenizerBase


def load_tokenizer(choice: TokenizerChoice) -> Any:
    tokenizer: Any = TokenizerOptions(name=choice) if isinstance(choice, str | Path) else choice
    if isinstance(tokenizer, Mapping):
        tokenizer = _options(tokenizer)
    if isinstance(tokenizer, TokenizerOptions):
        tokenizer = _load(tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        message = f"a {type(tokenizer).__name__} gives no token offsets. Use one with a tokenizer.json."
        raise drawbar.ConfigError(message, "tokenizer")
    return tokenizer


def pad_id(tokenizer: Any) -> int:
    """Any token will do for a language model. A classifier must have the same in its config."""
    return next(int(token) for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)


def digest_of(tokenizer: Any) -> str:
    """Follows what the tokenizer makes of a text, and not where it came from."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}  # set by each call
    special = tokenizer.special_tokens_map | {"pad_token": None}  # set on loading, if there is none
    settings = [rules, tokenizer.chat_template, special, tokenizer.split_special_tokens]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _options(given: Mapping[str, Any]) -> TokenizerOptions:
    known = attrs.fields_dict(TokenizerOptions)
    for key in given.keys() - known.keys():
        raise drawbar.ConfigError(f"unknown key. {drawbar.suggest(key, known)}", f"tokenizer.{key}")
    return TokenizerOptions(**given)


def _read_text(path: str | Path) -> str:
    text: str = webencodings.decode(Path(path).read_bytes(), "utf-8", "strict")[0]
    return text.replace("\r\n", "\n")


def _load(options: TokenizerOptions) -> Any:
    if options.name is None:
        raise drawbar.ConfigError("is required", "tokenizer.name")
    with loading(options.name, "tokenizer") as name:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            name, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of a folder without one
        raise drawbar.ConfigError(f"{name} holds no tokenizer", "tokenizer")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if options.chat_template:
        try:
            tokenizer.chat_template = _read_text(options.chat_template)
        except (OSError, UnicodeError) as error:
            raise drawbar.ConfigError(f"cannot read it as UTF-8 text: {error}", "tokenizer.chat_template") from None
    return tokenizer
