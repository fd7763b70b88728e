"""Scores held back, so that many small steps are worked on as one large one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from ppl_callbacks.capture.scores import Scores

MAX_TOKENS, MAX_STEPS = 1 << 17, 256


class Backlog:
    """An op costs its launch whatever its size, and a small model's step is all launches."""

    def __init__(self, fold: Callable[[Scores], None]) -> None:
        self._fold = fold
        self._waiting: dict[Hashable, list[Scores]] = {}
        self._tokens = self._steps = 0

    def add(self, scores: Scores) -> None:
        kind = (scores.per_token, scores.in_rows, scores.previous is None, scores.vocab_size)
        self._waiting.setdefault((scores.targets.shape[1], *kind), []).append(scores)
        self._tokens += scores.targets.numel()
        self._steps += 1
        if self._tokens >= MAX_TOKENS or self._steps >= MAX_STEPS:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._tokens, self._steps = self._waiting, {}, 0, 0
        for group in waiting.values():
            grids = ["targets"] + ["previous"] * (group[0].previous is not None)
            grids += ["nats"] * bool(group[0].nats.ndim)
            stacked: dict = {name: torch.cat([getattr(s, name) for s in group]) for name in grids}
            self._fold(replace(group[0], **stacked))
