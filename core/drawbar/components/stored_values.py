"""How a signature's values are stored: without secrets, and with text from the environment only as a salted hash."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from drawbar.base.secret_text import MASK, is_secret, masked
from drawbar.config.origin import Origin

_SALT = secrets.token_hex(8)
_HASHED = re.compile(r"(.*) #([0-9a-f]{16})-[0-9a-f]{16}", re.DOTALL)
_RELEASE_1_SECRET = re.compile(r"(?<![a-z])(key|token|secret|password|passwd|credentials?|auth)(?![a-z])", re.I)


def comparable(key: str, value: Any, origin: Origin) -> Any:
    """`value` without what may change freely: its secrets, and the config's folder."""
    *outer, name = key.split(".")
    text = str(value)
    is_long_number = isinstance(value, int) and len(text) >= 4
    is_known = text in origin.secrets and (
        is_long_number or text in origin.from_environment or any(is_secret(each, value) for each in outer)
    )
    if is_known or is_secret(name, value):
        return MASK
    return _map_texts(value, lambda text: masked(_portable(text, origin), origin.secrets))


def stored(key: str, value: Any, origin: Origin) -> Any:
    shown, plain = _with_references(value, origin), comparable(key, value, origin)
    if shown == value or plain == MASK:
        return plain
    shown = comparable("", shown, origin)
    return f"{shown if isinstance(shown, str) else json.dumps(shown)} #{_SALT}-{_hash(json.dumps(plain), _SALT)}"


def matches(key: str, saved: Any, value: Any, origin: Origin) -> bool:
    """Whether `saved` is what `stored` gave for this value, in this or an earlier release, with any secrets."""
    plain = comparable(key, value, origin)
    if saved == plain or MASK in (saved, plain):
        return True
    if isinstance(saved, str) and (hashed := _HASHED.fullmatch(saved)):
        return saved.endswith(_hash(json.dumps(plain), hashed[2]))
    if saved == _map_texts(value, functools.partial(_as_in_release_1, origin=origin)):
        return True
    return bool(comparable(key, saved, origin) == plain)


def for_message(key: str, saved: Any, origin: Origin) -> Any:
    """Release 1 stored literal secrets, and hashes without a salt."""
    return _map_texts(comparable(key, saved, origin), lambda text: re.sub(r"(?<=\}) #[0-9a-f]{8}$", "", text))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:8]


def in_release_1(key: str, value: Any, origin: Origin) -> Any:
    """The form that stored evaluation results are known by, unless it would hold a secret's hash."""

    def change(text: str) -> str:
        safe = MASK if text in origin.secrets else masked(text, origin.secrets)
        reference = origin.from_environment.get(text, "")
        return _as_in_release_1(text, origin) if safe == text or _RELEASE_1_SECRET.search(reference) else safe

    is_literal_secret = is_secret(key.rpartition(".")[2], value) and str(value) not in origin.from_environment
    return MASK if is_literal_secret else _map_texts(value, change)


@functools.cache
def _hash(text: str, salt: str) -> str:
    """Slow on purpose: the value may be a secret that was not recognized as one."""
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=8).hex()


def _as_in_release_1(text: str, origin: Origin) -> str:
    if reference := origin.from_environment.get(text):
        return reference if _RELEASE_1_SECRET.search(reference) else f"{reference} #{short_hash(text)}"
    return _portable(text, origin)


def _with_references(value: Any, origin: Origin) -> Any:
    return _map_texts(value, lambda text: origin.from_environment.get(text, text))


def _portable(text: str, origin: Origin) -> str:
    for folder in origin.folders:
        if folder != folder.parent:
            text = text.replace(folder.as_posix(), "${config_dir}")
    return text


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {key: MASK if is_secret(key, item) else _map_texts(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
