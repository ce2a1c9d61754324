"""The same batches through transformers' Trainer, which gets them tokenised and padded without Drawbar."""

import peft
import pytest
import torch
import transformers

import drawbar
from harness import read_metrics
from tiny_transformers import classifying, completions, fine_tuning, reviews

STEPS, MICRO_BATCH, ACCUMULATION = 12, 2, 3
LORA = {"r": 4, "lora_alpha": 8}
SAME = {
    "source": {"shuffle": False},
    "optimizer": {"use": "adamw", "lr": 0.003, "weight_decay": 0},
    "training": {
        "num_train_steps": STEPS,
        "global_batch_size": MICRO_BATCH * ACCUMULATION,
        "gradient_accumulation": ACCUMULATION,
        "max_grad_norm": 1.0,
    },
}


def curves_of_trainer(model, samples, collator):
    arguments = transformers.TrainingArguments(
        "peer",
        max_steps=STEPS,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=0.003,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collator, samples)
    trainer.train()
    return {name: [row[name] for row in trainer.state.log_history if name in row] for name in ("loss", "grad_norm")}


def assert_same_training(trainer, peer, curves):
    for name, curve in curves.items():
        assert len(curve) == STEPS
        assert [row[f"train/{name}"] for row in read_metrics("run")] == pytest.approx(curve, rel=1e-4)
    probe = torch.arange(20, 36).view(2, 8)
    torch.testing.assert_close(trainer.model.eval()(probe).logits, peer.eval()(probe).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("architecture", "lora"), [("gpt2", None), ("llama", None), ("llama", LORA)])
def test_a_causal_model_follows_the_same_curve(folder_of, words, architecture, lora):
    rows, folder = completions(36), folder_of(architecture)
    trainer = drawbar.Trainer(**fine_tuning(folder, rows, model={"lora": lora}, **SAME))
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        peer = peft.get_peft_model(peer, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora))
        peer.load_state_dict(trainer.model.state_dict())  # the adapter's first weights are drawn
    trainer.fit()

    samples, words.pad_token = [], words.eos_token
    for row in rows:
        prompt, completion = words.encode(row["prompt"]), words.encode(row["completion"] + words.eos_token)
        samples.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    curves = curves_of_trainer(peer, samples, transformers.DataCollatorForSeq2Seq(words))
    assert curves["loss"][-1] < curves["loss"][0] - 0.2
    assert_same_training(trainer, peer, curves)


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_a_classifier_follows_the_same_curve(folder_of, architecture):
    rows, folder = reviews(36), folder_of(architecture)
    trainer = drawbar.Trainer(**classifying(folder, rows, **SAME))
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0)
    peer.load_state_dict(trainer.model.state_dict())  # the head is new
    peer.accepts_loss_kwargs = False  # or Trainer adds up the micro-batches' means, and does not average them
    trainer.fit()

    words = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|end|>")
    samples = [{**words(row["text"]), "label": int(row["label"] == "cat")} for row in rows]
    assert_same_training(trainer, peer, curves_of_trainer(peer, samples, transformers.DataCollatorWithPadding(words)))
