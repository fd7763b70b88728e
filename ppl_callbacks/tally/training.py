"""Training steps since the ranks last pooled them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture.scores import Captured, Scores
from ppl_callbacks.tally.backlog import Backlog, stacked
from ppl_callbacks.tensors import as_float64
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import TextSize, Totals


@dataclass(frozen=True)
class Steps:
    """Optimizer steps over all ranks. `broken` is the first step and rank with no finite loss."""

    totals: dict[int, Totals]
    text: TextSize
    vocab_size: int
    broken: tuple[int, int] | None


class TrainingTally:
    def __init__(
        self,
        device: torch.device,
        sizes: TokenSizes | None,
        listen: Callable[[Scores], None] | None,
    ) -> None:
        self._sizes, self._listen = sizes, listen
        self._zero = as_float64(torch.zeros((), device=device))
        self._device, self._vocab_size = device, 0
        self._backlog = Backlog(self._fold)
        self._restart()

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: int, captured: Captured | None) -> None:
        """A step that scored nothing still takes a place, so that ranks send equal lengths."""
        if captured is None:
            self._backlog.flush()
            self._sums.append(self._zero.new_zeros(2, 1))
        else:
            self._backlog.add(captured)
        self._steps.append(step)

    def outgoing(self) -> list[Tensor]:
        self._backlog.flush()
        return [*torch.cat(self._sums, 1), as_float64(self._text), self._zero + self._vocab_size]

    def pooled(self, gathered: list[Tensor]) -> Steps:
        """From what `outgoing` gave on each rank."""
        nats, tokens, text, vocab_size = gathered
        totals: dict[int, Totals] = {}
        broken = None
        sums = zip(self._steps, nats.sum(0).tolist(), tokens.sum(0).tolist(), strict=True)
        for i, (step, step_nats, step_tokens) in enumerate(sums):
            found = Totals(step_nats, int(step_tokens))
            totals[step] = totals[step] + found if step in totals else found
            if broken is None and not math.isfinite(step_nats):
                broken = (step, int(nats[:, i].isfinite().int().argmin()))
        self._restart()
        return Steps(
            totals, TextSize(*map(int, text.sum(0).tolist())), int(vocab_size.max()), broken
        )

    def _restart(self) -> None:
        self._steps: list[int] = []
        self._sums = [self._zero.new_zeros(2, 0)]  # nats and tokens, by step
        self._text = torch.zeros(4, dtype=torch.int64, device=self._device)

    def _fold(self, steps: list[Scores]) -> None:
        if not steps:
            return
        self._vocab_size = steps[-1].vocab_size
        nats = torch.stack([scores.nats for scores in steps])
        tokens = torch.stack([scores.tokens for scores in steps if scores.tokens is not None])
        self._sums.append(torch.stack([nats, as_float64(tokens)]))
        for scores in stacked(steps) if self._sizes or self._listen else ():
            if self._sizes:
                sizes = self._sizes.measure(scores.targets, scores.previous)
                self._text = self._text + sizes.sum((0, 1))
            if self._listen:
                self._listen(scores)
