"""Why a step gets no figure."""

from __future__ import annotations

from enum import IntEnum

ADD_THE_LINE = (
    "To say what to score, add `ppl_callbacks.record_logits(logits, targets)` to the step, or for "
    "a fused loss `ppl_callbacks.record_loss(loss, targets, vocab_size)`."
)


class Refusal(IntEnum):
    """Numbered, so that a refusal can be decided on the device. Of several, the highest is told."""

    NO_LOSS = 1
    NOT_LANGUAGE = 2
    NOT_TRAINED = 3
    OTHER_NETWORK = 4
    UNKNOWN_HEAD = 5
    UNKNOWN_FUSED = 6
    UNFOLLOWED = 7
    SUMS_DISAGREE = 8
    TWO_PASSES = 9
    CHANGED = 10
    ALTERED_LOG_PROBS = 11
    NOT_LOG_PROBS = 12
    SAMPLED = 13
    PUSHES_DOWN = 14
    REPEATS = 15
    EARLIER_BATCHES = 16
    FAILED = 17

    @property
    def reason(self) -> str:
        """Words that follow "because"."""
        return _REASONS[self]

    @property
    def means_no_language_loss(self) -> bool:
        return self in (Refusal.NO_LOSS, Refusal.NOT_LANGUAGE)


_REASONS = {
    Refusal.NO_LOSS: "no loss on token ids was found in the step",
    Refusal.NOT_LANGUAGE: "the step's loss is on class labels, not on tokens of the text",
    Refusal.NOT_TRAINED: "the step's loss on tokens is only logged, not trained on",
    Refusal.OTHER_NETWORK: "the step scores only a network that is not being trained",
    Refusal.UNKNOWN_HEAD: "it is unclear which head or network predicts the next token",
    Refusal.UNKNOWN_FUSED: "the result of the step's fused loss is not the plain cross-entropy",
    Refusal.UNFOLLOWED: "it is unclear which of its per-token losses the step keeps",
    Refusal.SUMS_DISAGREE: "the step scores several sets of tokens, and none matches training",
    Refusal.TWO_PASSES: "the step scores the same targets twice, with different results",
    Refusal.CHANGED: "the step did not score its tokens as earlier steps did",
    Refusal.ALTERED_LOG_PROBS: "the step changes its log-probabilities before it takes the loss",
    Refusal.NOT_LOG_PROBS: "what the step gives to nll_loss is not log-probabilities",
    Refusal.SAMPLED: "the step scores text that is not in its batch, as GRPO does",
    Refusal.PUSHES_DOWN: "the step makes some targets less likely, as DPO and GRPO do",
    Refusal.REPEATS: (
        "the sampler repeated rows to fill the last batch, and they cannot be told from the rest "
        "(a set whose length the ranks divide has none)"
    ),
    Refusal.EARLIER_BATCHES: "one backward pass covers the losses of several batches",
    Refusal.FAILED: "ppl_callbacks failed, as its traceback shows",
}
