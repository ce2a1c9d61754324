"""A multi-task ranker: feature clean-up, a shared MaskNet, and a tower for each task."""

import math

import torch
from torch import Tensor, nn


class CleanUp(nn.Module):
    """Part of the model, so that exported weights take raw features."""

    def __init__(self, features: int, limit: float = 5.0) -> None:
        super().__init__()
        self.normalize = nn.BatchNorm1d(features, affine=False, momentum=0.01)
        self.limit = limit

    def forward(self, raw: Tensor) -> Tensor:
        finite = raw.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        return self.normalize(finite.sign() * finite.abs().log1p()).clamp(-self.limit, self.limit)


class MaskBlock(nn.Module):
    """Scales each feature by a mask that it computes from all of them."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.mask = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, features))
        self.hidden = nn.Sequential(nn.Linear(features, width, bias=False), nn.LayerNorm(width), nn.ReLU())

    def forward(self, features: Tensor) -> Tensor:
        return self.hidden(features * (1 + self.mask(features)))


class Crosses(nn.Module):
    """Looks up each pair of neighbouring features, in coarse steps, in a hashed table: as ids are in a click log."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(rows, width)
        nn.init.normal_(self.table.weight, std=0.01)

    def forward(self, features: Tensor) -> Tensor:
        steps = features.round().long() + 8
        pairs = torch.arange(features.shape[1] - 1, device=features.device) * 256 + steps[:, :-1] * 16 + steps[:, 1:]
        return self.table(pairs * 2_654_435_761 % self.table.num_embeddings)


class Ranker(nn.Module):
    def __init__(
        self,
        features: int,
        tasks: list[str],
        negatives_kept: float = 1.0,
        blocks: int = 2,
        width: int = 128,
        dropout: float = 0.5,
        table_rows: int = 0,
    ) -> None:
        super().__init__()
        self.clean_up = CleanUp(features)
        self.dropout = nn.Dropout(dropout)
        self.backbone = nn.ModuleList(MaskBlock(features, width) for _ in range(blocks))
        self.towers = nn.ModuleDict(
            {task: nn.Sequential(nn.Linear(blocks * width, 16), nn.ReLU(), nn.Linear(16, 1)) for task in tasks}
        )
        self.crosses = Crosses(table_rows, features) if table_rows else None
        self.register_buffer("recalibration", torch.tensor(math.log(negatives_kept)))

    def forward(self, raw: Tensor) -> Tensor:
        """Logits, a column for each task."""
        features = self.clean_up(raw)
        features = self.dropout(features if self.crosses is None else features + self.crosses(features))
        shared = self.dropout(torch.cat([block(features) for block in self.backbone], dim=1))
        logits = torch.cat([tower(shared) for tower in self.towers.values()], dim=1)
        # Training saw only a share of the negatives, which inflates the odds by its inverse. Elsewhere, undo that.
        return logits if self.training else logits + self.recalibration


def probabilities(model: Ranker, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(model.towers, model(batch["inputs"]).sigmoid().unbind(dim=1), strict=True))
