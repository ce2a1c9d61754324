"""The contenders of `fine_tuning`. Each ticks the meter once a step, with that step's targets or pairs."""

from __future__ import annotations

import statistics
import tempfile
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers.trainer_pt_utils import get_length_grouped_indices

import drawbar
from benchmarks import tasks
from benchmarks.lm_tasks import MAX_LENGTH, LMTask, Meter
from drawbar_hf import TextSource

Sample = dict[str, list[int]]


def with_drawbar(task: LMTask, model: Any, meter: Meter) -> None:
    class Ticks:
        @drawbar.hookimpl
        def on_step_end(self, run: drawbar.Run) -> None:
            meter.tick(run.outcome.weight)

    source, loss = ("hf_preferences", "hf_dpo") if "chosen" in task.rows[0] else ("hf_text", "hf_next_token")
    data = {"use": source, "dataset": task.rows, "tokenizer": task.name, "max_length": MAX_LENGTH, "shuffle": False}
    training = {"device": task.device, "max_grad_norm": 1.0}
    tasks.fit(task.steps, task.batch_size, training, model=model, loss=loss, train_data=data, callbacks=[Ticks()])


def by_hand(task: LMTask, model: Any, meter: Meter) -> None:
    """For GPT-2: a step's rows as one sequence, attention row by row, and the head on 256 tokens at a time."""
    samples, optimizer, lengths = _samples(task), tasks.fused_adamw(model), list[int]()

    def attention(_: Any, *tensors: Tensor, dropout: float, scaling: float, **__: Any) -> tuple[Tensor, None]:
        rows = zip(*(each.split(lengths, 2) for each in tensors[:3]), strict=True)
        parts = [scaled_dot_product_attention(*row, None, dropout, True, scale=scaling) for row in rows]
        return torch.cat(parts, 2).transpose(1, 2), None

    transformers.AttentionInterface.register("row_by_row", attention)
    model.set_attn_implementation("row_by_row")
    for step in range(task.steps):
        rows = samples[step * task.batch_size :][: task.batch_size]
        lengths[:] = [len(row["input_ids"]) for row in rows]
        tokens = torch.tensor([token for row in rows for token in row["input_ids"]], device=task.device)
        targets = torch.tensor([token for row in rows for token in [*row["labels"][1:], -100]], device=task.device)
        positions = torch.cat([torch.arange(length, device=task.device) for length in lengths])
        output = model.transformer(tokens[None], position_ids=positions[None], use_cache=False)
        hidden, targets = output.last_hidden_state[0][targets >= 0], targets[targets >= 0]
        detached = hidden.detach().requires_grad_()
        for start in range(0, len(targets), 256):
            logits = model.lm_head(detached[start : start + 256])
            (cross_entropy(logits, targets[start : start + 256], reduction="sum") / len(targets)).backward()
        hidden.backward(detached.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.tick(len(targets))


def with_trainer(task: LMTask, model: Any, meter: Meter, grouped: bool = False) -> None:
    options = {"train_dataset": _grouped(task) if grouped else _samples(task)}
    options["data_collator"] = transformers.DataCollatorForSeq2Seq(model.tokenizer)
    _train(task, model, meter, transformers.Trainer, transformers.TrainingArguments, {}, options)


def with_trl(task: LMTask, model: Any, meter: Meter, packed: bool = False) -> None:
    import datasets
    import trl

    datasets.disable_progress_bars()
    samples, settings = _samples(task) if packed else _grouped(task), {"max_length": MAX_LENGTH, "packing": packed}
    if packed:  # as many tokens a step as the others have
        mean = statistics.fmean(len(each["input_ids"]) for each in samples)
        settings["per_device_train_batch_size"] = max(round(task.batch_size * mean / MAX_LENGTH), 1)
    options = {"train_dataset": datasets.Dataset.from_list(samples), "processing_class": model.tokenizer}
    _train(task, model, meter, trl.SFTTrainer, trl.SFTConfig, settings, options)


def with_trl_dpo(task: LMTask, model: Any, meter: Meter) -> None:
    import datasets
    import trl

    datasets.disable_progress_bars()
    options = {"train_dataset": datasets.Dataset.from_list(task.rows), "processing_class": model.tokenizer}
    _train(task, model, meter, trl.DPOTrainer, trl.DPOConfig, {"max_length": MAX_LENGTH}, options)


def _train(
    task: LMTask, model: Any, meter: Meter, trainer: Any, arguments: Any, settings: dict[str, Any], options: Any
) -> None:
    counts = []

    class Counting(trainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Tensor:
            counts.append((inputs["labels"][:, 1:] >= 0).sum() if "labels" in inputs else task.batch_size)
            return super().training_step(model, inputs, *rest)

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.tick(counts[-1])

    usual = {"max_steps": task.steps, "per_device_train_batch_size": task.batch_size, "optim": "adamw_torch_fused"}
    usual |= {"learning_rate": tasks.LEARNING_RATE, "train_sampling_strategy": "sequential", "disable_tqdm": True}
    usual |= {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "use_cpu": task.device == "cpu"}
    usual |= {"activation_checkpointing": False, "bf16": False}  # TRL's defaults, which would slow it down here
    with tempfile.TemporaryDirectory() as folder:
        Counting(model, args=arguments(folder, **usual | settings), callbacks=[Ticks()], **options).train()


def _samples(task: LMTask) -> list[Sample]:
    source = TextSource(dataset=task.rows, tokenizer=task.name, max_length=MAX_LENGTH)
    return [{name: values.tolist() for name, values in sample.items()} for sample in source]


def _grouped(task: LMTask) -> list[Sample]:
    """Batches of `group_by_length` over a whole epoch: from the middle of equal shares of them, by their width."""
    samples, size = _samples(task), task.batch_size
    order = get_length_grouped_indices([len(each["input_ids"]) for each in samples], size)
    batches = [[samples[row] for row in order[start : start + size]] for start in range(0, len(order) - size, size)]
    batches.sort(key=lambda batch: -max(len(each["input_ids"]) for each in batch))
    timed = task.steps - 1
    chosen = [
        0,
        *(len(batches) * (2 * share + 1) // (2 * timed) for share in range(timed)),
    ]  # it starts with the widest
    return [sample for number in chosen for sample in batches[number]]
