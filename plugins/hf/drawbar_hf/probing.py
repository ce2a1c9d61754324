"""Finds out what a chat template makes of a conversation, by rendering a copy that has a marker in each piece.

Templates differ in the spelling that they expect of content parts and tool arguments, and silently skip what they do
not know.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import drawbar
from drawbar_hf.formats import Message, has_parts, with_text

_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking")


def marker(number: int) -> str:
    """Digits, which no filter of a template changes."""
    return f"7390{number:06}4186"


class Piece(NamedTuple):
    message: int
    what: str
    marker: str
    garbled: tuple[str, ...]
    """What the rendered text has if the template misreads this spelling."""

    def is_in(self, text: str) -> bool:
        return self.marker in text and not any(garbled in text for garbled in self.garbled)


class Probe:
    def __init__(self, messages: list[Message], tools: list[Any] | None) -> None:
        self.messages, self.tools = copy.deepcopy(messages), copy.deepcopy(tools)
        self.pieces: list[Piece] = []
        for tool in self.tools or ():
            if isinstance(tool, dict) and isinstance((function := _function(tool)).get("name"), str):
                function["name"] += self._add(0, "the tools")
        for index, message in enumerate(self.messages):
            self._mark_texts(index, message)
            for call in message.get("tool_calls", ()):
                self._mark_call(index, _function(call))

    def prefers_objects(self, text: str, render: Callable[[list[Message]], str]) -> bool:
        """Whether the template writes arguments in a syntax of its own, which JSON text would bypass."""
        if not any(isinstance(function.get("arguments"), str) for function in _functions(self.messages)):
            return False
        parsed = _with_arguments(self.messages, _as_object)
        try:
            other = render(parsed)
        except drawbar.DataError:
            return False
        is_repr = any(str(function["arguments"]) in other for function in _functions(parsed) if function["arguments"])
        return (
            other != text and not is_repr and all(piece.marker in other for piece in self.pieces if piece.is_in(text))
        )

    def _mark_texts(self, index: int, message: Message) -> None:
        for key in _TEXT_KEYS:
            if isinstance(text := message.get(key), str) and text.strip():
                message[key] += self._add(index, f"the {key} of message {index + 1} ({message['role']})")
        text = message.get("content")
        if message["role"] == "assistant" and isinstance(text, str) and re.search(r"[^\s>]\s*</think>", text):
            mark = self._add(index, f"the reasoning of message {index + 1}")
            message["content"] = text.replace("</think>", f"{mark}</think>", 1)
        if has_parts(message) and (parts := message["content"]):
            for part in parts:
                part["text"] += self._add(index, f"the content parts of message {index + 1}")
            self._garbled_as(str(parts), json.dumps(parts, ensure_ascii=False))

    def _mark_call(self, index: int, function: dict[str, Any]) -> None:
        function["name"] += self._add(index, f"the tool call of message {index + 1}")
        given = function.get("arguments")
        what = f"the arguments of the tool call of message {index + 1}"
        if isinstance(given, dict) and given:
            given["probe"] = self._add(index, what)
        elif isinstance(given, str) and given:
            mark, arguments = self._add(index, what), _as_object(given)
            function["arguments"] = _as_text(arguments | {"probe": mark}) if isinstance(arguments, dict) else mark
            if isinstance(arguments, dict):
                self._garbled_as(json.dumps(function["arguments"], ensure_ascii=False))

    def _add(self, index: int, what: str) -> str:
        self.pieces.append(Piece(index, what, marker(len(self.pieces)), ()))
        return self.pieces[-1].marker

    def _garbled_as(self, *texts: str) -> None:
        self.pieces[-1] = self.pieces[-1]._replace(garbled=texts)


def spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation as it is given, and then in the equivalent forms that other templates expect."""
    yield messages
    seen = [messages]
    for contents in (messages, [*map(with_text, messages)], [*map(_with_parts, messages)]):
        for spelling in (contents, _with_arguments(contents, _as_object), _with_arguments(contents, _as_text)):
            if spelling not in seen:
                seen.append(spelling)
                yield spelling


def _function(call: dict[str, Any]) -> Any:
    return call.get("function", call)


def _with_parts(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _with_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for function in _functions(messages):
        function["arguments"] = convert(function.get("arguments", "{}"))
    return messages


def _functions(messages: list[Message]) -> list[Any]:
    return [_function(call) for message in messages for call in message.get("tool_calls", ())]


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_object(arguments: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(arguments)
    return arguments
