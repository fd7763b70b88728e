"""The first loss against ln V, over all ranks, and what it says of the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ppl_callbacks.step_zero.evidence.loss import Start, start
from ppl_callbacks.step_zero.evidence.split import Split
from ppl_callbacks.step_zero.examined import NO_TARGETS
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.rule import Fault, rule
from ppl_callbacks.step_zero.rules.labels import CHAIN
from ppl_callbacks.totals import Totals

# In nats. The usual init of a model 8,192 wide starts 1.6 above ln V.
TOO_LOW, A_LITTLE_HIGH, TOO_HIGH = 0.9, 1.0, 4.0
TOO_WIDE, WIDE_AND_HIGH = 4.0, 3.0  # on random targets, and on the real ones
STDERRS = 4  # by which the gain from context must stand out
PRIOR_SHARE = 1 / 4  # a trained model gains from frequencies this much of its gain from context
TRAINED_GAIN, KNOWS_ANSWERS = 1 / 5, 1.5  # of ln V overall, or in nats from context
TRAINED = ("pretrained", "resumed")


@dataclass(frozen=True)
class Overall:
    """Where the run starts, over all ranks."""

    nll: float
    tokens: int
    split: Split | None
    first: Start

    @classmethod
    def of(cls, ranks: Sequence[Start | None]) -> Overall:
        if not (starts := [one for one in ranks if one is not None]):
            raise NO_TARGETS
        totals, splits = (
            sum((one.totals for one in starts), Totals()),
            [x.split for x in starts if x.split],
        )
        nll = totals.nll if totals.tokens else sum(one.nll for one in starts) / len(starts)
        if not math.isfinite(nll):
            raise Missing("fix non-finite first")
        return cls(
            nll,
            totals.tokens,
            Split.total(splits) if len(splits) == len(starts) else None,
            starts[0],
        )

    @property
    def ln_vocab(self) -> float:
        return self.split.ln_vocab if self.split else math.log(self.first.vocab_size)

    @property
    def excess(self) -> float:
        return self.nll - self.ln_vocab

    @property
    def unit(self) -> float:
        """A nat, or less where ln V itself is not much more."""
        return min(1.0, self.ln_vocab / 3)

    @property
    def seen(self) -> str:
        distance = f"{abs(self.excess):.2f} nats {'above' if self.excess > 0 else 'below'}"
        return f"the loss is {self.nll:.2f}, {distance} ln V = {self.ln_vocab:.2f}"

    def figures(self) -> dict[str, float]:
        named = {"loss": self.nll, "ln_vocab": self.ln_vocab, "ppl": Totals(self.nll, 1).ppl}
        named["vocab_share"] = Totals(self.excess, 1).ppl
        named |= {"vocab_size": self.first.vocab_size, "tokens": self.tokens}
        if split := self.split:
            named |= {"spread": split.spread, "prior": split.prior, "context": split.context}
        return named

    def why_low(self) -> str | None:
        """The innocent reason for a loss well below ln V, if there is one."""
        first, split = self.first, self.split
        fresh = first.origin in ("fresh", "untrained")
        may_be_trained = first.origin != "fresh" and not (fresh and first.frequency_bias)
        if first.origin in TRAINED:
            return f"A low loss is expected of {first.origin} weights."
        if split is None:
            if not fresh or (first.frequency_bias and self.nll > first.entropy - self.unit):
                return "Trained weights or a frequency bias would explain the low loss."
        elif split.novel_context > -max(TOO_LOW * self.unit, STDERRS * split.novel_stderr):
            return "The loss is low because the model knows which tokens are common or repeat."
        elif may_be_trained and split.prior < split.novel_context * PRIOR_SHARE:
            return "The weights look trained, so a low loss is expected."
        return None

    def reading(self) -> str:
        """What the loss says, where that is nothing to act on."""
        if self.excess <= -TOO_LOW * self.unit:
            return self.why_low() or ""
        is_fresh = self.first.origin not in TRAINED
        if is_fresh and A_LITTLE_HIGH <= self.excess <= min(TOO_HIGH, self.ln_vocab):
            return "Wide models often start a little above ln V."
        return ""


@rule("loss-too-low", "warning", needs=(start,), across_ranks=True)
def loss_too_low(ranks: list[Start | None]) -> Fault | None:
    overall = Overall.of(ranks)
    if overall.excess > -TOO_LOW * overall.unit or overall.why_low():
        return None
    how = f" {-overall.split.context:.2f} nats of that come from context." if overall.split else ""
    return Fault(
        f"{overall.seen}.{how}",
        "this is leakage. An untrained model that knows the answers is being shown them.",
        "look for a path from the targets to the logits: the causal mask, the label shift, or a "
        'feature built from the labels. If these weights are trained, pass weights="pretrained".',
        "error" if overall.first.origin == "fresh" else None,
    )


@rule("loss-too-high", "warning", needs=(start,), across_ranks=True)
def loss_too_high(ranks: list[Start | None]) -> Fault | None:
    overall = Overall.of(ranks)
    if overall.excess <= min(TOO_HIGH, overall.ln_vocab):
        return None
    return Fault(
        f"{overall.seen}.",
        "the model starts far worse than guessing: a loss or tokenization bug.",
        "check that the loss is a mean over tokens, that the ids come from the model's "
        "tokenizer, and the scale of the head's init.",
    )


@rule(
    "pretrained-at-chance", "warning", needs=(start,), across_ranks=True,
    echo_of=(*CHAIN, "labels-shifted-twice", "padding-scored", "vocab-mismatch", "ids-misread"),
)  # fmt: skip
def pretrained_at_chance(ranks: list[Start | None]) -> Fault | None:
    overall = Overall.of(ranks)
    knows_answers = overall.split and overall.split.novel_context < -KNOWS_ANSWERS * overall.unit
    gains = overall.excess < -overall.ln_vocab * TRAINED_GAIN
    if overall.first.origin != "pretrained" or gains or knows_answers:
        return None
    return Fault(
        f"the weights are trained, yet {overall.seen}.",
        "they know little more of this text than fresh ones would. The ids may come from another "
        "tokenizer, or lack a start token that the model needs. Or loading lost the head, changed "
        "some layers, or left buffers such as rotary frequencies empty.",
        "load the tokenizer from the same place as the model, look for missing keys, and compare "
        "with a plain from_pretrained on the same batch.",
    )


@rule("logits-too-wide", "warning", needs=(start,), across_ranks=True)
def logits_too_wide(ranks: list[Start | None]) -> Fault | None:
    overall = Overall.of(ranks)
    # A frequency bias is wide too, but pays for itself.
    if overall.first.origin in TRAINED or overall.excess < WIDE_AND_HIGH:
        return None
    if overall.split is None:
        raise Missing("the step's logits were not seen. `record_logits` would show them")
    if overall.split.spread < TOO_WIDE:
        return None
    return Fault(
        f"on random targets the model would pay {overall.split.spread:.1f} nats more than ln V; "
        "usual inits pay under 2.5 more.",
        "the model starts out sure of random answers, and its first updates only undo that. A "
        "head tied to an N(0, 1) embedding does this.",
        "initialise the head or the tied embedding with a standard deviation near 0.02, or scale "
        "the logits by 1 / sqrt(width).",
    )
