"""Lets an image transform, such as torchvision's, be the `map` of a source whose samples are dicts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

from PIL import Image
from torch import Tensor, nn

from drawbar_data.images import to_pil, to_tensor

Argument = Literal["sample", "image", "tensor"]

_BY_ANNOTATION: dict[str, Argument] = {"dict": "sample", "mapping": "sample", "image": "image", "tensor": "tensor"}
_BY_NAME: dict[str, Argument] = {
    **dict.fromkeys(["sample", "example", "row", "item", "record", "batch"], "sample"),
    **dict.fromkeys(["image", "img", "im", "pic", "picture", "pil_image"], "image"),
    "tensor": "tensor",
}


def argument_of(function: Callable[..., Any]) -> Argument:
    """What `function` takes, by the annotation of its first parameter, or else its name, or else what `function` is."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        first = next(iter(signature.parameters.values()))
    except (ValueError, StopIteration):
        return "image"
    annotation = first.annotation if isinstance(first.annotation, str) else getattr(first.annotation, "__name__", "")
    type_name = annotation.partition("[")[0].rpartition(".")[2].lower()
    if argument := _BY_ANNOTATION.get(type_name) or _BY_NAME.get(first.name):
        return argument
    while isinstance(function, functools.partial):
        function = function.func
    is_torchvision = str(getattr(function, "__module__", "")).startswith("torchvision.")
    return "sample" if inspect.isroutine(function) and not is_torchvision else "image"


def transform_image(function: Callable[[Any], Any], pixels: Tensor, argument: Argument) -> Any:
    """Calls `function` with a PIL image, as torchvision's ImageFolder does, or with the tensor if it needs one."""
    if argument == "tensor":
        result = function(pixels)
    else:
        try:
            result = function(to_pil(pixels))
        except (TypeError, AttributeError):
            # Not remembered: what a random transform draws must not depend on the samples that came before.
            result = function(pixels)
    return to_tensor(result) if isinstance(result, Image.Image) else result
