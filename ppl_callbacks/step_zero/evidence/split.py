"""The first loss, split exactly: loss = ln V + spread + prior + context."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

MASKED_BELOW = -5000.0  # -1e4, -1e9, the dtype's minimum and -inf are all used to mask a class
SHUFFLED_CELLS = 1 << 20


@dataclass(frozen=True)
class Profile:
    """What each prediction would pay on other targets. On the CPU, and small beside the logits."""

    nll: Tensor
    uniform: Tensor  # the cost of a uniformly random class in play
    classes: Tensor  # how many are in play
    shuffled: Tensor  # (tokens, shuffles): the cost of another position's target
    partners: Tensor  # which position that is
    broken: int  # predictions holding NaN or +inf
    probabilities: bool  # every prediction is non-negative and adds up to 1


def profile(blocks: Iterable[Tensor], targets: Tensor) -> Profile:
    """From `(rows, V)` blocks of logits and their flat targets."""
    scored = (targets >= 0).nonzero().flatten()
    others = max(0, len(scored) - 1)
    # Cyclic shifts of the scored targets: all of them in a small batch, else evenly spread ones.
    shuffles = min(others, max(16, SHUFFLED_CELLS // len(targets)))
    shifts = 1 + (2 * torch.arange(shuffles) + 1) * others // max(1, 2 * shuffles)
    rank = (targets >= 0).cumsum(0) - 1
    partners = scored[(rank[:, None] + shifts.to(rank.device)) % max(1, len(scored))]
    asked = torch.cat([targets[:, None], targets[partners]], 1).clamp(min=0)

    rows, done, probabilities = [], 0, True
    for block in blocks:
        logits = block.to(torch.promote_types(block.dtype, torch.float32))
        low, top = logits.amin(1), logits.amax(1)
        total, classes = logits.sum(1), torch.full_like(top, logits.shape[1])
        probabilities = probabilities and bool(((low >= 0) & ((total - 1).abs() < 0.05)).all())
        if (low < MASKED_BELOW).any():
            live = logits >= MASKED_BELOW
            total, classes = logits.where(live, 0).sum(1), live.sum(1).to(top.dtype)
        normaliser = logits.logsumexp(1)
        picked = logits.gather(1, asked[done : done + len(logits)])
        picked[:, 1:].masked_fill_(picked[:, 1:] < MASKED_BELOW, math.nan)
        facts = torch.stack([top, classes, normaliser - total / classes], 1)
        rows.append(torch.cat([facts, normaliser[:, None] - picked], 1))
        done += len(logits)
    table = torch.cat(rows).cpu()
    top, classes, uniform, nll = table[:, :4].double().T
    broken = int((~top.isfinite()).sum())
    return Profile(nll, uniform, classes, table[:, 4:], partners.cpu(), broken, probabilities)


@dataclass(frozen=True)
class Split:
    """Sums over scored tokens, so that ranks add up.

    A fresh tied head favours its own input, so `context` is also summed over just the `novel`
    targets: those that differ from the token before.
    """

    tokens: int = 0
    nats: float = 0.0
    ln_classes: float = 0.0
    uniform_nats: float = 0.0
    shuffled_nats: float = 0.0
    novel: int = 0
    novel_nats: float = 0.0
    novel_squares: float = 0.0

    @classmethod
    def of(cls, found: Profile, scored: Tensor, novel: Tensor) -> Split:
        shuffled = found.shuffled.double().where(scored[found.partners], math.nan).nanmean(1)
        shuffled = shuffled.where(~shuffled.isnan(), found.nll)  # nothing to shuffle with
        context = (found.nll - shuffled)[scored & novel]
        columns = (found.nll, found.classes.log(), found.uniform, shuffled)
        nats, ln_classes, uniform, shuffled_nats = (float(c[scored].sum()) for c in columns)
        return cls(
            int(scored.sum()), nats, ln_classes, uniform, shuffled_nats,
            len(context), float(context.sum()), float(context.square().sum()),
        )  # fmt: skip

    @classmethod
    def total(cls, splits: Sequence[Split]) -> Split:
        return cls(*map(sum, zip(*map(astuple, splits), strict=True)))

    @property
    def ln_vocab(self) -> float:
        return self.ln_classes / self.tokens

    @property
    def spread(self) -> float:
        return max(0.0, (self.uniform_nats - self.ln_classes) / self.tokens)

    @property
    def prior(self) -> float:
        return (self.shuffled_nats - self.uniform_nats) / self.tokens

    @property
    def context(self) -> float:
        return (self.nats - self.shuffled_nats) / self.tokens

    @property
    def novel_context(self) -> float:
        return self.novel_nats / self.novel if self.novel else 0.0

    @property
    def novel_stderr(self) -> float:
        if self.novel < 4:
            return math.inf
        variance = max(0.0, self.novel_squares / self.novel - self.novel_context**2)
        return math.sqrt(variance / (self.novel - 1))
