"""Keeps the password and the query values of a URL, such as a signature, out of messages and stored files."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

from drawbar.base.secret_text import MASK

# On the web, a login without a password is a token. Elsewhere it is a user or a container.
_PASSWORD = re.compile(r"(://[^/\s:]*:|https?://(?=[^/\s:]+@))([^/\n]+|(?!\d*/)\S+)(?=@)")
_QUERY = re.compile(r"(://[^\s?]*\?)([^\s'\"]+)")
_VALUE = re.compile(r"(?<==)[^&]+")
_MIN_SECRET_LENGTH = 6  # a shorter value, such as the 1 of `v=1`, would match all over a message


def redact(text: str) -> str:
    """`text` with the secrets of each URL in it masked."""
    text = _PASSWORD.sub(rf"\g<1>{MASK}", text)
    return _QUERY.sub(lambda match: match[1] + _VALUE.sub(MASK, match[2]), text)


def scrub(text: str, url: str) -> str:
    """A library's message about `url`. It may quote a secret without the URL around it, or in another encoding."""
    secrets = {password for _, password in _PASSWORD.findall(url)}
    secrets |= {value for _, query in _QUERY.findall(url) for value in _VALUE.findall(query)}
    secrets |= {form for secret in secrets for form in (unquote(secret), quote(secret, safe=""))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return redact(text)
