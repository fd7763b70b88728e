"""The rules that watch a run after its first batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from ppl_callbacks.alarms.seen import Overlap
from ppl_callbacks.findings import Finding, finding
from ppl_callbacks.totals import Totals

CODES = ("collapse", "spike", "non-finite", "stalled", "overfit", "val-in-train")
COLLAPSE_NLL = 0.35  # perplexity 1.42; good models of source code stay above it
STALL_STEPS = 500
COPIED_SHARE = 0.06


def collapse(totals: Totals, entropy: float, text: str, seen: float | None) -> Finding | None:
    """`seen` is the share of this text that training met, where that is known."""
    near_zero = totals.tokens >= 100 and totals.nll < min(COLLAPSE_NLL, entropy / 8)
    if not near_zero or entropy < 1 or (seen is not None and seen >= 0.5):
        return None
    unseen = "unless it trained on this text" if seen is None else f"{1 - seen:.0%} of it is new"
    return finding(
        "collapse", "warning",
        f"perplexity is {totals.ppl:.3f} on {text}, over {totals.tokens:,} tokens whose "
        f"frequencies alone give {math.exp(entropy):,.1f}.",
        f"no model predicts real text this well ({unseen}). The targets are probably leaking "
        "into the inputs.",
        "check the causal mask and the label shift, and generate a sample to see what it learned.",
    )  # fmt: skip


def non_finite(nats: float, where: str, rank: int) -> Finding:
    return finding(
        "non-finite", "error",
        f"the loss is {nats}, first {where} on rank {rank}.",
        "the logits hold NaN or infinity, or a target has probability zero. Gradients from here "
        "can ruin the weights.",
        "resume from an earlier checkpoint with a lower learning rate, gradient clipping, or bf16 "
        "for fp16. Look at that rank's batch too.",
    )  # fmt: skip


def spike(step: int, peak: float, level: float, spread: float, outcome: str) -> Finding:
    return finding(
        "spike", "warning",
        f"at step {step:,} the loss jumped from about {level:.2f} to {peak:.2f} nats, where its "
        f"recent spread is {spread:.2f}. {outcome}",
        "a bad batch, or an update that was too large. A spike that does not come back has "
        "damaged the weights.",
        "look at that step's data. If the loss stays up, resume from an earlier checkpoint with a "
        "lower learning rate or gradient clipping.",
    )  # fmt: skip


def flat(losses: Sequence[float]) -> bool:
    """Whether the later half of these losses is no lower than the earlier, beyond noise."""
    half = len(losses) // 2
    later = fmean(losses[half:])
    variance = fmean([(x - later) ** 2 for x in losses[half:]])
    return fmean(losses[:half]) - later < max(0.01, math.sqrt(2 * variance / half))


def stalled(step: int, losses: Sequence[float], entropy: float) -> Finding | None:
    """For losses that are `flat`."""
    recent = fmean(losses[len(losses) // 2 :])
    if recent < 0.98 * entropy or entropy < 0.1:
        return None
    return finding(
        "stalled", "warning",
        f"at step {step:,} the loss is {recent:.3f} nats and has not improved in {len(losses)} "
        f"steps. Token frequencies alone give {entropy:.3f}.",
        "the model gets nothing from its context.",
        "check the learning rate, that the optimizer holds the model's parameters, that nothing "
        "detaches the graph, and that the targets belong to the inputs.",
    )  # fmt: skip


def overfit(passes: Sequence[Sequence[float]]) -> Finding | None:
    """From the step, NLL, standard error and training NLL of the best pass and the last two."""
    if len(passes) < 3:
        return None
    (best_step, best, stderr, train_then), *later = passes
    step, now, _, train_now = later[-1]
    noise = max(2 * stderr, 0.02 * best, 0.02)
    if min(nll for _, nll, _, _ in later) <= best + noise or train_now >= train_then - noise / 2:
        return None
    return finding(
        "overfit", "warning",
        f"validation was best at step {best_step:,.0f}, with {best:.3f} nats. At step "
        f"{step:,.0f} it is {now:.3f} (noise: {noise:.3f}), while training went from "
        f"{train_then:.3f} to {train_now:.3f}.",
        "the model is memorising its training text.",
        f"keep the checkpoint of step {best_step:,.0f}. Stop earlier, regularise, or add data.",
    )  # fmt: skip


def memorised(step: int, totals: Totals, seen: float) -> Finding:
    return finding(
        "overfit", "warning",
        f"at step {step:,} training perplexity is {totals.ppl:.3f}, on text of which {seen:.0%} "
        "was met before. With no validation, the best step is not known.",
        "the model has memorised its training text.",
        "add a validation set, and stop where it is best.",
    )  # fmt: skip


def val_in_train(overlap: Overlap, stage: str) -> Finding | None:
    if overlap.share is None:
        return None
    # Text that repeats itself, or shares many phrases, will share whole passages innocently too.
    copied = overlap.copied / overlap.judged
    boilerplate = (2 * (overlap.met - overlap.copied) + 5 * overlap.phrases) / overlap.judged
    stands_out = copied > COPIED_SHARE + boilerplate and copied * overlap.passages >= 2
    if not stands_out and overlap.share < 0.85:
        return None
    return finding(
        "val-in-train", "warning",
        f"{overlap.share:.1%} of the {stage} text was met in training, judged on "
        f"{overlap.passages:,.0f} passages.",
        f"{stage} perplexity partly measures memory, and reads too low.",
        "split by document before cutting into rows, and remove duplicates across the splits.",
    )  # fmt: skip
