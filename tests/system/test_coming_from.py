"""Runs the programs of the page for users of other trainers. Those of a library that is not installed are skipped."""

import copy
import inspect
import re

import pytest
import torch
import yaml
from torch import nn

import drawbar
import manual

PAGE = "docs/coming-from.md"
PLAIN, OURS, LIGHTNING, TRANSFORMERS, OURS_FOR_LANGUAGE = manual.code(PAGE, "python")


def trained(program, model, dataset):
    exec(program, scope := {"model": copy.deepcopy(model), "dataset": dataset, "__name__": __name__})
    weights = {name: value.cpu() for name, value in scope["model"].state_dict().items()}
    assert any((weights[name] - value).abs().max() > 1e-3 for name, value in model.state_dict().items())
    return weights


def names_in_the_table_of(library):
    table = manual.read(PAGE).partition(f"| {library} | Drawbar |\n")[2].partition("\n\n")[0]
    names = {name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert names
    return names


def parameters(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


@pytest.fixture
def classifier():
    torch.manual_seed(0)
    dataset = torch.utils.data.TensorDataset(5 * torch.randn(48, 4), torch.arange(48) % 3)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), dataset


def test_a_plain_loop(classifier):
    torch.testing.assert_close(trained(OURS, *classifier), trained(PLAIN, *classifier))


@pytest.mark.slow
def test_lightning(classifier):
    lightning = pytest.importorskip("lightning")
    theirs = trained(LIGHTNING, *classifier)
    torch.testing.assert_close(trained(OURS, *classifier), theirs)

    started = drawbar.Trainer(model=classifier[0], **yaml.safe_load(*manual.code(PAGE, "yaml")))
    torch.testing.assert_close({name: value.cpu() for name, value in started.model.state_dict().items()}, theirs)

    known = {*dir(lightning), *dir(lightning.LightningModule), *dir(lightning.pytorch.callbacks)}
    assert names_in_the_table_of("Lightning") <= known | parameters(lightning.Trainer, lightning.Trainer.fit)


@pytest.mark.slow
def test_transformers(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    # Samples differ in how many labels count, so a mean of the micro-batches' means would be another loss.
    dataset = [
        {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(10) < index % 8, -100)}
        for index, tokens in enumerate(torch.randint(32, (24, 10)))
    ]
    torch.testing.assert_close(trained(OURS_FOR_LANGUAGE, model, dataset), trained(TRANSFORMERS, model, dataset))

    known = parameters(transformers.TrainingArguments, transformers.Trainer, transformers.Trainer.train)
    assert names_in_the_table_of("transformers") <= known
