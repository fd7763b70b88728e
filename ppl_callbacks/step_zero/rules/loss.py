"""Rules about how the loss is taken."""

from __future__ import annotations

import math

from ppl_callbacks.step_zero.evidence import loss
from ppl_callbacks.step_zero.rule import Fault, rule

# As logarithms of ratios: how far a wrong count must be from the tokens, and how near the divisor
# must be to it. Other loss terms blur the divisor, so it must be nearer where the counts are close.
MIN_APART, MAX_BLUR, BLUR_SHARE = 0.05, 0.03, 1 / 20


@rule("non-finite", "error", needs=(loss.finiteness,))
def non_finite(seen: loss.Finiteness) -> Fault | None:
    meaning = "the first update would ruin the weights."
    if seen.broken_predictions:
        fix = "look for NaN in the weights, a fully masked attention row, or an fp16 overflow."
        return Fault(f"{seen.broken_predictions:,} predictions hold NaN or infinity.", meaning, fix)
    if seen.loss is not None:
        fix = "look for a target whose class is masked, a log of zero, or NaN in another term."
        return Fault(f"the loss is {seen.loss}.", meaning, fix)
    return None


@rule("wrong-loss-input", "error", needs=(loss.loss_input,))
def wrong_loss_input(given: loss.LossInput) -> Fault | None:
    if given.unnormalised:
        what = (
            "probabilities" if given.probabilities else "values whose exponentials do not sum to 1"
        )
        return Fault(
            f"nll_loss got {what}.",
            "it expects log-probabilities. On anything else the loss is no likelihood, and can "
            "fall without the model learning.",
            "give the raw logits to cross_entropy, or apply log_softmax over the classes first.",
        )
    if given.probabilities:
        return Fault(
            "each prediction given to the loss is non-negative and sums to 1.",
            "these are probabilities, and cross_entropy applies a softmax again. The loss can "
            f"never fall below {math.log1p((given.classes - 1) / math.e):.2f}.",
            "remove the softmax, and pass the raw logits.",
        )
    return None


@rule("no-targets", "warning", needs=(loss.scored_tokens,), across_ranks=True)
def no_targets(tokens: list[int]) -> Fault | None:
    if any(tokens):
        return None
    return Fault(
        "every target in the first batch is ignored.",
        "this batch teaches nothing, and its mean loss is NaN.",
        "check the code that masks the labels, and that truncation leaves some of each answer.",
    )


@rule("loss-scale", "warning", needs=(loss.scale,))
def loss_scale(scale: loss.Scale) -> Fault | None:
    """Auxiliary terms can scale a loss by anything, so only a recognised count is a finding."""
    divisor = scale.criterion / scale.loss if scale.loss else 0.0
    for name, count in scale.wrong_counts.items() if divisor > 0 else ():
        apart = abs(math.log(count / scale.tokens))
        if apart > MIN_APART and abs(math.log(divisor / count)) < min(MAX_BLUR, apart * BLUR_SHARE):
            how = (
                "the sum over tokens" if count == 1 else f"their sum divided by {count:,} ({name})"
            )
            return Fault(
                f"the step's loss is {scale.loss:,.2f}, where the mean over its {scale.tokens:,} "
                f"scored tokens is {scale.criterion / scale.tokens:.2f}. It is {how}.",
                "the gradient's size will change with the batch and its padding, and the loss "
                "cannot be read as a perplexity.",
                'divide once, by the number of scored tokens, as reduction="mean" does.',
            )
    return None
