"""How a check says that a rule is broken."""

from __future__ import annotations

import functools
import io
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any, ParamSpec

from drawbar.base import rng
from drawbar.testing.snapshots import described, differences, generators

P = ParamSpec("P")


class ContractViolation(AssertionError):
    """Takes the rule, what was found, and how to fix it."""

    def __str__(self) -> str:
        rule, found, advice = self.args
        return f"Broken rule: {rule}.\n{textwrap.indent(found, '  ')}\n{advice}"


def reporting(check: Callable[P, None]) -> Callable[P, None]:
    """A broken rule leaves `check` as a plain AssertionError, without the frames that found it."""

    @functools.wraps(check)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> None:
        __tracebackhide__ = True  # pytest's word
        try:
            check(*arguments, **keywords)
        except ContractViolation as broken:
            raise AssertionError(str(broken)) from broken.__cause__

    return checked


@contextmanager
def checking(kind: str, advice: str = "") -> Iterator[None]:
    """Surrounds a check. It drops stdout and leaves the generators alone, and any error in it is a broken rule."""
    advice = advice or "If it needs more than the tiny defaults, give the check config keys such as model= or loss=."
    try:
        with rng.preserved(), redirect_stdout(io.StringIO()):
            yield
    except ContractViolation:
        raise
    except Exception as error:
        found = "".join(traceback.format_exception_only(error)).rstrip()
        raise ContractViolation(f"The {kind} runs without an error", found, advice) from error


def require_same(
    rule: str, advice: str, sides: Mapping[str, Mapping[Any, Any]], tolerance: float = 0.0, about: str = ""
) -> None:
    """`sides` are two sets of flat values, each under words that say where it comes from."""
    (first, one), (second, other) = sides.items()
    if found := differences(one, other, tolerance):
        raise ContractViolation(rule, (f"{about}:\n" if about else "") + described(found, first, second), advice)


@contextmanager
def drawing_nothing(rule: str, advice: str) -> Iterator[None]:
    before = generators()
    yield
    if drawn := [name for name, _, _ in differences(before, generators())]:
        raise ContractViolation(
            rule, f"It drew from the global generator of {' and '.join(drawn)}, or seeded it.", advice
        )
