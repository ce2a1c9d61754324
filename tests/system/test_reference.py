"""The schema and the listing, with every plugin installed."""

import re

import jsonschema
import pytest

import drawbar
import schemas
from drawbar.base import registry
from drawbar.cli.describing import describe
from drawbar.components.spec import option_parameters
from drawbar.config.parsing import read_file
from drawbar.config.strict import named_parameters, structure_options
from harness import ROOT

VALUES = [None, True, 2, 0.5, "text", "min", [], [1], [0.5, 2], ["text"], {}, {"a": 1}, {"a": "text"}, {"a": [True]}]


@pytest.fixture(scope="module")
def validator():
    return schemas.validator()


def test_every_example_and_preset_is_valid(validator):
    jsonschema.Draft7Validator.check_schema(validator.schema)
    presets = [offer.load() for offer in registry.installed() if offer.kind == "presets"]
    examples = [read_file(path) for path in ROOT.glob("examples/**/*.yaml")]
    assert presets
    assert examples
    for config in [*examples, *(preset() if callable(preset) else preset for preset in presets)]:
        validator.validate(config)


def test_mistakes_in_the_options_of_plugins_are_found(validator):
    def terms(**options):
        return {"loss": {"use": "weighted_sum", "terms": {"a": {"use": "cross_entropy", **options}}}}

    assert validator.is_valid(terms(label_smoothing=0.1))
    assert not validator.is_valid(terms(smoothing=0.1))
    assert validator.is_valid({"metrics": {"main": {"auroc": {"stratum": "country"}}}})
    assert not validator.is_valid({"metrics": {"main": {"auroc": {"strata": "country"}}}})


def test_the_schema_takes_the_values_that_each_option_takes(validator):
    differences = []
    for offer in [offer for offer in registry.installed() if offer.kind not in ("presets", "commands")]:
        parameters = option_parameters(offer.load(), offer.kind, int(offer.kind == "optimizers"))[0]
        schema = validator.evolve(schema={"$ref": f"#/definitions/{offer.kind}.{offer.name}"})
        for options in [{name: value} for name in named_parameters(parameters) for value in VALUES]:
            ((name, value),) = options.items()
            if isinstance(value, dict) and "Callable" in str(parameters[name].annotation):
                continue  # it may be the options of a function whose `use` another file gives
            try:
                taken = bool(structure_options(options, parameters))
            except drawbar.ConfigError:
                taken = False
            if taken != schema.is_valid(options):
                differences.append((offer.name, options, taken))
    # A loss's own check refuses terms that are no losses, and JSON Schema cannot say that a key is a number.
    assert [case for case in differences if not {"terms", "points"} & case[1].keys() and case[0] != "scheduled"] == []


def test_every_first_party_option_is_explained():
    unexplained = []
    for offer in [offer for offer in registry.installed() if offer.kind != "optimizers"]:  # those have torch's options
        facts = describe(offer)
        assert facts["doc"], offer
        unexplained += [
            f"{offer.name}.{option['name']}"
            for option in facts["options"]
            if not option["doc"] and not re.search(rf"`{option['name']}\b", facts["doc"])
        ]
    assert unexplained == [], "Name each in its component's docstring, or put a string under its field."
