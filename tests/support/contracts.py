"""For tests that use the contract checks: on all components of a distribution, or on a plugin with one fault."""

import re
from importlib import metadata

import pytest

_NO_COMPONENTS = ("console_scripts", "drawbar.api", "drawbar.streams")


def each(options):
    """Runs a test with the config entry of each component, given their options by name."""
    entries = [pytest.param({"use": name} | given, id=name) for name, given in options.items()]
    return pytest.mark.parametrize("entry", entries)


def assert_offers_only(distribution, **names_by_kind):
    """So that a new component cannot go unchecked."""
    points = metadata.distribution(distribution).entry_points
    offered = {(point.group, point.name) for point in points if point.group not in _NO_COMPONENTS}
    assert offered == {(f"drawbar.{kind}", name) for kind, names in names_by_kind.items() for name in names}


def faulty(valid, **members):
    """The config entry of a subclass with other `members`."""
    return {"use": type(valid.__name__, (valid,), members)}


def breaks(told):
    """`told` is a pattern that begins within the rule's name."""
    return pytest.raises(AssertionError, match=re.compile(f"^Broken rule: [^\n]*{told}", re.DOTALL))


def breaks_only_on_ranks(check, entry, told):
    check(entry, ranks=1)
    with breaks(told):
        check(entry)
