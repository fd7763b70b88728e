"""Training steps since the ranks last pooled them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.tally.backlog import Backlog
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
        self._no_tokens = torch.zeros((), dtype=torch.int64, device=device)
        self._no_nats = as_float64(self._no_tokens)
        self._backlog = Backlog(self._fold) if sizes or listen else None
        self._vocab_size = 0
        self._restart()

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: int, scores: Scores | None) -> None:
        """A step that scored nothing still takes a place, so that ranks send equal lengths."""
        self._steps.append(step)
        self._nats.append(self._no_nats if scores is None else scores.nats)
        self._tokens.append(
            self._no_tokens if scores is None or scores.tokens is None else scores.tokens
        )
        if scores is not None:
            self._vocab_size = scores.vocab_size
            if self._backlog:
                self._backlog.add(scores)

    def outgoing(self) -> list[Tensor]:
        if self._backlog:
            self._backlog.flush()
        vocab_size = self._no_tokens + self._vocab_size
        columns = (self._nats, self._tokens)
        series = [as_float64(torch.stack([*c, c[0] if c else self._no_nats])[:-1]) for c in columns]
        return [*series, as_float64(self._text), as_float64(vocab_size)]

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
        self._nats: list[Tensor] = []
        self._tokens: list[Tensor] = []
        self._text = self._no_tokens.new_zeros(4)

    def _fold(self, scores: Scores) -> None:
        if self._sizes:
            self._text = self._text + self._sizes.measure(scores.targets, scores.previous).sum(
                (0, 1)
            )
        if self._listen:
            self._listen(scores)
