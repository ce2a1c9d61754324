"""The loss against the noise level, at each place in a clip."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs

import drawbar
from drawbar_diffusion import checks
from drawbar_diffusion.loss_cells import Cells, sigma_at
from drawbar_diffusion.loss_watcher import LossWatcher


@attrs.define(eq=False, kw_only=True)
class SigmaLoss(LossWatcher):
    """How the training loss is distributed, for each frame index and against sigma, images and video apart.

    Metrics are logged every `log_multiple` log intervals. A heat map, curves and their table are published every
    `plot_multiple`.
    """

    name: ClassVar[str] = "sigma_loss"
    reads_sigma: ClassVar[bool] = True

    log_multiple: int = attrs.field(default=1, validator=checks.positive)
    plot_multiple: int = attrs.field(default=10, validator=checks.positive)

    def multiples(self) -> tuple[int, int]:
        return self.log_multiple, self.plot_multiple

    def metrics(self, cells: Cells) -> dict[str, float]:
        return cells.summary() | cells.sigma_summary()

    def artifacts(self, kind: str, cells: Cells, step: int) -> list[drawbar.Artifact]:
        from drawbar_diffusion import sigma_plots  # matplotlib is slow to import, and only one rank draws

        title = f"{kind.capitalize()} loss at step {step:,}, over {cells.count:,} frames"
        rows = [
            [frame, sigma_at(place), sigma_at(place + 1), own.count, *own.summary().values()]
            for frame, of_frame in cells.by("frame")
            for place, own in of_frame.by("sigma")
        ]
        columns = ["frame", "sigma_from", "sigma_to", "count", *cells.summary()]
        return [
            drawbar.Image(f"{self.name}/{kind}/heat_map", sigma_plots.heat_map(cells, title)),
            drawbar.Image(f"{self.name}/{kind}/curves", sigma_plots.curves(cells, title)),
            drawbar.Table(f"{self.name}/{kind}/table", columns, rows),
        ]


def log_sigma_loss() -> dict[str, Any]:
    """The loss for each frame and against the noise level: frame_loss and sigma_loss."""
    return {"callbacks": {"frame_loss": {}, "sigma_loss": {}}}
