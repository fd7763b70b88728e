"""Batches that come again when they should not."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from dataclasses import dataclass

from ppl_callbacks.alarms.state import EpochState
from ppl_callbacks.tally.training import BatchScore

MIN_TOKENS = 8  # fewer targets can be the same by chance, as "yes" and "no" are
OPENING = 8  # batches in a row by which the start of an epoch is known again
REMEMBERED = 4096  # batches of one rank
WINDOW = 32  # batches, among which repeats at one distance are counted
MIN_REPEATS = 12  # in that window. Two workers that share a stream give 16
SAME_DISTANCE = 0.9  # of the repeats. Sampling from a small set gives all distances


@dataclass(frozen=True)
class Repetition:
    kind: str  # "workers", "replay" or "resume"
    batch: BatchScore  # one that came again
    earlier: int  # the index of the batch that it repeats


class RepeatWatch:
    """Follows rank 0's batches. Going round a small set again and again is not a fault.

    So it looks for three patterns that chance and an endless cycle do not make: repeats at one
    distance between new batches, an epoch of known length that starts again part of the way
    through, and a resumed epoch that starts again.
    """

    def __init__(self, state: EpochState | None = None) -> None:
        self._begin(state or EpochState())

    def _begin(self, state: EpochState) -> None:
        self.state, self._resumed, self._matched = state, False, 0
        self._seen: dict[int, int] = {}  # the latest index of each digest
        self._distances: deque[int] = deque(maxlen=WINDOW)  # 0 for a new batch

    def resume(self) -> None:
        state = self.state
        self._resumed = len(state.opening) >= OPENING and not state.cycles
        self._matched = 0

    def see(self, batch: BatchScore) -> Repetition | None:
        place, digest = batch.place, batch.digest
        # Lightning counts an epoch that `max_steps` cut short as done.
        if place.epoch != self.state.epoch and not (self._resumed and self.state.was_cut_short):
            self._begin(EpochState())
        state = self.state
        state.epoch, state.was_cut_short = place.epoch, place.is_last is False
        if batch.tokens < MIN_TOKENS:
            return None
        earlier = self._seen.pop(digest, None)
        self._seen[digest] = place.batch
        if len(self._seen) > REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._distances.append(0 if earlier is None else place.batch - earlier)
        if len(state.opening) < OPENING:
            state.opening.append(digest)
        elif restart := self._restarted(batch):
            return restart
        if earlier is None:
            return None
        distances = Counter(self._distances)
        del distances[0]
        usual = max(distances.values(), default=0)
        if usual >= max(MIN_REPEATS, SAME_DISTANCE * distances.total()) and self._interleaves():
            return Repetition("workers", batch, earlier)
        return None

    def _interleaves(self) -> bool:
        """Whether new batches keep coming between the repeats. In a second epoch none do."""
        flags = [distance > 0 for distance in self._distances]
        return sum(a and not b for a, b in itertools.pairwise(flags)) >= 2

    def _restarted(self, batch: BatchScore) -> Repetition | None:
        state = self.state
        if batch.digest == state.opening[self._matched]:
            self._matched += 1
        else:
            self._matched, self._resumed = int(batch.digest == state.opening[0]), False
        if self._matched < OPENING:
            return None
        self._matched, resumed, self._resumed, state.cycles = 0, self._resumed, False, True
        if resumed:
            return Repetition("resume", batch, OPENING - 1)
        is_varied = len(set(state.opening)) == OPENING  # else a few batches are overfitted
        return (
            Repetition("replay", batch, OPENING - 1)
            if batch.place.epoch_length and is_varied
            else None
        )
