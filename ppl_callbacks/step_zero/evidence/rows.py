"""The first batch as rows of ids: what is scored, what is padding, and where documents start."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture.layout import OUTSIDE, arrange, as_rows
from ppl_callbacks.capture.notes import batch_tensors, is_ids
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.missing import NO_TOKENIZER, Missing
from ppl_callbacks.totals import IGNORE_INDEX


@dataclass
class Grid:
    """Each is `(rows, length)`. The shift is undone, so `targets[r, t]` is `ids[r, t]` or -100."""

    ids: Tensor  # with the last targets, which the inputs may lack. `OUTSIDE` where unknown
    targets: Tensor
    real: Tensor | None  # which cells are text, where the batch has a padding mask
    axis: int  # of the rows, in the step's own tensors
    is_aligned: bool  # else the targets are a masked model's

    @property
    def scored(self) -> Tensor:
        return self.targets >= 0


def grid(step: ExaminedStep) -> Grid:
    if grid not in step.known:
        step.known[grid] = _grid(step)
    return step.known[grid]


def _grid(step: ExaminedStep) -> Grid:
    part = step.part
    if (best := part.alignment) is None or not (best.is_convincing or best.shift == 1):
        ids = step.lookup.ids.cpu().long()
        if ids.ndim != 2 or ids.numel() != sum(map(len, part.targets)):
            raise Missing("the targets could not be laid out in rows")
        return Grid(ids, arrange(part.targets, len(ids), "rows"), _real(step, ids, 0), 0, False)
    ids = best.ids if best.row_of is None else best.ids[best.row_of]
    length = max(ids.shape[1], best.targets.shape[1] + best.shift)
    right = length - best.targets.shape[1] - best.shift
    targets = F.pad(best.targets, (best.shift, right), value=IGNORE_INDEX)
    real = _real(step, ids, best.axis) if best.in_order else None
    ids = F.pad(ids, (0, length - ids.shape[1]), value=OUTSIDE)
    is_lost = (targets >= 0) & ~F.pad(best.compared, (best.shift, right))
    ids = targets.where(is_lost, ids)
    if real is not None:
        unknown = torch.arange(length) >= real.shape[1]
        was_padding = ~F.pad(real, (0, length))[:, :length] & ~unknown
        real = ~was_padding & ~unknown | is_lost & ~torch.isin(targets, ids[was_padding & ~is_lost])
    return Grid(ids, targets, real, best.axis, True)


def _beside(step: ExaminedStep, ids: Tensor, axis: int) -> list[tuple[str, Tensor]]:
    """The named tensors of the batch and the network's call that have a value for each id."""
    named = [(str(path[-1]) if path else "", x) for path, x in batch_tensors(step.look.batch)]
    named += step.recorder.network_calls.named_tensors().items()
    grids = [
        (name, as_rows(x.detach(), axis).cpu()) for name, x in named if x.ndim == 2 and x.numel()
    ]
    return [(n, x) for n, x in grids if len(x) == len(ids) and x.shape[1] - ids.shape[1] in (0, 1)]


def _real(step: ExaminedStep, ids: Tensor, axis: int) -> Tensor | None:
    """A 0/1 tensor whose other cells hold one id, at the rows' ends."""
    for _, mask in _beside(step, ids, axis):
        for real in (mask != 0, mask == 0) if ((mask == 0) | (mask == 1)).all() else ():
            own = real[:, : ids.shape[1]]
            at_ends = real.shape[1] > 1 and (real[:, 1:] != real[:, :-1]).sum(1).max() <= 2
            if at_ends and (~own).sum() > 1 and len(ids[~own].unique()) == 1 and own.any():
                return real
    return None


def pad_ids(step: ExaminedStep) -> set[int]:
    """What the tokenizer calls padding, and what the batch's mask hides."""
    rows = grid(step)
    hidden = [] if rows.real is None else rows.ids[~rows.real & (rows.ids >= 0)][:1].tolist()
    return {*step.vocabulary.pads, *hidden}


def left_padding_ends(step: ExaminedStep) -> dict[int, list[int]]:
    """For each row with padding before its text, where that padding ends."""
    rows, vocabulary = grid(step), step.vocabulary
    if rows.real is not None:
        ends = (rows.real.cumsum(1) == 0).sum(1)
    else:
        first = rows.ids[:, 0]
        run = ((rows.ids != first[:, None]).cumsum(1) == 0).sum(1)
        is_pad = torch.tensor([i in vocabulary.pads for i in first.tolist()])
        # The last of a run may be a real start of text that has the padding's id.
        may_start = bool(vocabulary.pads & (vocabulary.starts | vocabulary.stops))
        ends = (run - int(may_start)) * (is_pad & (run > 1 + may_start))
        in_text = torch.isin(rows.ids, torch.tensor([*vocabulary.pads, -1]))
        in_text &= ((~in_text).cumsum(1) > 0) & ((~in_text).flip(1).cumsum(1).flip(1) > 0)
        ends *= may_start or not in_text.any()  # else it is a letter of the text, as in DNA
        if not vocabulary.pads and (run > 2).sum() > 1:
            raise Missing(NO_TOKENIZER)
    has_text = ends < rows.ids.shape[1] - 1
    return {row: [end] for row, end in enumerate((ends * has_text).tolist()) if end}


@dataclass(frozen=True)
class Documents:
    name: str  # of the tensor that declares them
    starts: dict[int, list[int]]  # by row, without each row's first


def document_starts(step: ExaminedStep) -> Documents | None:
    """Where the batch says that a new document begins inside a row."""
    rows = grid(step)
    ids = step.lookup.ids.cpu()
    ids = as_rows(ids, rows.axis)
    for name, values in _beside(step, ids, rows.axis):
        if (
            is_ids(values)
            and values.shape[1] > 3
            and (starts := _starts(name.lower(), values)).any()
        ):
            return Documents(name, _by_row(starts))
    named = [(str(path[-1]) if path else "", x) for path, x in batch_tensors(step.look.batch)]
    for name, offsets in [*named, *step.recorder.network_calls.named_tensors().items()]:
        if name.startswith("cu_seq") and is_ids(offsets) and offsets.numel() > 2:
            inner = offsets.flatten().cpu().long()
            starts = torch.zeros(ids.numel(), dtype=torch.bool)
            starts[inner[(inner > 0) & (inner < ids.numel())]] = True
            if (starts := starts.view(ids.shape) & (torch.arange(ids.shape[1]) > 0)).any():
                return Documents(name, _by_row(starts))
    return None


def _starts(name: str, values: Tensor) -> Tensor:
    steps = values.diff()
    if (steps == 1).float().mean() > 0.5 and (
        (steps == 1) | (values[:, 1:] <= values.min() + 1)
    ).all():
        counts = F.pad(steps == 1, (1, 1))  # positions, which count up on both sides of a restart
        return F.pad((steps < 0) & counts[:, :-2] & counts[:, 2:], (1, 0))
    numbered = (
        "seq" in name
        or "doc" in name
        or (("mask" in name or "segment" in name) and values.max() > 1)
    )
    if numbered and ((steps == 0) | (steps == 1) | (values[:, 1:] <= 0)).all():
        return F.pad((steps == 1) & (values[:, :-1] >= int("mask" in name)), (1, 0))
    return torch.zeros_like(values, dtype=torch.bool)


def _by_row(starts: Tensor) -> dict[int, list[int]]:
    return {i: row.nonzero().flatten().tolist() for i, row in enumerate(starts) if row.any()}
