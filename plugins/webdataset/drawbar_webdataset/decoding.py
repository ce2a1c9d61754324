"""Picks, renames and decodes the fields of a sample, with the webdataset library's decoders."""

from __future__ import annotations

import functools
import gzip
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import webencodings

import drawbar

Choice = bool | str | Callable[[bytes], Any]

_DEFAULT_IMAGES = "torchrgb"
_PICKLES = ("pkl", "pickle", "pyd", "pth")
_VIDEOS = ("avi", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv")
_TEXTS = ("txt", "text", "transcript", "cls", "cls2", "index", "inx", "id")
# The library hands these to Pillow, which cannot load them, or runs Ghostscript on them.
_NO_IMAGES = ("bufr", "emf", "eps", "grib", "h5", "hdf", "ps", "wmf")
# A gzipped member may expand to the larger of this size and this multiple of its own.
_MAX_GUNZIPPED_BYTES, _MAX_GUNZIPPED_RATIO = 128_000_000, 100


class SampleError(Exception):
    """What is wrong with a sample, as the rest of a sentence that starts with its key."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class Undecodable(SampleError):
    """The only error that `on_error: skip` covers."""


class Decoder:
    def __init__(
        self,
        decode: bool | str | Mapping[str, Choice],
        fields: Sequence[str] | Mapping[str, str] | None,
        allow_pickle: Sequence[str],
    ) -> None:
        self._default: Choice = True if isinstance(decode, Mapping) else decode
        self._chosen = {name.lower(): choice for name, choice in decode.items()} if isinstance(decode, Mapping) else {}
        self._allow_pickle = {_field(name) for name in allow_pickle}
        self._picks: dict[str, list[str]] | None = None
        if fields is not None:
            named = fields if isinstance(fields, Mapping) else {name.split(";")[0]: name for name in fields}
            self._picks = {name: [_field(part) for part in spec.split(";")] for name, spec in named.items()}
            self._picks.pop("__key__", None)
        self.wanted = None if self._picks is None else frozenset(f for picks in self._picks.values() for f in picks)
        self.changes_nothing = decode is False and fields is None
        self._functions: dict[tuple[str, str], Callable[[bytes], Any] | None] = {}
        for name, choice in {"": self._default, **self._chosen}.items():
            if isinstance(choice, str) and choice not in (valid := [*_library().imagespecs, "video"]):
                message = f"there is no decoder '{choice}'. {drawbar.suggest(choice, valid)}"
                raise drawbar.ConfigError(message, f"decode.{name}".rstrip("."))
        self.choices_need_checking = bool(self._chosen) and self._picks is None
        if self._picks is not None:
            self.check_choices([*self._picks, *(self.wanted or ())])

    @classmethod
    def without_pickles(cls, decode: bool, fields: Sequence[str] | None) -> Decoder:
        """One that leaves pickles as bytes, to look at shards with."""
        decoder = cls(decode, fields, ())
        decoder._chosen = dict.fromkeys(_PICKLES, False)
        return decoder

    def __call__(self, raw: dict[str, Any]) -> dict[str, Any]:
        sample = {"__key__": raw.pop("__key__")}
        for name, field in zip(raw, raw, strict=True) if self._picks is None else self._pick(self._picks, raw):
            if (name, field) not in self._functions:
                self._functions[name, field] = self._function(name, field)
            function = self._functions[name, field]
            try:
                sample[name] = raw[field] if function is None else function(raw[field])
            except ImportError as error:
                extra = "'plugins/webdataset/[video]'" if error.name == "av" else None
                advice = f"In Drawbar's source folder, run: pip install . {extra}" if extra else "Install it."
                raise SampleError(f"needs the package {error.name} to decode '{field}'. {advice}", field) from None
            except MemoryError:
                raise
            except Exception as error:
                cause = "it is not an image" if type(error).__name__ == "UnidentifiedImageError" else repr(error)[:200]
                raise Undecodable(f"has a '{field}' that cannot be decoded: {cause}.", field) from None
        return sample

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_functions": {}}  # the library's are lambdas

    def check_choices(self, fields: Iterable[str]) -> None:
        """Refuse a decoder for a field that is none of `fields`."""
        known = {name for field in fields for name in _names(field.lower())}
        if unknown := sorted(self._chosen.keys() - known):
            message = f"there is no such field. {drawbar.suggest(unknown[0], known)}"
            raise drawbar.ConfigError(message, f"decode.{unknown[0]}")

    def settings(self) -> object:
        """Everything that determines the value of a sample."""
        choices = {"": self._default, **self._chosen}
        return sorted((name, _describe(choice)) for name, choice in choices.items()), sorted(
            (self._picks or {}).items()
        )

    def _pick(self, picks: dict[str, list[str]], raw: dict[str, Any]) -> list[tuple[str, str]]:
        picked = []
        for name, fields in picks.items():
            for field in fields:
                if field in raw:
                    picked.append((name, field))
                    break
            else:
                raise SampleError(f"has no field '{';'.join(fields)}'.", fields[0])
        return picked

    def _function(self, name: str, field: str) -> Callable[[bytes], Any] | None:
        choice = next((self._chosen[key] for key in (name.lower(), *_names(field)) if key in self._chosen), None)
        if callable(choice):
            return choice
        if choice is False or (choice is None and self._default is False):
            return None
        extension = _names(field)[-1]
        if extension in _PICKLES and self._allow_pickle.isdisjoint(_names(field)):
            advice = f"If you trust these shards, set allow_pickle: [{field}]; else leave it out with `fields`."
            raise SampleError(f"has the pickle '{field}', and loading a pickle can run any code. {advice}", field)
        function = self._by_name(choice) if isinstance(choice, str) else self._by_extension(extension)
        return functools.partial(_gunzipped, function) if field.split(".")[-1] == "gz" else function

    def _by_extension(self, extension: str) -> Callable[[bytes], Any] | None:
        library = _library()
        if extension in _VIDEOS:
            return _video
        if extension in (*library.IMAGE_EXTENSIONS, "avif") and extension not in _NO_IMAGES:
            return self._by_name(_DEFAULT_IMAGES if self._default in (True, "video") else str(self._default))
        function: Callable[[bytes], Any] | None = library.decoders.get(extension)
        return functools.partial(_as_utf8, function) if function and extension in _TEXTS else function

    def _by_name(self, name: str) -> Callable[[bytes], Any]:
        if name == "video":
            return _video
        container, numbers, mode = _library().imagespecs[name]
        if (container, numbers) == ("torch", "float"):
            return functools.partial(_float_image, _library().ImageHandler(f"{mode}8"))
        return functools.partial(_library().ImageHandler(name), "png")  # Pillow goes by the content


def _library() -> Any:
    from webdataset import autodecode  # imports torch, which most of `drawbar shards` does without

    return autodecode


def _field(name: str) -> str:
    return name.strip().lstrip(".").lower()


def _names(field: str) -> list[str]:
    """A field is matched by its full name, and by the extension that gives its type."""
    return [field, field.removesuffix(".gz").rpartition(".")[2]]


def _describe(choice: Any) -> str:
    if isinstance(choice, bool | str):
        return str(choice)
    if isinstance(choice, functools.partial):
        plain = {key: value for key, value in choice.keywords.items() if isinstance(value, str | int | float)}
        return f"{_describe(choice.func)}{sorted(plain.items())}"
    return str(getattr(choice, "__qualname__", type(choice).__qualname__))


def _gunzipped(function: Callable[[bytes], Any] | None, content: bytes) -> Any:
    limit = max(_MAX_GUNZIPPED_BYTES, _MAX_GUNZIPPED_RATIO * len(content))
    with gzip.open(io.BytesIO(content)) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"it expands to more than {limit:,} bytes; if that is right, give `decode` a function for it")
    return content if function is None else function(content)


def _as_utf8(function: Callable[[bytes], Any], content: bytes) -> Any:
    """The library's decoders expect UTF-8 without a byte order mark."""
    return function(webencodings.decode(content, "utf-8", errors="strict")[0].encode())


def _float_image(to_pixels: Callable[[str, bytes], Any], content: bytes) -> Any:
    """The library's values, with one pass over the floats where it takes three."""
    import torch

    pixels = to_pixels("png", content)
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1)) if pixels.ndim == 3 else pixels
    return torch.from_numpy(np.divide(planes, 255, dtype=np.float32))


def _video(content: bytes) -> Any:
    """All frames, as uint8 of shape (frames, 3, height, width)."""
    import av
    import torch

    # A playlist that is named like a video would make FFmpeg open other files and URLs.
    options = {"format_whitelist": "asf,avi,gif,h264,matroska,mov,mpeg,mpegts,mpegvideo,ogg"}
    with av.open(io.BytesIO(content), "r", container_options=options) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).contiguous()
