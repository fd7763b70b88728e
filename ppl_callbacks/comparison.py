"""Compares two runs on the sequences that both scored, with a paired error."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ppl_callbacks.score_files import SequenceScores
from ppl_callbacks.totals import Totals

CONFIDENCE = 0.95
ROUNDING_NATS = 2e-5  # how exact each run's nll is; a smaller difference means nothing
COPY_NATS = 0.01  # a token; copies of one sequence differ by less, even in half precision

Verdict = Literal["a_better", "b_better", "same", "unclear", "too_few_sequences"]


@dataclass(frozen=True)
class Comparison:
    """Runs A and B on the sequences that they share. Differences are B less A, in nats a token."""

    a: Totals
    b: Totals
    sequences: int
    ambiguous: int  # sequences that share their targets with another, and so have no one partner
    stderr: float  # NaN with fewer than two distinct sequences
    margin: float  # half the width of the 95% interval

    @property
    def difference(self) -> float:
        return self.b.nll - self.a.nll

    @property
    def interval(self) -> tuple[float, float]:
        return self.difference - self.margin, self.difference + self.margin

    @property
    def verdict(self) -> Verdict:
        if math.isnan(self.margin):
            return "too_few_sequences"
        if max(abs(self.difference), self.stderr) <= ROUNDING_NATS:
            return "same"
        if abs(self.difference) <= max(self.margin, ROUNDING_NATS):
            return "unclear"
        return "b_better" if self.difference < 0 else "a_better"


class ByHash(NamedTuple):
    """A run's distinct hashes in order, each with a summary of the sequences that have it."""

    hashes: Tensor
    copies: Tensor
    tokens: Tensor  # of one copy
    mean_nats: Tensor
    nats_variance: Tensor


def compare(a: SequenceScores, b: SequenceScores) -> Comparison | None:
    """Compare the runs on all the sequences that they share. None if they share none."""
    return _compare(_by_hash(a), _by_hash(b))


def compare_groups(a: SequenceScores, b: SequenceScores) -> dict[str, Comparison]:
    """Compare the runs in each group that has shared sequences. One run's labels are enough."""
    whole_a, whole_b = _by_hash(a), _by_hash(b)
    comparisons = {
        name: _compare(
            _by_hash(a, name) if name in a.group_names else whole_a,
            _by_hash(b, name) if name in b.group_names else whole_b,
        )
        for name in sorted({*a.group_names, *b.group_names})
    }
    return {name: comparison for name, comparison in comparisons.items() if comparison}


def t_quantile(degrees: float) -> float:
    """How many standard errors a 95% interval spans on each side, by Student's t."""
    edges = torch.linspace(0, 13, 1301, dtype=torch.float64)  # 12.71 at one degree of freedom
    scale = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2))
    density = (1 + edges.square() / degrees) ** (-(degrees + 1) / 2)
    covered = 2 * scale / math.sqrt(degrees * math.pi) * torch.cumulative_trapezoid(density, edges)
    last = int(torch.searchsorted(covered, CONFIDENCE))
    low, high = covered[last - 1 : last + 1].tolist()
    return float(edges[last].lerp(edges[last + 1], (CONFIDENCE - low) / (high - low)))


def _by_hash(scores: SequenceScores, group: str | None = None) -> ByHash:
    kept = scores.tokens > 0
    if group is not None:
        kept &= scores.groups == scores.group_names.index(group)
    hashes, index, copies = scores.hashes[kept].unique(return_inverse=True, return_counts=True)

    def mean(values: Tensor) -> Tensor:
        return values.new_zeros(len(hashes)).index_add_(0, index, values) / copies

    nats, tokens = scores.nats[kept], scores.tokens[kept].double()
    mean_nats = mean(nats)
    return ByHash(hashes, copies, mean(tokens), mean_nats, mean((nats - mean_nats[index]).square()))


def _compare(a: ByHash, b: ByHash) -> Comparison | None:
    in_b, in_a = torch.isin(a.hashes, b.hashes), torch.isin(b.hashes, a.hashes)
    if not in_b.any():
        return None
    a, b = ByHash(*(column[in_b] for column in a)), ByHash(*(column[in_a] for column in b))
    pairs = torch.minimum(a.copies, b.copies).double()
    tokens = int(pairs @ a.tokens)
    totals_a, totals_b = (Totals(float(pairs @ run.mean_nats), tokens) for run in (a, b))
    residuals = b.mean_nats - a.mean_nats - (totals_b.nll - totals_a.nll) * a.tokens

    # Copies that scored alike are one sequence repeated, and count as one unit. Otherwise they
    # are one answer to several prompts. Which goes with which is unknown, so each is a unit that
    # keeps the variance that pairing would have removed.
    unpaired = a.nats_variance + b.nats_variance
    ambiguous = unpaired.sqrt() > COPY_NATS * a.tokens
    units = pairs.where(ambiguous, 1)
    weights = pairs / units
    squares = (weights * residuals).square() + unpaired * ambiguous
    stderr, margin = _error(squares / tokens**2, weights * a.tokens / tokens, units)
    counts = int(pairs.sum()), int(pairs[ambiguous].sum())
    return Comparison(totals_a, totals_b, *counts, stderr, margin)


def _error(squares: Tensor, shares: Tensor, units: Tensor) -> tuple[float, float]:
    """The standard error and 95% margin, from squared residuals and shares of the tokens.

    Each entry stands for `units` independent sequences.
    """
    count = float(units.sum())
    if count < 2:
        return math.nan, math.nan
    # The jackknife: leaving a sequence out moves the difference by its residual / (1 - share).
    stderr = math.sqrt(units @ (squares / (1 - shares).square()) * (count - 1) / count)
    # Unequal lengths count as fewer sequences. With equal lengths this is count - 1.
    degrees = max(1 / float(units @ shares.square()) - 1, 1)
    return stderr, t_quantile(degrees) * stderr
