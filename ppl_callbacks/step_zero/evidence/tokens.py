"""What the ids themselves show of how the text was tokenized and stored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.step_zero.evidence.rows import grid, pad_ids
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.missing import NO_TOKENIZER, Missing

UINT16 = 1 << 16
MIN_PAIRS = 16  # of a row that alternate between an id and the empty half of a wider integer
# Different ids that must lie in the last quarter and the last eighth below 65,536. Real text has
# about as many above it, so finding none there is one chance in billions.
LAST_QUARTER_IDS, LAST_EIGHTH_IDS = 20, 6
MAX_SKIPPED = 3  # tokens at the start of a reply that a miscounted prompt leaves out
MIN_UNENDED = 2
ASKED, REPLIED = "Qzq", "Rzr"  # stand-ins for the text of a conversation


@dataclass(frozen=True)
class Sizes:
    head: int
    tokenizer: int | None
    declared: int | None
    largest_target: int


def sizes(step: ExaminedStep) -> Sizes:
    part, vocabulary = step.part, step.vocabulary
    if vocabulary.tokenizer is None and vocabulary.declared_size is None:
        raise Missing(NO_TOKENIZER)
    size = None if vocabulary.tokenizer is None else len(vocabulary.tokenizer)
    return Sizes(part.classes, size, vocabulary.declared_size, int(part.scored.max()))


@dataclass(frozen=True)
class Misread:
    kind: str  # "split" or "wrapped"
    examples: list[int]
    vocab_size: int


def _are_halves(high: Tensor, low: Tensor, classes: int) -> bool:
    """Whether these could be the upper and the lower 16 bits of real ids."""
    are_upper = len(high) >= MIN_PAIRS and int(high.max()) <= (classes - 1) // UINT16
    return are_upper and len(low.unique()) > 3


def misread(step: ExaminedStep) -> Misread | None:
    rows, classes = grid(step), step.part.classes
    text = rows.ids >= 0 if rows.real is None else rows.real & (rows.ids >= 0)
    split_rows = []
    for ids, is_text in zip(rows.ids, text, strict=True):
        even, odd = ids[is_text][::2], ids[is_text][1::2]
        split_rows.append(_are_halves(even, odd, classes) or _are_halves(odd, even, classes))
    if 2 * sum(split_rows) > len(split_rows):
        return Misread("split", rows.ids[split_rows.index(True), :8].tolist(), classes)
    vocabulary = step.vocabulary
    size = min(classes, getattr(vocabulary.tokenizer, "vocab_size", classes))
    used = torch.tensor(sorted(set(rows.ids[text].tolist()) - vocabulary.names.keys()))
    fills = bool((used >= UINT16 * 3 // 4).sum() >= LAST_QUARTER_IDS)
    fills &= bool((used >= UINT16 * 7 // 8).sum() >= LAST_EIGHTH_IDS)
    if size > 1.3 * UINT16 and fills and used.max() < UINT16:
        return Misread("wrapped", used[-1:].tolist(), size)
    return None


@dataclass(frozen=True)
class MisplacedStart:
    kind: str  # "doubled" or "in replies"
    id: int
    count: int
    of: int


def misplaced_start(step: ExaminedStep) -> MisplacedStart | None:
    rows, vocabulary, pads = grid(step), step.vocabulary, pad_ids(step)
    if not vocabulary.starts and vocabulary.tokenizer is None:
        raise Missing(NO_TOKENIZER)
    for start in vocabulary.starts if rows.ids.shape[1] > 3 else ():
        is_start = rows.ids == start
        padding = (
            ~rows.real if rows.real is not None else torch.isin(rows.ids, torch.tensor([*pads, -1]))
        )
        first = (padding.cumprod(1)).sum(1, keepdim=True).clamp(max=rows.ids.shape[1] - 3)
        opening = is_start.gather(1, first + torch.arange(3))
        doubled = opening[:, 0] & opening[:, 1] & ~opening[:, 2]
        if 2 * doubled.sum() > len(doubled):
            return MisplacedStart("doubled", start, int(doubled.sum()), len(doubled))
        # A reply follows a prompt. Some templates open each turn with the start token.
        after_prompt = F.pad(
            ~rows.scored & ~padding & ~torch.isin(rows.ids, torch.tensor([*vocabulary.stops, -1])),
            (1, -1),
        )
        replies = rows.scored & after_prompt & (torch.arange(rows.ids.shape[1]) > first + 1)
        opens_turns = start in _reply_header(vocabulary.tokenizer) or start in vocabulary.stops
        opens_turns |= bool((is_start & ~rows.scored).sum(1).min() > 1)
        if rows.is_aligned and replies.any() and is_start[replies].all() and not opens_turns:
            return MisplacedStart("in replies", start, int(replies.sum()), int(replies.sum()))
    return None


def _rendered(tokenizer: Any) -> tuple[str, str]:
    """One exchange by the chat template, and its prompt alone. Empty where there is none."""
    if not getattr(tokenizer, "chat_template", None):
        return "", ""
    turns = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLIED}]
    render = partial(tokenizer.apply_chat_template, tokenize=False)
    try:
        return render(turns), render(turns[:1], add_generation_prompt=True)
    except Exception:  # the user's template, which may want other roles
        return "", ""


def _reply_header(tokenizer: Any) -> list[int]:
    """The ids that the chat template puts between a user's text and the reply."""
    whole, prompt = _rendered(tokenizer)
    if not whole:
        return []
    header = whole.partition(ASKED)[2].partition(REPLIED)[0]
    opening = prompt.partition(ASKED)[2]
    if header.startswith(opening) and "think" in header[len(opening) :]:
        header = opening  # an empty block for thinking, which only some replies get
    ids = tokenizer(header.rstrip(" "), add_special_tokens=False)["input_ids"]
    # Plain text at its start may merge with the user's last word.
    special = [i for i, token in enumerate(ids) if token in tokenizer.added_tokens_decoder]
    return ids[special[0] :] if special else ids[1:]


@dataclass(frozen=True)
class Replies:
    found: int
    scored: int  # with any scored token
    late: int  # of those, how many begin with a few unscored tokens of their own text
    skipped: int  # how many such tokens the first of them has


def replies(step: ExaminedStep) -> Replies:
    """The replies in the batch, by the tokenizer's chat template."""
    _, rows, vocabulary = step.ties, grid(step), step.vocabulary
    if vocabulary.tokenizer is None:
        raise Missing(NO_TOKENIZER)
    header = torch.tensor(_reply_header(vocabulary.tokenizer))
    if not len(header) and getattr(vocabulary.tokenizer, "chat_template", None):
        raise Missing("the chat template does not show where a reply begins")
    if not 0 < len(header) < rows.ids.shape[1]:
        return Replies(0, 0, 0, 0)
    found = scored = 0
    skips = []
    for row, column in (rows.ids.unfold(1, len(header), 1) == header).all(-1).nonzero().tolist():
        ids, flags = (x[row, column + len(header) :].tolist() for x in (rows.ids, rows.scored))
        ends = (
            i
            for i, token in enumerate(ids)
            if token in vocabulary.names or token < 0 or token == header[0]
        )
        if not (length := next(ends, len(ids))):
            continue
        found, scored = found + 1, scored + any(flags[: length + 1])
        skipped = flags[: length + 1].index(True) if any(flags[: length + 1]) else 0
        text = vocabulary.tokenizer.decode(ids[:skipped])
        if 0 < skipped <= MAX_SKIPPED and text.strip() and "think" not in text:
            skips.append(skipped)
    return Replies(found, scored, len(skips), skips[0] if skips else 0)


@dataclass(frozen=True)
class Unended:
    rows: int
    name: str  # of the token that the chat template puts after a reply


def unended_replies(step: ExaminedStep) -> Unended | None:
    """Scored replies that run straight into padding, in a batch where no stop token is a target."""
    rows, vocabulary = grid(step), step.vocabulary
    if rows.real is None or not step.get(replies).scored:
        return None
    closing = _rendered(vocabulary.tokenizer)[0].partition(REPLIED)[2]
    ids = vocabulary.tokenizer(closing, add_special_tokens=False)["input_ids"]
    ends = [i for i in ids if i in vocabulary.names]
    if not ends or torch.isin(rows.targets, torch.tensor([*ends, *vocabulary.stops])).any():
        return None
    # A row that is not padded may only have been cut short.
    is_padded, width = (~rows.real & (rows.ids >= 0)).any(1), rows.real.shape[1]
    last = width - 1 - rows.real.flip(1).int().argmax(1, keepdim=True)
    count = int((is_padded & rows.scored.gather(1, last)[:, 0]).sum())
    return Unended(count, vocabulary.names[ends[0]]) if count >= MIN_UNENDED else None
