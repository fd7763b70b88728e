"""A choice in a form that later steps can follow with no host sync."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.choose import Choice, Part
from ppl_callbacks.capture.layout import Alignment, Order, align, as_rows
from ppl_callbacks.capture.notes import Call, Step, batch_tensors, is_ids, tensor_at
from ppl_callbacks.capture.weights import Ends

Path = tuple[Any, ...]
JOINED = "the dataloaders' batches, one after another"  # a first key that no batch has


@dataclass(frozen=True)
class Layout:
    """How some calls' targets fall into rows: as the ids of a lookup or of the batch do."""

    lookups_back: int | None  # counted from the last call
    path: Path | None
    axis: int
    order: Order
    shift: int | None  # None if the targets cannot be compared with those ids
    slack: int


@dataclass(frozen=True)
class BatchRows:
    """Which rows of the batch those rows are."""

    path: Path
    axis: int
    shift: int
    first: int


@dataclass(frozen=True)
class PartPlan:
    calls: tuple[int, ...]
    layout: Layout | None
    batch_rows: BatchRows | None


@dataclass(frozen=True, eq=False)
class Plan:
    groups: tuple[tuple[PartPlan, ...], ...]
    ends: Ends  # in evaluation: the sums that say which per-token losses count
    must_agree: bool  # whether a group's parts have to score the same targets

    @property
    def reads_the_batch(self) -> bool:
        parts = [part for group in self.groups for part in group]
        return any(x.batch_rows or (x.layout and x.layout.lookups_back is None) for x in parts)

    def references(self, step: Step, calls: list[Call], batch: Any) -> list[Any] | None:
        """For each part, the ids that give its rows, and the batch's. None if they do not fit."""
        found: list[Any] = []
        for group in self.groups:
            for part in group:
                ids = rows = None
                if layout := part.layout:
                    ids = _ids(layout, step, [calls[i] for i in part.calls], batch)
                    if ids is None or (part is not group[0] and ids.shape != found[-1][0].shape):
                        return None
                if (place := part.batch_rows) and ids is not None:
                    if (rows := _ids_at(batch, place.path)) is None:
                        return None
                    rows = as_rows(rows, place.axis)[place.first : place.first + len(ids)].clone()
                    if len(rows) != len(ids):
                        return None
                found.append((ids, rows))
        return found


def _ids(layout: Layout, step: Step, calls: list[Call], batch: Any) -> Tensor | None:
    if layout.lookups_back is None:
        ids = _ids_at(batch, layout.path or ())
        ids = None if ids is None else ids.clone()
    else:
        lookups = _embeddings_before(step, calls[-1])
        ids = lookups[-layout.lookups_back].ids if layout.lookups_back <= len(lookups) else None
    if ids is None or not ids.numel() or (layout.axis and ids.ndim != 2):
        return None
    ids = as_rows(ids, layout.axis)
    rows, width = ids.shape
    if layout.order == "chunks" and any(call.cells % rows for call in calls):
        return None
    return ids if sum([call.cells for call in calls]) == rows * (width - layout.slack) else None


def _embeddings_before(step: Step, call: Call) -> list[Any]:
    return [lookup for lookup in step.lookups[: call.lookups_before] if lookup.by_embedding]


def _ids_at(batch: Any, path: Path) -> Tensor | None:
    if path[:1] != (JOINED,):
        ids = tensor_at(batch, path)
        return ids[:, None] if ids is not None and ids.ndim == 1 else ids
    parts = [_ids_at(part, path[1:]) for part in _loaders(batch)]
    joinable = [part for part in parts if part is not None]
    if len(joinable) < len(parts) or len({part.shape[1:] for part in joinable}) != 1:
        return None
    return torch.cat(joinable)


def _loaders(batch: Any) -> list[Any]:
    return list(batch.values() if isinstance(batch, dict) else batch)


def batch_ids(batch: Any, several_loaders: bool) -> dict[Path, Tensor]:
    """The batch's integer tensors, among which a step's targets may be."""
    paths = [path for path, x in batch_tensors(batch) if is_ids(x) and x.ndim and x.numel()]
    paths += dict.fromkeys((JOINED, *path[1:]) for path in paths if several_loaders)
    return {path: ids for path in paths if (ids := _ids_at(batch, path)) is not None}


def make(
    choice: Choice,
    step: Step,
    calls: list[Call],
    ids: dict[Path, Tensor],
    ends: Ends,
    must_agree: bool,
    rows_hint: int | None,
    with_batch_rows: bool,
) -> Plan:
    """`rows_hint` is the loader's batch size, by which rows are told from positions."""
    groups, rows_so_far = [], 0
    for group in choice.groups:
        parts = []
        for part in group:
            layout, rows = _layout(part, step, list(ids), rows_hint)
            place = None
            if with_batch_rows and layout and part is group[0]:
                place = _batch_rows(part, ids, rows, rows_so_far)
                rows_so_far += rows
            parts.append(PartPlan(tuple(map(calls.index, part.calls)), layout, place))
        groups.append(tuple(parts))
    return Plan(tuple(groups), ends, must_agree)


def _layout(
    part: Part, step: Step, paths: list[Path], rows_hint: int | None
) -> tuple[Layout | None, int]:
    best = _likeliest(part.ties, rows_hint)
    if best and (lookup := part.lookups[best.source]).by_embedding:
        back = _embeddings_before(step, part.calls[-1])[::-1].index(lookup) + 1
        shift = best.shift if best.in_order and best.share == 1 else None
        return Layout(back, None, best.axis, best.order, shift, best.slack), len(best.ids)
    if best := _likeliest(part.batch_ties, rows_hint):
        layout = Layout(None, paths[best.source], best.axis, best.order, best.shift, best.slack)
        return layout, len(best.ids)
    return None, 1


def _likeliest(ties: Sequence[Alignment], rows_hint: int | None) -> Alignment | None:
    """Only a shift shows which axis is time. Labels hold -100, so they lack some of the ids."""

    def doubt(a: Alignment) -> tuple[bool, ...]:
        return a.shift != ties[0].shift, bool(a.ids.min() < 0), len(a.ids) != rows_hint

    return min(ties, key=doubt, default=None)


def _batch_rows(part: Part, ids: dict[Path, Tensor], rows: int, first: int) -> BatchRows | None:
    """The part scores all the rows of a tensor in the batch, or those from `first` on."""
    paths = list(ids)
    for start in dict.fromkeys((0, first)):
        windows = [x[start : start + rows] for x in ids.values()]
        ties = [*part.batch_ties] * (start == 0)
        ties += [a for a in align(part.targets, windows) if a.axis == 0]
        ties = [a for a in ties if len(a.ids) == rows and a.in_order and a.share == 1]
        if best := min(ties, key=lambda a: not a.covers_all, default=None):
            return BatchRows(paths[best.source], best.axis, best.shift, start)
    return None
