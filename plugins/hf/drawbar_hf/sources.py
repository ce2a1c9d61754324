"""The sources `hf_text`, `hf_prompts` and `hf_classes`. Their batches are what transformers' models take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import drawbar
from drawbar_hf.corpus import Corpus, Document
from drawbar_hf.encoding import ClassEncoder, PromptEncoder, TextEncoder, TooLong
from drawbar_hf.formats import FIELDS
from drawbar_hf.labels import Labels, class_names
from drawbar_hf.rows import Columns, Paths, Rows
from drawbar_hf.tokenizer import TokenizerChoice, load_tokenizer, pad_id
from drawbar_tables import ReadOptions

IGNORED = -100
_DEFAULT_LENGTH = 1024

Sample = dict[str, Tensor]


class TokenSource:
    draws_random = False

    def __init__(self, corpus: Corpus, tokenizer: Any) -> None:
        self.corpus, self.fingerprint, self.pad_id = corpus, corpus.fingerprint, pad_id(tokenizer)

    def __len__(self) -> int:
        return len(self.corpus)

    def _inputs(self, samples: Sequence[Sample], side: str = "right") -> Sample:
        tokens = [sample["input_ids"] for sample in samples]
        return {
            "input_ids": pad_sequence(tokens, True, self.pad_id, side),
            "attention_mask": pad_sequence([torch.ones_like(each) for each in tokens], True, 0, side),
        }


class TextSource(TokenSource):
    """Text, completions or chats for a causal language model to learn, tokenized once and read from a cache.

    A row has `text`, or `prompt` and `completion`, or `messages`, or the fields of ShareGPT or Alpaca. Prompts and the
    user's turns are no targets.

    Args:
        path: Parquet, CSV or JSON at any fsspec URL: a file, a folder, a pattern, or a list of those.
        tokenizer: A name on the Hugging Face Hub or a folder, or a mapping of `name` and further options.
        dataset: In place of `path`: a `datasets` dataset, or any other rows that have a length.
        columns: Your own names of the fields, as in {prompt: question}. null ignores a field.
        read_options: How to read the files of `path`, as in {encoding: cp1252}.
        max_length: In tokens. By default 1024, or the tokenizer's limit if that is less.
        too_long: What becomes of a longer row.
        pack: Let several rows share a sample of `max_length`, without seeing each other.
        chat_options: Variables for the chat template.
        cache_dir: Where the tokens are kept. By default ~/.cache/drawbar/hf.
    """

    def __init__(
        self,
        path: Paths | None = None,
        *,
        tokenizer: TokenizerChoice,
        dataset: Any = None,
        columns: Columns | None = None,
        read_options: ReadOptions | None = None,
        max_length: int | None = None,
        too_long: TooLong = "truncate",
        pack: bool = False,
        chat_options: Mapping[str, Any] | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        rows = Rows(path, dataset, columns, read_options, FIELDS)
        loaded, self.packed = load_tokenizer(tokenizer), pack
        encoder = TextEncoder(length_limit(max_length, loaded), too_long, dict(chat_options or {}))
        super().__init__(Corpus(rows, loaded, encoder, cache_dir, encoder.max_length if pack else None), loaded)

    def __getitem__(self, index: int) -> Sample:
        return text_sample(self.corpus[index], self.packed)

    def sample_key(self, index: int) -> str:
        return "+".join(str(document.row) for document in self.corpus[index])

    def collate_samples(self, samples: Sequence[Sample]) -> Sample:
        batch = self._inputs(samples)
        batch["labels"] = pad_sequence([sample["labels"] for sample in samples], True, IGNORED)
        if any("position_ids" in sample for sample in samples):
            # transformers finds the documents by their positions, but only if there is no mask.
            width = batch.pop("attention_mask").shape[1]
            batch["position_ids"] = torch.stack([self._positions(sample, width) for sample in samples])
        return batch

    def _positions(self, sample: Sample, width: int) -> Tensor:
        """The padding counts as more documents, of a length that the model has positions for."""
        length = len(sample["input_ids"])
        padding = torch.arange(width - length) % self.corpus.longest
        return torch.cat([sample.get("position_ids", torch.arange(length)), padding])


class PromptSource(TokenSource):
    """Prompts for `drawbar_hf:generate`, one for each row, padded on the left.

    The rows, `path`, `tokenizer`, `dataset`, `columns`, `read_options`, `chat_options` and `cache_dir` are as for
    `hf_text`. A completion, or a last message of the assistant, is left out.
    """

    def __init__(
        self,
        path: Paths | None = None,
        *,
        tokenizer: TokenizerChoice,
        dataset: Any = None,
        columns: Columns | None = None,
        read_options: ReadOptions | None = None,
        chat_options: Mapping[str, Any] | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        rows, loaded = Rows(path, dataset, columns, read_options, FIELDS), load_tokenizer(tokenizer)
        super().__init__(Corpus(rows, loaded, PromptEncoder(dict(chat_options or {})), cache_dir), loaded)

    def __getitem__(self, index: int) -> Sample:
        return {"input_ids": _joined([self.corpus[index][0].tokens])}

    def collate_samples(self, samples: Sequence[Sample]) -> Sample:
        return self._inputs(samples, "left")


class ClassSource(TokenSource):
    """Texts to classify, cut to `max_length` tokens. A row has `text`, perhaps `text_pair`, and a `label`.

    `labels` are the model's classes, and a label is one of them or its number. Without `labels` none is read, as for
    inference. `path`, `tokenizer`, `dataset`, `columns`, `read_options` and `cache_dir` are as for `hf_text`.
    """

    def __init__(
        self,
        path: Paths | None = None,
        *,
        tokenizer: TokenizerChoice,
        labels: Labels | None = None,
        dataset: Any = None,
        columns: Columns | None = None,
        read_options: ReadOptions | None = None,
        max_length: int | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        self.labels = None if labels is None else class_names(labels)
        rows, loaded = (
            Rows(path, dataset, columns, read_options, ["text", "text_pair", "label"]),
            load_tokenizer(tokenizer),
        )
        self._has_types = "token_type_ids" in loaded.model_input_names
        encoder = ClassEncoder(length_limit(max_length, loaded), self.labels)
        super().__init__(Corpus(rows, loaded, encoder, cache_dir), loaded)

    def __getitem__(self, index: int) -> Sample:
        (document,) = self.corpus[index]
        sample = {"input_ids": _joined([document.tokens])}
        if self._has_types:
            sample["token_type_ids"] = _joined([document.mask])
        return sample if self.labels is None else sample | {"labels": torch.tensor(document.label)}

    def collate_samples(self, samples: Sequence[Sample]) -> Sample:
        batch = self._inputs(samples)
        if self._has_types:
            batch["token_type_ids"] = pad_sequence([sample["token_type_ids"] for sample in samples], True)
        if self.labels is not None:
            batch["labels"] = torch.stack([sample["labels"] for sample in samples])
        return batch


def text_sample(documents: Sequence[Document], with_positions: bool = False) -> Sample:
    tokens = _joined([document.tokens for document in documents])
    positions = _joined([np.arange(len(document.tokens)) for document in documents])
    # A document's first token is no target: the one before it belongs to another.
    targets = _joined([document.mask for document in documents]).bool() & (positions > 0)
    sample = {"input_ids": tokens, "labels": torch.where(targets, tokens, IGNORED)}
    return sample | {"position_ids": positions} if with_positions else sample


def length_limit(max_length: int | None, tokenizer: Any) -> int:
    if max_length is None:
        return int(min(_DEFAULT_LENGTH, tokenizer.model_max_length))
    if max_length < (least := 2 + tokenizer.num_special_tokens_to_add(pair=True)):
        raise drawbar.ConfigError(f"must be {least} or more, not {max_length}", "max_length")
    return max_length


def _joined(parts: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))
