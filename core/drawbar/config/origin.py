"""Where a config came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Origin:
    """What is known of a config beyond its values."""

    name: str = "default"
    folders: tuple[Path, ...] = ()
    """Where modules are looked for first."""
    shown: Mapping[str, Any] | None = None
    """The config as it may be stored and printed."""
    from_environment: Mapping[str, str] = attrs.Factory(dict)
