"""Where the targets sit: matching them against a tensor of ids, whatever the layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

# How flat targets run: row by row, position by position, or in chunks that each cut all rows.
Order = Literal["rows", "time", "chunks"]
OUTSIDE = -(1 << 40)  # stands for an id beyond either end of a row
MAX_SHIFT = 3
MIN_SHARE = 0.9  # of the targets must match. Noise in the inputs may spoil the rest
CONVINCING_NATS = 12  # one in 160,000, against some hundred layouts and shifts that are tried
MAX_REORDERED_ROWS, COMPARED_COLUMNS = 512, 32  # bound the search for rows in another order


def as_rows(ids: Tensor, axis: int) -> Tensor:
    """`(rows, length)`, for ids whose rows run along `axis`."""
    grid = ids if ids.ndim == 2 else ids.reshape(-1, ids.shape[-1] if ids.ndim else 1)
    return grid.T if axis else grid


def arrange(parts: Sequence[Tensor], rows: int, order: Order) -> Tensor:
    """The flat `(..., n)` values of some loss calls, as `(..., rows, length)`."""
    if order == "chunks":
        return torch.cat([part.unflatten(-1, (rows, -1)) for part in parts], -1)
    flat = parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)
    length = flat.shape[-1] // rows
    if order == "rows":
        return flat.unflatten(-1, (rows, length))
    return flat.unflatten(-1, (length, rows)).mT


@dataclass(frozen=True)
class Alignment:
    """`targets[r, t]` is `ids[row_of[r], t + shift]`."""

    source: int
    axis: int
    order: Order
    shift: int
    ids: Tensor
    targets: Tensor
    row_of: Tensor | None = None  # None: the rows are in the same order

    @property
    def in_order(self) -> bool:
        return self.row_of is None

    def at(self, shift: int, grid: Tensor | None = None) -> Tensor:
        """For each target, the id (or the cell of `grid`) that is `shift` ahead of its column."""
        grid = self.ids if grid is None else grid
        grid = grid if self.row_of is None else grid[self.row_of]
        return shifted(grid, shift, self.targets.shape[1])

    def count(self, shift: int) -> int:
        return int((self.at(shift) == self.targets).logical_and(self.targets >= 0).sum())

    @cached_property
    def compared(self) -> Tensor:
        """The scored targets whose place is among the ids."""
        expected, scored = self.at(self.shift), self.targets >= 0
        # Rows that were shifted before they were padded have padding where their last target was.
        lost = is_last_of_row(scored) & (expected != self.targets) & (self.shift > 0)
        return scored & (expected != OUTSIDE) & ~lost

    @cached_property
    def share(self) -> float:
        return self.count(self.shift) / max(1, int(self.compared.sum()))

    @property
    def covers_all(self) -> bool:
        return bool((self.compared == (self.targets >= 0)).all())

    @property
    def overhang(self) -> int:
        """How many columns of targets may lie beyond the ids: those that the shift moves out."""
        return min(abs(self.shift), MAX_SHIFT) if self.slack >= 0 else 1

    @property
    def slack(self) -> int:
        """How much shorter a row of targets is than a row of ids."""
        return self.ids.shape[1] - self.targets.shape[1]

    @cached_property
    def _telling(self) -> Tensor:
        """The targets that differ from the one before. A run of one id matches at any shift."""
        return self.compared & (self.targets != shifted(self.targets, -1, self.targets.shape[1]))

    def _telling_share_at(self, shift: int) -> float:
        hits = (self.at(shift) == self.targets)[self._telling]
        return float(hits.float().mean()) if len(hits) else 0.0

    @cached_property
    def telling_share(self) -> float:
        return self._telling_share_at(self.shift)

    @cached_property
    def is_convincing(self) -> bool:
        """Whether so many targets match that it cannot be chance."""
        scored = self.targets[self.targets >= 0]
        collision = float((scored.unique(return_counts=True)[1] / len(scored)).square().sum())
        # In repetitive text a masked token is also like its neighbours, on both sides alike.
        mirrored = self._telling_share_at(-self.shift) if self.shift else 0.0
        chance, share = min(MIN_SHARE, max(collision, mirrored)), self.telling_share
        return share * int(self._telling.sum()) * math.log(share / chance) >= CONVINCING_NATS


def align(parts: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Alignment]:
    """The best ways in which the flat targets match one of the sources, the most usual first."""
    parts = [part.cpu() for part in parts]
    scored = sum(int((part >= 0).sum()) for part in parts)
    if not scored:
        return []

    def matches(alignment: Alignment) -> bool:
        beyond = (
            ((alignment.targets >= 0) & (alignment.at(alignment.shift) == OUTSIDE)).any(0).sum()
        )
        enough = 2 * int(alignment.compared.sum()) >= scored and beyond <= alignment.overhang
        return (
            bool(enough) and alignment.share >= MIN_SHARE and alignment.telling_share >= MIN_SHARE
        )

    layouts = list(_layouts(parts, [source.cpu().long() for source in sources]))
    found = [a for layout in layouts for a in _shifts(layout) if matches(a)]
    found = found or [a for layout in layouts for a in _reorderings(layout) if matches(a)]
    found = [a for a in found if a.is_convincing] or found
    best = max((a.share for a in found), default=0)
    usual = lambda a: (abs(a.shift - 1), -a.source, a.axis, a.order != "rows")  # noqa: E731
    return sorted((a for a in found if a.share == best), key=usual)


def _layouts(parts: list[Tensor], sources: list[Tensor]) -> Iterator[Alignment]:
    for source, tensor in enumerate(sources):
        for axis in (0, 1) if tensor.ndim == 2 and tensor.numel() else (0,) * bool(tensor.numel()):
            ids = as_rows(tensor, axis)
            rows = len(ids)
            orders: list[Order] = ["rows", "time"] if rows > 1 else ["rows"]
            if rows > 1 and len(parts) > 1 and not any(len(part) % rows for part in parts):
                orders.append("chunks")
            for order in orders if sum(map(len, parts)) % rows == 0 else ():
                yield Alignment(source, axis, order, 1, ids, arrange(parts, rows, order))


def _shifts(layout: Alignment) -> Iterator[Alignment]:
    """Small shifts from the rows' start, and from their end for a sliced or prefixed row."""
    for shift in sorted({*range(-1, MAX_SHIFT + 1), *range(layout.slack, layout.slack + 3)}):
        yield Alignment(layout.source, layout.axis, layout.order, shift, layout.ids, layout.targets)


def _reorderings(layout: Alignment) -> Iterator[Alignment]:
    """The same rows in another order."""
    rows, length = layout.targets.shape
    if 1 < rows <= MAX_REORDERED_ROWS and length >= 4:
        columns = (layout.targets >= 0).sum(0).topk(min(length, COMPARED_COLUMNS)).indices
        matches = layout.targets[:, None, columns] == layout.at(1)[None, :, columns]
        row_of = matches.sum(-1).argmax(1)
        yield Alignment(
            layout.source, layout.axis, layout.order, 1, layout.ids, layout.targets, row_of
        )


def is_last_of_row(scored: Tensor) -> Tensor:
    return scored & (scored.cumsum(-1) == scored.sum(-1, keepdim=True))


def shifted(grid: Tensor, shift: int, length: int) -> Tensor:
    """`length` columns of the grid from `shift` on, with `OUTSIDE` where it has none."""
    left, right = max(0, -shift), max(0, shift + length - grid.shape[-1])
    return F.pad(grid, (left, right), value=OUTSIDE)[..., left + shift : left + shift + length]
