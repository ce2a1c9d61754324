"""What the manual shows keeps working. A line of public_names.txt goes only with an upgrade step in the changelog."""

import pytest

import declared
import public_names
from harness import ROOT

RELEASED = {
    "drawbar.Data",
    "drawbar.Data(map): keyword, default None",
    "drawbar.Mixer",
    "command drawbar run",
    "loss mse: in drawbar-losses",
}


def test_the_public_names_are_the_pinned_ones():
    pinned, current = public_names.pinned(), public_names.current()
    assert public_names.breaks(pinned, current) == []
    assert sorted(current - pinned) == [], "to keep these for good, run: python tests/support/public_names.py"


def test_plugins_and_examples_import_only_public_names_also_in_their_tests():
    public = public_names.pinned()
    files = [*ROOT.glob("plugins/**/*.py"), *ROOT.glob("examples/**/*.py")]
    every = [(path, name) for path in files for _, name in declared.imports(path.read_bytes())]
    imports = [(path, name) for path, name in every if name.startswith("drawbar.")]
    assert imports
    assert [(path, name) for path, name in imports if name != "drawbar.testing" and name not in public] == []


@pytest.mark.parametrize("fact", sorted(RELEASED))
def test_a_removal_is_a_break(fact):
    assert public_names.breaks(RELEASED, RELEASED - {fact}) == [f"gone: {fact}"]


@pytest.mark.parametrize(
    ("added", "is_break"),
    [
        (["drawbar.Data(size): keyword, required"], True),
        (["drawbar.Mixer.close: required"], True),
        (["command drawbar run --seed: required"], True),
        (["loss mse(scale): required"], True),
        (["drawbar.Data(size): keyword, default 1"], False),
        (["drawbar.new", "drawbar.new(size): position 1, required"], False),
    ],
)
def test_an_addition_is_a_break_if_old_code_must_supply_it(added, is_break):
    assert bool(public_names.breaks(RELEASED, RELEASED | set(added))) == is_break
