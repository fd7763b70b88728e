"""Which text training has met, remembered in fixed memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.tensors import mix
from ppl_callbacks.totals import IGNORE_INDEX

SLOTS = 1 << 21
EMPTY = torch.iinfo(torch.int32).max
PASSAGE = 64  # n-grams judged together
MAX_PASSAGES = 1 << 14
MIN_PASSAGES = 4


def entropy(counts: Tensor) -> float:
    """The nats per token of the best unigram model of these counts."""
    return torch.special.entr(counts / counts.sum().clamp(min=1)).sum().item()


def ngram_hashes(targets: Tensor, vocab_size: int) -> Tensor:
    """An odd hash for the n-gram that starts at each `(rows, length)` cell; 0 where none fits.

    n is about 160 bits' worth of ids: 10 subwords, or 27 characters.
    """
    n = round(160 / math.log2(max(vocab_size, 4)))
    targets = F.pad(targets, (0, n - 1), value=IGNORE_INDEX)
    hashes, whole, covered = mix(targets), targets >= 0, 1
    while covered < n:  # doubling takes log n passes
        step = min(covered, n - covered)
        hashes = hashes[:, :-step] * (0x9E3779B1 + 2 * covered) + hashes[:, step:]
        whole = whole[:, :-step] & whole[:, step:]
        covered += step
    return (mix(hashes) | 1) * whole


class SeenSketch:
    """The least hash to have landed in each slot.

    An n-gram whose hash is in its slot was met, and one with a smaller hash was not. A larger
    one cannot be told, whether it was met or not. So a long run samples the text more thinly
    but without bias, where a Bloom filter would fill up and say yes to everything.
    """

    def __init__(self, slots: Tensor | None = None) -> None:
        self.slots = torch.full((SLOTS,), EMPTY, dtype=torch.int32) if slots is None else slots

    def add(self, hashes: Tensor) -> None:
        slot, value = self._place(hashes.flatten())
        self.slots.scatter_reduce_(0, slot, value, "amin")

    def look_up(self, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """Which n-grams were met, and which can be told at all."""
        slot, value = self._place(hashes)
        held, real = self.slots[slot], hashes != 0
        return (value == held) & real, (value <= held) & real

    def _place(self, hashes: Tensor) -> tuple[Tensor, Tensor]:
        value = (hashes >> 32).int().masked_fill_(hashes == 0, EMPTY)
        return (hashes >> 8) & (SLOTS - 1), value


@dataclass(frozen=True)
class Overlap:
    """Of the `judged` n-grams in `passages` passages, how many lie in one that training met.

    `copied` leaves out boilerplate, which recurs within the evaluated text itself.
    """

    passages: float
    judged: float
    met: float
    copied: float

    @property
    def share(self) -> float | None:
        return self.met / self.judged if self.passages >= MIN_PASSAGES else None


class PassageSample:
    """An evenly thinned sample of an evaluation pass, as `(passages, PASSAGE)` n-gram hashes."""

    def __init__(self, device: torch.device) -> None:
        self._kept = torch.zeros(0, PASSAGE, dtype=torch.int64, device=device)
        self._every, self._offered = 1, 0

    def add(self, hashes: Tensor) -> None:
        passages = F.pad(hashes, (0, -hashes.shape[1] % PASSAGE)).reshape(-1, PASSAGE)
        self._kept = torch.cat([self._kept, passages[-self._offered % self._every :: self._every]])
        self._offered += len(passages)
        while len(self._kept) > MAX_PASSAGES:  # by thirds, so as not to lock on to a row's length
            self._kept, self._every = self._kept[::3].clone(), self._every * 3

    def overlap(self, sketch: SeenSketch) -> list[float]:
        """The fields of `Overlap` on this rank."""
        met, told = sketch.look_up(self._kept)
        _, which, counts = self._kept.unique(return_inverse=True, return_counts=True)
        weight, judged = (self._kept != 0).sum(1) * told.any(1), told.sum(1)

        def weight_of(found: Tensor) -> Tensor:
            # A third is enough: where training cut its rows, the copy's n-grams were never whole.
            return (weight * (3 * found.sum(1) >= judged)).sum()

        sums = [
            told.any(1).sum(),
            weight.sum(),
            weight_of(met),
            weight_of(met & (counts[which] <= 2)),
        ]
        return [float(value * self._every) if i else float(value) for i, value in enumerate(sums)]
