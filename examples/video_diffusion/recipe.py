"""A small U-Net for images and clips, a control branch for it, and what is done to each sample."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES, MOST_FRAMES = 10, 4
ROWS, MOST_COLUMNS = 4, 5  # of the coarsest features, at a quarter of the pixels


def to_floats(sample: dict[str, Any]) -> dict[str, Any]:
    """From bytes to [1, height, width] or [frames, 1, height, width], from -1 to 1."""
    return {"data": torch.tensor(sample["pixels"]).unsqueeze(-3) / 127.5 - 1, "label": sample["label"]}


def with_edges(sample: dict[str, Any]) -> dict[str, Any]:
    """Adds the outline: the blank pixels that touch ink."""
    sample = to_floats(sample)
    ink = (sample["data"] > -0.2).float()
    return sample | {"edges": 2 * (functional.max_pool2d(ink, 3, stride=1, padding=1) - ink) - 1}


def zeroed(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """A branch that ends in this layer starts out by changing nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def as_frames(values: Tensor) -> Tensor:
    """Images or clips to [samples * frames, channels, height, width]."""
    return values.flatten(0, -4).contiguous(memory_format=torch.channels_last)


class Block(nn.Module):
    """Mixes each frame with its neighbours in time, then in space."""

    def __init__(self, width: int, embedding: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(8, width, affine=False)
        self.modulation = nn.Linear(embedding, 2 * width)
        self.in_time = nn.Conv2d(width, width, (3, 1), padding=(1, 0))
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = zeroed(nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x: Tensor, embedding: Tensor, frames: int) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, dim=1)
        hidden = functional.silu(self.norm(x) * (1 + scale) + shift)
        if frames > 1:
            clips = hidden.flatten(2).unflatten(0, (-1, frames)).transpose(1, 2)
            hidden = hidden + self.in_time(clips).transpose(1, 2).reshape(hidden.shape)
        return x + self.second(functional.silu(self.first(hidden)))


class Attention(nn.Module):
    """Over all places of all frames."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.place = nn.Parameter(0.5 * torch.randn(ROWS, MOST_COLUMNS, width))
        self.frame = nn.Parameter(0.5 * torch.randn(MOST_FRAMES, 1, width))
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            zeroed(nn.Linear(width, width)),
        )

    def forward(self, x: Tensor, frames: int) -> Tensor:
        place = self.place[:, : x.shape[-1]].flatten(0, 1)
        tokens = self.norm(x.flatten(2).mT).unflatten(0, (-1, frames)) + place + self.frame[:frames]
        qkv = self.qkv(tokens.flatten(1, 2)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.out(functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + mixed.reshape(len(x), *x.shape[2:], -1).movedim(-1, 1)


class UNet(nn.Module):
    """For frames 16 pixels high, and 16 or 20 wide. The label `CLASSES` stands for no label."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        wide = 2 * width
        self.time = nn.Sequential(nn.Linear(16, wide), nn.SiLU(), nn.Linear(wide, wide))
        self.label = nn.Embedding(CLASSES + 1, wide)
        self.layout = nn.Embedding(CLASSES + 1, ROWS * MOST_COLUMNS * wide)  # what a label means at each place
        self.stem = nn.Conv2d(1, width, 4, stride=2, padding=1)
        self.early, self.down = Block(width, wide), nn.Conv2d(width, wide, 2, stride=2)
        self.before, self.attention, self.after = Block(wide, wide), Attention(wide), Block(wide, wide)
        self.up, self.late = nn.ConvTranspose2d(wide, width, 2, stride=2), Block(width, wide)
        self.head = nn.Sequential(zeroed(nn.Conv2d(width, 4, 3, padding=1)), nn.PixelShuffle(2), nn.Tanh())

    def embed(self, time: Tensor, label: Tensor, frames: int) -> Tensor:
        """For each frame. `time` has a value for each sample or for each frame."""
        angles = time.reshape(len(time), -1, 1).expand(-1, frames, 1) * torch.logspace(0, 1.5, 8, device=time.device)
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], -1)) + self.label(label)[:, None]
        return functional.silu(embedding).flatten(0, 1)

    def forward(self, noisy: Tensor, time: Tensor, label: Tensor, hint: Tensor | float = 0.0) -> Tensor:
        frames = noisy.shape[1] if noisy.dim() == 5 else 1
        embedding = self.embed(time, label, frames)
        fine = self.early(self.stem(as_frames(noisy)), embedding, frames) + hint
        layout = self.layout(label).unflatten(1, (ROWS, MOST_COLUMNS, -1))[:, :, : noisy.shape[-1] // 4]
        layout = layout.repeat_interleave(frames, 0).movedim(-1, 1)
        coarse = self.before(self.down(fine) + 0.3 * layout, embedding, frames)
        coarse = self.after(self.attention(coarse, frames), embedding, frames)
        estimate = self.head(self.late(fine + self.up(coarse), embedding, frames)).reshape(noisy.shape)
        # Digits are far easier to predict than noise, so the network gives those, and the velocity follows from them.
        return (noisy - estimate) / time.reshape(*time.shape, *[1] * (noisy.dim() - time.dim())).clamp(min=0.05)


class Controlled(nn.Module):
    """A U-Net, and a branch that adds what it sees in the control input to the U-Net's features, as ControlNet does."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.base = UNet(width)
        self.stem = nn.Conv2d(2, width, 4, stride=2, padding=1)
        self.block = Block(width, 2 * width)
        self.out = zeroed(nn.Conv2d(width, width, 1))

    def forward(self, noisy: Tensor, time: Tensor, label: Tensor, control: Tensor) -> Tensor:
        frames = noisy.shape[1] if noisy.dim() == 5 else 1
        features = self.stem(as_frames(torch.cat([noisy, control], dim=-3)))
        hint = self.out(self.block(features, self.base.embed(time, label, frames), frames))
        return self.base(noisy, time, label, hint)
