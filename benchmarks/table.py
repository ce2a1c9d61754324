"""The table, as plain text or Markdown, and the machine that it was measured on."""

from __future__ import annotations

import math
import os
import platform
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.measuring import Row

HEAD = "what / against what", "Drawbar", "against", "ratio", "spread"
_WIDTHS = -72, 18, 18, 6, 11  # negative is flush left
_SCALES = {"s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")], "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]}
_PACKAGES = "drawbar", "torch", "lightning", "pytorch-ignite", "accelerate", "transformers", "webdataset"


def heading(markdown: bool) -> str:
    legend = (
        "Values and ratios are medians over the rounds, and the spread is the range of the middle half of the ratios."
    )
    rule = ["---" if width < 0 else "--:" for width in _WIDTHS] if markdown else ["-" * abs(width) for width in _WIDTHS]
    return "\n".join([_machine(), legend, "", _line(HEAD, markdown), _line(rule, markdown)])


def line(row: Row, markdown: bool) -> str:
    values = [_amount(statistics.median(side), row.unit) for side in (row.ours, row.theirs)]
    spread = ""
    if len(row.ratios) > 1:
        low, _, high = statistics.quantiles(row.ratios, method="inclusive")
        spread = f"{low:.2f}-{high:.2f}"
    return _line([row.what, *values, f"{row.figure:.2f}", spread], markdown)


def failure(what: str, markdown: bool) -> str:
    return _line([what, *[""] * (len(HEAD) - 2), "FAILED"], markdown)


def _line(cells: Sequence[str], markdown: bool) -> str:
    if markdown:
        return f"| {' | '.join(cells)} |"
    padded = (
        cell.ljust(-width) if width < 0 else cell.rjust(width) for cell, width in zip(cells, _WIDTHS, strict=True)
    )
    return "  ".join(padded).rstrip()


def _amount(value: float, unit: str) -> str:
    scale, unit = next(((scale, name) for scale, name in _SCALES.get(unit, []) if abs(value) >= scale), (1, unit))
    value /= scale
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f} {unit}"


def _machine() -> str:
    described = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    model = re.search(r"model name\s*: (.*)", described)
    bf16 = "with" if re.search(r"\b(avx512_|amx_)?bf16\b", described) else "without"
    processor = f"{model[1]} ({bf16} bf16 instructions)" if model else platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [f"{name} {found.version}" for name in _PACKAGES for found in metadata.distributions(name=name)]
    return (
        f"{cores} cores of {processor}, {memory:.0f} GiB, {platform.system()}, Python {platform.python_version()}.\n"
        f"{', '.join(dict.fromkeys(versions))}."
    )
