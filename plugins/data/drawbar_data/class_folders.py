"""Lists the images in a folder that has a subfolder for each class, and numbers the classes."""

from __future__ import annotations

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import drawbar
from drawbar_data.images import EXTENSIONS

_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_HELD_OUT_SPLITS = {"dev", "eval", "test", "val", "valid", "validation"}


class ImageFile(NamedTuple):
    path: str
    """Relative to the root folder."""
    size: int

    @property
    def class_name(self) -> str:
        return normalized(self.path.partition("/")[0])


def list_images(root: drawbar.Location) -> list[ImageFile]:
    """In the order of torchvision's ImageFolder. Files directly in `root` belong to no class, and are left out."""
    if not root.names():
        raise drawbar.DataError(f"{root} does not exist, or is not a folder with files in it")
    files = _walk(root.path, "", {os.path.realpath(root.path)}) if root.is_local else _find(root)
    images = [file for file in files if "/" in file.path]
    if not images:
        raise drawbar.DataError(f"{root} has no images in subfolders. Expected a folder for each class: CLASS/NAME.jpg")
    return sorted(images, key=lambda file: (file.class_name, posixpath.split(normalized(file.path))))


def class_names(
    root: drawbar.Location, images: Sequence[ImageFile], given: str | Path | Sequence[str | int] | None
) -> list[str]:
    """A class's place in this list is its target."""
    found = sorted({image.class_name for image in images})
    if given is None:
        classes = _classes_of_training_split(root, found)
        if classes is None and (empty := sorted(set(_subfolders(root)) - set(found))):
            advice = "Remove it, or list the classes in `classes`."  # whether it counts decides the later targets
            raise drawbar.DataError(f"the folder {empty[0]!r} in {root} has no images. {advice}")
        classes = classes or found
    elif isinstance(given, str | Path):
        if not (classes := _subfolders(folder := drawbar.Location(given, root.retry_in_s))):
            raise drawbar.ConfigError(
                f"expected a list of names, or a folder of class folders; got {folder}", "classes"
            )
    else:
        classes = [normalized(str(name)) for name in given]
        if len(set(classes)) < len(classes):
            raise drawbar.ConfigError("has a duplicate name", "classes")
    if unknown := sorted(set(found) - set(classes)):
        advice = drawbar.suggest(unknown[0], classes)
        raise drawbar.ConfigError(f"{root} has images of the unknown class {unknown[0]!r}. {advice}", "classes")
    return classes


def normalized(name: str) -> str:
    """macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name)


def _classes_of_training_split(root: drawbar.Location, found: list[str]) -> list[str] | None:
    """A held-out split that lacks a class would otherwise number the later ones differently from `train` beside it."""
    if root.name.lower() not in _HELD_OUT_SPLITS:
        return None
    try:
        classes = _subfolders(train := root.sibling("train"))
    except PermissionError:
        return None
    if set(found).isdisjoint(classes):
        return None
    if extra := sorted(set(found) - set(classes)):
        problem = f"{root} has the class {extra[0]!r}, which {train} lacks, so their targets would not agree."
        raise drawbar.ConfigError(f"{problem} Give both the same list.", "classes")
    return classes


def _subfolders(root: drawbar.Location) -> list[str]:
    names: Iterable[str] = root.names()  # retries through an outage, and refreshes fsspec's listing
    if root.is_local:
        names = [name for name in names if os.path.isdir(f"{root.path}/{name}")]
    elif names:
        try:
            folders = [info["name"] for info in root.fs.ls(root.path, detail=True) if info["type"] == "directory"]
        except Exception as error:  # each client has errors of its own, whose text may quote a secret
            raise drawbar.StorageError(f"cannot list {root}: {type(error).__name__}") from None
        names = [posixpath.basename(path.rstrip("/")) for path in folders if path.rstrip("/") != root.path]
    return sorted(normalized(name) for name in names if not is_hidden(name))


def _walk(folder: str, prefix: str, above: set[str]) -> Iterator[ImageFile]:
    """Unlike fsspec, this follows links to folders."""
    path = folder
    try:
        for entry in list(os.scandir(folder)):
            path = entry.path
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                if (real := os.path.realpath(path)) not in above:  # a link may lead back up
                    yield from _walk(path, f"{prefix}{entry.name}/", above | {real})
            elif prefix and entry.name.lower().endswith(EXTENSIONS):
                yield ImageFile(prefix + entry.name, entry.stat().st_size)
    except OSError as error:
        raise drawbar.DataError(f"cannot read {path!r}: {error.strerror}") from None


def _find(root: drawbar.Location) -> Iterator[ImageFile]:
    for path, info in root.find(may_skip=lambda folder: is_hidden(posixpath.basename(folder))).items():
        if path.lower().endswith(EXTENSIONS) and not any(map(is_hidden, path.split("/"))):
            yield ImageFile(path, info.get("size") or 0)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS
