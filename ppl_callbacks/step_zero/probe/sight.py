"""What a prediction depends on, read from its gradient to each input cell."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture.layout import Alignment

NOISE = 1e-5  # of the largest gradient. FFT convolutions leave about 1e-7 where no path exists
ROWS, PER_ROW = 2, 2


@dataclass(frozen=True)
class Sight:
    """One prediction, whose target is the input at `row` and `holder`."""

    target: int
    row: int
    holder: int
    sees_target: bool
    target_is_strongest: bool
    sees_past_target: bool
    last_seen: int | None  # in the target's row
    rows_seen: int
    cells_seen: int
    strongest_row: int

    @property
    def gap(self) -> int | None:
        """How far the target is beyond the last input seen: 1 when predicting the next token."""
        return None if self.last_seen is None else self.holder - self.last_seen

    @property
    def healthy(self) -> bool:
        return self.gap == 1 and self.rows_seen == 1


def seen_cells(dependence: Tensor) -> Tensor:
    return dependence > NOISE * dependence.max()


def sight(dependence: Tensor, row: int, holder: int, target: int) -> Sight:
    """From `(rows, length)` gradient sizes."""
    seen = seen_cells(dependence)
    # From the target on, a cell must also stand up beside those that the prediction has to use.
    before = dependence[row, max(0, holder - 9) : max(0, holder - 1)]
    if len(before):
        seen[row, holder:] &= dependence[row, holder:] > 0.02 * before.median()
    if len(dependence) > 1:  # and beside other rows: batch norm reaches every cell a little
        others = torch.cat([dependence[:row], dependence[row + 1 :]]).max()
        seen[row, holder:] &= dependence[row, holder:] > others
    positions = seen[row].nonzero().flatten()
    strongest = divmod(int(dependence.flatten().argmax()), dependence.shape[1])
    return Sight(
        target, row, holder,
        sees_target=bool(seen[row, holder]),
        target_is_strongest=strongest == (row, holder),
        sees_past_target=bool(seen[row, holder + 1 :].any()),
        last_seen=int(positions[-1]) if len(positions) else None,
        rows_seen=int(seen.any(1).sum()),
        cells_seen=int(seen.sum()),
        strongest_row=strongest[0],
    )  # fmt: skip


def worth_probing(found: Alignment) -> list[tuple[int, int]]:
    """The row and column of a few targets: the last ones of the last rows.

    A prefix objective sees its early targets by design, and the first row of a batch that is
    read as time sees no other. A repeated id may be padding, which the model is told to skip.
    """
    matched = found.compared & (found.at(found.shift) == found.targets)
    telling = matched & (found.at(found.shift - 1) != found.targets)
    counts = telling.sum(1)
    rows = torch.nonzero(counts >= min(PER_ROW, max(1, int(counts.max())))).flatten()[-ROWS:]
    return [(int(r), int(c)) for r in rows for c in telling[r].nonzero().flatten()[-PER_ROW:]]
