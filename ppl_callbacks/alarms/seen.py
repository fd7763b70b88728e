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
PASSAGE = 128  # n-grams judged together
MAX_PASSAGES = 1 << 13
MIN_PASSAGES = 4
MIN_PROMPT = 3  # tokens. Fewer are a start token or a role's marker
COMMON = 2  # an n-gram that the evaluated text holds more often than this is boilerplate
NEARLY_ALL = 0.9


def short_ngram(vocab_size: int) -> int:
    """About 128 bits' worth of ids: 8 subwords, or 21 characters or bytes."""
    return round(128 / math.log2(max(4, vocab_size if vocab_size > 512 else min(vocab_size, 64))))


def ngram_hashes(
    targets: Tensor, vocab_size: int, salts: Tensor | int = 0
) -> tuple[Tensor, Tensor]:
    """Odd hashes of the short n-gram, and the one twice as long, that start at each cell of the
    `(rows, length)` targets; 0 where none fits. A row too short for any is one n-gram itself.
    """
    n, length = short_ngram(vocab_size), targets.shape[1]
    padded = F.pad(targets, (0, 2 * n - 1), value=IGNORE_INDEX)
    hashes, whole, covered, found = mix(padded), padded >= 0, 1, []
    changes = F.pad(padded.diff() != 0, (1, 0)).cumsum(1)
    for wanted in (n, 2 * n):
        while covered < wanted:  # doubling takes log n passes
            step = min(covered, wanted - covered)
            hashes = hashes[:, :-step] * (0x9E3779B1 + 2 * covered) + hashes[:, step:]
            whole = whole[:, :-step] & whole[:, step:]
            covered += step
        # Runs of one id, as in speech units or indentation, recur in any text.
        varied = changes[:, wanted - 1 :][:, :length] - changes[:, :length] >= wanted // 2
        found.append((mix(hashes[:, :length] + salts) | 1) * (whole[:, :length] & varied))
    scored = targets >= 0
    count = scored.sum(1, keepdim=True)
    is_short = (count < n) & ((changes[:, length - 1 : length] >= n // 2) & (count > n // 2))
    own = mix((mix(targets + (scored.cumsum(1) << 32)) * scored).sum(1, keepdim=True) + salts) | 1
    is_whole = (scored & ~F.pad(scored, (1, -1))).sum(1, keepdim=True) == 1  # unlike a masked row
    return found[0] + F.pad(own * (is_short & is_whole), (0, length - 1)), found[1]


def prompt_hashes(targets: Tensor, inputs: Tensor | None) -> Tensor:
    """For each row, a hash of the unscored text before its first target, or 0 if there is none.

    N-grams are salted with it, so a templated answer to another prompt is no copy. Left padding is
    a run of the row's first id, and is left out.
    """
    if inputs is None:
        return targets.new_zeros(len(targets), 1)
    before = ((targets >= 0).cumsum(1) == 0) & (inputs != inputs[:, :1])
    return (mix(inputs) * before).sum(1, keepdim=True) * (before.sum(1, keepdim=True) >= MIN_PROMPT)


def telling_hashes(
    targets: Tensor, vocab_size: int, training_length: int, salts: Tensor | int = 0
) -> Tensor:
    """The long n-grams of each row that has room for them, else the short ones.

    Short ones recur by chance in a large corpus. Long ones are lost where rows are short, since
    no n-gram spans the cut between two rows.
    """
    short, long = ngram_hashes(targets, vocab_size, salts)
    n = 2 * short_ngram(vocab_size)
    roomy = ((long != 0).sum(1, keepdim=True) > 2 * n) & (training_length >= 3 * n)
    return long.where(roomy, short)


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

    Two of them tell of boilerplate. `copied` is `met` without what recurs in the evaluated text
    itself, and `phrases` are the n-grams met within the other passages.
    """

    passages: float
    judged: float
    met: float
    copied: float
    phrases: float

    @property
    def share(self) -> float | None:
        return self.met / self.judged if self.passages >= MIN_PASSAGES else None


class PassageSample:
    """An evenly thinned sample of an evaluation pass, as `(passages, PASSAGE)` n-gram hashes."""

    def __init__(self, device: torch.device) -> None:
        self._kept = torch.zeros(0, PASSAGE, dtype=torch.int64, device=device)
        self._every, self._offered = 1, 0

    def add(self, hashes: Tensor) -> None:
        pieces = max(1, math.ceil(hashes.shape[1] / PASSAGE))  # of equal length, in each row
        passages = F.pad(hashes, (0, -hashes.shape[1] % pieces)).reshape(len(hashes) * pieces, -1)
        passages = F.pad(passages, (0, PASSAGE - passages.shape[1]))
        self._kept = torch.cat([self._kept, passages[-self._offered % self._every :: self._every]])
        self._offered += len(passages)
        while len(self._kept) > MAX_PASSAGES:  # by thirds, so as not to lock on to a row's length
            self._kept, self._every = self._kept[::3].clone(), self._every * 3

    def overlap(self, sketch: SeenSketch) -> list[float]:
        """The fields of `Overlap` on this rank."""
        met, told = sketch.look_up(self._kept)
        _, which, counts = self._kept.unique(return_inverse=True, return_counts=True)
        weight, judged = (self._kept != 0).sum(1) * told.any(1), told.sum(1)

        # A third is enough: where training cut its rows, the copy's n-grams were never whole.
        copies = 3 * met.sum(1) >= judged
        rare = told & (counts[which] <= COMMON)
        rare_met, rare_told = (met & rare).sum(1), rare.sum(1)
        # Under a long shared prompt few n-grams are a row's own, and then nearly all must be met.
        own_text = (rare_told >= MIN_PASSAGES) & (rare_met >= NEARLY_ALL * rare_told)
        rare_copies = (3 * rare_met >= judged) | own_text
        phrases = weight * ~copies * met.sum(1) / judged.clamp(min=1)
        sums = [weight.sum(), (weight * copies).sum(), (weight * rare_copies).sum(), phrases.sum()]
        return [float(told.any(1).sum()), *(float(value) * self._every for value in sums)]
