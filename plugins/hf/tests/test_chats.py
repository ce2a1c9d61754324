"""Chats as they are published. Nothing in a row is left out of its sample without an error."""

import json
from pathlib import Path

import datasets
import pytest

import drawbar
from drawbar_hf import PromptSource, TextSource
from tiny_transformers import CHAT_TEMPLATE

CONTENT = "{{ m.content }}"
CALL = CONTENT + "{% for c in m.tool_calls %}{{ c.function.name }}(ARGUMENTS){% endfor %}"
CALLS = CALL.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
TAGGED = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }};{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)


def template(body=CONTENT, opening="{% if add_generation_prompt %}[assistant]\n{% endif %}"):
    tools = "{% for t in tools or [] %}{{ t.function.name }}!{% endfor %}"
    return tools + "{% for m in messages %}[{{ m.role }}]\n" + body + "<|end|>{% endfor %}" + opening


def chat(*turns, **fields):
    turns = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
    return {"messages": [{"role": ("user", "assistant")[i % 2]} | turn for i, turn in enumerate(turns)], **fields}


def call(arguments, name="pet"):
    return {"content": None, "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def read(words):
    def read(rows, body=CONTENT, **options):
        """Each sample's text and targets."""
        words.chat_template = body and (body if "messages" in body else template(body))
        origin = {"path": rows} if isinstance(rows, str) else {"dataset": [rows] if isinstance(rows, dict) else rows}
        source = TextSource(**origin, tokenizer=words, max_length=256, **options)
        return [(words.decode(s["input_ids"]), words.decode(s["labels"][s["labels"] >= 0])) for s in source]

    return read


SYSTEM = "[system]\nbe brief<|end|>"
EXCHANGE = "[user]\nred\n\ncat<|end|>[assistant]\nruns<|end|>"
SHAREGPT = [{"from": "human", "value": "red\n\ncat"}, {"from": "gpt", "value": "runs"}]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (chat("red\n\ncat", "runs"), None),
        (chat(parts("red\n", "\ncat"), parts("runs")), None),
        ({"messages": json.dumps(chat("red\n\ncat", "runs")["messages"])}, None),
        ({"conversations": SHAREGPT}, None),
        ({"messages": [{"role": turn["from"], "content": turn["value"]} for turn in SHAREGPT]}, None),
        ({"instruction": "red", "input": "cat", "output": "runs"}, None),
        ({"instruction": "red", "context": "cat", "response": "runs"}, {"output": "response"}),
        ({"instruction": "red", "context": "cat", "response": "runs"}, {"input": "context", "output": "response"}),
    ],
)
def test_each_format_gives_the_same_sample_and_prompt(read, words, row, columns):
    assert read(row, columns=columns) == [(EXCHANGE, "runs<|end|>")]
    assert read(row | {"system": "be brief"}, columns=columns) == [(SYSTEM + EXCHANGE, "runs<|end|>")]
    (prompt,) = PromptSource(dataset=[row], tokenizer=words, columns=columns)
    assert words.decode(prompt["input_ids"]) == EXCHANGE.removesuffix("runs<|end|>")


def test_alpaca_with_a_history_and_without_a_template(read):
    row = {"instruction": "red", "input": "cat", "output": "runs"}
    assert read(row | {"history": [["a", "b"]]}) == read(chat("a", "b", "red\n\ncat", "runs"))
    text = "### Instruction:\nred\n\n### Input:\ncat\n\n### Response:\nruns<|end|>"
    assert read(row, body=None) == [(text, "runs<|end|>")]


@pytest.mark.parametrize(
    "body",
    [
        "{{ '' + m.content }}",
        "{% if m.content is string %}{{ m.content }}{% endif %}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
@pytest.mark.parametrize("content", [str, parts])
def test_content_is_spelled_as_the_template_expects(read, body, content):
    assert read(chat(content("red\n\ncat"), content("runs")), body) == [(EXCHANGE, "runs<|end|>")]


@pytest.mark.parametrize("body", [CALLS, CALL.replace("ARGUMENTS", "{{ '' + c.function.arguments }}")])
@pytest.mark.parametrize(
    "row",
    [
        chat("go", call({"who": "猫"}), tools=[{"type": "function", "function": {"name": "pet"}}]),
        chat("go", call('{"who": "猫"}'), tools='[{"type": "function", "function": {"name": "pet"}}]'),
        chat("go", {"function_call": {"name": "pet", "arguments": '{"who": "猫"}'}}, functions=[{"name": "pet"}]),
        {
            "conversations": [
                {"from": "human", "value": "go"},
                {"from": "function_call", "value": '{"name": "pet", "arguments": {"who": "猫"}}'},
            ],
            "functions": [{"name": "pet"}],
        },
    ],
)
def test_tool_calls_are_spelled_as_the_template_expects(read, body, row):
    answer = 'pet({"who": "猫"})<|end|>'
    assert read(row, body) == [(f"pet![user]\ngo<|end|>[assistant]\n{answer}", answer)]


def test_json_text_does_not_bypass_the_templates_own_syntax(read):
    own = "{% set a = c.function.arguments %}{{ a if a is string else a | items | map('join', '=') | join }}"
    assert read(chat("go", call('{"who": "cat"}')), CALL.replace("ARGUMENTS", own))[0][1] == "pet(who=cat)<|end|>"
    for kept in (
        "{{ c.function.arguments }}",
        "{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}",
    ):
        assert read(chat("go", call('{"n":1}')), CALL.replace("ARGUMENTS", kept))[0][1] == 'pet({"n":1})<|end|>'


def test_arguments_do_not_gain_the_keys_of_other_rows(read):
    rows = [chat("go", call({"who": "cat"})), chat("go", call({"times": 2}))]
    function = {"name": datasets.Value("string")}
    function["arguments"] = {"who": datasets.Value("string"), "times": datasets.Value("int64")}
    message = dict.fromkeys(["role", "content"], datasets.Value("string"))
    message["tool_calls"] = datasets.List({"type": datasets.Value("string"), "function": function})
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features(messages=datasets.List(message)))
    dataset.to_parquet("rows.parquet")
    assert read(dataset, CALLS) == read("rows.parquet", CALLS) == read(rows, CALLS)
    assert read(chat("go", call({"who": None})), CALLS)[0][1] == 'pet({"who": null})<|end|>'


@pytest.mark.parametrize(("body", "end"), [(CONTENT, "<|end|>"), (TAGGED, ";")])
def test_a_turn_of_weight_zero_is_context(read, body, end):
    ((text, targets),) = read(chat("a", "red", "b", {"content": "dog", "weight": 0}, "c", "cat"), body)
    assert "dog" in text
    assert targets == f"red{end}cat{end}"


def test_a_template_without_a_generation_prompt(read, words):
    assert read(chat("red\n\ncat", "runs"), template(opening="")) == [(EXCHANGE, "runs<|end|>")]
    (prompt,) = PromptSource(dataset=[chat("red")], tokenizer=words)
    assert words.decode(prompt["input_ids"]) == "[user]\nred<|end|>[assistant]\n"


@pytest.mark.parametrize(
    ("row", "body", "message"),
    [
        (chat("pet it", call({}), functions=[{"name": "pet"}]), CONTENT, "not render the tool call of message 2"),
        (chat("go", call({"who": "cat"})), CALL, "not render the arguments"),
        (chat("a", "b", tools=[{"name": "pet"}]), CHAT_TEMPLATE, "not render the tools"),
        (chat("a", "b", system="b"), "{{ m.content if m.role != 'system' }}", r"message 1 \(system\)"),
        (chat("a", {"content": "b", "reasoning_content": "hm"}), CONTENT, "not render the reasoning_content"),
        (chat("a", "<think>hm</think>b"), "{{ m.content.split('</think>')[-1] }}", "not render the reasoning"),
        (chat([*parts("a"), {"type": "image_url", "image_url": "x"}], "b"), CONTENT, "'image_url'.*only text"),
        (chat("a", {"content": "b", "weight": 0.5}), CONTENT, "weight must be 0 or 1"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, CONTENT, "from 'narrator'"),
        ({"prompt": "a", "completion": "b", "input": "cat"}, CONTENT, "'input' would be left out"),
        ({"text": "cat", "instruction": "red", "output": "runs"}, CONTENT, "'instruction' would be left out"),
    ],
)
def test_what_would_be_left_out_is_an_error(read, row, body, message):
    with pytest.raises(drawbar.DataError, match=f"row 0 of the dataset: .*{message}"):
        read(row, body)


def test_a_field_can_be_ignored_or_be_part_of_the_prompt_already(read):
    row = {"prompt": "red cat:", "completion": " runs"}
    assert read(row | {"input": "dog"}, columns={"input": None}) == read(row | {"input": "cat"}) == read(row)


def test_tokenizer_options_as_a_dict_with_a_template_from_windows(gpt2, words):
    Path("chat.jinja").write_bytes(template("{{ m.content | upper }}").replace("\n", "\r\n").encode("utf-16"))
    (sample,) = TextSource(dataset=[chat("a", "b")], tokenizer={"name": gpt2, "chat_template": "chat.jinja"})
    assert words.decode(sample["input_ids"]) == "[user]\nA<|end|>[assistant]\nB<|end|>"


LOOP = template(opening="")
SEPARATED = LOOP.replace("<|end|>", "{{ '<|end|>' if not loop.last }}")
FLAG = "{% if add_generation_prompt %}TEXT{% endif %}"
TWO_ANSWERS = "[user]\na<|end|>[assistant]\nred<|end|>[user]\nb<|end|>[assistant]\ncat<|end|>"


@pytest.mark.parametrize(
    "body",
    [
        LOOP + "{{ '[assistant]\n' }}",
        LOOP + FLAG.replace("TEXT", "(assistant)"),
        LOOP + FLAG.replace("TEXT", "[model]\n"),
        SEPARATED + "{{ '<|end|>' if not add_generation_prompt }}",
        SEPARATED + FLAG.replace("TEXT", "<|end|>[assistant]\n"),
        SEPARATED,
    ],
    ids=["always opens", "other header", "other role", "drops the end", "end between turns", "and no flag"],
)
def test_the_targets_are_the_answers_and_their_ends_whatever_the_generation_prompt(read, words, body):
    assert read(chat("a", "red", "b", "cat"), body) == [(TWO_ANSWERS, "red<|end|>cat<|end|>")]
    (prompt,) = PromptSource(dataset=[chat("a", "red", "b")], tokenizer=words)
    assert words.decode(prompt["input_ids"]) == TWO_ANSWERS.removesuffix("cat<|end|>")


@pytest.mark.parametrize(
    ("thought", "opening", "targets"),
    [
        ("", "[assistant]\n<think>\n", "red<|end|>"),
        ("<think></think>", "[assistant]\n", "<think></think>red<|end|>"),
        ("<think></think>", "[assistant]\n<think>\n", "</think>red<|end|>"),
        ("<channel>final", "[assistant]", "\n<channel>finalred<|end|>"),
    ],
    ids=["DeepSeek-R1", "Qwen3", "Qwen3.5", "gpt-oss"],
)
def test_what_the_model_writes_after_its_header_is_a_target(read, words, thought, opening, targets):
    body = template("{{ '" + thought + "' if m.role == 'assistant' }}" + CONTENT, FLAG.replace("TEXT", opening))
    ((_, found),) = read(chat("a", "red"), body)
    assert found == targets
    (prompt,) = PromptSource(dataset=[chat("a")], tokenizer=words)
    assert words.decode(prompt["input_ids"]) == "[user]\na<|end|>" + opening


@pytest.mark.parametrize(
    ("opening", "header"),
    [
        ("{% set add_generation_prompt = add_generation_prompt | default(false) %}", ""),
        ("{% if add_generation_prompt and messages[-1].role != 'tool' %}[assistant]\n{% endif %}", "[assistant]\n"),
    ],
)
def test_after_a_tool_the_model_opens_its_turn_only_if_the_template_leaves_that_to_it(read, opening, header):
    ((_, targets),) = read(chat("a", "red", {"role": "tool", "content": "b"}, "cat"), template(opening=opening))
    assert targets == f"red<|end|>{header}cat<|end|>"


def test_an_answer_may_end_with_the_role_that_follows(read, words):
    words.add_tokens(["[user]", "[tool]"], special_tokens=True)
    row = chat("a", call({"n": 1}), {"role": "tool", "content": "b"}, "cat")
    ((_, targets),) = read(row, template(CALLS).replace("<|end|>", ""))
    assert targets == 'pet({"n": 1})[tool]cat[user]'


def test_an_end_token_between_turns_may_follow_other_text(read):
    ((_, targets),) = read(chat("a", "red", "b", "cat"), SEPARATED.replace(CONTENT, CONTENT + ";"))
    assert targets == "red;<|end|>cat;<|end|>"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (template().replace("<|end|>", " "), "writes no end token"),
        (LOOP.replace("<|end|>", ";") + "[assistant]\n", "opens another answer"),
    ],
)
def test_a_template_in_which_an_answer_has_no_clear_end_is_refused(read, body, message):
    with pytest.raises(drawbar.DataError, match=message):
        read(chat("a", "red"), body)
