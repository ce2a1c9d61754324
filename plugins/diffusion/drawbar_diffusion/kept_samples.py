"""The training samples that previews are drawn for. Each rank keeps some, and then the ranks synchronize them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor


class Piece(TypedDict):
    """Samples of one micro-batch. Pieces are never joined, so they may differ in shape, and each fits in memory."""

    kind: str
    size: int
    fields: dict[str | int, Any]


class KeptSamples:
    """At most `limit` samples of each kind."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.shared: list[Piece] = []
        self.own: list[Piece] = []

    def room_for(self, kind: str) -> int:
        return self.limit - sum(piece["size"] for piece in self.shared + self.own if piece["kind"] == kind)

    def offer(self, piece: Piece) -> None:
        if (room := self.room_for(piece["kind"])) > 0:
            self.own.append(_head(piece, room))

    def synchronize(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        """Lower ranks come first. Sizes go ahead, so that no rank sends what will not be kept."""
        own, self.own = self.own, []
        earlier = [entry for each in gather([[p["kind"], p["size"]] for p in own])[:rank] for entry in each]
        needed = [p for p in own if sum(size for kind, size in earlier if kind == p["kind"]) < self.room_for(p["kind"])]
        self.adopt([piece for pieces in gather(needed) for piece in pieces])

    def adopt(self, pieces: list[Piece]) -> None:
        own, self.own = self.own, []
        for piece in pieces:
            self.offer(piece)
        self.shared, self.own = self.shared + self.own, own

    def retain(self, fits: Callable[[Piece], bool]) -> None:
        self.shared, self.own = list(filter(fits, self.shared)), list(filter(fits, self.own))


def on_device(fields: Any, device: torch.device) -> Any:
    """A copy, so that a model that works in place cannot change what is kept."""
    if isinstance(fields, Mapping):
        return {name: on_device(value, device) for name, value in fields.items()}
    if isinstance(fields, list | tuple):
        return [on_device(value, device) for value in fields]
    return fields.to(device, copy=True) if isinstance(fields, Tensor) else fields


def _head(piece: Piece, count: int) -> Piece:
    size = piece["size"]

    def has_rows(value: Any) -> bool:
        return isinstance(value, Mapping | list | tuple) or (isinstance(value, Tensor) and value.shape[:1] == (size,))

    def cut(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: cut(part) for name, part in value.items()}
        if isinstance(value, list | tuple):  # either several fields, or a value for each sample, such as its caption
            return [cut(part) for part in value] if all(map(has_rows, value)) else list(value[:count])
        return value[:count] if has_rows(value) else value

    return Piece(kind=piece["kind"], size=min(size, count), fields=on_device(cut(piece["fields"]), torch.device("cpu")))
