"""The source `hf_preferences`: a prompt with a chosen and a rejected answer, in the forms that are published."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import drawbar
from drawbar_hf.chat import common_length
from drawbar_hf.corpus import Corpus, Document, RowWarnings
from drawbar_hf.encoding import TextEncoder
from drawbar_hf.formats import CONTEXT, check_included, messages_in, with_text
from drawbar_hf.rows import Columns, Paths, Row, Rows
from drawbar_hf.sources import IGNORED, Sample, TokenSource, length_limit, text_sample
from drawbar_hf.tokenizer import TokenizerChoice, load_tokenizer
from drawbar_tables import ReadOptions

_ANSWERS, _OPENAI_ANSWERS = ("chosen", "rejected"), ("preferred_output", "non_preferred_output")
_PROMPTS = ("prompt", "question", "conversations", "messages")
_CHATS = _PROMPTS[2:]
_BESIDE_PROMPT = (*CONTEXT, "tools", "functions")


class PreferenceSource(TokenSource):
    """Pairs of answers for `hf_dpo`. A batch's tensors are [pairs, 2, tokens], with the chosen answer first.

    `path`, `tokenizer`, `dataset`, `columns`, `read_options`, `max_length`, `too_long`, `chat_options` and `cache_dir`
    are as for `hf_text`, but a pair cannot be split.
    """

    packed = False

    def __init__(
        self,
        path: Paths | None = None,
        *,
        tokenizer: TokenizerChoice,
        dataset: Any = None,
        columns: Columns | None = None,
        read_options: ReadOptions | None = None,
        max_length: int | None = None,
        too_long: Literal["truncate", "drop", "error"] = "truncate",
        chat_options: Mapping[str, Any] | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        rows = Rows(path, dataset, columns, read_options, [*_ANSWERS, *_OPENAI_ANSWERS, *_PROMPTS, *_BESIDE_PROMPT])
        loaded = load_tokenizer(tokenizer)
        encoder = PairEncoder(TextEncoder(length_limit(max_length, loaded), too_long, dict(chat_options or {})))
        super().__init__(Corpus(rows, loaded, encoder, cache_dir), loaded)

    def __len__(self) -> int:
        return len(self.corpus) // 2

    def __getitem__(self, index: int) -> Sample:
        first = 2 * range(len(self))[index]
        both = [text_sample(self.corpus[each]) for each in (first, first + 1)]
        return self._inputs(both) | {"labels": pad_sequence([each["labels"] for each in both], True, IGNORED)}

    def sample_key(self, index: int) -> str:
        return str(self.corpus[2 * index][0].row)

    def collate_samples(self, samples: Sequence[Sample]) -> Sample:
        paddings = {"input_ids": self.pad_id, "attention_mask": 0, "labels": IGNORED}
        width = max(sample["input_ids"].shape[1] for sample in samples)
        return {
            name: torch.stack(
                [torch.nn.functional.pad(each[name], (0, width - each[name].shape[1]), value=value) for each in samples]
            )
            for name, value in paddings.items()
        }


@attrs.frozen
class PairEncoder:
    """Two documents for each row."""

    text: TextEncoder

    def __call__(self, rows: Iterable[Row], tokenizer: Any, warnings: RowWarnings) -> Iterator[Document]:
        for row in rows:
            pair = [document for _, document in self.text.whole(_answer_rows(row), tokenizer)]
            if len(pair) != 2:
                raise row.error("the chat template rewrites earlier turns, so an answer may have only one turn")
            shared = common_length(*(list(each.tokens) for each in pair))
            for _, _, mask, _ in pair:  # a token may span the prompt's end in one answer only
                mask[shared : int(np.argmax(mask))] = True
            own = RowWarnings()  # so that a row counts once
            fitted = [each for document in pair for each in self.text.fit_to_length(document, row, own)]
            for what in own.counts:
                if len(fitted) == 2 or what.startswith("left out"):
                    warnings.add(what, row)
            yield from fitted if len(fitted) == 2 else ()


def _answer_rows(row: Row) -> list[Row]:
    """The two answers, each as a row that `hf_text` would read."""
    beside = {name: row.get(name) for name in _BESIDE_PROMPT}
    if row.get("chosen") is None and row.get("preferred_output") is not None:
        if not isinstance(request := row.parsed(row.require("input"), "'input'"), Mapping):
            raise row.error(f"'input' must be an object with `messages`, not {request!r:.60}")
        fields = {"prompt": request.get("messages"), "tools": request.get("tools")}
        return [_row(row, fields | {"completion": _parsed(row, row.require(name))}) for name in _OPENAI_ANSWERS]
    answers = [_parsed(row, row.require(name)) for name in _ANSWERS]
    field = next((name for name in _PROMPTS if row.get(name) not in (None, "")), None)
    prompt = field and _parsed(row, row.get(field))
    if field and isinstance(prompt, list):
        prompt = messages_in(_row(row, {field: prompt}), field)
        if field in _CHATS and prompt[-1]["role"] == "assistant":  # the chat as it went on with the chosen answer
            prompt = prompt[:-1]
    elif field == "question":  # as in Orca's pairs, which come with a `system`
        prompt = [{"role": "user", "content": prompt}]
    if all(isinstance(answer, str) for answer in answers):
        if prompt is None and beside["instruction"] is not None:
            return [_row(row, beside | {"output": answer}) for answer in answers]
        if prompt is None:
            prompt, answers = _split_texts(row, answers)
        return [_row(row, beside | {"prompt": prompt, "completion": answer}) for answer in answers]
    chats = [
        messages_in(_row(row, {name: [each] if isinstance(each, Mapping) else each}), name)
        for name, each in zip(_ANSWERS, answers, strict=True)
    ]
    if chats[0][0]["role"] != "assistant":  # each is the whole chat
        prompt, chats = _split_chats(row, chats, prompt)
    elif isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    elif prompt is None:
        row.require("prompt")
    return [_row(row, beside | {"prompt": prompt, "completion": chat}) for chat in chats]


def _split_texts(row: Row, texts: list[str]) -> tuple[str, list[str]]:
    """A space belongs to the answer's first token."""
    if not (prompt := texts[0][: common_length(*texts)].rstrip(" ")):
        advice = "Give the row one. To read another field in its place, set `columns: {prompt: NAME}`."
        raise row.error(f"there is no 'prompt' or it is empty, and the two answers do not start alike. {advice}")
    return prompt, [text[len(prompt) :] for text in texts]


def _split_chats(row: Row, chats: list[list[Any]], prompt: Any) -> tuple[list[Any], list[list[Any]]]:
    chosen, rejected = chats
    shared = common_length(chosen[:-1], rejected[:-1])
    if not shared or any(chat[shared]["role"] != "assistant" for chat in chats):
        raise row.error(
            f"the two chats must be the same up to a turn of the assistant, but differ in message {shared + 1}"
        )
    if isinstance(prompt, str):
        check_included(row, "\n".join(str(with_text(each)["content"]) for each in chosen[:shared]), ["prompt"])
    elif prompt and any(message not in chosen[:shared] for message in prompt):
        raise row.error("its prompt has a message that the two chats lack. Give the prompt in one of the two places.")
    return chosen[:shared], [chat[shared:] for chat in chats]


def _parsed(row: Row, value: Any) -> Any:
    """CSV holds messages as JSON text. An answer may be JSON too, so only messages count."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = row.parsed(value, "it")
    except drawbar.DataError:
        return value
    turns = parsed if isinstance(parsed, list) else [parsed]
    is_chat = turns and all(
        isinstance(each, Mapping)
        and each.keys() & {"role", "from"}
        and each.keys() & {"content", "value", "tool_calls"}
        for each in turns
    )
    return parsed if is_chat else value


def _row(row: Row, fields: Mapping[str, Any]) -> Row:
    return row._replace(fields=fields, columns={})
