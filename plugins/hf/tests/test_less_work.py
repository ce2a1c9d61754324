"""Leaving out padding and taking logits in chunks changes no result. The model's own loss is the reference."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import drawbar
from drawbar_hf import NextTokenLoss, TextSource, causal_lm
from drawbar_hf.grouping import cheapest_groups
from harness import read_metrics
from tiny_transformers import completions, fine_tuning, save_model

pytestmark = pytest.mark.usefixtures("small_chunks")


@given(st.lists(st.integers(1, 50), min_size=1, max_size=7), st.integers(0, 40))
def test_no_other_cut_costs_less(lengths, call_cost):
    def cost(groups):
        return sum(call_cost + len(group) * max(group) for group in groups)

    groups, ordered = cheapest_groups(lengths, call_cost), sorted(lengths)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    cuts = [each for count in range(len(lengths)) for each in itertools.combinations(range(1, len(lengths)), count)]
    least = min(cost(ordered[a:b] for a, b in itertools.pairwise([0, *cut, None])) for cut in cuts)
    assert cost([lengths[row] for row in group] for group in groups) == least


class Widest(TorchFunctionMode):
    """The most logits that one operation gave."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows = vocabulary, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (self.vocabulary,):
            self.rows = max(self.rows, result.shape[:-1].numel())
        return result


def batch_of(words, count=12):
    source = TextSource(dataset=completions(count), tokenizer=words)
    return source.collate_samples(list(source))


def assert_own_loss(model, batch):
    """Returns the most logits that existed at once, and the tokens that the model ran on."""
    trained, tokens = [each for each in model.parameters() if each.requires_grad], []
    own = model(**batch, use_cache=False)
    with (
        Widest(own.logits.shape[-1]) as widest,
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel())),
    ):
        result = NextTokenLoss()(model, batch)
    torch.testing.assert_close(result.total / result.weight, own.loss)
    ours, theirs = (torch.autograd.grad(loss, trained) for loss in (result.total / result.weight, own.loss))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    wanted = batch["labels"][:, 1:] != -100
    torch.testing.assert_close(result.outputs["logits"], own.logits[:, :-1][wanted])
    assert result.metrics["accuracy"] == (own.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]).sum()
    return widest.rows, sum(tokens)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "cohere", "granite", "bloom", "lfm2"])
def test_loss_and_gradient_are_the_models_own_with_few_logits_and_little_padding(folder_of, words, architecture):
    batch = batch_of(words)
    logits, tokens = assert_own_loss(causal_lm(folder_of(architecture)), batch)
    assert logits <= 16
    assert tokens < 1.25 * batch["attention_mask"].sum() < batch["attention_mask"].numel()


@pytest.mark.parametrize("lora", [{}, {"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_head_may_be_frozen_or_have_an_adapter(folder_of, words, lora):
    model = causal_lm(folder_of("llama"), lora=lora | {"init_lora_weights": False})
    assert assert_own_loss(model, batch_of(words))[0] <= 16


def test_a_gradient_hook_on_the_head_runs_once(folder_of, words):
    (model := causal_lm(folder_of("llama"))).lm_head.weight.register_hook(lambda gradient: gradient / 2)
    assert_own_loss(model, batch_of(words))


@pytest.mark.gpu
def test_on_a_gpu_too(folder_of, words, monkeypatch):
    monkeypatch.setattr("drawbar_hf.scoring._CHUNK_ON_ACCELERATOR", 0)
    monkeypatch.setattr("drawbar_hf.grouping._CALL_ON_ACCELERATOR", (4, 0))
    batch = {name: values.cuda() for name, values in batch_of(words).items()}
    assert assert_own_loss(causal_lm(folder_of("gemma2")).cuda(), batch)[0] <= 16


def test_a_z_loss_is_taken_in_chunks_too(folder_of, words):
    model, batch = causal_lm(folder_of("gemma2")), batch_of(words)
    model.z_loss_coefficient = 0.1
    own, wanted = model(**batch), batch["labels"][:, 1:] != -100
    expected = own.loss * wanted.sum() + 0.1 * own.logits[:, :-1][wanted].logsumexp(-1).square().sum()
    gradients = (
        torch.autograd.grad(each, model.parameters()) for each in (NextTokenLoss()(model, batch).total, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_model_that_does_more_to_its_logits_keeps_them_whole(gpt2, words):
    model, batch = causal_lm(gpt2), batch_of(words)
    model.register_parameter("temperature", torch.nn.Parameter(torch.tensor(2.0)))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / model.temperature)
    assert assert_own_loss(model, batch)[0] > 16


def test_positions_that_are_scaled_by_the_longest_row_stay_so(words):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    assert_own_loss(causal_lm(save_model("long", "llama", rope_parameters=rope)), batch_of(words))


def test_logits_are_computed_only_for_those_who_read_them_and_change_no_bit(gpt2):
    class Reads:
        @drawbar.hookimpl
        def on_batch_end(self, result):
            seen.append(result.outputs["logits"].shape[0] == result.weight)

        @drawbar.hookimpl
        def on_eval_batch(self, result):
            self.on_batch_end(result)

    seen, widest = [], {}
    for name, callbacks in {"alone": [], "watched": [Reads()]}.items():
        keys = fine_tuning(
            gpt2, completions(16), training={"save_dir": name, "num_train_steps": 2}, callbacks=callbacks
        )
        trainer = drawbar.Trainer(**keys, validation_data=dict(keys["train_data"]))
        rows = widest[name] = []
        trainer.model.lm_head.register_forward_hook(
            lambda _, __, logits, rows=rows: rows.append(len(logits) * logits.requires_grad or -len(logits))
        )
        trainer.fit()
    assert seen == [True] * 6
    assert read_metrics("alone") == read_metrics("watched")
    assert max(widest["alone"]) <= 16
    assert len(widest["watched"]) >= len(widest["alone"]) + 6
