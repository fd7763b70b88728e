"""A step's scores, laid out in the rows of its batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture.calls import Call, total
from ppl_callbacks.capture.layout import Order, align, arrange, as_rows


@dataclass
class Scores:
    """What one step scored, or several steps stacked. All grids are `(rows, length)`."""

    targets: Tensor  # -100 where nothing was scored
    nats: Tensor  # a grid if `per_token`, else the total
    vocab_size: int
    per_token: bool
    in_rows: bool  # whether each row is one sequence; if not, there is just one
    previous: Tensor | None = None  # the id before each target, where the batch shows it
    tokens: Tensor | None = None  # with a total

    def spread_nats(self) -> Tensor:
        """Nats as a grid, zero where unscored, and shared out evenly unless `per_token`."""
        scored = self.targets >= 0
        if self.per_token:
            return self.nats.where(scored, 0)
        scored = scored.to(self.nats.device)
        return (self.nats / scored.sum()).where(scored, 0)


def batch_tensors(batch: Any, name: str = "") -> list[tuple[str, Tensor]]:
    """Every tensor in a batch, with the key that it is under."""
    if isinstance(batch, Tensor):
        return [(name, batch)]
    if isinstance(batch, list | tuple):
        return [found for item in batch for found in batch_tensors(item, name)]
    if isinstance(batch, Mapping) or (is_dataclass(batch) and hasattr(batch, "__dict__")):
        items = batch.items() if isinstance(batch, Mapping) else vars(batch).items()
        return [found for key, item in items for found in batch_tensors(item, str(key))]
    return []


@dataclass(frozen=True)
class RowPlan:
    """How flat targets fall into rows, learnt from one batch: by which of its tensors, and how."""

    tensor: int
    axis: int
    order: Order
    slack: int  # how much shorter a row of targets is than that tensor's
    length: int
    shift: int = 0  # if positive, the tensor holds the ids, this far ahead of the targets

    @classmethod
    def learn(cls, calls: list[Call], batch: Any, batch_size: int | None) -> RowPlan | None:
        tensors = [tensor for _, tensor in batch_tensors(batch)]
        usable = [i for i, t in enumerate(tensors) if t.ndim >= 2 and not t.is_floating_point()]
        parts = [call.targets for call in calls]
        total = sum(map(len, parts))
        found = [a for a in align(parts, [tensors[i] for i in usable], evidence=0) if a.in_order]
        if found:
            # Only a shift shows which axis is time. Labels hold -100, so they lack the ids.
            best = min(
                found,
                key=lambda a: (a.shift < 1, bool(a.ids.min() < 0), len(a.ids) != batch_size),
            )
            length = best.targets.shape[1]
            shift = best.shift if best.ids.min() >= 0 else 0
            slack = best.ids.shape[1] - length
            return cls(usable[best.source], best.axis, best.order, slack, length, shift)
        for i in usable if len(parts) == 1 else ():
            rows, width = as_rows(tensors[i], 0).shape
            if total in (rows, rows * width, rows * (width - 1)):
                return cls(i, 0, "rows", width - total // rows, total // rows)
        return None

    def ids(self, batch: Any, total: int) -> Tensor | None:
        """The batch's tensor as rows, if `total` targets fall into them as they did before."""
        tensors = batch_tensors(batch)
        if self.tensor >= len(tensors) or tensors[self.tensor][1].ndim < 2:
            return None
        ids = as_rows(tensors[self.tensor][1], self.axis)
        rows, width = ids.shape
        return ids if total in (rows * (width - self.slack), rows * self.length) and total else None


@dataclass(slots=True)
class Captured:
    """A step's calls and how they fall into rows. Making `Scores` of them can wait."""

    calls: list[Call]
    per_token: bool
    rows: int | None = None
    order: Order = "rows"
    previous: Tensor | None = None

    @classmethod
    def of(
        cls,
        calls: list[Call],
        plan: RowPlan | None,
        batch: Any,
        per_token: bool,
        with_previous: bool,
    ) -> Captured:
        sizes = [call.targets.numel() for call in calls]
        ids = plan.ids(batch, sum(sizes)) if plan else None
        if plan is None or ids is None:
            return cls(calls, per_token)
        rows = ids.shape[0]
        if plan.order == "chunks" and any(size % rows for size in sizes):
            return cls(calls, per_token)
        previous = ids[:, plan.shift - 1 :].clone() if with_previous and plan.shift > 0 else None
        return cls(calls, per_token, rows, plan.order, previous)

    def scores(self) -> Scores:
        calls, rows, previous = self.calls, self.rows or 1, self.previous
        targets = arrange([call.targets for call in calls], rows, self.order)
        per_token = self.per_token and all(call.reduction == "none" for call in calls)
        if per_token:
            nats, tokens = arrange([call.nats for call in calls], rows, self.order), None
        else:
            nats, tokens = total(calls)
        if previous is not None:
            previous = F.pad(previous.to(targets), (0, targets.shape[1] - previous.shape[1]))
        in_rows = self.rows is not None
        return Scores(targets, nats, calls[0].classes, per_token, in_rows, previous, tokens)
