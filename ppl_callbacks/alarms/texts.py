"""What the alarms remember of the text itself."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.alarms.seen import (
    PassageSample,
    SeenSketch,
    ngram_hashes,
    prompt_hashes,
    telling_hashes,
)
from ppl_callbacks.alarms.state import TextState
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.totals import entropy


class Frequencies:
    """How often each id was a target on this rank."""

    def __init__(self, counts: Tensor | None = None) -> None:
        self.counts = counts  # the first cell takes the unscored

    def add(self, scores: Scores) -> None:
        places = (scores.targets.flatten() + 1).clamp(0, scores.vocab_size)
        counts = places.new_zeros(1) if self.counts is None else self.counts
        counts = F.pad(counts, (0, max(0, scores.vocab_size + 1 - len(counts))))
        self.counts = counts.scatter_add(0, places, torch.ones_like(places))

    def summary(self) -> tuple[float, int]:
        """The entropy of the counts, and their sum."""
        counts = torch.zeros(1) if self.counts is None else self.counts[1:].cpu()
        return entropy(counts), int(counts.sum())


def pooled_entropy(ranks: list[tuple[float, int]]) -> float:
    """The ranks' own entropies, averaged by their tokens."""
    return sum(nats * n for nats, n in ranks) / max(1, sum(n for _, n in ranks))


class TrainingText:
    """The frequencies and n-grams met in training, in rows of up to `length`.

    While `doubting`, each step's n-grams are also looked up, to tell new text from a repeat.
    """

    def __init__(
        self,
        counts: Tensor | None = None,
        slots: Tensor | None = None,
        length: int = 0,
        prompts: Tensor | None = None,
    ) -> None:
        self.frequencies, self.length = Frequencies(counts), length
        self.sketch = None if slots is None else SeenSketch(slots)
        self.doubting = False
        self._prompts = (
            torch.zeros(2, dtype=torch.int64, device="cpu") if prompts is None else prompts
        )
        self._met_and_told = torch.zeros_like(self._prompts)

    def saved(self) -> TextState:
        counts = self.frequencies.counts
        return TextState(
            counts=torch.zeros(1, dtype=torch.int64) if counts is None else counts.cpu(),
            slots=None if self.sketch is None else self.sketch.slots.to("cpu", copy=True),
            length=self.length,
            prompts=self._prompts.cpu(),
        )

    def move_to(self, device: torch.device, training: bool) -> None:
        """Copies everything, since `ddp_spawn` shares CPU tensors between its ranks."""
        self.sketch = self.sketch or (SeenSketch() if training else None)
        with torch.inference_mode(False):
            if self.sketch is not None:
                self.sketch.slots = self.sketch.slots.to(device, copy=True)
            if (counts := self.frequencies.counts) is not None:
                self.frequencies.counts = counts.to(device)
            self._prompts, self._met_and_told = (
                self._prompts.to(device),
                self._met_and_told.to(device),
            )

    def add(self, scores: Scores) -> None:
        self.frequencies.add(scores)
        self.length = max(self.length, scores.targets.shape[1])
        if self.sketch is None:
            return
        salts = prompt_hashes(scores.targets, scores.inputs)
        self._prompts = self._prompts + torch.stack([salts != 0, salts == salts]).sum((1, 2))
        short, long = ngram_hashes(scores.targets, scores.vocab_size, salts)
        if self.doubting:
            found = torch.stack(self.sketch.look_up(short)).sum((1, 2))
            self._met_and_told = self._met_and_told + found
        self.sketch.add(torch.stack([short, long]))

    def salts(self, scores: Scores) -> Tensor:
        """For evaluated rows. If training has no prompts, their context is only earlier text."""
        return prompt_hashes(scores.targets, scores.inputs) * (
            self._prompts[0] * 2 > self._prompts[1]
        )

    def take_repeats(self) -> list[int]:
        """How many n-grams since last asked had been met before, and how many could be told."""
        ours, self._met_and_told = self._met_and_told.tolist(), self._met_and_told * 0
        return ours


class EvaluationText:
    """The frequencies and a sample of the passages of one evaluation pass."""

    def __init__(self) -> None:
        self.frequencies = Frequencies()
        self._sample: PassageSample | None = None

    def add(self, scores: Scores, training: TrainingText) -> None:
        self.frequencies.add(scores)
        if training.sketch is not None:
            self._sample = self._sample or PassageSample(scores.targets.device)
            salts = training.salts(scores)
            self._sample.add(
                telling_hashes(scores.targets, scores.vocab_size, training.length, salts)
            )

    def overlap(self, training: TrainingText) -> list[float]:
        """The fields of `Overlap` on this rank."""
        if self._sample is None or training.sketch is None:
            return [0.0] * 5
        return self._sample.overlap(training.sketch)
