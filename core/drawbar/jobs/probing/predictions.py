"""The signature of an inference job, which also holds what `predict` gives for a few samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from drawbar.base import tree
from drawbar.components.signature import Change, Signature
from drawbar.data.loader import BatchFetcher
from drawbar.data.source import BoundSource
from drawbar.inference.rows import KEY
from drawbar.jobs.probing.batches import read_batch
from drawbar.jobs.probing.layers import layer_changes, layers_of
from drawbar.jobs.probing.outputs import differing, summary, weight_checksums
from drawbar.jobs.probing.sandbox import Measurement, Sandbox, tolerance
from drawbar.train.model_runner import ModelRunner

_SIZE = 4  # whatever the batch size, which may change
_PROBED = ("model", "frozen", "predict", "inference_data.map", "inference_data.collate")


class InferenceSignature(Signature):
    _probe: dict[str, Any]

    def add_probe(
        self, runner: ModelRunner, fetcher: BatchFetcher, source: BoundSource, predict: Callable[..., Any], own: bool
    ) -> None:
        """`own` means that the weights are from no checkpoint. All ranks must call this."""
        device, sandbox = runner.mesh.device, Sandbox(runner, {"predict": predict})
        setup, batch = sandbox.setup(), read_batch(source, _SIZE, fetcher, runner.mesh)
        with runner.precision.autocast(device):
            autocast = [str(torch.get_autocast_dtype(device.type))] if torch.is_autocast_enabled(device.type) else []
        self.checksums["precision"] = ", ".join(autocast or setup["dtypes"])
        if own:
            self.checksums["model (weights)"] = weight_checksums(runner)

        def run() -> dict[str, Any]:
            assert batch is not None
            returned = runner.run(predict, tree.to_device(tree.copied(batch.data), device))
            return dict(_summaries({name: value for name, value in returned.items() if name != KEY}))

        first, second = (sandbox.measure(run) if batch else None for _ in range(2))
        if first and second:  # a field may hold the time
            first["values"] = {
                k: each if each == second["values"].get(k) else None for k, each in first["values"].items()
            }
        self._probe = {"setup": setup, "layers": layers_of(sandbox.modules), "fields": first}

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"probe": self._probe}

    def changes_from(self, saved: Mapping[str, Any]) -> list[Change]:
        changes, before, after = super().changes_from(saved), saved.get("probe"), self._probe
        if before is None:
            return changes
        of_fields = _field_changes(before["fields"], after["fields"], (before["setup"], after["setup"]))
        if of_fields == []:
            changes = [each for each in changes if not (each.key.startswith(_PROBED) and self.is_renaming(each))]
        return changes or layer_changes(before["layers"], after["layers"], of_fields == []) + (of_fields or [])


def _summaries(fields: Mapping[str, Any], prefix: str = "") -> Any:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _summaries(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", summary(value)


def _field_changes(
    before: Measurement | None, after: Measurement | None, setups: tuple[Any, Any]
) -> list[Change] | None:
    """`None` if they cannot be compared."""
    if (relative := tolerance(before, after, setups)) is None or before is None or after is None:
        return None
    if before["values"].keys() != after["values"].keys():
        return [Change("predict (fields)", list(before["values"]), list(after["values"]))]
    changes = []
    for name, old in before["values"].items():
        new, key = after["values"][name], f"predict (field '{name}' of a probe batch, after the model and map)"
        if old is None or new is None:
            continue
        if old["shape"] != new["shape"]:
            changes.append(Change(key, old["shape"], new["shape"]))
        elif pair := differing(old, new, relative):
            changes.append(Change(key, *pair))
        elif old.get("checksum") != new.get("checksum") and setups[0] == setups[1]:  # rounding may flip an argmax
            changes.append(Change(key, f"#{old['checksum']}", f"#{new['checksum']}"))
    return changes
