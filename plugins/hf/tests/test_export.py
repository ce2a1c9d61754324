import json
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import drawbar
import drawbar_hf
from tiny_transformers import classifying, completions, fine_tuning, reviews, save_model

LORA = {"lora": {"r": 4, "lora_alpha": 12}}
CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification


def export(*arguments, code=0):
    main = entry_points(group="console_scripts")["drawbar"].load()
    result = CliRunner().invoke(main, ["hf", "export", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def trained(keys):
    (trainer := drawbar.Trainer(**keys)).fit()
    return trainer.model


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(20, 36).view(2, 8)).logits


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral"])
@pytest.mark.parametrize("model", [{}, LORA], ids=["whole", "lora"])
def test_the_folder_loads_and_gives_the_same_logits(folder_of, words, architecture, model):
    expected = logits(trained(fine_tuning(folder_of(architecture), completions(8), model=model)))
    assert (expected - logits(CAUSAL.from_pretrained(folder_of(architecture)))).abs().max() > 0.1
    export("run", "out")
    loaded, report = CAUSAL.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(loaded), expected, rtol=0, atol=1e-5 if model else 0)
    saved = transformers.AutoTokenizer.from_pretrained("out")
    assert (saved.get_vocab(), saved.chat_template) == (words.get_vocab(), words.chat_template)
    assert {path.suffix for path in Path("out").iterdir()} == {".json", ".jinja", ".safetensors"}
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    torch.testing.assert_close(logits(drawbar_hf.causal_lm("out")), logits(loaded), rtol=0, atol=0)


def test_the_chat_template_that_was_trained_with_is_exported(gpt2):
    Path("chat.jinja").write_text(template := "{% for message in messages %}{{ message.content }}:{% endfor %}")
    own = {"chat_template": "chat.jinja"}
    trained(fine_tuning(gpt2, completions(8), model={"tokenizer": own}, source={"tokenizer": own | {"name": gpt2}}))
    export("run", "out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == template


def test_a_classifier_keeps_its_head_and_classes_merged_or_not(gpt2):
    labels = {"labels": ["other", "cat", "dog"]}
    expected = logits(trained(classifying(gpt2, reviews(8), model=LORA | labels, source=labels)))
    export("run", "merged")
    export("run", "adapter", "--adapter")
    merged = CLASSIFIER.from_pretrained("merged")
    assert merged.config.id2label == {0: "other", 1: "cat", 2: "dog"}
    torch.testing.assert_close(logits(merged), expected)
    base = CLASSIFIER.from_pretrained(gpt2, config=transformers.AutoConfig.from_pretrained("adapter"))
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, "adapter")), expected)


def test_an_adapter_alone_is_small_and_loads_with_peft(gpt2):
    expected = logits(trained(fine_tuning(gpt2, completions(8), model=LORA)))
    export("run", "out", "--adapter")
    assert Path("out/adapter_model.safetensors").stat().st_size < Path(gpt2, "model.safetensors").stat().st_size / 5
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained("out")), expected, rtol=0, atol=0)
    with pytest.raises(drawbar.ConfigError, match="out is an adapter"):
        drawbar_hf.causal_lm("out")


def test_an_adapter_is_refused_if_the_base_model_lacks_a_frozen_weight(folder_of):
    """BERT's pooler is not in a language model's file, so it is drawn anew at each loading."""
    expected = logits(trained(classifying(folder_of("bert"), reviews(8), model=LORA)))
    assert "pooler" in export("run", "out", "--adapter", code=2)
    export("run", "out")
    torch.testing.assert_close(logits(CLASSIFIER.from_pretrained("out")), expected)


def test_an_earlier_checkpoint_another_type_and_a_moved_base(gpt2):
    keys = fine_tuning(shutil.copytree(gpt2, "base"), completions(8))
    (trainer := drawbar.Trainer(**keys)).fit(stop_after=2)
    expected = {name: tensor.bfloat16() for name, tensor in trainer.model.state_dict().items()}
    trained(keys)
    Path("base").rename("moved")
    export("run", "out", "--checkpoint", "2", "model.name=moved", "model.dtype=bfloat16")
    torch.testing.assert_close(CAUSAL.from_pretrained("out").state_dict(), expected, rtol=0, atol=0)


def test_a_run_directory_cannot_have_code_run(gpt2, monkeypatch):
    trained(fine_tuning(gpt2, completions(8), model={"trust_remote_code": True}))
    trusted, load = [], CAUSAL.from_pretrained
    monkeypatch.setattr(
        CAUSAL, "from_pretrained", lambda *a, **k: trusted.append(k["trust_remote_code"]) or load(*a, **k)
    )
    export("run", "out")
    export("run", "again", "model.trust_remote_code=true")
    assert trusted == [False, True]
    config, code = Path("run/config.yaml"), "{use: 'os:makedirs', name: ran}"
    for model in (code, f"{{use: hf_causal_lm, name: {gpt2}, config: {{a: [{code}]}}}}"):
        config.write_text(f"model: {model}\ntraining: {{}}")
        assert "drawbar_hf.export" in export("run", "refused", code=2)
    assert not Path("ran").exists()


def test_the_run_of_a_live_model_is_exported_once_a_model_is_named(gpt2):
    expected = logits(trained(fine_tuning(gpt2, completions(8)) | {"model": CAUSAL.from_pretrained(gpt2)}))
    assert "Name one" in export("run", "out", code=2)
    export("run", "out", f"model={{use: hf_causal_lm, name: {gpt2}}}")
    torch.testing.assert_close(logits(CAUSAL.from_pretrained("out")), expected, rtol=0, atol=0)


def test_a_failed_export_leaves_nothing_and_replaces_nothing(gpt2, monkeypatch):
    model = trained(fine_tuning(gpt2, completions(8)))
    before = sorted(Path().iterdir())
    assert "run already exists" in export("run", "run", code=2)
    assert "no adapter to export" in export("run", "out", "--adapter", code=2)
    assert "not a run directory" in export("elsewhere", "out", code=2)
    assert "only the model's keys" in export("run", "out", "training.seed=1", code=2)

    def full_disk(folder):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(model.tokenizer, "save_pretrained", full_disk)
    with pytest.raises(drawbar.StorageError, match=r"cannot write out: .*No space left"):
        drawbar_hf.export(model, "out")
    assert sorted(Path().iterdir()) == before


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["c_attn", "lm_head"]},
        {"target_modules": ["c_attn", "wte"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["wte"]},
        {"modules_to_save": ["wte"], "ensure_weight_tying": True},
        {"target_modules": ["c_attn", "wte"], "ensure_weight_tying": True},
        {"trainable_token_indices": [21, 22]},
    ],
    ids=str,
)
def test_lora_on_tied_embeddings_is_merged_as_it_was_trained(gpt2, lora):
    model = drawbar_hf.causal_lm(gpt2, lora=lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    expected = logits(model)
    drawbar_hf.export(model, "out")
    torch.testing.assert_close(logits(CAUSAL.from_pretrained("out")), expected)


def test_the_exported_model_stops_at_the_token_that_ended_its_texts():
    drawbar_hf.export(drawbar_hf.causal_lm(save_model("base", eos_token_id=1)), "out")
    assert CAUSAL.from_pretrained("out").generation_config.eos_token_id == [1, 0]


def test_an_export_does_not_need_the_runs_attention_kernel(gpt2):
    trained(fine_tuning(gpt2, completions(8), model={"attn_implementation": "eager"}))
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(": eager", ": flash_attention_2"))
    assert "flash_attention_2" in config.read_text()
    export("run", "out")


def test_unused_sampling_values_are_exported_beside_the_end_token():
    Path(save_model("base"), "generation_config.json").write_text('{"eos_token_id": 1, "temperature": 0.6}')
    drawbar_hf.export(drawbar_hf.causal_lm("base"), "out")
    saved = CAUSAL.from_pretrained("out").generation_config
    assert (saved.eos_token_id, saved.temperature, bool(saved.do_sample)) == ([1, 0], 0.6, False)


def test_a_model_that_trains_with_router_logits_generates_and_so_does_its_export(folder_of, words):
    model = drawbar_hf.causal_lm(folder_of("mixtral"), config={"output_router_logits": True})
    prompts = torch.tensor([[0, 20, 21], [22, 23, 24]])
    batch = {"input_ids": prompts, "attention_mask": prompts.sign()}
    generated = drawbar_hf.generate(model, batch, max_new_tokens=4)["completion"]
    drawbar_hf.export(model, "out")
    tokens = CAUSAL.from_pretrained("out").generate(**batch, max_new_tokens=4)
    assert words.decode(tokens[:, 3:].tolist(), skip_special_tokens=True) == generated
    assert model.config.output_router_logits


@pytest.mark.parametrize("adapter", [False, True])
def test_no_hub_token_is_exported(adapter):
    for file in Path(save_model("base")).glob("*config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"token": "hf_secret"}))
    drawbar_hf.export(drawbar_hf.causal_lm("base", **LORA), "out", adapter=adapter)
    assert not [file.name for file in Path("out").iterdir() if b"hf_secret" in file.read_bytes()]
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "<|end|>"


@pytest.mark.parametrize("place", ["vocabulary", "config"])
def test_a_hub_token_that_cannot_be_removed_stops_the_export(monkeypatch, place):
    folder = save_model("base")
    if place == "vocabulary":
        options = {"tokenizer": transformers.AutoTokenizer.from_pretrained(folder, use_auth_token="hf_secret")}
    else:
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        options = {"config": {"summary_type": "hf_secret"}}
    with pytest.raises(drawbar.ConfigError, match="would contain a Hub token") as refusal:
        drawbar_hf.export(drawbar_hf.causal_lm(folder, **options), "exports/out")
    assert "hf_secret" not in str(refusal.value)
    assert not list(Path("exports").iterdir())


@pytest.mark.parametrize("adapter", [False, True])
def test_a_base_that_outputs_its_attentions_is_exported(adapter):
    config = Path(save_model("base"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"output_attentions": True}))
    model = drawbar_hf.causal_lm("base", config={"resid_pdrop": 0.5}, **LORA)
    drawbar_hf.export(model, "out", adapter=adapter)
    saved = transformers.AutoConfig.from_pretrained("out")
    assert (saved.output_attentions, saved.resid_pdrop) == (True, 0.5)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("architecture", "options"), [("gpt2", {"dtype": "bfloat16"}), ("llama", {"config": {"use_cache": True}})]
)
def test_transformers_loads_an_adapter_of_an_unchanged_base(folder_of, architecture, options):
    model = drawbar_hf.causal_lm(folder_of(architecture), lora={"init_lora_weights": False}, **options)
    drawbar_hf.export(model, "out", adapter=True)
    loaded = CAUSAL.from_pretrained("out", dtype=model.dtype)
    torch.testing.assert_close(logits(loaded), logits(model), rtol=0, atol=0.05)
    assert (logits(loaded) - logits(CAUSAL.from_pretrained(folder_of(architecture)))).abs().max() > 0.2
