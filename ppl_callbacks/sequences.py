"""Sums over sequences, from which error bars and a fingerprint follow."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.tensors import as_float64, mix
from ppl_callbacks.totals import TextSize, Totals

ROW_COLUMNS, SUM_COLUMNS = 8, 12
TEXT, HASH = slice(2, 6), slice(6, 8)
HASH_RANGE = 1 << 24  # float64 adds half a billion of these exactly


def row_sums(nats: Tensor, targets: Tensor, sizes: Tensor | None, ordered: bool = True) -> Tensor:
    """For each `(rows, length)` row: nats, tokens, the fields of `TextSize`, and two hashes.

    Unless `ordered`, a row is not one sequence, and its hash is that of a bag of tokens.
    """
    scored = targets >= 0
    if ordered:  # by rank among the scored tokens, so that padding on either side is neutral
        hashed = mix((mix(targets + (scored.cumsum(1) << 32)) * scored).sum(1, keepdim=True))
        hashed = hashed * scored.any(1, keepdim=True)
    else:
        hashed = mix(targets) * scored
    halves = (torch.stack([hashed >> 40, hashed >> 16], -1) % HASH_RANGE).sum(1) % HASH_RANGE
    text = targets.new_zeros(len(targets), 4) if sizes is None else sizes.sum(1)
    counts = torch.cat([scored.sum(1, keepdim=True), text, halves], 1)
    return torch.cat([as_float64(nats).sum(1, keepdim=True), as_float64(counts)], 1)


def hashes(rows: Tensor) -> Tensor:
    """One int64 for each of the rows that `row_sums` gave."""
    high, low = rows[:, HASH].long().T
    return high * HASH_RANGE + low


def add_up(rows: Tensor) -> Tensor:
    """Column sums of `row_sums`, then second moments and the number of sequences."""
    nats, tokens = rows[:, 0], rows[:, 1]
    moments = torch.stack([nats * nats, nats * tokens, tokens * tokens, tokens.sign()], 1)
    return torch.cat([rows, moments], 1).sum(0)


@dataclass(frozen=True)
class SequenceTotals:
    """A set of scored sequences, as the figures that `add_up` gives."""

    totals: Totals
    text: TextSize
    fingerprint: str
    nll_stderr: float  # NaN with fewer than two sequences

    @classmethod
    def of(cls, sums: Tensor) -> SequenceTotals:
        nats, tokens, *text, high, low, nats2, cross, tokens2, count = sums.tolist()
        totals, stderr = Totals(nats, int(tokens)), math.nan
        if count > 1 and math.isfinite(nats):
            # The delta method for a ratio of two sums, with the sequence as the unit.
            residuals = max(nats2 - 2 * totals.nll * cross + totals.nll**2 * tokens2, 0.0)
            stderr = math.sqrt(residuals * count / (count - 1)) / tokens
        fingerprint = f"{int(high) % HASH_RANGE:06x}{int(low) % HASH_RANGE:06x}"
        return cls(totals, TextSize(*map(int, text)), fingerprint, stderr)
