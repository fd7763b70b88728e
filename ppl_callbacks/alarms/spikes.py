"""Telling a spike from the loss's usual jumps, one step at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ppl_callbacks.alarms.rules import spike
from ppl_callbacks.findings import Finding
from ppl_callbacks.totals import Totals

LEAST_JUMP = 0.4  # nats
WARM_UP, MEMORY = 30, 300  # steps
PATIENCE = 20  # steps to wait for it to come back before saying that it has not


@dataclass
class SpikeWatch:
    """Its fields are plain numbers and lists, as a checkpoint needs."""

    level: float = 0.0
    tokens: float = 0.0  # in a usual step
    jumps: list[float] = field(default_factory=list)  # recent losses, less the level at the time
    start: int | None = None  # the step at which the open spike began
    peak: float = 0.0
    told: bool = False

    def see(self, step: int, totals: Totals) -> Finding | None:
        nll = totals.nll
        if not self.tokens:
            self.level, self.tokens = nll, totals.tokens
        # A step with few tokens is noisier, so its jump counts for less.
        jump = (nll - self.level) * min(1.0, math.sqrt(totals.tokens / self.tokens))
        if self.start is not None:
            return self._follow(step, nll, jump)
        if jump > LEAST_JUMP and len(self.jumps) >= WARM_UP and jump > self._limit():
            self.start, self.peak, self.told = step, nll, False
            return None
        self.level += 0.1 * (nll - self.level)
        self.tokens += 0.1 * (totals.tokens - self.tokens)
        self.jumps.append(jump)
        del self.jumps[:-MEMORY]
        return None

    def finish(self) -> Finding | None:
        return self._tell("It had not come back when training ended.")

    def _follow(self, step: int, nll: float, jump: float) -> Finding | None:
        age, self.peak = step - (self.start or 0), max(self.peak, nll)
        if jump < max(3 * self._spread(), LEAST_JUMP / 2):
            # A batch from a rare domain costs more for a step. Learn its size, and keep quiet.
            height, found = self.peak - self.level, None
            hard_batch = max(self.level / 2, 32 / math.sqrt(self.tokens))
            if age <= 2 and height < min(hard_batch, 20 * self._spread()):
                self.jumps.append(height)
            else:
                found = self._tell(f"It came back by step {step:,}.")
            self.start = None
            return found
        if age >= MEMORY:  # this is the new normal
            self.start, self.tokens, self.jumps = None, 0.0, []
        return self._tell(f"It has not come back by step {step:,}.") if age >= PATIENCE else None

    def _tell(self, outcome: str) -> Finding | None:
        if self.start is None or self.told:
            return None
        self.told = True
        return spike(self.start, self.peak, self.level, self._spread(), outcome)

    def _spread(self) -> float:
        """From one step to the next, so that a falling loss does not widen it."""
        moves = [(a - b) ** 2 for a, b in zip(self.jumps, self.jumps[1:], strict=False)]
        return math.sqrt(sum(moves) / (2 * len(moves)))

    def _limit(self) -> float:
        # Mixed domains and small batches have long tails, which the spread alone understates.
        one_odd_passage = LEAST_JUMP + 8 / math.sqrt(self.tokens)
        return max(8 * self._spread(), 2.5 * max(self.jumps), one_odd_passage)
