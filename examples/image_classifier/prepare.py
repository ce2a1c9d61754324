"""Saves scikit-learn's digits as FOLDER/{train,val}/DIGIT/NUMBER.png, with few of the digits 5 to 9 for training."""

import sys
from collections import Counter
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

RARE_DIGITS, RARE_SHARE = range(5, 10), 15


def prepare(folder: Path) -> None:
    digits, seen, saved = load_digits(), Counter[int](), Counter[str]()
    for number, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        part = "val" if number % 5 == 0 else "train"
        if part == "train":
            seen[digit] += 1
            if digit in RARE_DIGITS and seen[digit] % RARE_SHARE:
                continue
        path = folder / part / str(digit) / f"{number:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255 / 16).round().astype("uint8")).save(path)
        saved[part] += 1
    print(f"Saved {saved['train']:,} images for training and {saved['val']:,} for validation in {folder}")


if __name__ == "__main__":
    prepare(Path(sys.argv[1] if sys.argv[1:] else "data/unbalanced_digits"))
