"""What a plan depends on, and what it consists of."""

from collections.abc import Sequence
from typing import NamedTuple

from fastconv._core.shared import WINOGRAD


class Choice(NamedTuple):
    """The fields of `KernelPlan` in _native/conv/plan.pxd that the planner sets, and the cycles that it expects."""

    cycles: float
    method: int
    stage: int
    box: Sequence[int]
    panel: int
    chunk: int
    unfold: bool = False
    tile_outputs: Sequence[int] = (1, 1, 1, 1)
    tile_taps: Sequence[int] = (1, 1, 1, 1)
    block: int = 1
    partitions: int = 1
    keeps: bool = False
    joins_rows: bool = False
    skips_zeros: bool = False
    source_box: Sequence[int] = (1, 1, 1, 1)
    spacing: int = 1
    fallback: "Choice | None" = None
    rounds: bool = False  # the operands of its products, to int16
    vnni: bool = False

    @property
    def weight_format(self) -> tuple[object, ...]:
        """The fields that the prepared weights depend on."""
        return self.method, self.stage, self.panel, self.chunk, self.tile_outputs, self.tile_taps, self.rounds

    @property
    def algorithm(self) -> str:
        return "winograd" if self.method == WINOGRAD else "im2col" if self.unfold else "direct"

    @property
    def detail(self) -> str:
        suffix = " in int16" if self.rounds else ""
        if self.method != WINOGRAD:
            return ("channel vectors", "pixel vectors", "group vectors", "", "scatter")[self.method] + suffix
        tiled = [pair for pair in zip(self.tile_outputs, self.tile_taps, strict=True) if pair != (1, 1)]
        outputs, taps = ("x".join(map(str, sizes)) for sizes in zip(*tiled, strict=True))
        return f"F({outputs}, {taps}){suffix}"
