"""Validators for options. Each message names its option."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import drawbar

Validator = Callable[[Any, Any, Any], None]


def _validator(holds: Callable[[Any], bool], requirement: str) -> Validator:
    def validate(_: Any, attribute: Any, value: Any) -> None:
        if not holds(value):
            raise drawbar.ConfigError(f"must be {requirement}; got {value}", attribute.name)

    return validate


def one_of(*names: str) -> Validator:
    return _validator(lambda value: value in names, " or ".join(names))


finite = _validator(math.isfinite, "a finite number")
positive = _validator(lambda value: 0 < value < math.inf, "a finite number above 0")
not_negative = _validator(lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
probability = _validator(lambda value: 0 <= value <= 1, "between 0 and 1")
rising_pair = _validator(lambda pair: -math.inf < pair[0] < pair[1] < math.inf, "two finite numbers, the lower first")
rising_positive_pair = _validator(lambda pair: 0 < pair[0] < pair[1] < math.inf, "two numbers above 0, the lower first")
not_empty = _validator(lambda values: values is None or len(values) > 0, "a list of at least one value")
