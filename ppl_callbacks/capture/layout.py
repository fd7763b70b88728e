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
OUTSIDE = -(1 << 40)


def as_rows(ids: Tensor, axis: int) -> Tensor:
    """`(rows, length)`, for ids whose rows run along `axis`."""
    grid = ids if ids.ndim == 2 else ids.reshape(-1, ids.shape[-1] if ids.ndim else 1)
    return grid.T if axis else grid


def arrange(parts: Sequence[Tensor], rows: int, order: Order) -> Tensor:
    """The flat values of a step's loss calls, as `(rows, length)`."""
    if order == "chunks":
        return torch.cat([part.view(rows, -1) for part in parts], 1)
    flat = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    length = flat.numel() // rows
    return flat.view(rows, length) if order == "rows" else flat.view(length, rows).T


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
        return _shifted(grid, shift, self.targets.shape[1])

    def count(self, shift: int) -> int:
        return int((self.at(shift) == self.targets).logical_and(self.targets >= 0).sum())

    @cached_property
    def compared(self) -> Tensor:
        """The scored targets whose place is among the ids."""
        return (self.targets >= 0) & (self.at(self.shift) != OUTSIDE)

    @cached_property
    def share(self) -> float:
        return self.count(self.shift) / int(self.compared.sum())


def align(
    parts: Sequence[Tensor], sources: Sequence[Tensor], evidence: float = 12
) -> list[Alignment]:
    """The best ways in which the targets match one of the sources, the most usual first.

    `evidence` is how unlikely, in nats, a match must be by chance.
    """
    parts = [part.cpu() for part in parts]
    scored = torch.cat(parts)
    scored = scored[scored >= 0]
    if not len(scored):
        return []
    shares = scored.unique(return_counts=True)[1] / len(scored)
    collision = float(shares.square().sum())

    def convincing(found: Alignment) -> bool:
        # Runs of one id, as in padding, match at any shift. Only changes of id count.
        targets = found.targets
        telling = found.compared & (targets != _shifted(targets, -1, targets.shape[1]))
        count, hits = int(telling.sum()), int((found.at(found.shift) == targets)[telling].sum())
        if not hits or hits < 0.9 * count or 2 * int(found.compared.sum()) < len(scored):
            return False
        # In repetitive text a masked token is also like its neighbours, on both sides alike.
        mirrored = int((found.at(-found.shift) == targets)[telling].sum()) * bool(found.shift)
        chance = min(0.9, max(collision, mirrored / count))
        return hits * math.log(hits / count / chance) >= evidence or not evidence

    layouts = list(_layouts(parts, [source.cpu().long() for source in sources]))
    found = [a for layout in layouts for a in _shifts(layout) if convincing(a)]
    found = found or [a for layout in layouts for a in _reorderings(layout) if convincing(a)]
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
    slack = layout.ids.shape[1] - layout.targets.shape[1]
    for shift in sorted({*range(-1, 4), *range(slack, slack + 3)}):
        yield Alignment(layout.source, layout.axis, layout.order, shift, layout.ids, layout.targets)


def _reorderings(layout: Alignment) -> Iterator[Alignment]:
    """The same rows in another order."""
    rows, length = layout.targets.shape
    if 1 < rows <= 512 and length >= 4:
        columns = (layout.targets >= 0).sum(0).topk(min(length, 32)).indices
        matches = layout.targets[:, None, columns] == layout.at(1)[None, :, columns]
        row_of = matches.sum(-1).argmax(1)
        yield Alignment(
            layout.source, layout.axis, layout.order, 1, layout.ids, layout.targets, row_of
        )


def _shifted(grid: Tensor, shift: int, length: int) -> Tensor:
    left, right = max(0, -shift), max(0, shift + length - grid.shape[1])
    return F.pad(grid, (left, right), value=OUTSIDE)[:, left + shift : left + shift + length]
