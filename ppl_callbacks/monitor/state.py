"""What the monitor keeps in a checkpoint, and how each released format is read."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch import Tensor

from ppl_callbacks.text.ngrams import Counts


@dataclass
class Progress:
    """Plain values only. `nats` to `loaders` cover the batches since the last training point."""

    tokens_seen: int = 0
    nats: float = 0.0
    tokens: int = 0
    text: list[int] = field(default_factory=list)  # the fields of `TextSize`
    sized_tokens: int = 0  # those of `tokens` that a tokenizer measured
    groups: dict[str, list[float]] = field(default_factory=dict)  # from `sequences.add_up`
    loaders: dict[str, list[float]] = field(default_factory=dict)
    unlabelled: bool = False  # whether some of those batches are missing from `groups`
    vocab_size: int = 0
    best_ppl: float = math.inf
    best_step: int = 0
    fingerprint: str = ""
    followed_set: str | None = None  # the validation set that those three are about
    known_groups: list[str] = field(default_factory=list)
    curves: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)  # by chart, line
    unpooled_batches: int = 0


class BaselinesState(TypedDict):
    unigrams: Tensor
    pairs: Tensor
    pair_counts: Tensor
    positions: int  # of training, counted so far
    curve: list[list[float]]  # the step, then the model's, the unigram's and the bigram's ppl


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """The state in today's format."""
    if state["version"] == 1:
        progress = dict(state["progress"])
        progress["sized_tokens"] = progress["tokens"] if any(progress["text"]) else 0
        if math.isfinite(progress["best_ppl"]):
            progress["best_step"] += 1  # it was the curve's x value, one less than the checkpoint's
        old, state = state.get("baselines"), {"version": 2, "progress": progress}
        if old is not None:  # it held the training ids themselves
            counts = vars(Counts.of(old["ids"].cpu()))
            state["baselines"] = {**counts, "positions": len(old["ids"]), "curve": old["curve"]}
    return state
