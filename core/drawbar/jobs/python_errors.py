"""Errors are written for the command line. This rewrites them for a caller in Python."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from drawbar.base.errors import ConfigError, DrawbarError
from drawbar.base.secret_text import printable, without_secrets

_SWITCHES = ("accept-changes", "fresh", "watch")
_OPTIONS = ("checkpoint", "set", "stop-after", "weights")
# A whole command, such as `drawbar export DIR --weights ema`, is matched first so that it stays as it is.
_FLAG = re.compile(
    rf"\bdrawbar [a-z-]+ [^`\n,]*|(?<![\w-])--({'|'.join(_SWITCHES + _OPTIONS)})(?![\w-])(?: ([A-Z]+|none|best)\b)?"
)
_rewrite: ContextVar[Callable[[str], str]] = ContextVar("rewrite", default=str)


def as_the_caller_writes(flag: str) -> str:
    """For a message that is no error."""
    return _rewrite.get()(flag)


@contextmanager
def for_python(set_argument: str = "sets") -> Iterator[None]:
    """A `DrawbarError` that leaves this names arguments in place of flags, and shows no secret."""

    def argument(match: re.Match[str]) -> str:
        flag, value = match.groups()
        if flag is None:
            return match[0]
        name = set_argument if flag == "set" else flag.replace("-", "_")
        if flag in _SWITCHES:
            return f"{name}=True {value or ''}".rstrip()
        if value is None:
            return f"`{name}`"
        return f"{name}={value}" if value.isupper() else f'{name}="{value}"'

    def rewritten(text: str) -> str:
        return printable(_FLAG.sub(argument, text))

    token = _rewrite.set(rewritten)
    try:
        yield
    except DrawbarError as error:
        error.args = tuple(rewritten(each) if isinstance(each, str) else each for each in error.args)
        if isinstance(error, ConfigError):
            error.message, error.key = rewritten(error.message), rewritten(error.key).strip("`")
        if notes := getattr(error, "__notes__", None):
            error.__notes__ = list(map(rewritten, notes))
        causes = "".join(traceback.format_exception(error, limit=0))
        if without_secrets(causes) != causes:
            raise error from None
        raise
    finally:
        _rewrite.reset(token)
