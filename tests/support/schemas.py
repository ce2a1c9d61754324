"""The config's schema for what is installed, made in this process."""

import jsonschema

from drawbar.base import registry
from drawbar.cli.describing import describe
from drawbar.reference.config_schema import config_schema


def validator():
    return jsonschema.Draft7Validator(config_schema({offer: describe(offer) for offer in registry.installed()}))
