"""The rules that watch a run after its first batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from ppl_callbacks.alarms.repeats import Repetition
from ppl_callbacks.alarms.seen import Overlap
from ppl_callbacks.alarms.spikes import Spike
from ppl_callbacks.alarms.weights import Diverged, Stuck
from ppl_callbacks.findings import Finding, finding, listed_parameters
from ppl_callbacks.totals import Totals

CODES = (
    "collapse", "spike", "non-finite", "stalled", "overfit", "val-in-train", "weights-stuck",
    "batches-repeated", "ranks-diverge", "no-targets",
)  # fmt: skip
COLLAPSE_NLL = 0.35  # perplexity 1.42; good models of source code stay above it
COLLAPSE_SHARE = 1 / 8  # of the targets' own entropy, which easy text such as DNA stays above
MIN_ENTROPY = 1.0  # nats. Text with less is too plain to judge
MIN_TOKENS = 100
MOSTLY_MET = 0.5  # of a text: then a low loss is memory, not a leak
STALL_STEPS = 500
STALL_NATS = 0.01  # a smaller gain over those steps is none
STALL_SHARE = 0.98  # of the unigram's loss. Below it, the model has learnt from context
OVERFIT_SHARE, OVERFIT_NATS = 0.02, 0.02  # validation must be worse than its best by both
# Set on the healthy runs of benchmarks/alarms.py: the copied share that counts, how much each kind
# of boilerplate raises that bar, and the most that it can be.
COPIED_SHARE, PER_REPEATED, PER_PHRASE, MAX_COPIED_SHARE = 0.06, 2, 5, 0.85
EMPTY_WINDOW, EMPTY_SHARE = 50, 0.2  # of recent batches. One now and then is usual


def collapse(totals: Totals, entropy: float, text: str, seen: float | None) -> Finding | None:
    """`seen` is the share of this text that training met, where that is known."""
    near_zero = totals.tokens >= MIN_TOKENS and totals.nll < min(
        COLLAPSE_NLL, entropy * COLLAPSE_SHARE
    )
    if not near_zero or entropy < MIN_ENTROPY or (seen is not None and seen >= MOSTLY_MET):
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


def spike(seen: Spike, saved_to: str = "") -> Finding:
    where = ""
    if (batch := seen.culprit) is not None:
        where = f" It began with batch {batch.place.batch} of epoch {batch.place.epoch}"
        where += f", on rank {batch.rank}"
        rows = ", ".join(f"{row} ({nll:.1f} nats)" for row, nll in batch.worst_rows)
        where += f", whose worst rows are {rows}." if rows else "."
    return finding(
        "spike", "warning",
        f"at step {seen.step:,} the loss jumped from about {seen.level:.2f} to {seen.peak:.2f} "
        f"nats, where it usually moves by {seen.wobble:.2f}. {seen.outcome}{where}",
        "a bad batch, or an update that was too large. A spike that does not come back has "
        "damaged the weights.",
        f"look at that batch{saved_to and f', whose ids that rank saves to {saved_to}'}. If the "
        "loss stays up, resume from an earlier checkpoint with a lower learning rate or gradient "
        "clipping.",
    )  # fmt: skip


def flat(losses: Sequence[float]) -> bool:
    """Whether the later half of these losses is no lower than the earlier, beyond noise."""
    half = len(losses) // 2
    later = fmean(losses[half:])
    variance = fmean([(x - later) ** 2 for x in losses[half:]])
    return fmean(losses[:half]) - later < max(STALL_NATS, math.sqrt(2 * variance / half))


def stalled(step: int, losses: Sequence[float], entropy: float) -> Finding | None:
    """For losses that are `flat`."""
    recent = fmean(losses[len(losses) // 2 :])
    if recent < STALL_SHARE * entropy or entropy < MIN_ENTROPY / 10:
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
    noise = max(2 * stderr, OVERFIT_SHARE * best, OVERFIT_NATS)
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
    boilerplate = PER_REPEATED * (overlap.met - overlap.copied) + PER_PHRASE * overlap.phrases
    bar = min(COPIED_SHARE + boilerplate / overlap.judged, MAX_COPIED_SHARE)
    if copied <= bar or copied * overlap.passages < 2:
        return None
    return finding(
        "val-in-train", "warning",
        f"{overlap.share:.1%} of the {stage} text also appears in the training data, judged on "
        f"{overlap.passages:,.0f} passages.",
        f"{stage} perplexity partly measures memory, and reads too low.",
        "split by document before cutting into rows, and remove duplicates across the splits.",
    )  # fmt: skip


def weights_stuck(stuck: Stuck) -> Finding:
    every = len(stuck.names) == stuck.of
    which = f"none of the {stuck.of:,} trained tensors has"
    if not every:
        names = listed_parameters(stuck.names)
        which = f"{len(stuck.names):,} of {stuck.of:,} trained tensors ({names}) have not"
    seen = f"{which} changed in {stuck.steps:,} steps, at a learning rate of {stuck.rate:.3g}."
    if not stuck.rate:
        meaning = "with a rate of zero, nothing is being learnt."
        fix = (
            "check the rate, and the schedule's number of steps: a finished schedule stays at zero."
        )
    elif stuck.overflows:
        meaning = "the gradients are not finite, so the gradient scaler skips every step."
        fix = "use bf16 in place of fp16, or look for the layer that overflows."
    elif stuck.half:
        meaning = (
            f"they are in {stuck.half}, which rounds away updates this small beside their values."
        )
        fix = (
            "keep the weights in float32 with mixed precision, or use an optimizer with Kahan "
            "summation or stochastic rounding."
        )
    else:
        meaning = "the optimizer's updates do not reach the weights, or are too small to register."
        fix = "check that the gradients are not zeroed before optimizer.step(), and the rate."
    return finding("weights-stuck", "warning", seen, meaning, fix)


def ranks_diverge(diverged: Diverged) -> Finding:
    fix = (
        "run the forward pass through the DistributedDataParallel wrapper, not its .module, leave "
        "no_sync() before each update, and give all ranks the same learning rate."
    )
    if diverged.from_the_start:
        fix = (
            "wrap the model in DistributedDataParallel, or seed all ranks alike before building it."
        )
    return finding(
        "ranks-diverge", "warning",
        f"{len(diverged.names):,} of {diverged.of:,} tensors ({listed_parameters(diverged.names)}) "
        f"differ between ranks {diverged.ranks[0]} and {diverged.ranks[1]}.",
        "each rank is training a model of its own, and a checkpoint holds only rank 0's.",
        fix,
    )  # fmt: skip


def batches_repeated(repetition: Repetition) -> Finding:
    place = repetition.batch.place
    seen = f"batch {place.batch} of epoch {place.epoch} has the same targets as "
    seen += f"batch {repetition.earlier}"
    if repetition.kind == "workers":
        seen += ", and batches keep coming again at that distance."
        fix = (
            "split an IterableDataset between its workers with get_worker_info(), or give each "
            "worker a seed of its own."
        )
    elif repetition.kind == "resume":
        seen = f"after the resume, epoch {place.epoch} began its data again from the first batch."
        fix = (
            "restore the loader's position, as torchdata's StatefulDataLoader does, or skip the "
            "batches that were done."
        )
    else:
        seen += ": the epoch has started its data again."
        fix = (
            "look for a seed that is set again during the epoch, or for data that is joined twice."
        )
    meaning = "the model trains on some text again and again, and may never reach the rest."
    return finding("batches-repeated", "warning", seen, meaning, fix)


def no_targets(empty: Sequence[int], step: int) -> Finding | None:
    """From a flag for each recent batch."""
    if len(empty) < EMPTY_WINDOW or sum(empty) < EMPTY_SHARE * len(empty):
        return None
    return finding(
        "no-targets", "warning",
        f"by step {step:,}, {sum(empty):,} of the last {len(empty):,} batches had no scored token.",
        "those batches teach nothing, and their mean loss is NaN or zero.",
        "check that truncation leaves some of each answer, and the code that masks the labels.",
    )  # fmt: skip
