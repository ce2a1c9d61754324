"""What passes between the trainer and a worker: a pickle, followed by the memory of its tensors."""

from __future__ import annotations

import io
import pickle
import socket
import struct
from typing import Any

import torch
from torch import Tensor

from drawbar.base.tensor_bytes import bytes_of

_LENGTH = struct.Struct("<Q")
_LARGEST_TRANSFER = 1 << 30  # macOS refuses 2 GiB in one call
Message = list[bytes | memoryview]


class _Packer(pickle.Pickler):
    """Leaves tensors out of the pickle, to be sent straight from their memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.buffers: list[memoryview] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided or value.is_nested:
            return None
        # The memory layout picks the kernel and so the bits, which must not depend on there being workers.
        order = sorted(range(value.dim()), key=lambda dim: 0 if value.is_contiguous() else -value.stride()[dim])
        self.buffers.append(bytes_of(value.permute(order)))
        return value.dtype, [value.shape[dim] for dim in order], [order.index(dim) for dim in range(value.dim())]


def pack(value: Any) -> Message:
    packer = _Packer(file := io.BytesIO())
    packer.dump(value)
    return [_LENGTH.pack(file.tell()), file.getbuffer(), *packer.buffers]


def send(connection: socket.socket, message: Message) -> None:
    for part in message:
        for start in range(0, len(part), _LARGEST_TRANSFER):
            connection.sendall(part[start : start + _LARGEST_TRANSFER])


def receive(connection: socket.socket, pin_memory: bool) -> Any:
    def fill(buffer: memoryview) -> memoryview:
        done = 0
        while done < len(buffer):
            if not (count := connection.recv_into(buffer[done : done + _LARGEST_TRANSFER], 0, socket.MSG_WAITALL)):
                raise EOFError
            done += count
        return buffer

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            dtype, shape, order = description
            tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pin_memory)
            fill(bytes_of(tensor))
            return tensor.permute(order)

    (length,) = _LENGTH.unpack(fill(memoryview(bytearray(_LENGTH.size))))
    return Unpacker(io.BytesIO(fill(memoryview(bytearray(length))))).load()
