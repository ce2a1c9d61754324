"""The kinds of shard URL, and how to show one without the credentials in it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import drawbar

SHARD_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2|txz)$", re.IGNORECASE)

_MASK = "***"
_MIN_SECRET_LENGTH = 4  # masking shorter text would garble messages
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+/)[^\s?]*?|[^/\s?]+)(?=@[^/@\s]*(?:[/\s]|$))")
_QUERY = re.compile(r"(https?://[^\s?]*\?|://[^\s?]*\?(?=[\w-]+=))([^\s'\"]+)")
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|signature|(?:api|access|account)[_-]?key)"
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}$|^(?:\w*_)?secret_", re.IGNORECASE)
_SECRET_ARGUMENT = re.compile(
    rf"""(?: (?:--|\b)[\w-]*?{_SECRET_NAME}[=:]\s* | --[\w-]*{_SECRET_NAME}\s+ | [?&](?:sig|key|auth)=
        | \b(?:authorization:\s*\w+|bearer)\s+ | \bcookie:\s* | \s(?:-u\s*|--user[\s=])["']?[^\s:]+: )
        ["']?[^\s"'$`]  # a variable or a command substitution is resolved only when the command runs""",
    re.IGNORECASE | re.VERBOSE,
)


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    return url.startswith("file://") or ("://" not in url and not is_pipe(url))


def is_plain_file(url: str) -> bool:
    """Whether, going by its name, it can be read in place."""
    return is_local(url) and not url.lower().endswith(("gz", "bz2", "xz", "zst", "zstd"))


def without_query(url: str) -> str:
    """In a path, `?` is an ordinary character or a wildcard."""
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def redacted(url: str) -> str:
    """`url` for messages. Any argument of a command may be a secret, so only programs and shard names are shown."""
    if not is_pipe(url):
        return printable(_mask_urls(url))
    words = [_mask_urls(word) if shown else _MASK for word, shown in _words(url)]
    return printable("pipe:" + re.sub(r"\*\*\*( \*\*\*)+", _MASK, " ".join(words)))


def scrubbed(text: str, url: str) -> str:
    """The error message of a library or a command, without the secrets of `url` that it may quote."""
    hidden = [*_LOGIN.findall(url), *(query for _, query in _QUERY.findall(url))]
    if is_pipe(url):
        hidden += [word for word, shown in _words(url) if not shown]
        hidden += [os.environ.get(name, "") for name in re.findall(r"\$\{?(\w+)", url)] + _secrets_in_environment()
    parts = {part for secret in hidden for part in (secret, *re.split(r"[\s=:&;]", secret))}
    text = _mask_urls(text)
    for part in sorted(parts | set(map(unquote, parts)), key=len, reverse=True):
        if len(part) >= _MIN_SECRET_LENGTH:
            text = text.replace(part, _MASK)
    return printable(text)


def has_credentials(url: str) -> bool:
    """Whether storing `url` would store a secret, as far as that can be recognized."""
    if is_local(url):
        return False
    passwords = [login.partition(":")[2] for login in _LOGIN.findall(url)]
    has_password = any(password and not (is_pipe(url) and password[0] == "$") for password in passwords)
    return has_password or bool(_SECRET_ARGUMENT.search(url)) or any(s in url for s in _secrets_in_environment())


def printable(text: str) -> str:
    """Escapes control characters, with which a name in a tar or a manifest could control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@contextmanager
def reading_errors(url: str) -> Iterator[None]:
    """Turn a failure to read `url` into an error that names it. The cause is dropped, since it may quote secrets."""
    try:
        yield
    except drawbar.DrawbarError as error:
        if is_local(url) or (message := scrubbed(str(error), url)) == str(error):
            raise
        raise type(error)(message) from None
    except (FileNotFoundError, NotADirectoryError):
        raise drawbar.DataError(f"{redacted(url)} does not exist") from None
    except (PermissionError, IsADirectoryError) as error:
        raise drawbar.DataError(f"cannot open {redacted(url)}: {scrubbed(error.strerror or str(error), url)}") from None
    except (OSError, ValueError) as error:
        raise drawbar.StorageError(f"cannot read {redacted(url)}: {scrubbed(str(error), url)}") from None


def _mask_urls(text: str) -> str:
    return _QUERY.sub(rf"\1{_MASK}", _LOGIN.sub(_MASK, text))


def _words(pipe: str) -> list[tuple[str, bool]]:
    """The words of a command, each with whether it may be shown."""
    command = pipe.removeprefix("pipe:")
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    shown = []
    for word, previous in zip(words, ["|", *words], strict=False):
        path = _mask_urls(word).partition("?")[0]
        is_program = previous in ("|", "||", "&&") or previous.endswith(";")
        is_public = is_program or word in ("|", "||", "&&") or bool(SHARD_SUFFIX.search(path.rstrip(";")))
        shown.append((word, is_public and not re.search(r"[=\s]", path)))
    return shown


def _secrets_in_environment() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    return [value for value in values if len(value) >= 2 * _MIN_SECRET_LENGTH]  # not `1` or `false`
