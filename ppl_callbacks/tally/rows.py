"""The sums of each scored row, kept on the device until somebody asks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks import sequences
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.scores import Scores, Span, Verdicts, joined, score
from ppl_callbacks.capture.shorthand import Planned
from ppl_callbacks.text.sizes import TokenSizes

# Steps wait until they hold this many tokens, or are this many. That bounds their memory.
MAX_PENDING_TOKENS, MAX_PENDING_STEPS = 1 << 17, 256
MAX_PIECES = 64  # small tensors that outlive large ones keep the heap from shrinking


@dataclass
class Rows:
    """What a `RowTally` held, on the CPU."""

    sums: Tensor  # (rows, ROW_COLUMNS)
    spans: list[Span]
    refusals: dict[int, Refusal]  # by batch
    reordered: set[int]  # batches whose rows were not scored in their own order
    vocab_size: int
    by_sequence: bool  # whether each row is a sequence with its own NLL


class RowTally:
    """Collects steps so that their sums are computed together, with fewer kernel launches."""

    def __init__(self, sizes: TokenSizes | None, listen: Callable[[Scores], None] | None) -> None:
        self._sizes, self._listen = sizes, listen
        self._restart()

    def _restart(self) -> None:
        self._pending: list[Planned] = []
        self._pending_tokens = self._vocab_size = 0
        self._sums: list[Tensor] = []
        self._spans: list[Span] = []
        self._verdicts: list[Verdicts] = []
        self._refusals: dict[int, Refusal] = {}
        self._by_sequence = True

    def add(self, batch: int, step: Planned | Refusal) -> None:
        if isinstance(step, Refusal):
            self._refusals[batch] = step
            return
        step.batch = batch
        self._pending.append(step)
        self._pending_tokens += step.cells
        if self._pending_tokens >= MAX_PENDING_TOKENS or len(self._pending) >= MAX_PENDING_STEPS:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            pending, self._pending, self._pending_tokens = self._pending, [], 0
            self.add_scores(*score([step.in_full() for step in pending]))

    def add_scores(self, many: list[Scores], verdicts: list[Verdicts]) -> None:
        self._verdicts += verdicts
        for scores in joined(many):
            self._sums.append(self.row_sums(scores))
            self._spans += scores.spans
            self._vocab_size = max(self._vocab_size, scores.vocab_size)
            self._by_sequence &= scores.per_token and scores.in_rows
            if self._listen:
                self._listen(scores)
        if len(self._sums) > MAX_PIECES:
            self._sums = [torch.cat(self._sums)]
        if len(self._verdicts) > MAX_PIECES:
            self._verdicts = [_all_of(self._verdicts)]

    def row_sums(self, scores: Scores) -> Tensor:
        sizes = self._sizes.measure(scores.targets, scores.inputs) if self._sizes else None
        return sequences.row_sums(scores.nats, scores.targets, sizes, scores.in_rows)

    def drain(self) -> Rows:
        """Read everything from the device, and start again."""
        self.flush()
        empty = torch.zeros(0, sequences.ROW_COLUMNS, dtype=torch.float64)
        sums = torch.cat(self._sums).cpu() if self._sums else empty
        refusals, reordered = self._refusals, set()
        if self._verdicts:
            verdicts = _all_of(self._verdicts)
            codes, moved = torch.stack([verdicts.refusals, verdicts.reordered]).tolist()
            refusals |= {b: Refusal(x) for b, x in zip(verdicts.batches, codes, strict=True) if x}
            reordered = {b for b, x in zip(verdicts.batches, moved, strict=True) if x}
        rows = Rows(sums, self._spans, refusals, reordered, self._vocab_size, self._by_sequence)
        self._restart()
        return rows


def _all_of(verdicts: list[Verdicts]) -> Verdicts:
    return Verdicts(
        [batch for one in verdicts for batch in one.batches],
        torch.cat([one.refusals for one in verdicts]),
        torch.cat([one.reordered for one in verdicts]),
    )
