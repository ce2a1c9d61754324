"""The random generators of torch, NumPy and Python, global or a user's own: seeding, saving and restoring."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")

Snapshot = tuple[Any, ...]
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process. Stored runs rely on its values."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    """Seed the three CPU generators. They share an algorithm, so each gets a number of its own."""
    torch.default_generator.manual_seed(seed)
    np.random.seed((seed >> 31 ^ seed ^ 0x9E3779B9) & 0xFFFFFFFF)
    random.seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def snapshot(device: torch.device = CPU) -> Snapshot:
    return torch.get_rng_state(), np.random.get_state(), random.getstate(), device, _device_state(device)


def restore(state: Snapshot) -> None:
    of_torch, of_numpy, of_python, device, on_device = state
    torch.set_rng_state(of_torch)
    np.random.set_state(of_numpy)
    random.setstate(of_python)
    if on_device is not None:
        torch.get_device_module(device).set_rng_state(on_device, device)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Whatever is drawn inside leaves no trace outside."""
    state = snapshot(device)
    try:
        yield
    finally:
        restore(state)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    with preserved(device):
        seed_all(seed, device)
        yield


def get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed & 0xFFFFFFFF)


class TrainingRNG:
    """The generators as a rank's saved state. `seed` gives the seed for the current step."""

    def __init__(self, device: torch.device, seed: Callable[[], int]) -> None:
        self._device, self._seed = device, seed

    def seed(self) -> None:
        seed_all(self._seed(), self._device)

    def rank_state_dict(self) -> dict[str, Any]:
        version, words, spare_gaussian = random.getstate()
        return {
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state(legacy=False),
            "python": [version, torch.tensor(words), spare_gaussian],
            "devices": {self._device.type: _device_state(self._device)},
        }

    def load_rank_state_dicts(self, states: list[Mapping[str, Any]]) -> None:
        self.seed()  # for ranks and devices that the checkpoint knows nothing of
        for state in states[:1]:
            version, words, spare_gaussian = state["python"]
            of_python, on_device = (
                (version, tuple(words.tolist()), spare_gaussian),
                state["devices"].get(self._device.type),
            )
            restore((state["torch"], state["numpy"], of_python, self._device, on_device))


def _device_state(device: torch.device) -> Any:
    return None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
