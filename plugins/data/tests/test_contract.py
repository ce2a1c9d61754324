from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from contracts import assert_offers_only
from drawbar import testing


def test_no_component_is_left_out():
    assert_offers_only("drawbar-data", sources=["image_folder", "tokens"], samplers=["balanced", "buckets", "weighted"])


@pytest.mark.slow
def test_image_folder():
    for number in range(20):
        Path(f"images/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4 + number, 5), (number, 0, 9)).save(f"images/{number % 3}/{number}.png")
    testing.check_source({"use": "image_folder", "path": "images", "size": 4})


@pytest.mark.slow
def test_tokens():
    np.arange(100, dtype=np.uint16).tofile("a.bin")
    np.save("b.npy", np.arange(100, 170))
    testing.check_source({"use": "tokens", "path": ["a.bin", "b.npy"], "sequence_length": 8})


@pytest.mark.parametrize(
    "sampler",
    [
        {"use": "weighted", "weights": list(range(40))},
        {"use": "balanced", "key": [number % 7 // 5 for number in range(40)]},
        {"use": "buckets", "key": [*"abc"] * 13 + ["d"], "batch_sizes": {"a": 5}},
    ],
)
def test_samplers(sampler):
    testing.check_sampler(sampler, ranks=1)
