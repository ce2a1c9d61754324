"""Renders a conversation with the tokenizer's chat template, and finds the assistant's turns in it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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
        self._tokenizer = tokenizer
        self._template = tokenizer.get_chat_template(None, self._tools)
        self._variables = {**tokenizer.special_tokens_map, **options}
        self._messages = self._spelled_for_template(conversation.messages)

    def prompt(self) -> str:
        """All messages, and what opens the assistant's answer."""
        count = len(self._messages)
        prompt = self._render(count, add_generation_prompt=True)[0]
        try:
            opening = self._around(count, "assistant")[0]
        except drawbar.DataError:  # a template may open an answer where it would not render one
            if self._opens_answer(count):
                return prompt
            raise
        # A trailing space belongs to the answer's first token.
        return opening.rstrip(" ") if self._misses_opening(count, prompt, opening) else prompt

    def passages(self) -> Iterator[Passage]:
        """With the target turns as the spans."""
        if _GENERATION_TAG.search(self._template):
            yield self._tagged_passage()
            return
        text, spans = "", list[Span]()
        for index in filter(None, self._targets):  # a first message has no prompt
            opening, closing = self._around(index, "assistant")
            longer = self._up_to_end_token(index, opening, closing)
            # A template may rewrite earlier turns, as by dropping their reasoning. Each is trained on as it was given.
            if not longer.startswith(text):
                yield Passage(self._row, text, spans, True)
                spans = []
            text = longer
            spans.append((self._start_of_turn(index, text, opening), len(text)))
        yield Passage(self._row, text, spans, True)

    def _tagged_passage(self) -> Passage:
        def spans_before(index: int) -> int:
            return len(self._render(index, return_assistant_tokens_mask=True)[1]) if index else 0

        text, spans = self._render(len(self._messages), return_assistant_tokens_mask=True)
        for index, message in reversed(list(enumerate(self._messages))):
            if message["role"] == "assistant" and index not in self._targets:
                del spans[spans_before(index) : spans_before(index + 1)]
        return Passage(self._row, text, spans, True)

    def _start_of_turn(self, index: int, text: str, opening: str) -> int:
        prompt = self._render(index, add_generation_prompt=True)[0]
        prompt = opening if self._misses_opening(index, prompt, opening) else prompt
        start = common_length(prompt, text)
        if start < len(prompt) and start < common_length(prompt, self._render(index)[0]):
            raise self._row.error(
                f"the chat template rewrites what comes before message {index + 1} once that is added, so the "
                "assistant's turn cannot be found. Give the tokenizer a chat_template with {% generation %} tags."
            )
        return start

    def _opens_answer(self, count: int) -> bool:
        """Whether `add_generation_prompt` adds anything. It may be ignored, or only take an end token away."""
        return not self._render(count)[0].startswith(self._render(count, add_generation_prompt=True)[0].rstrip())

    def _misses_opening(self, count: int, prompt: str, opening: str) -> bool:
        """Whether the generation prompt fails to open the turn. `opening` is all that precedes an answer's content."""
        if not opening or opening.rstrip() == prompt.rstrip() or prompt.startswith(opening):
            return False
        if not self._opens_answer(count):
            # After a tool's result, a template that heeds the flag elsewhere may leave it to the model to go on.
            roles = [message["role"] for message in self._messages[:count]]
            return not (roles[-1] == "tool" and "user" in roles and self._opens_answer(roles.index("user") + 1))
        history, shared = self._render(count)[0], common_length(prompt, opening)
        if shared == len(prompt) or shared < common_length(prompt, history):
            return False
        # The two may part after the assistant's header, as over reasoning, but not within what starts any turn.
        with suppress(drawbar.DataError):  # roles may have to alternate
            history = self._around(count, "user")[0]
        return shared <= common_length(opening, history)

    def _up_to_end_token(self, index: int, opening: str, closing: str) -> str:
        """The chat up to the end of this answer. `closing` is what follows the content of a last answer."""
        text, eos = self._render(index + 1)[0], self._tokenizer.eos_token
        if not opening or (eos and closing.rstrip().endswith(eos)):
            return text
        closed, gap = closing.rstrip(), ""
        following = "tool" if not closed and self._messages[index].get("tool_calls") else "user"
        with suppress(drawbar.DataError):  # a template may allow only one answer
            gap = self._around(index, "assistant", following)[1]
        # The end token may come only with the next message. In GLM it is that message's role.
        later = gap.removeprefix(closed)
        tokens = [eos or ""] if closed else self._tokenizer.get_added_vocab()
        ends = [token for token in tokens if token.strip() and later.lstrip().startswith(token)]
        if ends and gap.startswith(closed):
            return text.removesuffix(closing[len(closed) :]) + "".join(later.partition(max(ends, key=len))[:2])
        if not closed:
            raise self._row.error(
                "the chat template writes no end token after an answer, so the model would not learn to stop. Give the "
                "tokenizer a chat_template that does, as with {{ eos_token }}."
            )
        shared = common_length(closing, gap)
        if gap and (rest := closing[shared:].strip()) and opening.rstrip().endswith(rest):  # it opens another answer
            if eos and eos in closing[:shared]:
                return text.removesuffix(closing.partition(eos)[2].lstrip())
            raise self._row.error(
                "the chat template opens another answer after the last one. Give the tokenizer a chat_template that "
                "does so only under {% if add_generation_prompt %}."
            )
        return text

    def _around(self, count: int, *roles: str) -> list[str]:
        """The texts around the contents of further messages after the first `count`. Empty if one is not rendered."""
        marks, in_parts = [marker(number) for number in range(len(roles))], any(map(has_parts, self._messages))
        contents = [[{"type": "text", "text": mark}] if in_parts else mark for mark in marks]
        further = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        text = self._text([*self._messages[:count], *further], self._tools)
        texts = re.split("|".join(marks), text, maxsplit=len(roles))
        return texts if len(texts) > len(roles) else [""] * (len(roles) + 1)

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
