"""Renders a conversation with the tokenizer's chat template, and finds the assistant's turns in it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

import drawbar
from drawbar_hf.formats import Conversation, Message, has_parts
from drawbar_hf.probing import Piece, Probe, marker, spellings
from drawbar_hf.rows import Row

Span = tuple[int, int]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Passage(NamedTuple):
    """A text, and the spans of its characters that are targets."""

    row: Row
    text: str
    spans: list[Span]
    templated: bool
    """If so, it has its special tokens already."""


class Chat:
    """A conversation of which the template renders every piece. Anything else is an error."""

    def __init__(self, row: Row, conversation: Conversation, tokenizer: Any, options: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise drawbar.ConfigError(
                f"has no chat template, which {row.place} needs. Give one as {{name: ..., chat_template: FILE}}.",
                "tokenizer",
            )
        self._row, self._targets, self._tools = row, conversation.targets, conversation.tools
        self._template = tokenizer.get_chat_template(None, self._tools)
        self._variables = {**tokenizer.special_tokens_map, **options}
        self._messages = self._spelled_for_template(conversation.messages)

    def prompt(self) -> str:
        """All messages, and what opens the assistant's answer."""
        count = len(self._messages)
        prompt = self._render(count, add_generation_prompt=True)[0]
        # A trailing space belongs to the answer's first token.
        return opening.rstrip(" ") if (opening := self._own_opening(count, prompt)) else prompt

    def passages(self) -> Iterator[Passage]:
        """With the target turns as the spans."""
        if _GENERATION_TAG.search(self._template):
            yield self._tagged_passage()
            return
        text, spans = "", list[Span]()
        for index in filter(None, self._targets):  # a first message has no prompt
            longer = self._render(index + 1)[0]
            # A template may rewrite earlier turns, as by dropping their reasoning. Each is trained on as it was given.
            if not longer.startswith(text):
                yield Passage(self._row, text, spans, True)
                spans = []
            text = longer
            spans.append((self._start_of_turn(index, text), len(text)))
        yield Passage(self._row, text, spans, True)

    def _tagged_passage(self) -> Passage:
        def spans_before(index: int) -> int:
            return len(self._render(index, return_assistant_tokens_mask=True)[1]) if index else 0

        text, spans = self._render(len(self._messages), return_assistant_tokens_mask=True)
        for index, message in reversed(list(enumerate(self._messages))):
            if message["role"] == "assistant" and index not in self._targets:
                del spans[spans_before(index) : spans_before(index + 1)]
        return Passage(self._row, text, spans, True)

    def _start_of_turn(self, index: int, text: str) -> int:
        prompt = self._render(index, add_generation_prompt=True)[0]
        prompt = self._own_opening(index, prompt) or prompt
        start = common_length(prompt, text)
        if start < len(prompt) and start < common_length(prompt, self._render(index)[0]):
            raise self._row.error(
                f"the chat template rewrites what comes before message {index + 1} once that is added, so the "
                "assistant's turn cannot be found. Give the tokenizer a chat_template with {% generation %} tags."
            )
        return start

    def _own_opening(self, count: int, prompt: str) -> str | None:
        """For a template that ignores `add_generation_prompt`: all that it writes before the answer's content."""
        # After a tool's result, a template may leave it to the model to open its turn.
        follows_tool = self._messages[count - 1]["role"] == "tool"
        if "add_generation_prompt" in self._template and (follows_tool or prompt != self._render(count)[0]):
            return None
        content = [{"type": "text", "text": marker(0)}] if any(map(has_parts, self._messages)) else marker(0)
        messages = [*self._messages[:count], {"role": "assistant", "content": content}]
        opening, found, _ = self._text(messages, self._tools).partition(marker(0))
        return opening if found and opening.rstrip() != prompt.rstrip() else None

    def _spelled_for_template(self, messages: list[Message]) -> list[Message]:
        failures, dropped = [], []
        for spelling in spellings(messages):
            probe = Probe(spelling, self._tools)
            try:
                text = self._text(probe.messages, probe.tools)
                missing = [piece for piece in probe.pieces if not self._is_rendered(piece, probe, text)]
            except drawbar.DataError as error:
                failures.append(error)
                continue
            if missing:
                dropped.append(missing)
            elif not probe.prefers_objects(text, partial(self._text, tools=probe.tools)):
                return spelling
        if not dropped:
            raise failures[0]
        raise self._row.error(
            f"the chat template does not render {min(dropped, key=len)[0].what}. Give the tokenizer a chat_template "
            "that does, or remove that from the row."
        )

    def _is_rendered(self, piece: Piece, probe: Probe, text: str) -> bool:
        """What a template drops from earlier turns is still in the sample of the turn that it belongs to."""
        if piece.is_in(text):
            return True
        later = range(piece.message, len(probe.messages))
        turn = next((index for index in later if probe.messages[index]["role"] == "assistant"), later[-1])
        return piece.is_in(self._text(probe.messages[: turn + 1], probe.tools))

    def _text(self, messages: list[Message], tools: Any) -> str:
        return self._apply(messages, tools)[0]

    def _render(self, count: int, **switches: Any) -> tuple[str, list[Span]]:
        return self._apply(self._messages[:count], self._tools, **switches)

    def _apply(self, messages: list[Message], tools: Any, **switches: Any) -> tuple[str, list[Span]]:
        try:
            rendered: Any = render_jinja_template(
                [messages], tools, chat_template=self._template, **switches, **self._variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise self._row.error(f"the chat template fails: {error}") from None
        (text,), spans = rendered
        return self._row.valid_text(text), spans[0] if spans else []


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    if other[: len(one)] == one:
        return len(one)
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))
