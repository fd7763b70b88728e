"""The first loss against ln V, over all ranks, and what it says of the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ppl_callbacks.findings import Finding, Level, finding
from ppl_callbacks.step_zero.evidence.first_batch import FirstBatch
from ppl_callbacks.step_zero.evidence.split import Split
from ppl_callbacks.step_zero.evidence.weights import Origin
from ppl_callbacks.totals import Totals


@dataclass(frozen=True)
class Start:
    """Where the run starts. `tokens` is 0 where only a scalar loss is known."""

    nll: float
    tokens: int
    vocab_size: int
    split: Split | None
    origin: Origin
    frequency_bias: bool
    entropy: float

    @classmethod
    def of(cls, ranks: Sequence[FirstBatch]) -> Start | None:
        scored = [rank for rank in ranks if rank.totals and rank.totals.tokens]
        first, split = (scored or ranks)[0], None
        totals = sum((rank.totals for rank in scored if rank.totals), Totals())
        losses = [rank.loss for rank in ranks if rank.loss is not None and rank.totals is None]
        if scored and all(rank.split for rank in scored):
            split = Split.total([rank.split for rank in scored if rank.split])
            totals = Totals(split.nats, split.tokens)
        nll = totals.nll if scored or not losses else sum(losses) / len(losses)
        if first.vocab_size is None or not math.isfinite(nll) or any(r.strays for r in ranks):
            return None
        facts = (first.origin, first.frequency_bias, first.entropy)
        return cls(nll, totals.tokens, first.vocab_size, split, *facts)

    @property
    def ln_vocab(self) -> float:
        return self.split.ln_vocab if self.split else math.log(self.vocab_size)

    @property
    def excess(self) -> float:
        return self.nll - self.ln_vocab

    @property
    def margin(self) -> float:
        """A nat, or less where ln V itself is not much more."""
        return min(1.0, self.ln_vocab / 3)

    @property
    def seen(self) -> str:
        side = "above" if self.excess > 0 else "below"
        distance = f"{abs(self.excess):.2f} nats {side}"
        return f"the loss is {self.nll:.2f}, {distance} ln V = {self.ln_vocab:.2f}"

    def figures(self) -> dict[str, float]:
        named = {"loss": self.nll, "ln_vocab": self.ln_vocab, "ppl": Totals(self.nll, 1).ppl}
        named["vocab_share"] = Totals(self.excess, 1).ppl
        named |= {"vocab_size": self.vocab_size, "tokens": self.tokens}
        if split := self.split:
            named |= {"spread": split.spread, "prior": split.prior, "context": split.context}
        return named


def loss_too_low(start: Start) -> Finding | None:
    if start.excess > -0.9 * start.margin:
        return None

    def note(meaning: str) -> Finding:
        return Finding(
            "loss-too-low", "note", f"The loss is {-start.excess:.2f} nats below ln V: {meaning}"
        )

    split, fresh = start.split, start.origin in ("fresh", "untrained")
    if start.origin in ("pretrained", "resumed"):
        return note(f"as expected of {start.origin} weights.")
    if split is None:
        if not fresh or (start.frequency_bias and start.nll > start.entropy - start.margin):
            return note(
                "trained weights or a frequency bias would explain that. Without the logits, a "
                "leak cannot be ruled out."
            )
        how = "Without the logits, its cause could not be narrowed down."
    else:
        context = split.novel_context
        if context > -max(0.9 * start.margin, 4 * split.novel_stderr):
            return note("the model knows how often tokens occur or repeat, not the answers.")
        biased = fresh and start.frequency_bias
        if start.origin != "fresh" and not biased and split.prior < context / 4:
            return note("it knows both token frequencies and answers, as trained weights do.")
        how = f"Context gives {split.context:+.2f} nats, and token frequencies {split.prior:+.2f}."
    level: Level = "error" if start.origin == "fresh" else "warning"
    return finding(
        "loss-too-low", level, f"{start.seen}. {how}",
        "this is leakage. An untrained model that knows the answers is being shown them.",
        "look for a path from the targets to the logits: the causal mask, the label shift, or a "
        'feature built from the labels. If these weights are trained, pass weights="pretrained".',
    )  # fmt: skip


def loss_too_high(start: Start) -> Finding | None:
    spread = f"; the spread of the logits gives {start.split.spread:+.2f}" if start.split else ""
    if start.excess > min(4.0, start.ln_vocab):
        unknown = "" if start.split else " Without the logits, a wide init cannot be ruled out."
        return finding(
            "loss-too-high", "warning", f"{start.seen}{spread}.",
            f"the model starts far worse than guessing: a loss or tokenization bug.{unknown}",
            "check that the loss is a mean over tokens, that the ids come from the model's "
            "tokenizer, and the scale of the head's init.",
        )  # fmt: skip
    if start.excess >= 1:
        seen = f"The loss is {start.excess:.2f} nats above ln V{spread}"
        return Finding("loss-too-high", "note", f"{seen}. Wide models often start there.")
    return None


def pretrained_at_chance(start: Start) -> Finding | None:
    knows_answers = start.split is not None and start.split.novel_context < -1.5 * start.margin
    if start.origin != "pretrained" or start.excess < -start.ln_vocab / 5 or knows_answers:
        return None
    return finding(
        "pretrained-at-chance", "warning", f"the weights are trained, yet {start.seen}.",
        "they know little more of this text than fresh ones would: the head was lost in loading, "
        "or the ids come from another tokenizer.",
        "load the tokenizer from the same place as the model, and look for missing keys.",
    )  # fmt: skip


def logits_too_wide(start: Start) -> Finding | None:
    split = start.split
    if split is None or start.origin in ("pretrained", "resumed"):
        return None
    if split.spread < 4 or start.excess < 3:  # a frequency bias is wide too, but pays for itself
        return None
    return finding(
        "logits-too-wide", "warning",
        f"the spread of the logits costs {split.spread:.1f} nats; usual inits cost under 2.5.",
        "the model starts out sure of random answers, and its first updates only undo that. A "
        "head tied to an N(0, 1) embedding does this.",
        "initialise the head or the tied embedding with a standard deviation near 0.02, or scale "
        "the logits by 1 / sqrt(width).",
    )  # fmt: skip
