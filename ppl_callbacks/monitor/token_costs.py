"""What each token cost in a validation pass, for `show_tokens`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.tensors import as_float64
from ppl_callbacks.totals import Totals

SHOWN_LENGTH = 2048  # tokens of one sequence


@dataclass(frozen=True)
class TokenCosts:
    """A few sequences as (id, nats) pairs, and for every id its summed nats and its count."""

    sequences: list[list[tuple[int, float]]]
    by_id: Tensor | None

    def costliest(self, count: int) -> list[tuple[int, Totals]]:
        if self.by_id is None:
            return []
        ids = self.by_id[0].argsort(descending=True)[:count].tolist()
        found = [(i, Totals(float(self.by_id[0, i]), int(self.by_id[1, i]))) for i in ids]
        return [(i, totals) for i, totals in found if totals.tokens]

    def __add__(self, other: TokenCosts) -> TokenCosts:
        sums = [by_id for by_id in (self.by_id, other.by_id) if by_id is not None]
        return TokenCosts(
            self.sequences or other.sequences, torch.stack(sums).sum(0) if sums else None
        )


class TokenCostTally:
    def __init__(self, sequences: int) -> None:
        self._wanted = sequences
        self._rows: list[tuple[Tensor, Tensor]] = []
        self._by_id: Tensor | None = None

    def add(self, scores: Scores) -> None:
        if not scores.per_token:
            return
        nats, room = as_float64(scores.nats), self._wanted - len(self._rows)
        targets = scores.targets.to(nats.device)
        self._rows += zip(targets[:room].clone(), nats[:room].clone(), strict=True)
        if self._by_id is None:
            self._by_id = nats.new_zeros(2, scores.vocab_size)
        values = torch.stack([nats, (targets >= 0).to(nats.dtype)]).flatten(1)
        ids = targets.flatten().clamp(0, self._by_id.shape[1] - 1)
        self._by_id = self._by_id.index_add(1, ids, values)

    def costs(self) -> TokenCosts:
        rows = [zip(ids.tolist(), nats.tolist(), strict=True) for ids, nats in self._rows]
        shown = [[pair for pair in row if pair[0] >= 0][:SHOWN_LENGTH] for row in rows]
        return TokenCosts(shown, None if self._by_id is None else self._by_id.cpu())
