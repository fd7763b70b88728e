"""Pairs the same stretches of a text under two models, whose tokenizers may differ."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ppl_callbacks.sequences import ROW_COLUMNS, SequenceTotals, add_up

STRETCHES, MIN_STRETCHES = 30, 4  # few enough to be nearly independent, enough for an error bar
MAX_POINTS = 4096  # over a hundred for each stretch


class RunningTotals:
    """The running nats and bytes along a text, thinned so that memory stays bounded."""

    def __init__(self) -> None:
        self.points = torch.zeros(1, 2, dtype=torch.float64)

    def extend(self, nats: Tensor, sizes: Tensor) -> None:
        """Add the nats and bytes of the next windows."""
        added = self.points[-1] + torch.stack([nats, sizes], 1).cumsum(0)
        self.points = torch.cat([self.points, added])
        if len(self.points) > MAX_POINTS:
            even = torch.linspace(0, 1, MAX_POINTS // 2, dtype=torch.float64)
            self.points = torch.stack([self.nats_at(even), even * self.bytes], 1)

    @property
    def bytes(self) -> float:
        return float(self.points[-1, 1])

    def nats_at(self, shares: Tensor) -> Tensor:
        """The nats spent by the time each share of the bytes is scored, interpolated."""
        nats, sizes = self.points.T.contiguous()
        cuts = shares * self.bytes
        right = torch.searchsorted(sizes, cuts).clamp(1, len(sizes) - 1)
        along = (cuts - sizes[right - 1]) / (sizes[right] - sizes[right - 1]).clamp(min=1)
        return nats[right - 1].lerp(nats[right], along)


def gap_stderr(a: RunningTotals, b: RunningTotals) -> float:
    """The standard error of the difference in nats per byte. NaN with too few windows.

    Hard passages are hard for both models, so this is far below either one's own error bar.
    """
    coarse = min(a, b, key=lambda running: len(running.points))
    ends = coarse.points[:, 1] / coarse.bytes
    even = torch.linspace(0, 1, STRETCHES + 1, dtype=torch.float64)
    shares = ends[(ends - even[:, None]).abs().argmin(1)].unique()  # cut where a window ends
    if (count := len(shares) - 1) < MIN_STRETCHES:
        return math.nan
    gaps = (a.nats_at(shares) / a.bytes - b.nats_at(shares) / b.bytes) * coarse.bytes
    rows = gaps.new_zeros(count, ROW_COLUMNS)
    rows[:, 0], rows[:, 1] = gaps.diff(), (shares.diff() * coarse.bytes).round()
    return SequenceTotals.of(add_up(rows)).nll_stderr
