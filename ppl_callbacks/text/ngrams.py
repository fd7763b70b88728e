"""Uniform, unigram and bigram baselines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Literal["uniform", "unigram", "bigram", "interpolated"]
KINDS: tuple[Kind, ...] = ("uniform", "unigram", "bigram", "interpolated")
DEFAULT_K, DEFAULT_LAMBDA = 0.01, 0.7


@dataclass(frozen=True)
class Counts:
    """How often each id, and each pair of neighbours, occurs in a text. All are int64."""

    unigrams: Tensor  # by id
    pairs: Tensor  # those that occur, sorted, each as `first << 32 | second`
    pair_counts: Tensor

    @classmethod
    def of(cls, ids: Tensor) -> Counts:
        """Of one row of ids, in which a negative id breaks the text."""
        before, after = ids[:-1].long(), ids[1:].long()
        pairs = (before << 32 | after)[(before >= 0) & (after >= 0)]
        return cls(ids[ids >= 0].bincount(), *pairs.unique(return_counts=True))

    def __add__(self, other: Counts) -> Counts:
        size = max(len(self.unigrams), len(other.unigrams))
        ours, theirs = (F.pad(x, (0, size - len(x))) for x in (self.unigrams, other.unigrams))
        pairs, places = torch.cat([self.pairs, other.pairs]).unique(return_inverse=True)
        counts = torch.cat([self.pair_counts, other.pair_counts])
        return Counts(ours + theirs, pairs, torch.zeros_like(pairs).index_add_(0, places, counts))


class NGramModel:
    """Counts of one row of token ids, with add-`k` smoothing. A negative id breaks the text.

    "interpolated" is `lam` times the bigram plus `1 - lam` times the unigram. With `k=0` an
    unseen token or pair costs `inf`.

    >>> model = NGramModel([0, 1, 0, 1, 0, 2], vocab_size=3, k=0)
    >>> model.nats([0, 1, 0], "bigram").exp().tolist()
    [1.5, 1.0]
    """

    def __init__(
        self,
        ids: Tensor | Sequence[int] | Counts,
        vocab_size: int,
        k: float = DEFAULT_K,
        lam: float = DEFAULT_LAMBDA,
    ) -> None:
        if not 0 <= k < float("inf"):
            raise ValueError(f"k must be 0 or more, but it is {k}.")
        if not 0 <= lam <= 1:
            raise ValueError(f"lambda must be from 0 to 1, but it is {lam}.")
        self.vocab_size, self.k, self.lam = vocab_size, k, lam
        counts = ids if isinstance(ids, Counts) else Counts.of(self._checked(ids))
        self._unigrams = F.pad(counts.unigrams, (0, vocab_size - len(counts.unigrams))).double()
        before, after = counts.pairs >> 32, counts.pairs & 0xFFFFFFFF
        self._contexts = torch.zeros_like(self._unigrams)
        self._contexts.index_add_(0, before, counts.pair_counts.double())
        # The last entry gives every search a place to land.
        self._pairs = F.pad(before * vocab_size + after, (0, 1), value=vocab_size**2)
        self._pair_counts = F.pad(counts.pair_counts, (0, 1))

    def nats(self, ids: Tensor | Sequence[int], kind: Kind = "interpolated") -> Tensor:
        """The cost of every token after the first. After a break, the unigram stands in."""
        if kind not in KINDS:
            raise ValueError(f"Expected one of {KINDS} as the kind, but got {kind!r}.")
        ids = self._checked(ids)
        before, after = ids[:-1], ids[1:]
        if ids.numel() and ids.min() < 0:
            before, after = before[after >= 0], after[after >= 0]
        if kind == "uniform":
            return torch.full(after.shape, self.vocab_size, dtype=torch.float64).log_()
        unigram = self._smoothed(self._unigrams, self._unigrams.sum())[after]
        if kind == "unigram":
            return unigram.log_().neg_()
        pairs = before * self.vocab_size + after
        found = torch.searchsorted(self._pairs, pairs)
        counts = self._pair_counts[found] * (self._pairs[found] == pairs)
        bigram = self._smoothed(counts.double(), self._contexts[before.clamp(min=0)]).where(
            before >= 0, unigram
        )
        return unigram.lerp_(bigram, 1.0 if kind == "bigram" else self.lam).log_().neg_()

    def _smoothed(self, counts: Tensor, total: Tensor) -> Tensor:
        return ((counts + self.k) / (total + self.k * self.vocab_size)).nan_to_num_(0.0)

    def _checked(self, ids: Tensor | Sequence[int]) -> Tensor:
        ids = torch.as_tensor(ids, dtype=torch.int64, device="cpu").flatten()
        if ids.numel() and ids.max() >= self.vocab_size:
            raise ValueError(f"Expected ids below {self.vocab_size}, but got {int(ids.max())}.")
        return ids
