"""The loss at each place in a clip."""

from __future__ import annotations

from typing import ClassVar

import attrs

import drawbar
from drawbar_diffusion import checks
from drawbar_diffusion.loss_cells import Cells
from drawbar_diffusion.loss_watcher import LossWatcher


@attrs.define(eq=False, kw_only=True)
class FrameLoss(LossWatcher):
    """Mean and mean square of the training loss for each frame index, images and video apart.

    They are logged every `log_multiple` log intervals, and published as a table every `save_multiple`.
    """

    name: ClassVar[str] = "frame_loss"
    reads_sigma: ClassVar[bool] = False

    log_multiple: int = attrs.field(default=1, validator=checks.positive)
    save_multiple: int = attrs.field(default=10, validator=checks.positive)

    def multiples(self) -> tuple[int, int]:
        return self.log_multiple, self.save_multiple

    def metrics(self, cells: Cells) -> dict[str, float]:
        return cells.moments()

    def artifacts(self, kind: str, cells: Cells, step: int) -> list[drawbar.Artifact]:
        rows = [[frame, own.count, *own.moments().values()] for frame, own in cells.by("frame")]
        return [drawbar.Table(f"{self.name}/{kind}/table", ["frame", "count", *cells.moments()], rows)]
