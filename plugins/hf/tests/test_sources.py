"""What the sources make of rows: which tokens, and which of them are targets."""

import itertools
from pathlib import Path

import datasets
import pytest
import torch

import drawbar
import tiny_transformers
from drawbar_hf import ClassSource, PromptSource, TextSource
from tiny_transformers import CHAT_TEMPLATE, completions, sentences

TURNS = [
    ("system", "be brief"),
    ("user", "red cat"),
    ("assistant", "sleeps"),
    ("user", "猫?"),
    ("assistant", "über 猫"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
MARKED = CHAT_TEMPLATE.replace(
    "{{ message.content }}<|end|>",
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}",
)
DROPS_REASONING = CHAT_TEMPLATE.replace(
    "message.content", "message.content if loop.last else message.content.split('|')[-1]"
)


def targets(sample, words):
    """The text of each run of targets."""
    runs = itertools.groupby(sample["labels"].tolist(), lambda label: label != -100)
    return [words.decode(list(labels)) for wanted, labels in runs if wanted]


def test_text_is_a_target_to_its_end_which_is_marked_once(words):
    source = TextSource(dataset=[{"text": "red cat runs"}, {"text": "red cat runs<|end|>"}], tokenizer=words)
    assert [words.decode(sample["input_ids"]) for sample in source] == ["red cat runs<|end|>"] * 2
    assert [targets(sample, words) for sample in source] == [[" cat runs<|end|>"]] * 2


@pytest.mark.parametrize(
    ("prompt", "completion"), [("red cat:", " sleeps"), ("猫 über\n", "猫"), ("red:", "  blue "), ("red", "")]
)
def test_only_the_completion_is_a_target(words, prompt, completion):
    (sample,) = TextSource(
        dataset=[{"q": prompt, "a": completion}], tokenizer=words, columns={"prompt": "q", "completion": "a"}
    )
    assert sample["input_ids"].tolist() == words.encode(prompt + completion + "<|end|>")
    assert targets(sample, words) == [completion + "<|end|>"]


def test_only_the_assistants_turns_are_targets(words):
    (sample,) = TextSource(dataset=[{"messages": MESSAGES}], tokenizer=words, max_length=128)
    assert sample["input_ids"].tolist() == words.apply_chat_template(MESSAGES)["input_ids"]
    assert targets(sample, words) == ["sleeps<|end|>\n", "über 猫<|end|>\n"]
    (sample,) = TextSource(
        dataset=[{"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}], tokenizer=words, max_length=128
    )
    assert targets(sample, words) == ["über 猫<|end|>\n"]


def test_a_template_that_marks_the_turns_gives_the_mask_of_transformers(gpt2, words):
    Path("chat.jinja").write_text(MARKED)
    source = {"use": "hf_text", "dataset": [{"messages": MESSAGES}], "max_length": 128}
    source["tokenizer"] = {"name": gpt2, "chat_template": "chat.jinja"}
    seen = []

    def loss(model, batch):
        seen.append(batch["labels"][0])
        return model.weight.sum()

    drawbar.Trainer(model=torch.nn.Linear(1, 1), loss=loss, train_data=source, training={"num_train_steps": 1}).fit()
    expected = words.apply_chat_template(MESSAGES, chat_template=MARKED, return_assistant_tokens_mask=True)
    assert (seen[0] != -100).tolist() == [bool(mark) for mark in expected["assistant_masks"]]
    assert targets({"labels": seen[0]}, words) == ["sleeps<|end|>", "über 猫<|end|>"]


def test_a_turn_that_the_template_later_shortens_is_trained_on_whole(words):
    words.chat_template = DROPS_REASONING
    messages = [
        message | {"content": "hm|" * (message["role"] == "assistant") + message["content"]} for message in MESSAGES
    ]
    first, second = TextSource(dataset=[{"messages": messages}], tokenizer=words, max_length=128)
    assert [targets(first, words), targets(second, words)] == [["hm|sleeps<|end|>\n"], ["hm|über 猫<|end|>\n"]]
    assert second["input_ids"].tolist() == words.apply_chat_template(messages)["input_ids"]


def test_tools_and_options_reach_the_template(words):
    words.chat_template = "{{ mood }} {{ tools[0].name }}" + CHAT_TEMPLATE
    rows = [{"messages": MESSAGES[1:3], "tools": tools} for tools in ([{"name": "paw"}], '[{"name": "paw"}]')]
    source = TextSource(dataset=rows, tokenizer=words, chat_options={"mood": "blue"})
    assert [words.decode(sample["input_ids"]).split("<")[0] for sample in source] == ["blue paw"] * 2


def test_a_long_row_is_cut_split_dropped_or_refused(words, caplog):
    rows = [{"text": "red cat"}, {"text": " ".join(sentences(6))}]
    tokens = words.encode(rows[1]["text"] + "<|end|>")

    def long_ones(too_long):
        caplog.clear()
        return list(TextSource(dataset=rows, tokenizer=words, max_length=8, too_long=too_long))[1:]

    assert [sample["input_ids"].tolist() for sample in long_ones("truncate")] == [tokens[:8]]
    assert "1 of 2 rows cut to max_length, 8 tokens" in caplog.text
    assert long_ones("drop") == []
    assert "1 of 2 rows left out for being longer" in caplog.text
    pieces = long_ones("split")
    assert max(len(piece["labels"]) for piece in pieces) == 8
    assert [label for piece in pieces for label in piece["labels"].tolist() if label != -100] == tokens[1:]
    with pytest.raises(drawbar.DataError, match=f"row 1 of the dataset: it has {len(tokens)} tokens"):
        long_ones("error")


def test_rows_with_nothing_to_learn_are_counted_at_every_start(words, caplog):
    rows = [{"text": "red cat"}, {"text": ""}, {"messages": MESSAGES[:2]}, {"prompt": "cat " * 70, "completion": "red"}]
    for _ in range(2):
        caplog.clear()
        assert len(TextSource(dataset=rows, tokenizer=words)) == 1
        assert "2 of 4 rows left out for having nothing to learn" in caplog.text
        assert "1 of 4 rows left out for having no target within max_length" in caplog.text
    with pytest.raises(drawbar.DataError, match="gives no sample from its 3 rows"):
        TextSource(dataset=rows[1:], tokenizer=words)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "cat"}, "there is no 'text', only body.*columns"),
        ({"text": None}, "'text' must be text, not None"),
        ({"prompt": "cat"}, "there is no 'completion'"),
        ({"text": "cat \ud83d"}, "half of a character"),
        ({"messages": "cat"}, "must be a list of messages"),
        ({"messages": [{"who": "human", "value": "cat"}]}, "message 1 needs a 'role' and a 'content'"),
        ({"messages": [*MESSAGES, {"role": "Assistant ", "content": "cat"}]}, "message 6 .* Write it as 'assistant'"),
        ("cat", "must be one object"),
    ],
)
def test_a_bad_row_is_named(words, row, message):
    with pytest.raises(drawbar.DataError, match=f"row 1 of the dataset: .*{message}"):
        TextSource(dataset=[{"text": "red cat"}, row], tokenizer=words)


def test_a_dataset_gives_what_its_rows_give_from_a_file(words):
    rows = [*completions(5), {"messages": MESSAGES[1:3]}, {"text": "red cat"}]
    table = datasets.Dataset.from_list(
        [dict.fromkeys(["text", "prompt", "completion", "messages"]) | row for row in rows]
    )
    from_file = TextSource(tiny_transformers.write_rows("rows.jsonl", rows), tokenizer=words)
    from_table = TextSource(dataset=table, tokenizer=words)
    torch.testing.assert_close(list(from_table), list(from_file))
    assert from_table.fingerprint == from_file.fingerprint
    assert len(TextSource(dataset=table.select([0, 1]), tokenizer=words)) == 2
    for wrong, message in [
        (datasets.DatasetDict(train=table), "got the splits train"),
        (table.to_iterable_dataset(), "length"),
    ]:
        with pytest.raises(drawbar.ConfigError, match=message):
            TextSource(dataset=wrong, tokenizer=words)


def test_prompts_lose_their_answers_and_are_padded_on_the_left(words):
    rows = [{"prompt": "red:", "completion": " cat"}, {"messages": MESSAGES[1:3]}, {"messages": MESSAGES[1:2]}]
    source = PromptSource(dataset=rows, tokenizer=words)
    opening = words.apply_chat_template(MESSAGES[1:2], add_generation_prompt=True, tokenize=False)
    words.pad_token = words.eos_token
    expected = words(["red:", opening, opening], padding=True, padding_side="left", return_tensors="pt")
    torch.testing.assert_close(source.collate_samples(list(source)), dict(expected))


def test_pairs_are_cut_and_padded_as_the_tokenizer_does_it():
    words = tiny_transformers.tokenizer(for_pairs=True)
    words.pad_token, firsts, seconds = words.eos_token, sentences(8), sentences(8, seed=1, longest=3)
    rows = [{"text": first, "text_pair": second} for first, second in zip(firsts, seconds, strict=True)]
    source = ClassSource(dataset=rows, tokenizer=words, max_length=12)
    expected = words(firsts, seconds, padding=True, truncation=True, max_length=12, return_tensors="pt")
    torch.testing.assert_close(source.collate_samples(list(source)), dict(expected))


def test_a_label_is_a_name_or_a_number_and_never_a_guess(words):
    def numbers(labels, given):
        rows = [{"text": "cat", "label": label} for label in given] if isinstance(given, list) else given
        return [sample["labels"].item() for sample in ClassSource(dataset=rows, tokenizer=words, labels=labels)]

    assert numbers(["no", "yes"], ["yes", 0, 1.0]) == [1, 0, 1]
    assert numbers([1, 2, 3], [1, "3"]) == [0, 2]
    assert numbers([False, True], [True, "false"]) == [1, 0]
    table = datasets.Dataset.from_dict({"text": ["cat", "dog"], "label": [0, 1]})
    assert numbers(["no", "yes"], table.cast_column("label", datasets.ClassLabel(names=["yes", "no"]))) == [1, 0]
    for labels, label in [(["no", "yes"], "maybe"), (["no", "yes"], 2), (["no", "yes"], None), ([1, 2, 3], 0)]:
        with pytest.raises(drawbar.DataError, match=f"row 0 of the dataset: the label {label!r} is not among"):
            numbers(labels, [label])


@pytest.mark.parametrize("text", ["red cat", "<|start|>red cat", "<|start|>red cat<|end|>"])
def test_a_special_token_that_the_text_has_already_is_not_added_again(text):
    words = tiny_transformers.tokenizer(for_pairs=True)
    words.bos_token = "<|start|>"
    (sample,) = TextSource(dataset=[{"text": text}], tokenizer=words)
    assert words.decode(sample["input_ids"]) == "<|start|>red cat<|end|>"
    assert targets(sample, words) == ["red cat<|end|>"]
    (sample,) = PromptSource(dataset=[{"text": text}], tokenizer=words)
    assert words.decode(sample["input_ids"]) == "<|start|>" + text.removeprefix("<|start|>")
