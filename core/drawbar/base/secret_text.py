"""Recognizes passwords, tokens and keys, by their name or their place in a URL or a command, and masks them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

_MIN_LENGTH = 4  # masking shorter text wherever it occurs would garble messages
_MIN_RANDOM_LENGTH = 8
_MAX_ITEMS = 100  # a longer list holds data
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"(password|passwd|passphrase|secret|credential|apikey|accesskey|_pwd)s?$")
_LOGIN = re.compile(r"(^|_)(o?auth|authorization|cookie|bearer)$|(db|user|ftp|smtp|proxy|sql|ssh)_?pass$")
_ACCESS_KEY = re.compile(r"(api|access|secret|private|account|auth|license|ssh|signing|encryption|app)_key(s|_id)?$")
_VOCABULARY_TOKEN = re.compile(r"(^|_)(bos|eos|eot|eod|pad|unk|sep|cls|mask|blank|start|end|stop|special|image)_token$")
_ACCESS_TOKEN = re.compile(r"^token$|(api|access|auth|bearer|session|refresh|sas|hf|hub)_?token$")

_VALUE = r"""(?P<secret>"[^"\n]*"|'[^'\n]*'|[^\s"'&;,]+)"""
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^/\s:@]*:(?!\d+/)(?P<secret>[^\s?]{1,512}?)@[^/@\s]*(?:[/\s\"']|$)",
        r"https?://(?P<secret>[^/\s:@]+)@",
        r"[?&](?:sig|key|code|(?:x-amz-|x-goog-)?signature)=(?P<secret>[^\s&\"']+)",
        r"\b(?:authorization|cookie):\s*(?:(?:bearer|basic|token)\s+)?(?P<secret>[^\"'\n]+)(?=[\"'])",
        r"\b(?:authorization:\s*(?:basic|token|bearer)|bearer(?=\s+\S{8}))\s+(?P<secret>[^\s\"']+)",
        r"\s(?:-u\s*|--(?:proxy-)?user[\s=])[\"']?[^\s:]+:(?P<secret>[^\s\"']+)",
        r"\bsshpass\s+-p\s*" + _VALUE,
        r"(?<![\w-])(?P<secret>hf_[a-z0-9]{30,}|gh[opsu]_[a-z0-9]{30,}|sk-[\w-]{32,})",
    )
]
# `name=value`, `--name value`, a header in quotes, or an entry of a JSON object.
_NAMED_IN_TEXT = [
    re.compile(rf"(?<![\w-])(?={prefix}{_VALUE})")
    for prefix in (
        r"(?P<name>[\w-]{1,64})=",
        r"--(?P<name>[\w-]{1,64})[ \t]+(?!-)",
        r"(?<=[\"'{])(?P<name>[\w-]{1,64})[\"']?:[ \t]*(?![Bb]earer |[Bb]asic |[Tt]oken )",
    )
]
# A signed URL is issued anew with another date and expiry, and still names the same file.
_SIGNED_QUERY = re.compile(r"(://[^\s?]{1,2048}\?)(?=[^\s\"']*?(?<![a-z])(?:sig|signature)=)[^\s\"']+", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_hidden_in_messages: Collection[str] = ()
_references: Mapping[str, str] = {}


def is_secret(name: object, value: Any) -> bool:
    """Whether an option or a variable of this name holds a secret. If the name is ambiguous, the value decides."""
    words = "_".join(_WORD.findall(str(name))).lower()
    if value is None or isinstance(value, bool):
        return False
    if _PASSWORD.search(words):
        return True
    if isinstance(value, int | float):
        return False
    if _LOGIN.search(words) or _ACCESS_KEY.search(words):
        return True
    if not isinstance(value, str) or _VOCABULARY_TOKEN.search(words) or re.fullmatch(r"<.*>|\[.*\]", value):
        return False
    if words.endswith("token"):
        return bool(_ACCESS_TOKEN.search(words)) or str(name).isupper() or len(value) >= _MIN_RANDOM_LENGTH
    return words.rpartition("_")[2] in ("key", "pass") and bool(re.fullmatch(r"(?=.*\d.*\d)[\w+/=-]{16,}", value))


def secrets_in(value: Any, name: object = "", secret: bool = False) -> Iterator[str]:
    """The secrets in a tree of config values. With `secret`, every value in it is one."""
    is_component = isinstance(value, dict) and "use" in value
    secret = not is_component and (secret or is_secret(name, value))
    if isinstance(value, dict):
        for key, child in value.items():
            yield from secrets_in(child, key, secret)
    elif type(value) in (list, tuple):
        for child in value if len(value) <= _MAX_ITEMS else ():
            yield from secrets_in(child, "", secret)
    elif secret and type(value) in (str, int) and "${" not in str(value):
        yield str(value)
    elif isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        yield from (text[start:end] for start, end in _spans(text))


def masked(text: str, known: Collection[str] = ()) -> str:
    """`text` without the `known` secrets, and without any other that can be recognized."""
    forms = {form for each in known for form in (each, repr(each)[1:-1], quote(each, safe=""), unquote(each))}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _MIN_RANDOM_LENGTH:
            text = text.replace(form, MASK)
        elif len(form) >= _MIN_LENGTH:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", MASK, text)
    text, pieces, position = _SIGNED_QUERY.sub(rf"\1{MASK}", text), [], 0
    for start, end in sorted(_spans(text)):
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def masked_tree(value: Any, known: Collection[str] = (), name: object = "", secret: bool = False) -> Any:
    """A tree of config values without its secrets. References such as `${oc.env:NAME}` stay."""
    is_component = isinstance(value, Mapping) and "use" in value
    secret = not is_component and (secret or is_secret(name, value))
    if isinstance(value, Mapping):
        return {key: masked_tree(child, known, key, secret) for key, child in value.items()}
    if isinstance(value, list):
        return [masked_tree(child, known, "", secret) for child in value]
    if secret and type(value) in (str, int) and not re.fullmatch(r"(\w+ )?(\$\{[\w.:${}]+\})+", str(value)):
        return MASK
    return masked(value, known) if isinstance(value, str) else value


def hide_in_messages(secrets: Collection[str], references: Mapping[str, str] | None = None) -> None:
    """From now on `printable` masks these, and the environment's own, which a library may have read and quoted.

    `references` has the config's texts that came from the environment, for `quoted`.
    """
    global _hidden_in_messages, _references
    _references = references or {}
    of_environment = [secret for name, value in os.environ.items() for secret in secrets_in(value, name)]
    _hidden_in_messages = {*secrets, *(secret for secret in of_environment if len(secret) >= _MIN_RANDOM_LENGTH)}


def quoted(value: object) -> str:
    """A config value for a message. Text from the environment may be a secret under any name, so it is not shown."""
    if isinstance(value, str) and value in _references:
        return f"the text of {printable(_references[value])}"
    return printable(repr(value))[:80]


def without_secrets(text: str) -> str:
    return masked(text, _hidden_in_messages)


def printable(text: str) -> str:
    """`text` for a message: without secrets, and with the characters escaped that would control a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in (*_IN_TEXT, *_NAMED_IN_TEXT):
        for match in pattern.finditer(text):
            secret = match["secret"].strip("\"'")
            # A variable, as in `--token $TOKEN`, only names a secret.
            if not secret.strip("* ") or re.match(r"\$[{(A-Z_]", secret):
                continue
            if "name" not in pattern.groupindex or is_secret(match["name"], secret):
                start = text.index(secret, match.start("secret"))
                yield start, start + len(secret)
