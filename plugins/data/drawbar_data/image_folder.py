"""The `image_folder` source."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import UnidentifiedImageError

import drawbar
from drawbar_data import images
from drawbar_data.class_folders import class_names, list_images, normalized
from drawbar_data.fingerprints import FULL_CHECK_BYTES, evenly_spaced
from drawbar_data.transforms import Argument, argument_of, transform_image

_FULL_CHECK_FILES, _SAMPLED_FILES = 10_000, 256
_THREADS = 16


class ImageFolder:
    """Images in a folder for each class, local or remote. A sample is `inputs`, a float image, and its `targets`.

    Args:
        path: The folder that holds the class folders, on any fsspec URL.
        size: Resize each image to cover this square or [height, width], and crop its center.
        mode: `RGB`, `L` for grayscale, or `RGBA`. Without `A`, transparent areas become white.
        classes: The class names in the order of their targets, or another folder to take them from.
        retry_in_s: How long a failed request is retried.
    """

    draws_random = False

    def __init__(
        self,
        path: str | Path,
        *,
        size: int | Sequence[int] | None = None,
        mode: Literal["RGB", "L", "RGBA"] = "RGB",
        classes: str | Path | Sequence[str | int] | None = None,
        retry_in_s: float = 30.0,
    ) -> None:
        if mode not in ("RGB", "L", "RGBA"):
            raise drawbar.ConfigError(f"must be RGB, L or RGBA, got {mode!r}", "mode")
        self._size, self._mode = _height_and_width(size), mode
        root = drawbar.Location(path, retry_in_s)
        self._url, self._retry_in_s = root.path if root.is_local else root.url, retry_in_s
        self._roots = {os.getpid(): root}
        files = list_images(root)
        self.classes = class_names(root, files, classes)
        """The class names. A sample's target is an index into this."""
        self.class_to_idx = {name: target for target, name in enumerate(self.classes)}
        self.targets = [self.class_to_idx[file.class_name] for file in files]
        """Each sample's class index."""
        # Joined, since forked workers would copy the pages of a list of strings as they touch its reference counts.
        paths = [os.fsencode(file.path) for file in files]
        self._paths, self._path_starts = b"".join(paths), np.cumsum([0, *map(len, paths)])
        self._file_sizes = np.array([file.size for file in files], np.int64)
        self._map: tuple[Callable[[Any], Any], Argument] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [self._decode(index, content) for index, content in zip(indices, self._read_all(indices), strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_roots": {}, "_map": None}

    def sample_key(self, index: int) -> str:
        """The file's path below the root folder."""
        return os.fsencode(self._path(index)).decode("utf-8", "backslashreplace")

    def apply_map(self, function: Callable[[Any], Any], sample: dict[str, Any]) -> Any:
        """An image transform gets the image and replaces `inputs`. Any other function gets the whole sample."""
        if self._map is None or self._map[0] is not function:
            self._map = function, argument_of(function)
        if (argument := self._map[1]) == "sample":
            return function(sample)
        inputs = transform_image(function, sample["inputs"], argument)
        return None if inputs is None else {**sample, "inputs": inputs}

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self._size, self._mode, self.classes]).encode())
        digest.update(os.fsencode(normalized(os.fsdecode(self._paths))))
        digest.update(self._file_sizes.astype("<i8").tobytes())
        total = int(self._file_sizes.sum())
        indices: Sequence[int] = range(len(self))
        if total > FULL_CHECK_BYTES or len(self) > _FULL_CHECK_FILES:
            affordable = FULL_CHECK_BYTES * len(self) // max(total, 1)
            indices = evenly_spaced(len(self), min(max(affordable, 2), _SAMPLED_FILES))
        for content in self._read_all(indices):
            digest.update(content)
        return digest.hexdigest()[:16]

    def _path(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self._paths[self._path_starts[index] : self._path_starts[index + 1]])

    def _root(self) -> drawbar.Location:
        if os.getpid() not in self._roots:  # a remote file system does not survive a fork
            self._roots[os.getpid()] = drawbar.Location(self._url, self._retry_in_s)
        return self._roots[os.getpid()]

    def _read_all(self, indices: Sequence[int]) -> Iterator[bytes]:
        # fsspec's synchronous file systems, such as sftp, may not be thread-safe.
        if len(indices) < 2 or not self._root().fs.async_impl:
            yield from map(self._read, indices)
        else:
            with ThreadPoolExecutor(_THREADS) as pool:
                yield from pool.map(self._read, indices)

    def _read(self, index: int) -> bytes:
        try:
            return (self._root() / self._path(index)).read()
        except drawbar.StorageError:
            raise
        except OSError as error:
            raise drawbar.DataError(f"cannot read {self._describe(index)}: {error.strerror or 'not found'}") from None

    def _decode(self, index: int, content: bytes) -> dict[str, Any]:
        try:
            return {"inputs": images.decode(content, self._mode, self._size), "targets": self.targets[index]}
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types
            cause = (
                "it is not in an image format that Pillow reads" if isinstance(error, UnidentifiedImageError) else error
            )
            raise drawbar.DataError(f"cannot decode {self._describe(index)}: {cause}. Replace or remove it.") from None

    def _describe(self, index: int) -> str:
        return repr(str(self._root() / self.sample_key(index)))  # with control characters escaped


def _height_and_width(size: int | Sequence[int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = [size, size] if isinstance(size, int) else list(size)
    if len(sides) != 2 or min(sides) < 1:
        raise drawbar.ConfigError(f"must be a positive number of pixels, or [height, width]; got {size}", "size")
    return sides[0], sides[1]
