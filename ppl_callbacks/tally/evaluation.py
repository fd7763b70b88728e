"""One evaluation pass over one or more dataloaders."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks import sequences
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.scores import Scores, Verdicts, score
from ppl_callbacks.capture.shorthand import Planned
from ppl_callbacks.sequences import SequenceTotals
from ppl_callbacks.tally.labels import GroupBy, Labelled, Labels
from ppl_callbacks.tally.repeats import Repeats, without_repeats
from ppl_callbacks.tally.rows import RowTally
from ppl_callbacks.tensors import as_float64
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import Totals

# Positions are pooled in buckets, four to each doubling, so the sums have one size on all ranks.
PER_DOUBLING, BUCKETS = 4, 96


@dataclass
class LoaderSums:
    """What one dataloader scored: on one rank or, once pooled, on all. Several add up alike."""

    sums: Tensor  # from `sequences.add_up`
    positions: Tensor  # (3, BUCKETS): nats, tokens and summed positions
    vocab_size: int
    by_sequence: bool  # whether each sequence's own nats were known
    refusals: set[Refusal]
    broken_rank: int | None  # the first with a loss that is not finite
    groups: Labelled
    rows: Tensor | None  # each sequence's `row_sums`, where they were asked for
    row_labels: list[str | None]

    @classmethod
    def pooled(cls, parts: Sequence[LoaderSums]) -> LoaderSums:
        rows = [part.rows for part in parts if part.rows is not None]
        return cls(
            torch.stack([part.sums for part in parts]).sum(0),
            torch.stack([part.positions for part in parts]).sum(0),
            max(part.vocab_size for part in parts),
            all(part.by_sequence for part in parts),
            set().union(*(part.refusals for part in parts)),
            next((part.broken_rank for part in parts if part.broken_rank is not None), None),
            Labelled.pooled([part.groups for part in parts]),
            torch.cat(rows) if rows else None,
            [label for part in parts for label in part.row_labels],
        )

    @property
    def sequences(self) -> SequenceTotals:
        return SequenceTotals.of(self.sums)

    @property
    def has_figure(self) -> bool:
        return not self.refusals and bool(self.sums[1] > 0)

    @property
    def has_no_language_loss(self) -> bool:
        return not self.sums[1] and all(refusal.means_no_language_loss for refusal in self.refusals)

    def by_position(self) -> list[tuple[float, Totals]]:
        """The mean position of each bucket, counted from 1, with its totals."""
        buckets = self.positions.T.tolist()
        return [(place / n, Totals(nats, int(n))) for nats, n, place in buckets if n]


@dataclass
class Pass:
    """An evaluation pass over all ranks."""

    stage: str  # "val" or "test"
    name: str  # of the set, where a host evaluates each of several in a pass of its own
    loaders: dict[str, LoaderSums]
    updates: int
    step: int
    during_training: bool

    def __post_init__(self) -> None:
        parts = [part for part in self.loaders.values() if not part.has_no_language_loss]
        whole = LoaderSums.pooled(parts) if parts else None
        self.whole = whole if whole and whole.has_figure else None


class EvaluationTally:
    """One dataloader on one rank. A batch with repeated rows is held until the ranks meet."""

    def __init__(
        self,
        rank: int,
        sizes: TokenSizes | None,
        group_by: GroupBy | None,
        keeps_rows: bool,
        listen: Callable[[Scores], None] | None,
    ) -> None:
        self._rank, self._keeps_rows, self._listen = rank, keeps_rows, listen
        self._rows = RowTally(sizes, self._see)
        self._groups = None if group_by is None else Labels.by_group(group_by)
        self._positions: Tensor | None = None
        self._count = 0
        self._first: Planned | None = None
        self._held: tuple[Planned, Repeats, Any] | None = None
        self._held_scores: tuple[list[Scores], list[Verdicts], list[int]] = ([], [], [])

    def add(self, step: Planned | Refusal, batch: Any, repeats: Repeats | None) -> None:
        number = self._count = self._count + 1
        if repeats is not None and repeats.count == repeats.rows:
            return
        if not isinstance(step, Refusal):
            if self._groups is not None:
                self._groups.note(number, step, batch, False)
            if repeats is not None:
                step.batch, self._held = number, (step, repeats, batch)
                return
            self._first = self._first or step
        self._rows.add(number, step)

    def flush(self) -> None:
        self._rows.flush()

    def hashes(self) -> list[int]:
        """Of the rows that a sampler may have repeated, and of those that may be the repeats."""
        first = self._hashes(score([self._first.in_full()])[0]) if self._first else []
        if self._held:
            many, verdicts = score([self._held[0].in_full()])
            self._held_scores = (many, verdicts, self._hashes(many))
        return first + self._held_scores[2]

    def drain(self, hashes: Counter[int]) -> LoaderSums:
        """`hashes` counts what `hashes()` gave on every rank."""
        if self._held:
            (step, repeats, batch), (many, verdicts, ours) = self._held, self._held_scores
            kept = without_repeats(many, ours, hashes, repeats, batch)
            if kept is None:
                self._rows.add(step.batch, Refusal.REPEATS)
            else:
                self._rows.add_scores(kept, verdicts)
        rows = self._rows.drain()
        groups, labels = self._groups.drain(rows) if self._groups else (Labelled({}), [])
        if self._groups and not rows.by_sequence and not groups.problem:
            groups = Labelled({}, "the loss of each row is not known")
        sums = sequences.add_up(rows.sums)
        positions = sums.new_zeros(3, BUCKETS) if self._positions is None else self._positions.cpu()
        return LoaderSums(
            sums, positions, rows.vocab_size, rows.by_sequence, set(rows.refusals.values()),
            None if math.isfinite(sums[0]) else self._rank, groups,
            rows.sums if self._keeps_rows else None,
            (labels or [None] * len(rows.sums)) if self._keeps_rows else [],
        )  # fmt: skip

    def _hashes(self, many: list[Scores]) -> list[int]:
        return [
            x for scores in many for x in sequences.hashes(self._rows.row_sums(scores)).tolist()
        ]

    def _see(self, scores: Scores) -> None:
        if scores.per_token and scores.in_rows:
            nats, tokens = as_float64(scores.nats).sum(0), as_float64((scores.targets >= 0).sum(0))
            places = torch.arange(1, len(nats) + 1, dtype=nats.dtype, device=nats.device)
            bucket = (places.log2() * PER_DOUBLING).long().clamp(max=BUCKETS - 1)
            before = nats.new_zeros(3, BUCKETS) if self._positions is None else self._positions
            self._positions = before.index_add(
                1, bucket, torch.stack([nats, tokens, tokens * places])
            )
        if self._listen:
            self._listen(scores)
