"""Tiny transformers models with random weights, as folders, and rows to train them on."""

import functools
import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "über", "naïve", "猫"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
_ARCHITECTURES = {
    "gpt2": {**_SIZES, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 1},
    "gemma2": {
        **_SIZES,
        "intermediate_size": 48,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "final_logit_softcapping": 0.9,
    },
    "qwen3": {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8},
    "cohere": {**_SIZES, "intermediate_size": 48, "logit_scale": 0.3},
    "granite": {**_SIZES, "intermediate_size": 48, "logits_scaling": 3.0},
    "mixtral": {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 1, "num_local_experts": 4},
    "llama4_text": {
        **_SIZES,
        "intermediate_size": 16,
        "intermediate_size_mlp": 16,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "num_local_experts": 4,
    },
    "jetmoe": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "intermediate_size": 48,
        "num_key_value_heads": 2,
        "kv_channels": 8,
    },
    "dbrx": {
        "d_model": 16,
        "n_heads": 2,
        "n_layers": 1,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 16, "moe_loss_weight": 0.5},
    },
    "bamba": {
        **_SIZES,
        "intermediate_size": 48,
        "num_key_value_heads": 1,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
        "attn_layer_indices": [1],
    },
    "bart": {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16},
    "lfm2": {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "bert": {**_SIZES, "intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def sentences(count, seed=0, longest=12):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(count)]


def completions(count, seed=0):
    """Of very uneven lengths, so that a mean of means is far from the mean over tokens."""
    pairs = zip(sentences(count, seed, 4), sentences(count, seed + 1, 20), strict=True)
    return [{"prompt": f"{prompt}:", "completion": f" {completion}"} for prompt, completion in pairs]


def preferences(count):
    pairs = zip(completions(count), completions(count, seed=5), strict=True)
    return [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": bad["completion"]} for row, bad in pairs]


def reviews(count, seed=0):
    return [{"text": text, "label": "cat" if "cat" in text else "other"} for text in sentences(count, seed)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return str(path)


@functools.cache
def _learnt_merges():
    learner = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    learner.train_from_iterator(sentences(200), 320, special_tokens=["<|end|>", "<|start|>"], show_progress=False)
    return learner.to_str()


def tokenizer(for_pairs=False):
    """Byte-level and without a padding token, as GPT-2's is. `for_pairs` adds marks and token types, as BERT's does."""
    rules, options = tokenizers.Tokenizer.from_str(_learnt_merges()), {}
    if for_pairs:
        rules.post_processor = tokenizers.processors.TemplateProcessing(
            "<|start|> $A <|end|>", "<|start|> $A <|end|> $B:1 <|end|>:1", [("<|end|>", 0), ("<|start|>", 1)]
        )
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules, eos_token="<|end|>", chat_template=CHAT_TEMPLATE, model_max_length=64, **options
    )


def save_model(folder, architecture="gpt2", auto=transformers.AutoModelForCausalLM, **changes):
    words = tokenizer(for_pairs=architecture == "bert")
    settings = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(architecture, **_ARCHITECTURES[architecture] | settings | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def fine_tuning(folder, rows, *, model=None, source=None, training=None, **keys):
    """The keys of a short run of a causal model."""
    data = {"use": "hf_text", "path": write_rows("rows.jsonl", rows), "tokenizer": folder, **(source or {})}
    usual = {"save_dir": "run", "num_train_steps": 6, "global_batch_size": 4, "train_log_every_n": 1, "device": "cpu"}
    return {
        "model": {"use": "hf_causal_lm", "name": folder, **(model or {})},
        "loss": "hf_next_token",
        "train_data": data,
        "optimizer": {"use": "adamw", "lr": 0.01},
        "training": usual | (training or {}),
        **keys,
    }


def classifying(folder, rows, *, model=None, source=None, **keys):
    labels = {"labels": ["other", "cat"]}
    model, source = (
        {"use": "hf_classifier", **labels, **(model or {})},
        {"use": "hf_classes", **labels, **(source or {})},
    )
    return fine_tuning(folder, rows, model=model, source=source, loss="hf_classification", **keys)


def stand_in_for_chat(name):
    """For the plugin's README. A folder of a model's name is found before the Hub is asked."""
    save_model(name, "llama")
    turns = [[("user", row["prompt"]), ("assistant", row["completion"])] for row in completions(8)]
    chats = [{"messages": [{"role": role, "content": text[:20]} for role, text in chat]} for chat in turns]
    write_rows("chats.jsonl", chats)
    write_rows("questions.jsonl", chats[:2])
