"""Generation during validation: completions of fixed prompts, as a table and as metrics."""

from __future__ import annotations

import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

import drawbar
from drawbar_hf.corpus import RowWarnings
from drawbar_hf.encoding import PromptEncoder
from drawbar_hf.formats import FIELDS, answer_of
from drawbar_hf.models import is_sharded, tokenizer_of
from drawbar_hf.predicting import generate
from drawbar_hf.rows import Columns, Paths, Rows
from drawbar_hf.tokenizer import pad_id
from drawbar_tables import ReadOptions

TextMetric = Callable[[Mapping[str, Any]], float]


def exact_match(row: Mapping[str, Any]) -> float:
    return float(row["completion"].strip() == row["answer"].strip())


def word_f1(row: Mapping[str, Any]) -> float:
    given, wanted = (Counter(row[key].casefold().split()) for key in ("completion", "answer"))
    return 2 * (given & wanted).total() / (given.total() + wanted.total()) if given or wanted else 1.0


class _Prompt(NamedTuple):
    tokens: list[int]
    answer: str | None


class Completions:
    """For a validation set's `evaluate`. It completes each row's prompt, and compares that with the row's answer.

    `path`, `dataset`, `columns`, `read_options` and `chat_options` are as for `hf_prompts`.

    Args:
        generation: Options of transformers' `generate`, such as `max_new_tokens`.
        metrics: Further ones by name, each a function of a dict of `prompt`, `completion` and `answer`.
        batch_size: Prompts that a rank completes at once.
        shown: How many of the first rows the table has.
    """

    def __init__(
        self,
        path: Paths | None = None,
        *,
        dataset: Any = None,
        columns: Columns | None = None,
        read_options: ReadOptions | None = None,
        chat_options: Mapping[str, Any] | None = None,
        generation: Mapping[str, Any] | None = None,
        metrics: Mapping[str, TextMetric] | None = None,
        batch_size: int = 16,
        shown: int = 50,
    ) -> None:
        for key, value in (("batch_size", batch_size), ("shown", shown)):
            if value < 1:
                raise drawbar.ConfigError(f"must be 1 or more, got {value}", key)
        self._rows = list(Rows(path, dataset, columns, read_options, FIELDS))
        if not self._rows:
            raise drawbar.DataError("there are no prompts")
        fields = [[row.get(name) for name in FIELDS] for row in self._rows]
        self.fingerprint = hashlib.sha256(json.dumps(fields, default=repr).encode()).hexdigest()[:16]
        self._encoder, self._generation = PromptEncoder(dict(chat_options or {})), dict(generation or {})
        self._metrics = dict(metrics or {})
        self._batch_size, self._shown = batch_size, shown
        self._run: drawbar.Run | None = None
        self._name = ""

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        """A bad row should not wait for the first evaluation."""
        self._prompts(tokenizer_of(run.model))

    @drawbar.hookimpl
    def on_eval_start(self, run: drawbar.Run, name: str) -> None:
        self._run, self._name = run, name

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: Any) -> dict[str, float]:
        prompts = self._prompts(tokenizer := tokenizer_of(model))
        rows = [
            {"prompt": tokenizer.decode(prompt.tokens), "completion": completion, "answer": prompt.answer}
            for prompt, completion in zip(prompts, self._complete_on_ranks(model, prompts), strict=True)
        ]
        if self._run:
            shown = [list(row.values()) for row in rows[: self._shown]]
            self._run.publish(drawbar.Table(f"completions/{self._name}", list(rows[0]), shown))
        metrics = {} if prompts[0].answer is None else {"exact_match": exact_match, "word_f1": word_f1}
        means = {name: statistics.fmean(map(metric, rows)) for name, metric in {**metrics, **self._metrics}.items()}
        return means | {"samples": len(rows)}

    def _prompts(self, tokenizer: Any) -> list[_Prompt]:
        documents = self._encoder(self._rows, tokenizer, RowWarnings())
        answers = [answer_of(row, bool(tokenizer.chat_template)) for row in self._rows]
        if None in answers and any(answer is not None for answer in answers):
            raise self._rows[answers.index(None)].error("it has no answer to compare with, but other rows have one")
        return [_Prompt(list(each.tokens), answer) for each, answer in zip(documents, answers, strict=True)]

    def _complete_on_ranks(self, model: Any, prompts: list[_Prompt]) -> list[str]:
        """The batches and their noise are the same on any number of ranks."""
        run, size = self._run, self._batch_size
        rank, ranks = (run.data_rank, run.data_size) if run else (0, 1)
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].tokens))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        own: list[tuple[int, str]] = []
        for number in range(rank, -(-len(batches) // ranks) * ranks, ranks):
            if number < len(batches):
                seed = drawbar.derive_seed(run.config.training.seed if run else 0, "completions", number)
                texts = self._complete(model, [prompts[index] for index in batches[number]], seed)
                own += zip(batches[number], texts, strict=True)
            elif is_sharded(model):  # the others need this rank's shards
                self._complete(model, prompts[:1], seed=0)
        by_index = {index: text for each in (run.gather_data(own) if run else [own]) for index, text in each}
        return [by_index[index] for index in range(len(prompts))]

    def _complete(self, model: Any, prompts: list[_Prompt], seed: int) -> list[str]:
        device = next(model.parameters()).device
        tokens = [torch.tensor(prompt.tokens, device=device) for prompt in prompts]
        batch = {
            "input_ids": pad_sequence(tokens, True, pad_id(model.tokenizer), "left"),
            "attention_mask": pad_sequence([torch.ones_like(each) for each in tokens], True, 0, "left"),
        }
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            try:
                return list(generate(model, batch, **self._generation)["completion"])
            except drawbar.ConfigError as error:
                key = error.key.replace("predict", f"validation_data.{self._name}.evaluate.generation")
                raise drawbar.ConfigError(error.message, key) from None
