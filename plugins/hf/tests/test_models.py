"""Loading models, what is refused, and prediction."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import safetensors.torch
import torch
import transformers

import drawbar
import drawbar_hf
import tiny_transformers
from tiny_transformers import classifying, completions, fine_tuning, reviews, save_model


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("named_by", ["its name", "the config", "an index"])
def test_pickled_weights_are_never_opened(gpt2, monkeypatch, named_by):
    folder = Path(shutil.copytree(gpt2, "pickled"))
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / ("pytorch_model.bin" if named_by == "its name" else "adapter_model.bin"))
    if named_by == "the config":
        edit_json(folder / "config.json", transformers_weights="adapter_model.bin")
    if named_by == "an index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    transformers.AutoModelForCausalLM.from_pretrained(folder)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(drawbar.ConfigError, match=r"^name: cannot load pickled: .*safetensors"):
        drawbar_hf.causal_lm(folder)


def test_weights_in_several_files_load(gpt2, words):
    (peer := transformers.AutoModelForCausalLM.from_pretrained(gpt2)).save_pretrained("parts", max_shard_size="50KB")
    assert len(list(Path("parts").glob("*.safetensors"))) > 1
    torch.testing.assert_close(drawbar_hf.causal_lm("parts", tokenizer=words).state_dict(), peer.state_dict())
    with pytest.raises(drawbar.ConfigError, match=r"^tokenizer: .*parts"):
        drawbar_hf.causal_lm("parts")


def test_a_models_own_code_runs_only_when_trusted(gpt2, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers would ask
    folder = Path(shutil.copytree(gpt2, "custom"))
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers\npathlib.Path('ran').touch()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(drawbar.ConfigError, match="trust_remote_code"):
        drawbar_hf.causal_lm(folder)
    drawbar_hf.TextSource(dataset=completions(2), tokenizer=folder)
    assert not Path("ran").exists()
    assert type(drawbar_hf.causal_lm(folder, trust_remote_code=True)).__name__ == "Model"
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        ({"name": "./missing"}, {}, "model.name: ./missing is not a local folder"),
        ({"config": {"n_layers": 1}}, {}, "model.config.n_layers: unknown key. Did you mean 'n_layer'"),
        ({"config": {"n_layer": "two"}}, {}, "(?s)model.* cannot load .*n_layer"),
        ({"lora": {"rank": 4}}, {}, "model.lora.rank: unknown key"),
        ({"lora": {"target_modules": ["q_proj"]}}, {}, "model.lora: .*q_proj"),
        ({}, {"columns": {"txt": "body"}}, "columns.txt: unknown key. Did you mean 'text'"),
        ({}, {"tokenizer": {}}, "tokenizer.name: is required"),
        ({}, {"dataset": []}, "needs one of `path` and `dataset`"),
        ({}, {"max_length": 100}, "max_length: lets through .* tokens, but the model has positions for only 64"),
        ({}, {"use": "hf_prompts"}, "is a PromptSource; the loss reads a TextSource"),
    ],
)
def test_a_mistake_names_its_key(gpt2, model, source, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        drawbar.Trainer(**fine_tuning(gpt2, [{"text": "cat " * 70}], model=model, source=source)).fit()


def test_data_of_another_tokenizer_is_refused(gpt2, words):
    assert drawbar.Trainer(**fine_tuning(gpt2, completions(4), source={"tokenizer": words})).fit().finished
    words.add_tokens(["cat:"])
    rows, training = [{"text": "red cat: runs"}], {"save_dir": "other"}
    with pytest.raises(drawbar.ConfigError, match="tokenizer: differs from the model's"):
        drawbar.Trainer(**fine_tuning(gpt2, rows, source={"tokenizer": words}, training=training)).fit()
    both = {"model": {"tokenizer": words}, "source": {"tokenizer": words}}
    with pytest.raises(drawbar.ConfigError, match="the model has embeddings for only"):
        drawbar.Trainer(**fine_tuning(gpt2, rows, training=training, **both)).fit()


def test_classes_in_another_order_are_refused(gpt2):
    with pytest.raises(drawbar.ConfigError, match=r"labels: must be the model's classes, in their order"):
        drawbar.Trainer(**classifying(gpt2, reviews(4), source={"labels": ["cat", "other"]})).fit()


def test_an_encoder_does_not_pass_for_a_causal_model(folder_of):
    with pytest.raises(drawbar.ConfigError, match="sees the tokens that it is to predict"):
        drawbar.Trainer(**fine_tuning(folder_of("bert"), completions(4))).fit()
    as_advised = {"config": {"is_decoder": True}}
    assert drawbar.Trainer(**fine_tuning(folder_of("bert"), completions(4), model=as_advised)).fit().finished


def test_recomputing_activations_changes_no_result(folder_of):
    def train(recompute):
        model = {"lora": {"r": 2}, "gradient_checkpointing": recompute}
        keys = fine_tuning(folder_of("llama"), completions(12), model=model, source={"pack": True})
        trainer, calls = drawbar.Trainer(**keys | {"training": keys["training"] | {"save_dir": f"run{recompute}"}}), []
        trainer.model.get_base_model().model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
        trainer.fit()
        return trainer.model.state_dict(), len(calls)

    (kept, few), (recomputed, more) = train(False), train(True)
    assert more == few + 6
    torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)


def test_a_model_that_is_built_by_hand_trains_too_in_16_bits(gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2, dtype=torch.bfloat16)
    before = model.lm_head.weight.clone()
    assert drawbar.Trainer(**fine_tuning(gpt2, completions(4)) | {"model": model}).fit().finished
    assert not model.lm_head.weight.equal(before)


def test_it_generates_what_it_was_taught_and_stops(gpt2):
    answers = {"red": "cat sleeps", "what of the blue bird": "sings über 猫", "dog": "runs"}
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in answers.items()
    ]
    keys = fine_tuning(gpt2, rows, training={"num_train_steps": 80, "train_log_every_n": 80})
    keys["inference_data"] = keys["train_data"] | {"use": "hf_prompts"}
    trainer = drawbar.Trainer(**keys, predict={"use": "drawbar_hf:generate", "max_new_tokens": 9}, output="out.jsonl")
    trainer.fit()
    trainer.predict()
    assert [json.loads(line)["completion"] for line in Path("out.jsonl").read_bytes().splitlines()] == [
        *answers.values()
    ]


def test_a_classifier_learns_from_a_dataset_and_predicts_as_a_pipeline_does():
    folder = tiny_transformers.save_model(
        "three", "bert", transformers.AutoModelForSequenceClassification, num_labels=3
    )
    datasets.Dataset.from_list(reviews(200)).save_to_disk("table")
    source = {"path": None, "dataset": {"use": "datasets:load_from_disk", "dataset_path": "table"}}
    keys = classifying(folder, unseen := reviews(20, 1), source=source, optimizer={"use": "adamw", "lr": 0.003})
    keys["training"] |= {"num_train_steps": 60, "global_batch_size": 16}
    keys["inference_data"] = {"use": "hf_classes", "path": "rows.jsonl", "tokenizer": folder}
    trainer = drawbar.Trainer(**keys, predict="drawbar_hf:classify", output="out.jsonl")
    trainer.fit()
    trainer.predict()
    predicted = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    assert sum(row["label"] == truth["label"] for row, truth in zip(predicted, unseen, strict=True)) >= 18
    drawbar_hf.export(trainer.model, "exported")
    expected = transformers.pipeline("text-classification", "exported", device="cpu")([row["text"] for row in unseen])
    scores = [row["probabilities"][best["label"]] for row, best in zip(predicted, expected, strict=True)]
    assert scores == pytest.approx([best["score"] for best in expected], abs=1e-5)


def test_a_classifier_that_would_classify_by_the_padding_is_refused(gpt2):
    own = transformers.AutoModelForSequenceClassification.from_pretrained(
        gpt2, id2label={0: "other", 1: "cat"}, pad_token_id=1
    )
    with pytest.raises(drawbar.ConfigError, match=r"train_data.tokenizer.* pads with the token 0, but .* is 1"):
        drawbar.Trainer(**classifying(gpt2, reviews(8)) | {"model": own}).fit()


def test_the_classes_of_a_trained_head_cannot_swap_their_names():
    auto = transformers.AutoModelForSequenceClassification
    folder = save_model("head", auto=auto, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    assert drawbar_hf.classifier(folder, labels=["bad", "good"]).config.id2label == {0: "bad", 1: "good"}
    with pytest.raises(drawbar.ConfigError, match=r"labels.* order: \['NEGATIVE', 'POSITIVE'\]"):
        drawbar_hf.classifier(folder, labels=["positive", "negative"])


@pytest.mark.parametrize("head", [{"num_labels": 1}, {"problem_type": "multi_label_classification"}], ids=str)
def test_a_head_that_does_not_choose_one_class_is_refused(head):
    folder = save_model("head", auto=transformers.AutoModelForSequenceClassification, **head)
    with pytest.raises(drawbar.ConfigError, match="does not choose one"):
        drawbar_hf.classify(drawbar_hf.classifier(folder), {"input_ids": torch.tensor([[20, 21]])})


def test_predictions_refuse_padding_on_the_wrong_side(gpt2):
    rows = [{"text": "cat"}, {"text": "red cat runs"}]
    left, right = (kind(dataset=rows, tokenizer=gpt2) for kind in (drawbar_hf.PromptSource, drawbar_hf.ClassSource))
    with pytest.raises(drawbar.DataError, match="padded on the left"):
        drawbar_hf.generate(drawbar_hf.causal_lm(gpt2), right.collate_samples(list(right)), max_new_tokens=1)
    with pytest.raises(drawbar.DataError, match="padded on the right"):
        drawbar_hf.classify(drawbar_hf.classifier(gpt2), left.collate_samples(list(left)))


@pytest.mark.parametrize("build", [drawbar_hf.causal_lm, drawbar_hf.classifier])
def test_a_base_whose_names_match_nothing_is_refused(gpt2, build):
    file = Path(shutil.copytree(gpt2, "wrapped"), "model.safetensors")
    weights = {f"module.{name}": value for name, value in safetensors.torch.load(file.read_bytes()).items()}
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(drawbar.ConfigError, match=r"wrapped lacks \d+ of the weights .* such as module\.transformer"):
        build("wrapped")


def test_weights_start_from_random_values_only_if_they_are_listed(gpt2):
    with pytest.raises(drawbar.ConfigError, match=r"lacks 12 of the weights .* transformer\.h\.2\."):
        drawbar_hf.causal_lm(gpt2, config={"n_layer": 3})
    assert len(drawbar_hf.causal_lm(gpt2, config={"n_layer": 3}, new_weights=["*.h.2.*"]).transformer.h) == 3


def test_a_new_head_does_not_excuse_a_body_of_another_shape(gpt2):
    with pytest.raises(drawbar.ConfigError, match=r"another shape, such as transformer\.wpe\.weight"):
        drawbar_hf.classifier(gpt2, labels=["a", "b", "c"], config={"n_positions": 128})


def test_a_multi_label_head_is_not_trained_as_if_it_chose_one_class():
    head = {"id2label": {0: "other", 1: "cat"}, "problem_type": "multi_label_classification"}
    folder = save_model("head", auto=transformers.AutoModelForSequenceClassification, **head)
    with pytest.raises(drawbar.ConfigError, match="is made for multi_label_classification"):
        drawbar.Trainer(**classifying(folder, reviews(4), model={"labels": None})).fit()


def test_each_prompt_gets_one_completion_whatever_the_models_defaults(gpt2):
    model = drawbar_hf.causal_lm(gpt2)
    model.generation_config.update(num_beams=2, num_return_sequences=2, return_dict_in_generate=True)
    assert len(drawbar_hf.generate(model, {"input_ids": torch.tensor([[20, 21]])}, max_new_tokens=2)["completion"]) == 1


def test_a_weight_of_another_shape_starts_from_random_values_only_if_it_is_listed(gpt2):
    with pytest.raises(drawbar.ConfigError, match=r"another shape, such as transformer\.wpe\.weight.*new_weights"):
        drawbar_hf.causal_lm(gpt2, config={"n_positions": 128})
    model = drawbar_hf.causal_lm(gpt2, config={"n_positions": 128}, new_weights=["*.wpe.*"])
    assert model.transformer.wpe.weight.shape == (128, 32)
    assert model.transformer.wpe.weight.std().item() == pytest.approx(0.1, rel=0.1)
    assert model.lm_head.weight.equal(drawbar_hf.causal_lm(gpt2).lm_head.weight)


@pytest.mark.parametrize("saved", [{}, {"architectures": ["Own"], "id2label": {0: "bad", 1: "good"}}], ids=str)
def test_a_trained_head_that_is_not_found_is_refused_unless_a_new_one_is_asked_for(saved):
    file = Path(save_model("base", auto=transformers.AutoModelForSequenceClassification), "model.safetensors")
    edit_json("base/config.json", **saved)
    weights = safetensors.torch.load(file.read_bytes())
    weights["head.weight"] = weights.pop("score.weight")
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    for labels in (None, [*saved.get("id2label", {}).values()] or None):
        with pytest.raises(drawbar.ConfigError, match=r"such as score\.weight.* unused ones, such as head\.weight"):
            drawbar_hf.classifier("base", labels=labels)
    for options in ({"new_weights": ["score.*"]}, {"labels": ["cat", "dog"]}, {"config": {"num_labels": 2}}):
        assert drawbar_hf.classifier("base", **options).score.weight.shape == (2, 32)
