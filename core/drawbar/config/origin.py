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
    shown: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    """The config with text from the environment left as references."""
    from_environment: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """Each text that came from the environment, and the reference that gave it."""
    secrets: frozenset[str] = attrs.field(default=frozenset(), repr=False)
