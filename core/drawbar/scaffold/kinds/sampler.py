"""A sampler for Drawbar: it says which of a source's samples come, and in what order. See `drawbar.Sampler`."""

from collections.abc import Iterator, Sized

import drawbar
import torch


class PluginClass:
    """Shuffles the front of a source that is sorted from easy to hard, and reaches further with each epoch.

    Args:
        epochs: How many epochs it takes to reach the whole source.
    """

    def __init__(self, dataset: Sized, epochs: int = 4) -> None:
        if epochs < 1:
            raise drawbar.ConfigError(f"must be 1 or more, got {epochs}", "epochs")
        self._size, self._epochs, self._epoch = len(dataset), epochs, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return max(self._size * min(self._epoch + 1, self._epochs) // self._epochs, 1)

    def __iter__(self) -> Iterator[int]:
        # Drawbar seeds the global generators for each epoch, and splits each step among the ranks itself.
        return iter(torch.randperm(len(self)).tolist())
