"""A checkpoint's weights as one safetensors file."""

from torch import Tensor

from drawbar.base.codec import is_reference
from drawbar.base.storage import Location
from drawbar.checkpoint.tensor_file import chunks_of
from drawbar.checkpoint.weights import Stored


def export(stored: Stored, destination: Location) -> dict[str, Tensor]:
    """Write one file in the manner of safetensors' `save_model`: a tied tensor once, its other names as metadata."""
    tensors: dict[str, Tensor] = {}
    first_names: dict[tuple[int, str], str] = {}
    aliases = {}
    for name, (section, value) in stored.items():
        if not is_reference(value):
            continue
        if (first := first_names.setdefault((id(section), value["$tensor"]), name)) == name:
            tensors[name] = section.read(value)
        else:
            aliases[name] = first
    destination.write(chunks_of(tensors, aliases))
    return tensors
