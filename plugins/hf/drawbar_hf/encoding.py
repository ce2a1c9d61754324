"""From rows to documents of tokens, for text, prompts and classes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, Literal, TypeVar

import attrs
import numpy as np

from drawbar_hf.chat import Chat, Passage
from drawbar_hf.corpus import Document, RowWarnings
from drawbar_hf.formats import Conversation, parse_row
from drawbar_hf.labels import class_number
from drawbar_hf.rows import Row

T = TypeVar("T")
TooLong = Literal["truncate", "split", "drop", "error"]

_TEXTS_AT_ONCE = 512  # the tokenizer spreads them over the cores


@attrs.frozen
class TextEncoder:
    """A document's mask says which of its tokens are targets."""

    max_length: int
    too_long: TooLong
    chat_options: Mapping[str, Any]

    def __call__(self, rows: Iterable[Row], tokenizer: Any, warnings: RowWarnings) -> Iterator[Document]:
        for row, document in self.whole(rows, tokenizer):
            yield from self.fit_to_length(document, row, warnings)

    def whole(self, rows: Iterable[Row], tokenizer: Any) -> Iterator[tuple[Row, Document]]:
        passages = (passage for row in rows for passage in self._passages(row, tokenizer))
        for passage, tokens, offsets in _tokenized(passages, tokenizer):
            starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
            mask = np.zeros(len(tokens), bool)
            for start, end in passage.spans:  # a space's offsets may be trimmed to nothing, at its end
                mask |= (ends > start) & ((starts < end) | (ends == end))
            if not passage.templated and passage.text:
                tokens, mask = _with_eos(tokens, mask, tokenizer.eos_token_id)
            yield passage.row, Document(passage.row.number, tokens, mask)

    def _passages(self, row: Row, tokenizer: Any) -> Iterable[Passage]:
        parsed = parse_row(row, bool(tokenizer.chat_template), needs_answer=True)
        if isinstance(parsed, Conversation):
            return Chat(row, parsed, tokenizer, self.chat_options).passages()
        text = parsed.prompt + parsed.text
        return [Passage(row, text, [(len(parsed.prompt), len(text))], False)]

    def fit_to_length(self, document: Document, row: Row, warnings: RowWarnings) -> Iterator[Document]:
        length, most, starts = len(document.tokens), self.max_length, range(1)
        # Nothing comes before the first token, so it cannot be a target.
        if not document.mask[1:].any():
            warnings.add("left out for having nothing to learn, such as no text or no assistant's turn", row)
            return
        if length > most:
            if self.too_long == "error":
                raise row.error(f"it has {length:,} tokens. Raise max_length from {most:,}, or set too_long.")
            if self.too_long == "drop":
                warnings.add(f"left out for being longer than max_length, {most:,} tokens", row)
                return
            if self.too_long == "split":
                starts = range(0, length - 1, most - 1)  # they overlap by a token, so that no target is lost
            elif document.mask[1:most].any():
                warnings.add(f"cut to max_length, {most:,} tokens, as too_long is 'truncate'", row)
            else:
                warnings.add(f"left out for having no target within max_length, {most:,} tokens", row)
        for start in starts:
            if (mask := document.mask[start : start + most])[1:].any():
                yield Document(row.number, document.tokens[start : start + most], mask)


@attrs.frozen
class PromptEncoder:
    chat_options: Mapping[str, Any]

    def __call__(self, rows: Iterable[Row], tokenizer: Any, warnings: RowWarnings) -> Iterator[Document]:
        for passage, tokens, offsets in _tokenized((self._passage(row, tokenizer) for row in rows), tokenizer):
            if tokens[-1:] == [tokenizer.eos_token_id] and offsets[-1] == (0, 0) and len(tokens) > 1:
                tokens = tokens[:-1]  # the tokenizer's own addition, after which the model would have no more to say
            if not tokens:
                raise passage.row.error("the prompt is empty")
            yield Document(passage.row.number, tokens, np.zeros(len(tokens), bool))

    def _passage(self, row: Row, tokenizer: Any) -> Passage:
        parsed = parse_row(row, bool(tokenizer.chat_template), needs_answer=False)
        if not isinstance(parsed, Conversation):
            return Passage(row, parsed.prompt, [], False)
        messages = parsed.messages[:-1] if parsed.messages[-1]["role"] == "assistant" else parsed.messages
        if not messages:
            raise row.error("the prompt is empty")
        return Passage(
            row, Chat(row, parsed._replace(messages=messages), tokenizer, self.chat_options).prompt(), [], True
        )


@attrs.frozen
class ClassEncoder:
    """A document's `mask` holds its token types."""

    max_length: int
    labels: Sequence[str] | None

    def __call__(self, rows: Iterable[Row], tokenizer: Any, warnings: RowWarnings) -> Iterator[Document]:
        for chunk in _chunks(rows):
            texts = [self._texts(row) for row in chunk]
            whole = tokenizer(texts, return_token_type_ids=True, verbose=False)
            for row, text, tokens, types in zip(chunk, texts, whole.input_ids, whole.token_type_ids, strict=True):
                if len(tokens) > self.max_length:  # the tokenizer knows which special tokens must stay
                    warnings.add(f"cut to max_length, {self.max_length:,} tokens", row)
                    cut = tokenizer([text], return_token_type_ids=True, truncation=True, max_length=self.max_length)
                    tokens, types = cut.input_ids[0], cut.token_type_ids[0]
                if not tokens:
                    raise row.error("the text is empty")
                yield Document(row.number, tokens, np.array(types), self._class_of(row))

    def _texts(self, row: Row) -> str | tuple[str, str]:
        paired = bool(row.columns.get("text_pair")) or row.get("text_pair") is not None
        return (row.text("text"), row.text("text_pair")) if paired else row.text("text")

    def _class_of(self, row: Row) -> int:
        if self.labels is None:
            return -1
        label = row.require("label")
        if (number := class_number(label if label in self.labels else _unquoted(label), self.labels)) is None:
            raise row.error(f"the label {label!r:.60} is not among `labels`: {', '.join(self.labels):.300}")
        return number


def _unquoted(label: Any) -> Any:
    """CSV has numbers and booleans only as text."""
    if isinstance(label, str):
        with suppress(ValueError):
            return json.loads(label.lower())
        return label.strip()
    return label


def _with_eos(tokens: list[int], mask: Any, end: int | None) -> tuple[list[int], Any]:
    """The model must learn where to stop, whether or not the tokenizer or the text already says so."""
    if end is None:
        return tokens, mask
    kept = len(tokens) - 1 if tokens[-1:] == [end] else len(tokens)
    return [*tokens[:kept], end], np.append(mask[:kept], True)


def _tokenized(passages: Iterable[Passage], tokenizer: Any) -> Iterator[tuple[Passage, list[int], list[Any]]]:
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    for templated, alike in groupby(passages, lambda passage: passage.templated):
        for chunk in _chunks(alike):
            texts = [passage.text for passage in chunk]
            encoded = tokenizer(texts, add_special_tokens=not templated, return_offsets_mapping=True, verbose=False)
            for passage, tokens, offsets in zip(chunk, encoded.input_ids, encoded.offset_mapping, strict=True):
                # A text may spell out a special token that the tokenizer adds too. Added tokens have no characters.
                start = 1 if tokens[:2] == [bos, bos] and offsets[0] == (0, 0) else 0
                end = -1 if tokens[-2:] == [eos, eos] and offsets[-1] == (0, 0) else None
                yield passage, tokens[start:end], offsets[start:end]


def _chunks(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, _TEXTS_AT_ONCE)):
        yield chunk
