"""Steps held back, so that many small ones are worked on as one large one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import torch

from ppl_callbacks.capture.scores import Captured, Scores

MAX_TOKENS, MAX_STEPS = 1 << 17, 256


class Backlog:
    """A small model's step is all launches, and just after it every op meets a cold cache."""

    def __init__(self, fold: Callable[[list[Scores]], None]) -> None:
        self._fold = fold
        self._waiting: list[Captured] = []
        self._tokens = 0

    def add(self, step: Captured) -> None:
        self._waiting.append(step)
        self._tokens += step.calls[0].targets.numel() * len(step.calls)
        if self._tokens >= MAX_TOKENS or len(self._waiting) >= MAX_STEPS:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._tokens = self._waiting, [], 0
        self._fold([step.scores() for step in waiting])


def stacked(steps: list[Scores]) -> Iterator[Scores]:
    """The steps with rows of equal length, joined."""
    groups: dict[Hashable, list[Scores]] = {}
    for scores in steps:
        kind = (scores.per_token, scores.in_rows, scores.previous is None, scores.vocab_size)
        groups.setdefault((scores.targets.shape[1], *kind), []).append(scores)
    for group in groups.values():
        grids = ["targets"] + ["previous"] * (group[0].previous is not None)
        grids += ["nats"] * bool(group[0].nats.ndim)
        joined: dict = {name: torch.cat([getattr(s, name) for s in group]) for name in grids}
        yield replace(group[0], **joined)
