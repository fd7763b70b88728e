"""Dropping the rows that a sampler repeats to give every rank as many."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.notes import tensor_at
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.totals import IGNORE_INDEX


@dataclass(frozen=True)
class Repeats:
    """The last `count` of a batch's `rows` samples were scored before, or on another rank."""

    count: int
    rows: int | None  # None if a custom batch sampler hides which they are


def without_repeats(
    many: list[Scores], hashes: list[int], everywhere: Counter[int], repeats: Repeats, batch: Any
) -> list[Scores] | None:
    """A batch's scores with nothing scored in its repeated rows. None if they cannot be found.

    A collate function may have sorted the batch. So a repeat is a row that occurs twice in the
    batches that `everywhere` counts. Random masking leaves no copy; then it is the last row.
    """
    if repeats.rows is None or not all(scores.per_token and scores.in_rows for scores in many):
        return None
    if len(hashes) != repeats.rows:
        return _without_last_documents(many, repeats, batch)
    left, dropped = everywhere.copy(), list[int]()
    for row in reversed(range(len(hashes))):
        if left[hashes[row]] > 1 and len(dropped) < repeats.count:
            left[hashes[row]] -= 1
            dropped.append(row)
    others = [row for row in reversed(range(len(hashes))) if row not in dropped]
    mask = torch.zeros(len(hashes), 1, dtype=torch.bool)
    mask[[*dropped, *others][: repeats.count]] = True
    return [*map(_without, many, mask.split([len(scores.targets) for scores in many]))]


def _without_last_documents(
    many: list[Scores], repeats: Repeats, batch: Any
) -> list[Scores] | None:
    """For a batch whose samples were joined into one row, with positions that restart at each."""
    positions = tensor_at(batch, ("position_ids",))
    if positions is None or len(many) != 1 or len(positions) != 1 or len(many[0].targets) != 1:
        return None
    starts = (positions[0] == 0).nonzero().flatten().tolist()
    length = many[0].targets.shape[1]
    if len(starts) != repeats.rows or positions.shape[1] - length not in (0, 1):
        return None
    return [_without(many[0], torch.arange(length) >= starts[-repeats.count] - 1)]


def _without(scores: Scores, mask: Tensor) -> Scores:
    mask = mask.to(scores.targets.device)
    targets, nats = scores.targets.masked_fill(mask, IGNORE_INDEX), scores.nats.masked_fill(mask, 0)
    return replace(scores, targets=targets, nats=nats)
