"""What a row holds, whichever published format it has: a text, a completion, or a chat in OpenAI's form."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drawbar_hf.rows import Row

Message = dict[str, Any]

# By precedence, each with the fields that mark it.
_FORMATS = {
    "messages": ("messages",),
    "prompt": ("prompt", "completion"),
    "text": ("text",),
    "conversations": ("conversations",),
    "instruction": ("instruction", "output"),
}
CONTEXT = ("system", "instruction", "input", "context", "history")
FIELDS = [*(name for names in _FORMATS.values() for name in names), *CONTEXT, "tools", "functions"]

_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    **{role: role for role in _ROLES},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_WEIGHT_KEYS = ("weight", "loss", "train", "training")


class Completion(NamedTuple):
    """A plain text is a completion without a prompt."""

    prompt: str
    text: str


class Conversation(NamedTuple):
    messages: list[Message]
    targets: list[int]
    """The indices of the messages to train on."""
    tools: list[Any] | None


def parse_row(row: Row, has_template: bool, needs_answer: bool) -> Completion | Conversation:
    format = _format_of(row, needs_answer)
    if format == "text":
        if needs_answer and "text" not in row.columns and row.get("instruction"):
            check_included(row, row.text("text"), ["instruction", "input", "output"])
        return Completion("", row.text("text")) if needs_answer else Completion(row.text("text"), "")
    if format == "instruction":
        return _alpaca(row, has_template, needs_answer)
    if format == "prompt" and not isinstance(row.require("prompt"), list):
        prompt = row.text("prompt")
        check_included(row, prompt, [*CONTEXT, "tools", "functions"])
        return Completion(prompt, row.text("completion") if needs_answer else "")
    messages = messages_in(row, format)
    context = len(messages) if format == "prompt" else 0
    if format == "prompt" and needs_answer:
        answer = row.require("completion")
        messages += (
            [{"role": "assistant", "content": answer}] if isinstance(answer, str) else messages_in(row, "completion")
        )
    return _conversation(row, messages, context, CONTEXT)


def answer_of(row: Row, has_template: bool) -> str | None:
    """What `parse_row` leaves out of a prompt, if the row has it."""
    format = _format_of(row, needs_answer=False)
    needed = {"prompt": "completion", "instruction": "output"}.get(format, format)
    if format == "text" or row.get(needed) is None:
        return None
    if isinstance(parsed := parse_row(row, has_template, needs_answer=True), Completion):
        return parsed.text
    return str(with_text(last)["content"]) if (last := parsed.messages[-1])["role"] == "assistant" else None


def _format_of(row: Row, needs_answer: bool) -> str:
    """The first format that `columns` names a field of, or else that the row has."""
    for format, names in _FORMATS.items():
        if any(row.columns.get(name) for name in names):
            return format
    found = [format for format in _FORMATS if row.get(format) is not None]
    if needs_answer and found[1:] and found[0] == "prompt" and row.get("completion") is None:
        return found[1]
    return found[0] if found else "text"


def _alpaca(row: Row, has_template: bool, needs_answer: bool) -> Completion | Conversation:
    instruction, answer = row.text("instruction"), row.text("output") if needs_answer else ""
    inputs = [row.text(name) for name in ("input", "context") if row.get(name) not in (None, "")]
    if not has_template:
        check_included(row, instruction, ["system", "history", "tools", "functions"])
        sections = [f"### Instruction:\n{instruction}", *(f"### Input:\n{text}" for text in inputs), "### Response:\n"]
        return Completion("\n\n".join(sections), answer)
    history = row.parsed(row.get("history") or [], "'history'")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise row.error(f"'history' must be a list of [instruction, output] pairs, not {history!r:.60}")
    turns = [*(text for pair in history for text in pair), "\n\n".join(filter(None, [instruction, *inputs])), answer]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return _conversation(row, messages, 0, ["system"])


def _conversation(row: Row, messages: list[Message], context: int, unread: Sequence[str]) -> Conversation:
    """The first `context` messages are no targets. `unread` are fields that the messages must include."""
    if row.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": row.text("system")}, *messages]
        context += 1
    contents = "\n".join(str(with_text(message)["content"]) for message in messages)
    check_included(row, contents, unread)
    tools = row.parsed(row.get("tools") or None, "'tools'")
    functions = row.parsed(row.get("functions") or [], "'functions'")
    tools = [*([tools] if isinstance(tools, Mapping) else tools or []), *map(_as_tool, functions)]
    targets = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and _has_weight(row, message) and index >= context
    ]
    return Conversation(messages, targets, tools or None)


def check_included(row: Row, text: str, names: Sequence[str]) -> None:
    """A field that published formats put into the prompt must not be dropped unnoticed."""
    for name in names:
        value = row.get(name)
        if value and not (isinstance(value, str) and value.strip() in text):
            raise row.error(
                f"its '{name}' would be left out of the sample. To include it, use a chat, or Alpaca's instruction, "
                f"input and output. To ignore it, set `columns: {{{name}: null}}`."
            )


def _has_weight(row: Row, message: Message) -> bool:
    weights = [message[key] for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise row.error(f"a message's weight must be 0 or 1, not {weights[0]!r:.40}")
    return all(weights)


def _as_tool(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def messages_in(row: Row, name: str) -> list[Message]:
    given, column = row.require(name), row.columns.get(name, name)
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = row.parsed(given, f"'{column}'")
    if not isinstance(given, list) or not given:
        raise row.error(f"'{column}' must be a list of messages, not {given!r:.60}")
    messages = [_message(row, number, message) for number, message in enumerate(given, 1)]
    if not any(message["role"] == "assistant" for message in messages):  # ShareGPT's roles under OpenAI's keys
        roles = [_SHAREGPT_ROLES.get(message["role"], message["role"]) for message in messages]
        if "assistant" in roles:
            return [message | {"role": role} for message, role in zip(messages, roles, strict=True)]
    return messages


def _message(row: Row, number: int, given: Any) -> Message:
    # A table gives each message the keys of all, and a template would print those that are None.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    if "role" not in message and {"from", "value"} <= message.keys():
        speaker, value = str(message.pop("from")).lower(), message.pop("value")
        if speaker not in _SHAREGPT_ROLES:
            raise row.error(f"message {number} is from {speaker!r}. Known roles: {', '.join(_SHAREGPT_ROLES)}.")
        message |= {
            "role": _SHAREGPT_ROLES[speaker],
            "function_call" if speaker == "function_call" else "content": value,
        }
    if calls := message.pop("function_call", None):
        calls = row.parsed(calls, f"the call in message {number}")
        message["tool_calls"] = [*map(_as_tool, calls if isinstance(calls, list) else [calls])]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = calls = row.parsed(calls, f"'tool_calls' of message {number}")
        functions = [call.get("function", call) if isinstance(call, Mapping) else None for call in calls]
        if not all(isinstance(function, Mapping) and isinstance(function.get("name"), str) for function in functions):
            raise row.error(f"each tool call of message {number} needs a function with a 'name': {calls!r:.80}")
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    if not isinstance(message.get("role"), str) or not ("content" in message or calls):
        raise row.error(f"message {number} needs a 'role' and a 'content', and is {given!r:.80}")
    # Other roles are up to the template, but a misspelled assistant's turn would silently not be trained on.
    meant = "".join(filter(str.isalpha, unicodedata.normalize("NFKD", message["role"]))).lower()
    if meant in _ROLES and meant != message["role"]:
        raise row.error(f"message {number} has the role {message['role']!r}. Write it as '{meant}'.")
    media = [key for key in ("audio", "images") if message.get(key)]
    if has_parts(message):
        media += [part["type"] for part in message["content"] if not isinstance(part.get("text"), str)]
    if media:
        raise row.error(f"message {number} has content of the type {media[0]!r}. This source reads only text.")
    return message


def has_parts(message: Message) -> bool:
    """Whether its content is a list of typed parts. A tool's result may be any other JSON."""
    parts = message.get("content")
    if not isinstance(parts, list) or not all(isinstance(part, Mapping) and "type" in part for part in parts):
        return False
    return message["role"] != "tool" or all(part["type"] == "text" for part in parts)


def with_text(message: Message) -> Message:
    """With a content that is not in parts, and not missing."""
    if has_parts(message):
        return message | {"content": "".join(part["text"] for part in message["content"])}
    return {"content": ""} | message
