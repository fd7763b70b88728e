"""Padding, ends of text and mask tokens, as the ids show them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppl_callbacks.step_zero.evidence.rows import Grid, grid, pad_ids
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.missing import NO_TOKENIZER, Missing
from ppl_callbacks.totals import IGNORE_INDEX

# Repeats at the rows' ends that make an id padding: if it is known as such, in two rows, or at all.
KNOWN_PAD_REPEATS, PAD_REPEATS_IN_TWO_ROWS, PAD_REPEATS = 3, 8, 32
REPETITIVE = 0.3  # of the targets inside the rows repeat the one before: then runs are the text
PLACEHOLDER_RUN = 4
MIN_MASKED_TARGETS, VISIBLE_SHARE = 16, 0.4  # BERT's recipe leaves a tenth of its targets visible


@dataclass(frozen=True)
class ScoredFiller:
    id: int
    count: int
    kind: str  # "runs", "one a row" or "placeholder"


def scored_filler(step: ExaminedStep) -> ScoredFiller | None:
    """Padding, or the placeholder of an image or a sound, among the scored targets."""
    rows, pads, vocabulary = grid(step), pad_ids(step), step.vocabulary
    not_fillers = {*vocabulary.stops, *pads, *_other_specials(vocabulary.tokenizer)}
    named = vocabulary.placeholders | (
        vocabulary.names.keys() - not_fillers if vocabulary.tokenizer else set()
    )
    return (
        padding_runs(_all_targets(step), pads)
        or single_pads(rows, pads, vocabulary.stops)
        or placeholder_runs(rows.targets, set(named))
    )


def _all_targets(step: ExaminedStep) -> Tensor:
    """The rows of all the step's passes, since few rows may show too little padding."""
    grids = [scores.targets.cpu() for scores in step.settled.scores if scores.in_rows]
    if len(grids) < 2 or step.settled.refusal is not None:
        return grid(step).targets
    return pad_sequence([row for rows in grids for row in rows], True, IGNORE_INDEX)


def _other_specials(tokenizer: object) -> list[int]:
    return [getattr(tokenizer, name, -1) for name in ("unk_token_id", "mask_token_id")]


def padding_runs(targets: Tensor, pads: set[int]) -> ScoredFiller | None:
    """Scored runs of one id at the ends of `(rows, length)` targets.

    The first of each run may be a real end of text. Padding never repeats inside a row, which
    sets it apart from DNA or spaces. An id that is not known as padding must fill more.
    """
    unscored = targets < 0
    repeats = F.pad((targets[:, 1:] == targets[:, :-1]) & ~unscored[:, 1:], (1, 0))
    ends = torch.cat([targets[:, :2], targets[:, -2:]], 1)
    best = None
    for pad in ends[ends >= 0].unique().tolist():
        filler = ((targets == pad) | unscored).long()
        at_edge = (filler.cumprod(1) | filler.flip(1).cumprod(1).flip(1)).bool()
        run = repeats & (targets == pad)
        surplus = (run & at_edge).sum(1)
        count, rows = int(surplus.sum()), int((surplus >= 2).sum())
        looks_padded = count >= PAD_REPEATS or (rows >= 2 and count >= PAD_REPEATS_IN_TWO_ROWS)
        text = ~unscored & ~at_edge
        looks_padded &= not text.any() or bool(repeats[text].float().mean() < REPETITIVE)
        enough = count >= KNOWN_PAD_REPEATS if pad in pads else looks_padded
        if enough and not run[~at_edge].any() and (best is None or count > best.count):
            best = ScoredFiller(pad, int(((targets == pad) & at_edge).sum()), "runs")
    return best


def single_pads(rows: Grid, pads: set[int], stops: frozenset[int]) -> ScoredFiller | None:
    """The first padding token of each row, scored by a mask that is one too long."""
    for pad in pads if rows.is_aligned else ():
        is_pad = rows.ids == pad
        if rows.real is not None:
            padding = ~rows.real & (rows.real.cumsum(1) > 0)
        else:  # it must run on to the end of its row, and be in no text
            padding = (is_pad | (rows.ids < 0)).flip(1).cumprod(1).flip(1).bool() & is_pad
            padding &= (padding.sum(1, keepdim=True) > 1) & (is_pad == padding).all()
        charged = padding & is_pad & rows.scored
        if pad in stops:  # then the first one is how the model learns to stop, unless text has one
            charged &= F.pad(is_pad, (1, -1))
        elif (
            not stops
            and rows.real is not None
            and len(rows.ids[F.pad(charged, (-1, 1))].unique()) > 1
        ):
            continue  # no end of text is known, and the rows end in none: this may be it
        if charged.sum() >= min(2, len(charged)):
            return ScoredFiller(pad, int(charged.sum()), "one a row")
    return None


def placeholder_runs(targets: Tensor, specials: set[int]) -> ScoredFiller | None:
    if targets.shape[1] >= PLACEHOLDER_RUN:
        windows = targets.unfold(1, PLACEHOLDER_RUN, 1)
        in_runs = windows[..., 0][(windows == windows[..., :1]).all(-1)].unique().tolist()
        for special in specials.intersection(in_runs):
            return ScoredFiller(special, int((targets == special).sum()), "placeholder")
    return None


@dataclass(frozen=True)
class UnscoredStop:
    id: int
    count: int
    is_padding: bool  # whether padding has the same id


def unscored_stop(step: ExaminedStep) -> UnscoredStop | None:
    """An end of text that follows scored text in the inputs, but is a target nowhere."""
    _, rows = step.ties, grid(step)
    # A real token with the padding's id is an end of text, even if nobody told us its id.
    hidden = (
        set() if rows.real is None else set(rows.ids[~rows.real & (rows.ids >= 0)][:1].tolist())
    )
    if not (stops := set(step.vocabulary.stops) or hidden):
        raise Missing(NO_TOKENIZER)
    follows_text = F.pad(rows.scored, (1, -1)) & ~rows.scored
    follows_text &= True if rows.real is None else rows.real
    if any((rows.targets == stop).any() for stop in stops):
        return None
    count, stop = max((int((follows_text & (rows.ids == stop)).sum()), stop) for stop in stops)
    return UnscoredStop(stop, count, stop in pad_ids(step)) if count else None


@dataclass(frozen=True)
class Visible:
    """How many of the targets are in plain sight at their own position, beside a mask token."""

    count: int
    tokens: int
    mask_id: int


def visible_targets(step: ExaminedStep) -> Visible | None:
    """A masked model's inputs hold one id, strewn along the rows, that is never a target."""
    ids, targets = step.lookup.ids.cpu().flatten().long(), torch.cat(step.part.targets)
    best = step.part.alignment
    if len(ids) != len(targets) or (best is not None and best.is_convincing and best.shift):
        return None
    scored = targets >= 0
    same = scored & (ids == targets)
    hidden = ids[~same & scored] if (scored & ~same).any() else ids[~scored]
    if (
        scored.sum() < MIN_MASKED_TARGETS
        or same.sum() < VISIBLE_SHARE * scored.sum()
        or len(hidden) < 2
    ):
        return None
    mask_id = int(hidden.mode().values)
    if (hidden == mask_id).float().mean() < 0.5 or (targets == mask_id).any():
        return None
    return (
        Visible(int(same.sum()), int(scored.sum()), mask_id) if is_strewn(ids == mask_id) else None
    )


def is_strewn(flags: Tensor) -> bool:
    """Whether the flagged cells come singly or in short runs, as masked tokens do."""
    return bool((flags[..., 1:] & ~flags[..., :-1]).sum() >= VISIBLE_SHARE * flags.sum())
