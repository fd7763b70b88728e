"""Where sums become figures."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Totals:
    """Summed negative log-likelihood in nats, and the number of tokens scored.

    With no tokens, every figure is NaN.

    >>> totals = Totals(nats=6.0, tokens=4) + Totals(nats=4.0, tokens=1)
    >>> totals.nll, round(totals.ppl, 2), round(totals.bits_per_token, 2)
    (2.0, 7.39, 2.89)
    """

    nats: float = 0.0
    tokens: int = 0

    def __add__(self, other: Totals) -> Totals:
        return Totals(self.nats + other.nats, self.tokens + other.tokens)

    @property
    def nll(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def ppl(self) -> float:
        try:
            return math.exp(self.nll)
        except OverflowError:  # above about 709.8 nats per token
            return math.inf

    @property
    def bits_per_token(self) -> float:
        return self.bits_per(self.tokens)

    def bits_per(self, units: int) -> float:
        """The summed bits, spread over a count of tokens, bytes or characters."""
        return self.nats / math.log(2) / units if units else math.nan


@dataclass(frozen=True)
class TextSize:
    """How much text the scored tokens spell, and how many of them are the unknown token.

    `unsized` counts the tokens whose bytes cannot be known.
    """

    bytes: int = 0
    chars: int = 0
    unknown: int = 0
    unsized: int = 0

    def __add__(self, other: TextSize) -> TextSize:
        return TextSize(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def entropy(counts: Tensor) -> float:
    """The nats per token of the best unigram model of these counts."""
    return torch.special.entr(counts / counts.sum().clamp(min=1)).sum().item()


def figures(totals: Totals, vocab_size: int, text: TextSize | None = None) -> dict[str, float]:
    """The figures under their logged names, without the stage."""
    named = {
        "nll": totals.nll,
        "ppl": totals.ppl,
        "bits_per_token": totals.bits_per_token,
        "vocab_share": totals.ppl / vocab_size,
        "tokens": totals.tokens,
    }
    if text is not None:
        named["unk_rate"] = text.unknown / totals.tokens
        if text.bytes and not text.unsized:
            named["bits_per_byte"] = totals.bits_per(text.bytes)
            named["bits_per_char"] = totals.bits_per(text.chars)
    return named
