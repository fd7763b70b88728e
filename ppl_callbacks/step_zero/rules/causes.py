"""Rules that name a cause from one rank's first batch."""

from __future__ import annotations

import math
from itertools import groupby

from ppl_callbacks.findings import Finding, Level, finding
from ppl_callbacks.step_zero.evidence.first_batch import FirstBatch

SHIFT_ONCE = (
    "score logits[:, :-1] against labels[:, 1:], or shift the labels in the dataset. Shift in one "
    "place only: transformers' causal models shift `labels` themselves."
)


def ids_out_of_range(batch: FirstBatch) -> Finding | None:
    if (strays := batch.strays) is None:
        return None
    fix = "size the embedding and the head to len(tokenizer), or use the model's own tokenizer."
    if strays.where == "embedding":
        fix += " If that table is of positions, shorten the rows."
    if min(strays.examples) < 0:
        fix = "keep negative ids out of the inputs, and give the loss the labels' ignore_index."
    return finding(
        "ids-out-of-range", "error",
        f"{strays.count:,} ids, such as {strays.examples}, are outside the {strays.where}'s range "
        f"of 0 to {strays.size - 1:,}.",
        "the data has ids that the model lacks. On a GPU this ends in a device-side assert.",
        fix,
    )  # fmt: skip


def non_finite(batch: FirstBatch) -> Finding | None:
    scored = batch.totals is None or batch.totals.tokens > 0  # a mean over none is NaN
    losses = [batch.loss, batch.totals.nll if batch.totals else None] if scored else []
    loss = next((x for x in losses if x is not None and not math.isfinite(x)), None)
    if batch.broken:
        seen = f"{batch.broken:,} predictions hold NaN or infinity."
        fix = "look for NaN in the weights, a fully masked attention row, or an fp16 overflow."
    elif loss is not None:
        seen = f"the loss is {loss}."
        fix = "look for a target whose class is masked, a log of zero, or NaN in another term."
    else:
        return None
    return finding("non-finite", "error", seen, "the first update would ruin the weights.", fix)


def wrong_loss_input(batch: FirstBatch) -> Finding | None:
    if batch.unnormalised:
        given = (
            "probabilities" if batch.probabilities else "values whose exponentials do not sum to 1"
        )
        return finding(
            "wrong-loss-input", "error", f"nll_loss got {given}.",
            "it expects log-probabilities. On anything else the loss is no likelihood, and can "
            "fall without the model learning.",
            "give the raw logits to cross_entropy, or apply log_softmax over the classes first.",
        )  # fmt: skip
    if batch.probabilities and batch.vocab_size:
        return finding(
            "wrong-loss-input", "error",
            "each prediction given to the loss is non-negative and sums to 1.",
            "these are probabilities, and cross_entropy applies a softmax again. The loss can "
            f"never fall below {math.log1p((batch.vocab_size - 1) / math.e):.2f}.",
            "remove the softmax, and pass the raw logits.",
        )  # fmt: skip
    return None


def classes_scrambled(batch: FirstBatch) -> Finding | None:
    if not batch.head_cells:
        return None
    return finding(
        "labels-misaligned", "warning",
        f"the class scores of one prediction come from {batch.head_cells:,} different positions.",
        "the logits were reshaped where they had to be transposed, so each target meets noise.",
        "use logits.transpose(1, 2) or logits.flatten(0, 1), not view(batch, V, -1).",
    )  # fmt: skip


def targets_unmasked(batch: FirstBatch) -> Finding | None:
    place, sights = batch.placement, batch.sights
    if batch.visible:
        count, tokens = batch.visible.count, batch.visible.tokens
        beside = f"though others are hidden by id {batch.visible.mask_id}"
    elif place and place.scattered and place.shift == 0 and any(s.sees_target for s in sights):
        count, tokens, beside = place.matched, place.compared, "and none is hidden"
    else:
        return None
    return finding(
        "targets-unmasked", "warning",
        f"{count:,} of {tokens:,} scored targets are the input at their own position, {beside}.",
        "a masked model is scored on tokens that it can see. Copying them hides the real loss.",
        "mask the chosen inputs, and set every other label to -100.",
    )  # fmt: skip


def labels_not_shifted(batch: FirstBatch) -> Finding | None:
    place, sights = batch.placement, batch.sights
    if place is None or place.matched < 0.99 * place.compared:
        return None
    level: Level = "error"
    unsure = ""
    if sights:
        at_own_cell = place.shift == 0 and place.slack == 0 and all(s.sees_target for s in sights)
        if not at_own_cell and not all(s.target_is_strongest for s in sights):
            return None
    elif place.shift != 0 or place.slack not in (0, 1):
        return None
    elif place.spliced:
        level, unsure = "warning", " That is, unless the network shifts its embedded inputs itself."
    others = f"; {place.matched_next:,} equal the next one" if place.shift == 0 else ""
    return finding(
        "labels-not-shifted", level,
        f"{place.matched:,} of {place.compared:,} scored targets equal the input token at the "
        f"prediction's own position{others}. For example ids {place.targets}.",
        "the labels were not shifted. The model will learn to copy its input, and perplexity will "
        f"fall towards 1.{unsure}",
        SHIFT_ONCE,
    )  # fmt: skip


def rows_mixed(batch: FirstBatch) -> Finding | None:
    if batch.rows_seen < 2:
        return None
    return finding(
        "rows-mixed", "warning",
        f"one prediction depends on the inputs of {batch.rows_seen:,} rows of the batch.",
        "the model mixes along the batch axis, so its result depends on which rows meet. It may "
        "not be looking along time at all.",
        "check batch_first in attention and recurrent layers, any view or reshape that stands for "
        "a transpose, and batch normalisation.",
    )  # fmt: skip


def answer_visible(batch: FirstBatch) -> Finding | None:
    place = batch.placement
    rows = [list(group) for _, group in groupby(batch.sights, lambda sight: sight.row)]
    if not rows or not all(any(sight.sees_target for sight in row) for row in rows):
        return None
    if place and place.shift == 0 and place.matched < 0.99 * place.compared:
        return None  # denoising: some of the inputs are corrupted, and the rest are meant to show
    leaks = [sight for sight in batch.sights if sight.sees_target]
    beyond = any(sight.sees_past_target for sight in leaks)
    return finding(
        "answer-visible", "error",
        f"{len(leaks)} of {len(batch.sights)} probed predictions depend on the input that holds "
        f"their own target, such as id {leaks[0].target} at row {leaks[0].row}, position "
        f"{leaks[0].holder}. They see {'later inputs too' if beyond else 'nothing after it'}.",
        "the model can read the answer. The first loss looks normal, then perplexity falls towards "
        "1 while the model learns nothing.",
        "pass a causal mask (is_causal=True), pad convolutions on the left only, and run recurrent "
        "layers one way." if beyond else
        "move the mask or the padding back by one: position t may see inputs up to t, as with "
        "triu(diagonal=1).",
    )  # fmt: skip


def labels_misaligned(batch: FirstBatch) -> Finding | None:
    """A healthy prediction ends just before its target. A fixed larger gap is a shift."""
    sights = batch.sights
    lost = [s for s in sights if s.gap is None or (s.gap > 1 and not s.sees_target)]
    steady = len({s.gap for s in sights}) == 1 and sights[0].gap is not None
    elsewhere = [s for s in lost if s.gap is None]
    if not batch.from_loss or steady or not sights:
        return None
    if len(lost) < len(sights) and 2 * len(elsewhere) < len(sights):
        return None
    one = (elsewhere or lost)[0]
    source = f"row {one.strongest_row}" if one.gap is None else f"positions up to {one.last_seen}"
    return finding(
        "labels-misaligned", "warning",
        f"{len(lost)} of {len(sights)} probed predictions do not see the text before their target. "
        f"The one for id {one.target}, at row {one.row} and position {one.holder}, reads {source}.",
        "predictions meet other positions' targets, so the model can learn only token frequencies.",
        "flatten the logits and the labels in the same order: both batch-major or both time-major, "
        "with the rows sorted alike.",
    )  # fmt: skip


def labels_shifted_twice(batch: FirstBatch) -> Finding | None:
    if (place := batch.placement) is None:
        return None
    gaps = {s.gap for s in batch.sights} or {place.shift if place.slack in (0, 1) else None}
    gap = gaps.pop()
    if gaps or gap is None or gap < 2:
        return None
    return finding(
        "labels-shifted-twice", "warning",
        f"{place.matched:,} of {place.compared:,} scored targets are the input {gap} positions "
        f"ahead. For example inputs {place.ids} have targets {place.targets}.",
        "the labels were shifted more than once. The model will learn to skip a token: the loss "
        "stays high, and generated text is garbled.",
        SHIFT_ONCE,
    )  # fmt: skip


def padding_scored(batch: FirstBatch) -> Finding | None:
    if batch.padding is None or batch.totals is None:
        return None
    return finding(
        "padding-scored", "warning",
        f"{batch.padding.count:,} of {batch.totals.tokens:,} scored targets are id "
        f"{batch.padding.id}, in runs at the ends of rows.",
        "padding counts in the loss. It is easy to predict, so perplexity will read too low.",
        "set the labels to -100 where the attention mask is 0, or pass the pad id as ignore_index.",
    )  # fmt: skip


def eos_never_scored(batch: FirstBatch) -> Finding | None:
    if (eos := batch.unscored_eos) is None:
        return None
    return finding(
        "eos-never-scored", "warning",
        f"end of text (id {eos.id}) follows scored text {eos.count:,} times but is never scored.",
        "the model will not learn to stop. This happens when padding has the same id and is "
        "masked by that id.",
        "mask the labels by the attention mask, or give padding an id of its own.",
    )  # fmt: skip


def loss_scale(batch: FirstBatch) -> Finding | None:
    """Auxiliary terms can scale a loss by anything, so only a recognised count is a finding."""
    if not batch.loss or batch.totals is None or not batch.totals.tokens:
        return None
    tokens, divisor = batch.totals.tokens, batch.own_nats / batch.loss
    for name, count in ({"nothing": 1} | batch.wrong_counts).items():
        off = abs(math.log(count / tokens))
        if off > 0.05 and divisor > 0 and abs(math.log(divisor / count)) < min(0.03, off / 20):
            how = (
                "the sum over tokens" if count == 1 else f"their sum divided by {count:,} ({name})"
            )
            return finding(
                "loss-scale", "warning",
                f"the step's loss is {batch.loss:,.2f}, where the mean over its {tokens:,} scored "
                f"tokens is {batch.own_nats / tokens:.2f}. It is {how}.",
                "the gradient's size will change with the batch and its padding, and the loss "
                "cannot be read as a perplexity.",
                'divide once, by the number of scored tokens, as reduction="mean" does.',
            )  # fmt: skip
    return None


def vocab_mismatch(batch: FirstBatch) -> Finding | None:
    head, size = batch.vocab_size, batch.tokenizer_size
    if head is None or batch.totals is None:
        return None
    if size and size > head:
        seen = f"the tokenizer has {size:,} ids, and the head only {head:,}."
    elif size and batch.largest_target >= size:
        seen = f"id {batch.largest_target:,} is a target, and the tokenizer has only {size:,} ids."
    elif size and head > max(1.3 * size + 128, 1 << (size - 1).bit_length()):
        seen = f"the head has {head:,} classes, far more than the tokenizer's {size:,} ids."
    elif batch.declared_vocab and batch.declared_vocab > head:
        seen = f"vocab_size is {batch.declared_vocab:,}, and the head has {head:,} classes."
    else:
        return None
    return finding(
        "vocab-mismatch", "warning", seen,
        "the tokenizer is not the model's, or gained tokens that the model did not.",
        "use the model's own tokenizer, and after adding tokens resize the embedding and the head.",
    )  # fmt: skip
