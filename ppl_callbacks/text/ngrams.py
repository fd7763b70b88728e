"""Uniform, unigram and bigram baselines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["uniform", "unigram", "bigram", "interpolated"]
KINDS: tuple[Kind, ...] = ("uniform", "unigram", "bigram", "interpolated")
DEFAULT_K, DEFAULT_LAMBDA = 0.01, 0.7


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
        ids: Tensor | Sequence[int],
        vocab_size: int,
        k: float = DEFAULT_K,
        lam: float = DEFAULT_LAMBDA,
    ) -> None:
        if not 0 <= k < float("inf"):
            raise ValueError(f"k must be 0 or more, but it is {k}.")
        if not 0 <= lam <= 1:
            raise ValueError(f"lambda must be from 0 to 1, but it is {lam}.")
        self.vocab_size, self.k, self.lam = vocab_size, k, lam
        ids = self._checked(ids)
        self._unigrams = ids[ids >= 0].bincount(minlength=vocab_size).double()
        before, after = ids[:-1], ids[1:]
        joined = (before >= 0) & (after >= 0)
        self._contexts = before[joined].bincount(minlength=vocab_size).double()
        pairs = (before * vocab_size + after)[joined]
        # Only pairs that occur are stored. The last entry gives every search a place to land.
        end = pairs.new_tensor([vocab_size**2])
        self._pairs, self._pair_counts = torch.cat([pairs, end]).unique(return_counts=True)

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
        bigram = self._smoothed(counts.double(), self._contexts[before]).where(before >= 0, unigram)
        return unigram.lerp_(bigram, 1.0 if kind == "bigram" else self.lam).log_().neg_()

    def _smoothed(self, counts: Tensor, total: Tensor) -> Tensor:
        return ((counts + self.k) / (total + self.k * self.vocab_size)).nan_to_num_(0.0)

    def _checked(self, ids: Tensor | Sequence[int]) -> Tensor:
        ids = torch.as_tensor(ids, dtype=torch.int64, device="cpu").flatten()
        if ids.numel() and ids.max() >= self.vocab_size:
            raise ValueError(f"Expected ids below {self.vocab_size}, but got {int(ids.max())}.")
        return ids
