"""What a model gives for made-up inputs, and what `predict` gives for a few samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drawbar.base import tree
from drawbar.base.errors import join_key
from drawbar.base.naming import model_state, plain_name
from drawbar.checkpoint.digests import checksums
from drawbar.components.signature import Change
from drawbar.data.checksums import checksum_of
from drawbar.jobs.probing.batches import made_up, shape_of
from drawbar.jobs.probing.sandbox import Measurement, Sandbox, tolerance
from drawbar.train.model_runner import ModelRunner

_ELEMENTS = 32
_MAX_LAYERS = 300
_WEIGHTS = 4


@contextmanager
def recording_inputs(model: nn.Module, shapes: list[Any]) -> Iterator[None]:
    """Appends to `shapes` the shape of the arguments of each call of the model."""
    with model.register_forward_pre_hook(lambda _, *inputs: shapes.append(shape_of(inputs)), with_kwargs=True):
        yield


def measure_model(sandbox: Sandbox, inputs: Any) -> Measurement | None:
    """The model's first output in eval mode, and the norm of each layer's, for made-up `inputs` of that shape."""
    runner = sandbox.runner

    def measure() -> dict[str, Any]:
        (args, kwargs), norms = made_up(inputs, runner.mesh.device), dict[str, Tensor]()

        def record(name: str) -> Callable[..., None]:
            def hook(module: nn.Module, _: Any, output: Any) -> None:
                if len(norms) < _MAX_LAYERS and (tensor := _first_tensor(output)) is not None:
                    norms.setdefault(name, torch.linalg.vector_norm(tensor.detach()).float())

            return hook

        with ExitStack() as stack:
            for name, module in runner.model.named_modules():
                if name:
                    stack.enter_context(module.register_forward_hook(record(plain_name(name))))
            output = runner.run(lambda model, _: summary(_first_tensor(model(*args, **kwargs))), None)
        return {"output": output, "layers": {name: finite(norm) for name, norm in norms.items()}}

    measured = sandbox.measure(measure)
    return measured and measured | {"inputs": inputs, "weights": _sum_of_weights(sandbox)}


def model_changes(
    before: Measurement | None, after: Measurement | None, setups: tuple[Any, Any]
) -> list[Change] | None:
    """`None` if they cannot be compared."""
    if (relative := tolerance(before, after, setups)) is None or before is None or after is None:
        return None
    old, new, same_dtypes = before["values"], after["values"], setups[0]["dtypes"] == setups[1]["dtypes"]
    # An optimizer may save other weights for evaluation than those that it trains.
    if not math.isclose(before["weights"] or 0, after["weights"] or 0, rel_tol=1e-9 if same_dtypes else 1e-2):
        return None
    if old["output"]["shape"] != new["output"]["shape"] or not any(old["output"]["elements"]):
        return None
    if (pair := differing(old["output"], new["output"], relative)) is None:
        return []
    norms = [(name, norm, new["layers"].get(name)) for name, norm in old["layers"].items()]
    layer = next((name for name, a, b in norms if a and b and not math.isclose(a, b, rel_tol=relative)), "")
    return [
        Change(f"{join_key('model', layer)} ({'first layer to differ; ' if layer else ''}the model's output)", *pair)
    ]


def weight_checksums(runner: ModelRunner) -> dict[str, str]:
    """Of the model's tensors, for weights that no manifest describes. All ranks must call this."""
    return checksums(model_state(runner.model), runner.mesh.backend.shard_of, runner.mesh.gather)


def summary(value: Any) -> dict[str, Any]:
    """A few elements of floating-point values, or a checksum of any others."""
    if isinstance(value, np.ndarray | list) and np.asarray(value, object).size:
        leaves = [leaf for _, leaf in tree.leaves(value.tolist() if isinstance(value, np.ndarray) else value)]
        value = torch.tensor(leaves) if all(isinstance(leaf, float) for leaf in leaves) else value
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        flat = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).detach().flatten()
        chosen = flat if len(flat) <= _ELEMENTS else flat[torch.arange(_ELEMENTS) * (len(flat) - 1) // (_ELEMENTS - 1)]
        return {"shape": list(value.shape), "elements": [finite(each) for each in chosen.tolist()]}
    return {"shape": None, "elements": [], "checksum": checksum_of(value)}


def differing(before: Mapping[str, Any], after: Mapping[str, Any], relative: float) -> tuple[float, float] | None:
    """Of two summaries of one shape, a pair of elements that differ by more than rounding."""
    pairs = [(a, b) for a, b in zip(before["elements"], after["elements"], strict=True) if None not in (a, b)]
    limit = 3 * relative * max((abs(a) for a, _ in pairs), default=0) + relative / 100
    return next(((rounded(a), rounded(b)) for a, b in pairs if abs(a - b) > limit), None)


def finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return number if math.isfinite(number := float(value)) else None


def rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _first_tensor(output: Any) -> Tensor | None:
    """A scalar, such as a model's own loss, tells less than what it was computed from."""
    tensors = [leaf for _, leaf in tree.leaves(output) if isinstance(leaf, Tensor)]
    tensors = [each for each in tensors if each.is_floating_point() or each.is_complex()]
    return min(tensors, key=lambda each: each.dim() == 0, default=None)


def _sum_of_weights(sandbox: Sandbox) -> float | None:
    mesh, total = sandbox.runner.mesh, 0.0
    for parameter in [each for each in sandbox.runner.model.parameters() if each.requires_grad][-_WEIGHTS:]:
        shard = mesh.backend.shard_of(parameter)
        if shard.saves if shard else mesh.rank == 0:
            for chunk in (shard.local if shard else parameter.detach()).reshape(-1).split(2**20):  # it may be huge
                total += float(chunk.cpu().abs().sum(dtype=torch.float64))
    return finite(sum(mesh.gather(total)))
