"""Padding, ends of text and mask tokens, as the ids show them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture.layout import Alignment


@dataclass(frozen=True)
class IdCount:
    id: int
    count: int


def scored_padding(targets: Tensor, pad_ids: set[int]) -> IdCount | None:
    """Scored runs of one id at the ends of `(rows, length)` targets.

    The first of each run may be a real end of text. Padding never repeats inside a row, which
    sets it apart from DNA or spaces. An id that is not known as padding must fill more.
    """
    unscored = targets < 0
    repeats = F.pad((targets[:, 1:] == targets[:, :-1]) & ~unscored[:, 1:], (1, 0))
    ends = torch.cat([targets[:, :1], targets[:, -2:]], 1)
    best = None
    for pad in ends[ends >= 0].unique().tolist():
        filler = ((targets == pad) | unscored).long()
        at_edge = (filler.cumprod(1) | filler.flip(1).cumprod(1).flip(1)).bool()
        run = repeats & (targets == pad)
        surplus = (run & at_edge).sum(1)
        count, rows = int(surplus.sum()), int((surplus >= 2).sum())
        looks_padded = count >= 32 or (rows >= 2 and count >= 8)
        enough = count >= 3 if pad in pad_ids else looks_padded
        if enough and not run[~at_edge].any() and (best is None or count > best.count):
            best = IdCount(pad, int(((targets == pad) & at_edge).sum()))
    return best


def real_cells(ids: Tensor, masks: list[Tensor]) -> Tensor | None:
    """Which cells are text, by a 0/1 tensor whose other cells hold one id, at the rows' ends."""
    for mask in masks:
        for real in (mask != 0, mask == 0):
            at_ends = (
                (real[:, 1:] != real[:, :-1]).sum(1).max() <= 2 if real.shape[1] > 1 else False
            )
            if at_ends and (~real).sum() > 1 and len(ids[~real].unique()) == 1 and real.any():
                return real
    return None


def unscored_ends(found: Alignment, eos_ids: set[int], real: Tensor | None) -> IdCount | None:
    """An end of text that follows scored text in the inputs, but is a target nowhere."""
    follows_text = F.pad(found.targets[:, :-1] >= 0, (1, 0)) & (found.targets < 0)
    if real is not None:
        follows_text &= found.at(found.shift, real.long()) == 1
    if any((found.targets == eos).any() for eos in eos_ids):
        return None
    counts = [IdCount(e, int((follows_text & (found.at(found.shift) == e)).sum())) for e in eos_ids]
    return max((c for c in counts if c.count), key=lambda c: c.count, default=None)


@dataclass(frozen=True)
class Visible:
    """How many of the targets are in plain sight at their own position, beside a mask token."""

    count: int
    tokens: int
    mask_id: int


def visible_targets(ids: Tensor, targets: Tensor) -> Visible | None:
    """For flat ids and targets. A masked model's inputs hold one id that is never a target."""
    scored = targets >= 0
    same = scored & (ids == targets)
    hidden = ids[~same & scored] if (scored & ~same).any() else ids[~scored]
    if scored.sum() < 16 or same.sum() < 0.4 * scored.sum() or len(hidden) < 2:
        return None
    mask_id = int(hidden.mode().values)
    is_mask = ids == mask_id
    scattered = (is_mask[1:] & ~is_mask[:-1]).sum() >= 0.4 * is_mask.sum()
    if (hidden == mask_id).float().mean() < 0.5 or (targets == mask_id).any() or not scattered:
        return None
    return Visible(int(same.sum()), int(scored.sum()), mask_id)
