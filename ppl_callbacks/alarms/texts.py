"""What the alarms remember of the text itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.alarms.seen import (
    Overlap,
    PassageSample,
    SeenSketch,
    entropy,
    ngram_hashes,
    telling_hashes,
)
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.distributed import Ranks


class Frequencies:
    """How often each id was a target on this rank."""

    def __init__(self, counts: Tensor | None = None) -> None:
        self.counts = torch.zeros(1, dtype=torch.int64) if counts is None else counts

    def add(self, scores: Scores) -> None:
        places = (scores.targets.flatten() + 1).clamp(0, scores.vocab_size)  # 0 takes the unscored
        missing = max(0, scores.vocab_size + 1 - len(self.counts))
        if len(self.counts) == 1:
            self.counts = places.new_zeros(1)
        counts = torch.cat([self.counts.to(places.device), places.new_zeros(missing)])
        self.counts = counts.scatter_add_(0, places, torch.ones_like(places))

    def entropy(self, ranks: Ranks) -> float:
        """The ranks' own entropies, averaged by their tokens."""
        counts = self.counts[1:].cpu()
        found = ranks.gather_objects((entropy(counts), int(counts.sum())))
        return sum(nats * n for nats, n in found) / max(1, sum(n for _, n in found))


class TrainingText:
    """The frequencies and n-grams met in training, in rows of up to `length`.

    While `doubting`, each step's n-grams are also looked up, to tell new text from a repeat.
    """

    def __init__(
        self, counts: Tensor | None = None, slots: Tensor | None = None, length: int = 0
    ) -> None:
        self.frequencies, self.length = Frequencies(counts), length
        self.sketch = None if slots is None else SeenSketch(slots.clone())
        self.doubting = False
        self._met_and_told = torch.zeros(2, dtype=torch.int64)
        self._shared = True  # whether every rank holds the same sketch

    def saved(self) -> dict[str, Any]:
        slots = None if self.sketch is None else self.sketch.slots.to("cpu", copy=True)
        return {"counts": self.frequencies.counts.cpu(), "slots": slots, "length": self.length}

    def start(self, device: torch.device) -> None:
        """Before training, on every rank."""
        self.sketch = self.sketch or SeenSketch()
        self.sketch.slots = self.sketch.slots.to(device, copy=True)
        self.frequencies.counts = self.frequencies.counts.to(device)
        self._met_and_told = self._met_and_told.to(device)

    def add(self, scores: Scores) -> None:
        self.frequencies.add(scores)
        self.length = max(self.length, scores.targets.shape[1])
        if self.sketch is not None:
            short, long = ngram_hashes(scores.targets, scores.vocab_size)
            if self.doubting:
                found = torch.stack(self.sketch.look_up(short)).sum((1, 2))
                self._met_and_told = self._met_and_told + found
            self.sketch.add(torch.stack([short, long]))

    def changed(self) -> None:
        self._shared = False

    def share(self, ranks: Ranks) -> None:
        if self.sketch is not None and not self._shared:
            self.sketch.slots, self._shared = (
                ranks.minimum(self.sketch.slots.to(ranks.device)),
                True,
            )

    def repeated(self, ranks: Ranks) -> float | None:
        """The share of the text since last asked that training had met before."""
        ours, self._met_and_told = self._met_and_told.tolist(), self._met_and_told * 0
        met, told = map(sum, zip(*ranks.gather_objects(ours), strict=True))
        return met / told if told >= 8 else None


class EvaluationText:
    """The frequencies and a sample of the passages of one evaluation pass."""

    def __init__(self) -> None:
        self.frequencies = Frequencies()
        self._sample: PassageSample | None = None

    def add(self, scores: Scores, training: TrainingText) -> None:
        self.frequencies.add(scores)
        if training.sketch is None:
            return
        self._sample = self._sample or PassageSample(scores.targets.device)
        self._sample.add(telling_hashes(scores.targets, scores.vocab_size, training.length))

    def overlap(self, training: TrainingText, ranks: Ranks) -> Overlap | None:
        if training.sketch is None:
            return None
        training.share(ranks)
        training.sketch.slots = training.sketch.slots.to(ranks.device)
        ours = self._sample.overlap(training.sketch) if self._sample else [0.0] * 5
        return Overlap(*map(sum, zip(*ranks.gather_objects(ours), strict=True)))
