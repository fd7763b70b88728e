"""One evaluation pass over one dataloader."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks import sequences
from ppl_callbacks.capture.scores import Captured, Scores
from ppl_callbacks.sequences import HASH, ROW_COLUMNS, SUM_COLUMNS, SequenceTotals
from ppl_callbacks.tally.backlog import Backlog, stacked
from ppl_callbacks.tally.repeats import Repeats
from ppl_callbacks.tensors import as_float64
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import IGNORE_INDEX, Totals

# Positions are pooled in buckets, four to each doubling, so the sums have one size on all ranks.
PER_DOUBLING, BUCKETS = 4, 96


@dataclass(frozen=True)
class Pass:
    """An evaluation pass over all ranks. Passes over several dataloaders add up."""

    sums: Tensor  # (ranks, SUM_COLUMNS)
    positions: Tensor  # (3, BUCKETS): nats, tokens and summed positions
    vocab_size: int
    by_sequence: bool  # whether each sequence's own nats were known
    repeats_kept: int

    def __add__(self, other: Pass) -> Pass:
        return Pass(
            self.sums + other.sums,
            self.positions + other.positions,
            max(self.vocab_size, other.vocab_size),
            self.by_sequence and other.by_sequence,
            self.repeats_kept + other.repeats_kept,
        )

    @property
    def sequences(self) -> SequenceTotals:
        return SequenceTotals.of(self.sums.sum(0))

    def by_position(self) -> list[tuple[float, Totals]]:
        """The mean position of each bucket, counted from 1, with its totals."""
        buckets = self.positions.T.tolist()
        return [(place / n, Totals(nats, int(n))) for nats, n, place in buckets if n]


class EvaluationTally:
    """The batch with a repeated row is held apart until the ranks meet, since a collate function
    may have sorted it: the repeat is the row that equals one of its source rank's first batch.
    """

    def __init__(
        self,
        device: torch.device,
        sizes: TokenSizes | None,
        repeats: Repeats | None,
        listen: Callable[[Scores], None] | None,
    ) -> None:
        self._sizes, self._repeats, self._listen = sizes, repeats, listen
        zero = as_float64(torch.zeros((), device=device))
        self._sums, self._positions = zero.new_zeros(SUM_COLUMNS), zero.new_zeros(3, BUCKETS)
        self._first = self._last = zero.new_zeros(repeats.batch_size if repeats else 0, ROW_COLUMNS)
        self._backlog = Backlog(self._fold)
        self._vocab_size, self._by_sequence, self._repeats_kept, self._holding = 0, True, 0, False

    def add(self, step: Captured, batch_index: int) -> None:
        repeats = self._repeats
        if repeats and batch_index in (0, repeats.last_batch):
            scores = self._noted(step.scores())
            by_sequence = scores.per_token and scores.in_rows
            if batch_index == 0 and by_sequence:
                self._first = self._fitted(self._row_sums(scores))
            if batch_index == repeats.last_batch and repeats.copied_from is not None:
                if repeats.last_rows == 1:
                    return
                if by_sequence and len(scores.targets) == repeats.last_rows:
                    self._last, self._holding = self._fitted(self._row_sums(scores)), True
                    others = F.pad(scores.targets[:-1], (0, 0, 0, 1), value=IGNORE_INDEX)
                    self._show(replace(scores, targets=others))
                    return
                self._repeats_kept += 1
        self._backlog.add(step)

    def outgoing(self) -> list[Tensor]:
        self._backlog.flush()
        source = self._repeats.copied_from if self._repeats and self._holding else -1
        facts = self._sums.new_tensor(
            [self._vocab_size, self._by_sequence, self._repeats_kept, source]
        )
        return [self._sums, self._positions, self._first, self._last, facts]

    def pooled(self, gathered: list[Tensor]) -> Pass:
        """From what `outgoing` gave on each rank."""
        sums, positions, first, last, facts = gathered
        sums = sums.clone()
        for rank, source in enumerate(facts[:, 3].long().tolist()):
            if source >= 0 and self._repeats:
                rows = last[rank, : self._repeats.last_rows]
                copies = (
                    (rows[:, None, HASH] == first[source % len(first), :, HASH]).all(-1).any(-1)
                )
                # Random masking leaves no copy to find. Then it is where the sampler put it.
                repeat = int(copies.nonzero()[-1]) if copies.any() else len(rows) - 1
                sums[rank] += sequences.add_up(torch.cat([rows[:repeat], rows[repeat + 1 :]]))
        vocab_size, by_sequence, kept, _ = facts.T
        return Pass(
            sums, positions.sum(0), int(vocab_size.max()), bool(by_sequence.all()), int(kept.sum())
        )

    def _noted(self, scores: Scores) -> Scores:
        self._vocab_size = scores.vocab_size
        self._by_sequence &= scores.per_token and scores.in_rows
        return scores if scores.per_token else replace(scores, nats=scores.spread_nats())

    def _fold(self, steps: list[Scores]) -> None:
        for scores in stacked([self._noted(step) for step in steps]):
            self._sums = self._sums + sequences.add_up(self._row_sums(scores))
            self._show(scores)

    def _show(self, scores: Scores) -> None:
        if scores.per_token and scores.in_rows:
            nats = as_float64(scores.spread_nats()).sum(0)
            tokens = as_float64((scores.targets >= 0).sum(0))
            places = torch.arange(1, len(nats) + 1, dtype=nats.dtype, device=nats.device)
            bucket = (places.log2() * PER_DOUBLING).long().clamp(max=BUCKETS - 1)
            sums = torch.stack([nats, tokens, tokens * places])
            self._positions = self._positions.index_add(1, bucket, sums)
        if self._listen:
            self._listen(scores)

    def _row_sums(self, scores: Scores) -> Tensor:
        sizes = self._sizes.measure(scores.targets, scores.previous) if self._sizes else None
        nats = scores.spread_nats() if scores.per_token else scores.nats
        return sequences.row_sums(nats, scores.targets, sizes, scores.in_rows)

    def _fitted(self, rows: Tensor) -> Tensor:
        return F.pad(rows, (0, 0, 0, len(self._first) - len(rows)))
