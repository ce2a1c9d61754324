"""The language models and rows that `fine_tuning` trains on, and how a contender is measured."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import peft
import tokenizers
import torch
import transformers

from benchmarks.measuring import Bench, in_new_process, peak_resident
from benchmarks.tasks import recipe_of

MAX_LENGTH, WARM_UP = 256, 1
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_DISTILGPT2 = {"model_type": "gpt2", "n_layer": 6}
_SMOLLM2 = {"model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536}
_SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_TINY = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 1000}


@dataclass(frozen=True)
class LMTask:
    name: str
    """On the Hub, or a folder."""
    rows: list[dict[str, Any]]
    """In a random order."""
    batch_size: int
    steps: int
    """With the warm-up."""
    device: str

    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def model(self) -> Any:
        base = transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        base.tokenizer, transposed = self.tokenizer(), base.config.model_type == "gpt2"
        lora = peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=transposed)
        return peft.get_peft_model(base, lora).to(self.device).train()


class Meter:
    """Counts the targets of the steps after the warm-up, and times those steps."""

    def __init__(self, device: str) -> None:
        self._device, self.ticks = torch.device(device), list[tuple[float, float]]()

    def tick(self, targets: float) -> None:
        torch.get_device_module(self._device).synchronize()
        self.ticks.append((time.perf_counter(), float(targets)))

    def speed(self) -> float:
        return sum(count for _, count in self.ticks[WARM_UP:]) / (self.ticks[-1][0] - self.ticks[WARM_UP - 1][0])


class Outcome(NamedTuple):
    speed: float
    memory: int


Loop = Callable[[LMTask, Any, Meter], None]


def measure(task: LMTask, loop: Loop) -> Outcome:
    """The memory is all of this process's, or on a GPU all that torch allocated there."""
    if task.device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    loop(task, model := task.model(), meter := Meter(task.device))
    if len(meter.ticks) != task.steps:
        raise RuntimeError(f"{len(meter.ticks)} steps were taken, not {task.steps}")
    if not all(each.any() and each.isfinite().all() for name, each in model.named_parameters() if "lora_B" in name):
        raise RuntimeError("the adapter was not trained")
    return Outcome(meter.speed(), peak_resident() if task.device == "cpu" else torch.cuda.max_memory_allocated())


def paragraphs(bench: Bench) -> LMTask:
    return _task(bench, "distilbert/distilgpt2", _DISTILGPT2, [{"text": text} for text in _texts()], 16)


def large_vocabulary(bench: Bench) -> LMTask:
    rows = [{"text": text} for text in _texts()]
    return _task(bench, None, _DISTILGPT2 | {"vocab_size": 150_000}, rows, 16)


def chats(bench: Bench) -> LMTask:
    rows = [{"prompt": _turn("user", start), "completion": _turn("assistant", rest)} for start, rest in _cut_texts()]
    return _task(bench, "HuggingFaceTB/SmolLM2-135M-Instruct", _SMOLLM2, rows, 8)


def preferences(bench: Bench) -> LMTask:
    cut = _cut_texts()
    rows = [{"prompt": start, "chosen": rest, "rejected": cut[row - 1][1]} for row, (start, rest) in enumerate(cut)]
    return _task(bench, "distilbert/distilgpt2", _DISTILGPT2, rows, 4)


def _texts() -> list[str]:
    texts = [row["text"] for row in recipe_of("finetune_lm").reference()]
    return random.Random(0).sample(texts, len(texts))


def _cut_texts() -> list[tuple[str, str]]:
    """The first words of each paragraph, and the rest."""
    return [(" ".join(words[:8]), " " + " ".join(words[8:])) for text in _texts() if len(words := text.split()) > 10]


def _turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content.strip()}]


def _task(bench: Bench, name: str | None, config: dict[str, Any], rows: list[Any], batch_size: int) -> LMTask:
    if name is None or bench.offline or bench.tiny:
        folder = str(bench.folder / f"model-{len(list(bench.folder.iterdir()))}")
        save = partial(_save_random_model, name := folder, bench.size(config, _TINY))
        in_new_process(save) if bench.device == "cpu" else save()
    steps = WARM_UP + bench.size(3 if bench.device == "cpu" else 10, 1)
    return LMTask(name, rows, bench.size(batch_size, 2), steps, bench.device)


def _save_random_model(folder: str, config: dict[str, Any]) -> None:
    """Weights do not change the time. The tokenizer is learnt from the text, and cuts it about as finely as GPT-2's."""
    learner = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    size = min(config.get("vocab_size", 3000), 3000)
    learner.train_from_iterator(_texts(), size, special_tokens=["<|end|>"], show_progress=False)
    rules = tokenizers.Tokenizer.from_str(learner.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules, eos_token="<|end|>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(**config, bos_token_id=0, eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
