"""A rank takes seconds to import transformers, so only the causal model, its loss and its source run on two."""

import pytest

from contracts import assert_offers_only
from drawbar import testing
from tiny_transformers import classifying, completions, fine_tuning, reviews

pytestmark = pytest.mark.slow


@pytest.fixture(params=["causal", "classifier"])
def keys(request, folder_of):
    if request.param == "causal":
        keys = fine_tuning(folder_of("gpt2"), completions(90), model={"lora": {"r": 2}}, source={"pack": True})
    else:
        keys = classifying(folder_of("bert"), reviews(40))
    keys = {key: keys[key] for key in ("model", "loss", "train_data")}
    return keys | {"validation_data": dict(keys["train_data"]), "ranks": 2 if request.param == "causal" else 1}


def test_no_component_is_left_out():
    assert_offers_only(
        "drawbar-hf",
        models=["hf_causal_lm", "hf_classifier"],
        losses=["hf_next_token", "hf_dpo", "hf_classification"],
        sources=["hf_text", "hf_preferences", "hf_prompts", "hf_classes"],
        commands=["hf"],
    )


def test_model(keys):
    testing.check_model(**keys | {"ranks": 1})  # the check of the loss trains it on two


def test_loss(keys):
    testing.check_loss(**keys)


def test_source(keys):
    testing.check_source(keys["train_data"], ranks=keys["ranks"])


def test_source_of_prompts(gpt2):
    testing.check_source({"use": "hf_prompts", "dataset": completions(40), "tokenizer": gpt2}, ranks=1)


def test_command():
    testing.check_command("hf")
