"""Telling a spike from the loss's usual jumps, one step or one batch at a time."""

from __future__ import annotations

import itertools
import math
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ppl_callbacks.alarms.state import SpikeState
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.tally.training import BatchScore, Place
from ppl_callbacks.totals import Totals

# These were set on the healthy runs of benchmarks/alarms.py.
LEAST_JUMP = 0.4  # nats
SPREADS, LARGEST_JUMPS = 8, 2.5  # a spike exceeds both multiples of what recent jumps have been
ODD_PASSAGE, HARD_BATCH = 8, 32  # nats, over the square root of a batch's tokens
BRIEF, BRIEF_SPREADS = 2, 20  # a rise of so few steps must be this tall
BACK_WITHIN = 3  # spreads of the old level
SMOOTHING = 0.1  # of the running level
WARM_UP, MEMORY = 30, 300  # steps
PATIENCE = 20  # steps to wait for it to come back before saying that it has not
MAX_KEPT_TOKENS = 1 << 23  # for `save_spikes`: 64 MB with their inputs


@dataclass(frozen=True)
class Spike:
    step: int
    culprit: BatchScore | None
    peak: float
    level: float
    wobble: float  # the loss's usual move from one step to the next
    outcome: str


class SpikeWatch:
    def __init__(self, state: SpikeState | None = None) -> None:
        self.state = state or SpikeState()

    def see(self, step: int, totals: Totals, worst: BatchScore | None = None) -> Spike | None:
        state, nll = self.state, totals.nll
        if not state.tokens:
            state.level, state.tokens = nll, totals.tokens
        # A step with few tokens is noisier, so its jump counts for less.
        jump = (nll - state.level) * min(1.0, math.sqrt(totals.tokens / state.tokens))
        if state.start is not None:
            return self._follow(step, nll, jump)
        if jump > LEAST_JUMP and len(state.jumps) >= WARM_UP and jump > self._limit():
            state.start, state.age, state.peak, state.told = step, 0, nll, False
            state.culprit = (
                []
                if worst is None
                else [list(worst.place), *worst[1:-1], [*map(list, worst.worst_rows)]]
            )
            return None
        state.level += SMOOTHING * (nll - state.level)
        state.tokens += SMOOTHING * (totals.tokens - state.tokens)
        state.jumps.append(jump)
        del state.jumps[:-MEMORY]
        return None

    def finish(self) -> Spike | None:
        return self._tell("It had not come back when training ended.")

    def _follow(self, step: int, nll: float, jump: float) -> Spike | None:
        state = self.state
        state.age, state.peak = state.age + 1, max(state.peak, nll)
        if jump < max(BACK_WITHIN * self._wobble(), LEAST_JUMP / 2):
            # A batch from a rare domain costs more for a step. Learn its size, and keep quiet.
            height, spike = state.peak - state.level, None
            hard_batch = max(state.level / 2, HARD_BATCH / math.sqrt(state.tokens))
            if state.age <= BRIEF and height < min(hard_batch, BRIEF_SPREADS * self._wobble()):
                state.jumps.append(height)
            else:
                spike = self._tell(f"It came back by step {step:,}.")
            state.start = None
            return spike
        if state.age >= MEMORY:  # this is the new normal
            state.start, state.tokens, state.jumps = None, 0.0, []
        return (
            self._tell(f"It has not come back by step {step:,}.") if state.age >= PATIENCE else None
        )

    def _tell(self, outcome: str) -> Spike | None:
        state = self.state
        if state.start is None or state.told:
            return None
        state.told = True
        culprit = (
            BatchScore(Place(*state.culprit[0]), *state.culprit[1:]) if state.culprit else None
        )
        return Spike(state.start, culprit, state.peak, state.level, self._wobble(), outcome)

    def _wobble(self) -> float:
        """From one step to the next, so that a falling loss does not widen it."""
        jumps = self.state.jumps
        moves = [(a - b) ** 2 for a, b in itertools.pairwise(jumps)]
        return math.sqrt(sum(moves) / (2 * len(moves)))

    def _limit(self) -> float:
        # Mixed domains and small batches have long tails, which the wobble alone understates.
        one_odd_passage = LEAST_JUMP + ODD_PASSAGE / math.sqrt(self.state.tokens)
        return max(SPREADS * self._wobble(), LARGEST_JUMPS * max(self.state.jumps), one_odd_passage)


class RecentBatches:
    """The ids of this rank's latest batches, on the device, so that a spike's can be saved."""

    def __init__(self) -> None:
        self._kept: deque[tuple[list[int], Tensor, Tensor | None]] = deque()
        self._tokens = 0

    def add(self, scores: Scores) -> None:
        batches = [span.batch for span in scores.spans for _ in range(span.rows)]
        inputs = None if scores.inputs is None else scores.inputs.clamp(min=-100).int()
        self._kept.append((batches, scores.targets.int(), inputs))
        self._tokens += scores.targets.numel()
        while self._tokens > MAX_KEPT_TOKENS and len(self._kept) > 1:
            self._tokens -= self._kept.popleft()[1].numel()

    def save(self, batch: BatchScore, path: Path) -> bool:
        """Whether the batch was still kept."""
        for batches, targets, inputs in self._kept:
            if rows := [i for i, number in enumerate(batches) if number == batch.number]:
                ids = {"targets": targets, "inputs": inputs}
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save({k: x[rows].long().cpu() for k, x in ids.items() if x is not None}, path)
                return True
        return False
