"""The load balancing loss and the z-loss, against what the model computes from `labels`."""

from pathlib import Path

import pytest
import torch
import transformers
import yaml

import drawbar
import drawbar_hf
from ranks import on_ranks
from tiny_transformers import completions, fine_tuning, save_model

ROWS = completions(6)
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def one_step(folder, config, save_dir="run", source=None, loss=None, **training):
    training = {"save_dir": save_dir, "num_train_steps": 1, "global_batch_size": len(ROWS)} | training
    keys = fine_tuning(folder, ROWS, model={"config": config}, source=source, training=training)
    return keys | {"loss": {"use": "hf_next_token", **(loss or {})}, "optimizer": {"use": "sgd", "lr": 1.0}}


def own_loss(model, folder, rows):
    source = drawbar_hf.TextSource(dataset=rows, tokenizer=folder)
    batch = source.collate_samples(list(source))
    return model(**batch, use_cache=False).loss, (batch["labels"][:, 1:] != -100).sum()


def assert_step_descends(keys, model, loss):
    trainer = drawbar.Trainer(**keys)
    assert trainer.fit().metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("architecture", "config", "pack"),
    [
        ("mixtral", BALANCED, False),
        ("mixtral", BALANCED, True),
        ("dbrx", {"output_router_logits": True}, False),
        ("jetmoe", {"output_router_logits": True, "aux_loss_coef": 0.5}, False),
    ],
)
def test_the_load_balancing_loss_is_the_models_own(folder_of, architecture, config, pack):
    folder = folder_of(architecture)
    samples = len(drawbar_hf.TextSource(dataset=ROWS, tokenizer=folder, pack=pack))
    assert (samples < len(ROWS)) == pack
    model = drawbar_hf.causal_lm(folder, config=config)
    loss, _ = own_loss(model, folder, ROWS)
    assert loss > own_loss(drawbar_hf.causal_lm(folder), folder, ROWS)[0] + 0.4
    assert_step_descends(one_step(folder, config, source={"pack": pack}, global_batch_size=samples), model, loss)


@pytest.mark.parametrize("pack", [False, True])
def test_balancing_within_rows_allows_accumulation(folder_of, pack):
    folder = folder_of("mixtral")
    with pytest.raises(drawbar.ConfigError, match="accumulation"):
        drawbar.Trainer(**one_step(folder, BALANCED, "refused", gradient_accumulation=2)).fit()
    model = drawbar_hf.causal_lm(folder, config=BALANCED)
    rows = [own_loss(model, folder, [row]) for row in ROWS]
    loss = sum(mean * count for mean, count in rows) / sum(count for _, count in rows)
    samples = len(drawbar_hf.TextSource(dataset=ROWS, tokenizer=folder, pack=pack))
    options = {"source": {"pack": pack}, "loss": {"balance_over": "row"}, "global_batch_size": samples}
    assert_step_descends(one_step(folder, BALANCED, gradient_accumulation=2, **options), model, loss)


@pytest.mark.slow
def test_two_ranks_balance_the_whole_batch(folder_of):
    pytest.importorskip("drawbar_distributed")
    keys = one_step(folder_of("mixtral"), BALANCED)
    (alone := drawbar.Trainer(**keys)).fit()
    Path("c.yaml").write_text(yaml.safe_dump(keys))
    on_ranks(2, "run", "c.yaml", "training.save_dir=ranks")
    drawbar.load_weights(model := drawbar_hf.causal_lm(folder_of("mixtral")), "ranks")
    torch.testing.assert_close(model.state_dict(), alone.model.state_dict())


def test_the_z_loss_counts_each_target_once():
    folder = save_model("base", "bamba", z_loss_coefficient=0.1)
    model, source = drawbar_hf.causal_lm(folder), drawbar_hf.TextSource(dataset=ROWS, tokenizer=folder)
    batch = source.collate_samples(list(source))
    targets = batch.pop("labels")[:, 1:]
    logits = model(**batch, use_cache=False).logits[:, :-1][targets != -100]
    loss = torch.nn.functional.cross_entropy(logits, targets[targets != -100]) + 0.1 * logits.logsumexp(1).pow(2).mean()
    assert_step_descends(one_step(folder, None, gradient_accumulation=2), model, loss)


def test_a_term_that_the_loss_does_not_know_is_refused(gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    plain = model.loss_function
    model.loss_function = lambda logits, *more, **keys: plain(logits, *more, **keys) + logits.square().mean()
    with pytest.raises(drawbar.ConfigError, match="GPT2LMHeadModel has a term in its own loss"):
        drawbar.Trainer(**one_step(gpt2, None) | {"model": model}).fit()


def test_a_decoder_that_does_not_shift_its_labels_is_accepted(folder_of):
    assert drawbar.Trainer(**one_step(folder_of("bart"), None)).fit().finished


@pytest.mark.parametrize(("dtype", "only_in_training"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_small_term_is_found_in_train_mode_and_with_16_bit_weights(gpt2, dtype, only_in_training):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2, dtype=dtype)
    plain = model.loss_function
    model.loss_function = lambda *given, **keys: plain(*given, **keys) + 0.01 * (model.training or not only_in_training)
    with pytest.raises(drawbar.ConfigError, match="has a term in its own loss"):
        drawbar.Trainer(**one_step(gpt2, None) | {"model": model}).fit()


def test_the_probe_in_train_mode_leaves_no_trace(gpt2):
    def train(loss, save_dir):
        model = drawbar_hf.causal_lm(gpt2, config={"resid_pdrop": 0.5})
        model.transformer.h[0].eval()
        model.transformer.ln_f.register_buffer("passes", torch.zeros(()))
        model.transformer.ln_f.register_forward_hook(lambda layer, *_: (layer.passes.add_(layer.training), None)[1])
        drawbar.Trainer(**one_step(gpt2, None, save_dir) | {"model": model, "loss": loss}).fit()
        return model.state_dict()

    class Unchecked(drawbar_hf.NextTokenLoss):
        def _check_model(self, run):
            pass

    torch.testing.assert_close(train("hf_next_token", "a"), train(Unchecked(), "b"), rtol=0, atol=0)


@pytest.mark.parametrize("coefficient", [0.5, 1e-4])
def test_no_balancing_is_added_for_a_model_whose_own_loss_has_none(folder_of, coefficient):
    folder, config = folder_of("llama4_text"), BALANCED | {"router_aux_loss_coef": coefficient}
    model = drawbar_hf.causal_lm(folder, config=config)
    assert_step_descends(one_step(folder, config), model, own_loss(model, folder, ROWS)[0])
    assert drawbar.Trainer(**one_step(folder, config, num_train_steps=2)).fit().step == 2  # the probe agrees too
