"""`hf_dpo` against TRL, and the forms that `hf_preferences` reads."""

import csv
import json

import datasets
import pytest
import torch
import trl

import drawbar
from drawbar_hf import DPOLoss, PreferenceSource, causal_lm
from harness import read_metrics, saved_tensors
from tiny_transformers import fine_tuning, preferences

pytestmark = pytest.mark.usefixtures("small_chunks")


def turn(role, content):
    return {"role": role, "content": content}


def as_chat(row):
    answers = {name: [turn("assistant", row[name].strip()[:12])] for name in ("chosen", "rejected")}
    return {"prompt": [turn("user", row["prompt"])], **answers}


@pytest.mark.parametrize(
    ("lora", "chats"), [({"init_lora_weights": False}, False), (None, True)], ids=["lora", "frozen"]
)
def test_loss_and_gradient_equal_trls(folder_of, words, lora, chats):
    rows = [as_chat(row) if chats else row for row in preferences(5)]
    model = causal_lm(folder_of("gemma2"), lora=lora)
    reference = None if lora else causal_lm(folder_of("llama"))
    source, trained = (
        PreferenceSource(dataset=rows, tokenizer=words),
        [p for p in model.parameters() if p.requires_grad],
    )
    frozen = {"reference": reference} if reference else {}
    context = drawbar.LossContext(step=0, training=True, source=None, frozen=frozen, all_gather=None)
    result = DPOLoss(beta=0.3)(model, source.collate_samples(list(source)), context)
    ours = torch.autograd.grad(result.total / result.weight, trained)

    words.pad_token = words.eos_token
    settings = trl.DPOConfig(
        "peer", beta=0.3, use_cpu=True, bf16=False, activation_checkpointing=False, report_to="none"
    )
    data = datasets.Dataset.from_list(rows)
    peer = trl.DPOTrainer(model, reference, args=settings, train_dataset=data, processing_class=words)
    if lora:  # TRL takes a copy of an adapter that it finds for the reference
        model.delete_adapter("ref")
    loss = peer.compute_loss(model, peer.data_collator(list(peer.train_dataset)))
    assert abs(loss - torch.tensor(2.0).log()) > 0.01
    torch.testing.assert_close(result.total / result.weight, loss, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours, torch.autograd.grad(loss, trained), rtol=1e-3, atol=1e-5)


def dpo(folder, save_dir="run", lora={"r": 4}, training=None, **keys):  # noqa: B006
    training = {"save_dir": save_dir, "num_train_steps": 4, "global_batch_size": 6} | (training or {})
    model = {"lora": lora, "config": {"attn_pdrop": 0.5, "resid_pdrop": 0.5}}
    keys |= {"loss": "hf_dpo", "optimizer": {"use": "sgd", "lr": 0.3}}
    return fine_tuning(folder, preferences(6), model=model, source={"use": "hf_preferences"}, training=training, **keys)


def test_it_starts_at_the_reference_learns_and_is_the_same_under_accumulation(gpt2):
    for parts in (1, 4):
        drawbar.Trainer(**dpo(gpt2, f"run{parts}", training={"gradient_accumulation": parts})).fit()
    first, *_, last = read_metrics("run1")
    assert (first["train/loss"], first["train/margin"]) == pytest.approx((0.693147, 0), abs=1e-5)
    assert last["train/accuracy"] == 1
    torch.testing.assert_close(saved_tensors("run4"), saved_tensors("run1"))


def test_in_bfloat16_a_new_adapter_starts_with_no_margin(folder_of, words):
    model, source = (
        causal_lm(folder_of("gemma2"), lora={}, dtype="bfloat16"),
        PreferenceSource(dataset=preferences(5), tokenizer=words),
    )
    assert DPOLoss()(model, source.collate_samples(list(source))).outputs["margins"].abs().max() < 1e-5


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        (None, "needs a reference"),
        ({"bias": "all"}, "part of the base"),
        ({"init_lora_weights": "olora"}, "changes the base"),
    ],
)
def test_a_reference_that_would_not_be_the_base_is_refused(gpt2, lora, cause):
    with pytest.raises(drawbar.ConfigError, match=f"{cause}.*frozen.reference"):
        drawbar.Trainer(**dpo(gpt2, lora=lora)).fit()


USER, GOOD, BAD = turn("user", "red"), turn("assistant", "cat runs"), turn("assistant", "dog")
FORMS = {
    "explicit": {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    "a prompt as text": {"prompt": "red", "chosen": [GOOD], "rejected": [BAD]},
    "answers as text": {"prompt": [USER], "chosen": "cat runs", "rejected": "dog"},
    "whole chats": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "UltraFeedback": {"prompt": "red", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    "the chat beside": {"messages": [USER, GOOD], "chosen": [GOOD], "rejected": [BAD]},
    "Orca": {"system": "", "question": "red", "chosen": "cat runs", "rejected": "dog"},
    "Alpaca": {"instruction": "red", "input": "", "chosen": "cat runs", "rejected": "dog"},
    "OpenAI": {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "red"}],
        "chosen": {"from": "gpt", "value": "cat runs"},
        "rejected": {"from": "gpt", "value": "dog"},
    },
}


def texts_of(sample, words):
    """Of each answer: all of it, and its targets."""
    rows = zip(sample["input_ids"], sample["attention_mask"], sample["labels"], strict=True)
    return [(words.decode(tokens[mask == 1]), words.decode(labels[labels >= 0])) for tokens, mask, labels in rows]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("form", FORMS)
def test_published_forms_give_the_same_pair(words, form, suffix):
    row = FORMS[form]
    with open(f"pairs.{suffix}", "w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file).writerows([row, cells]) if suffix == "csv" else json.dump(row, file)
    start, answers = "<|start|>user\nred<|end|>\n<|start|>assistant\n", ["cat runs<|end|>\n", "dog<|end|>\n"]
    (sample,) = PreferenceSource(f"pairs.{suffix}", tokenizer=words)
    assert texts_of(sample, words) == [(start + answer, answer) for answer in answers]


@pytest.mark.parametrize(
    "row", [{"chosen": "red cat", "rejected": "red dog"}, {"prompt": "red", "chosen": " cat", "rejected": " dog"}]
)
def test_plain_texts_need_no_template_and_may_hold_their_prompt(words, row):
    (sample,) = PreferenceSource(dataset=[row], tokenizer=words)
    assert texts_of(sample, words) == [("red cat<|end|>", " cat<|end|>"), ("red dog<|end|>", " dog<|end|>")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "red", "chosen": "cat"}, "there is no 'rejected'"),
        ({"chosen": "cat", "rejected": "dog"}, "there is no 'prompt'"),
        ({"prompt": "", "chosen": "cat", "rejected": "dog"}, "it is empty, .* Give the row one"),
        ({"chosen": [USER, GOOD], "rejected": [turn("user", "blue"), BAD]}, "differ in message 1"),
        ({"prompt": "green", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, "'prompt' would be left out"),
        ({"system": "green", "prompt": "red", "chosen": " cat", "rejected": " dog"}, "'system' would be left out"),
        ({"prompt": [turn("system", "green")], "chosen": [USER, GOOD], "rejected": [USER, BAD]}, "the two chats lack"),
        ({"prompt": "red", "chosen": 1, "rejected": 0}, "'chosen' must be"),
    ],
)
def test_a_bad_row_is_named(words, row, cause):
    with pytest.raises(drawbar.DataError, match=f"row 0 of the dataset: .*{cause}"):
        PreferenceSource(dataset=[row], tokenizer=words)


def test_a_pair_is_left_out_whole(words, caplog):
    rows = [{"prompt": "red", "chosen": " cat" * length, "rejected": " dog"} for length in (1, 30, 2)]
    source = PreferenceSource(dataset=rows, tokenizer=words, max_length=8, too_long="drop")
    assert [source.sample_key(index) for index in range(len(source))] == ["0", "2"]
    assert "1 of 3 rows left out" in caplog.text
