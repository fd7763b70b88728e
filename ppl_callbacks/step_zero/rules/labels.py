"""Rules about the labels: their shift, their order, and what they score."""

from __future__ import annotations

from ppl_callbacks.step_zero.evidence import dependence, padding, tokens
from ppl_callbacks.step_zero.evidence.dependence import Leak
from ppl_callbacks.step_zero.evidence.placement import Placement, scrambled, sure_placement
from ppl_callbacks.step_zero.rule import Fault, rule

NEARLY_ALL = 0.99  # of the targets. Fewer match in a denoising task, whose inputs are corrupted
SHIFT_ONCE = (
    "score logits[:, :-1] against labels[:, 1:], or shift the labels in the dataset. Shift in one "
    "place only: transformers' causal models shift `labels` themselves."
)
# One fault in how predictions meet targets sets off each later rule of this chain too.
CHAIN = (
    "labels-misaligned", "targets-unmasked", "labels-not-shifted", "answer-visible", "rows-mixed",
)  # fmt: skip


@rule("labels-misaligned", "warning", needs=(scrambled,))
def classes_scrambled(is_scrambled: bool) -> Fault | None:
    if not is_scrambled:
        return None
    return Fault(
        "the class scores of each prediction come from many different positions.",
        "the logits were reshaped where they had to be transposed, so each target meets noise.",
        "use logits.transpose(1, 2) or logits.flatten(0, 1), not view(batch, V, -1).",
    )


@rule(
    "targets-unmasked", "warning", needs=(padding.visible_targets,),
    may_use=(sure_placement, dependence.leak), echo_of=CHAIN,
)  # fmt: skip
def targets_unmasked(
    visible: padding.Visible | None, place: Placement | None, leak: Leak | None
) -> Fault | None:
    if visible:
        count, total = visible.count, visible.tokens
        beside = f"though others are hidden by id {visible.mask_id}"
    elif place and place.strewn and place.shift == 0 and leak and leak.cells:
        count, total, beside = place.matched, place.compared, "and none is hidden"
    else:
        return None
    return Fault(
        f"{count:,} of {total:,} scored targets are the input at their own position, {beside}.",
        "a masked model is scored on tokens that it can see. Copying them hides the real loss.",
        "mask the chosen inputs, and set every other label to -100.",
    )


@rule(
    "labels-not-shifted",
    "error",
    needs=(sure_placement,),
    may_use=(dependence.leak,),
    echo_of=CHAIN,
)
def labels_not_shifted(place: Placement, leak: Leak | None) -> Fault | None:
    in_place = place.shift == 0 and place.slack in (0, 1)
    if leak is None:  # then the ids alone must tell
        unshifted, unsure = in_place, place.spliced
    else:
        all_leak = len(leak.cells) == leak.tried
        if (traced := place.at_own_position) is None:
            traced = leak.reads_it_most and place.slack >= place.shift
        unshifted, unsure = all_leak and (in_place or traced), False
    if not (unshifted or place.fed) or place.matched < NEARLY_ALL * place.compared:
        return None
    if place.fed:
        return Fault(
            "the model is given the targets as an input, and each prediction reads its own. For "
            f"example ids {place.targets}.",
            "the model will learn to copy them, and perplexity will fall towards 1.",
            "give the model only the tokens before each target. A decoder's input is the targets "
            "moved one place to the right, after a start token.",
        )
    return Fault(
        f"{place.matched:,} of {place.compared:,} scored targets equal the input token at the "
        f"prediction's own position. For example ids {place.targets}.",
        "the labels were not shifted. The model will learn to copy its input, and perplexity will "
        "fall towards 1." + " That is, unless the network shifts its inputs itself." * unsure,
        SHIFT_ONCE,
        "warning" if unsure else None,
    )


@rule("labels-misaligned", "warning", needs=(dependence.traced_gap,), echo_of=CHAIN)
def labels_misaligned(gap: int | None) -> Fault | None:
    if gap is not None:
        return None
    return Fault(
        "the predictions that were tried do not read the text just before their targets.",
        "predictions meet other positions' targets, so the model can learn only token frequencies.",
        "flatten the logits and the labels in the same order: both batch-major or both time-major, "
        "with the rows sorted alike.",
    )


@rule(
    "labels-shifted-twice",
    "warning",
    needs=(sure_placement,),
    may_use=(dependence.gap,),
    echo_of=CHAIN,
)
def labels_shifted_twice(place: Placement, gap: int | None) -> Fault | None:
    gap = gap or (place.shift if place.slack in (0, 1) else 1)
    if gap < 2:
        return None
    return Fault(
        f"{place.matched:,} of {place.compared:,} scored targets are the input {gap} positions "
        f"ahead. For example inputs {place.ids} have targets {place.targets}.",
        "the labels were shifted more than once. The model will learn to skip a token: the loss "
        "stays high, and generated text is garbled.",
        SHIFT_ONCE,
    )


@rule("padding-scored", "warning", needs=(padding.scored_filler,), echo_of=("ids-misread",))
def padding_scored(filler: padding.ScoredFiller | None) -> Fault | None:
    if filler is None:
        return None
    where, what, fix = {
        "runs": (
            "in runs at the ends of rows", "padding",
            "set the labels to -100 where the attention mask is 0. If it is 1 there, the token is "
            "being added to the text more than once.",
        ),
        "one a row": (
            "the first padding token of each row", "padding",
            "shift the mask with the labels: use attention_mask[:, 1:], or positions < length.",
        ),
        "placeholder": (
            "a special token that comes in runs", "the placeholder of an image or a sound",
            "set the labels to -100 wherever the input is that id.",
        ),
    }[filler.kind]  # fmt: skip
    return Fault(
        f"{filler.count:,} scored targets are id {filler.id}, {where}.",
        f"{what} counts in the loss, so the model trains on it and perplexity is not the text's.",
        fix,
    )


@rule(
    "reply-mask-off", "warning", needs=(tokens.replies,), echo_of=("labels-shifted-twice", *CHAIN)
)
def reply_mask_off(replies: tokens.Replies) -> Fault | None:
    if replies.found and not replies.scored:
        return Fault(
            f"by the chat template the batch has {replies.found:,} replies, and none is scored.",
            "the model is trained on the prompts, and not on what it should answer.",
            "set the labels of the prompt to -100, and keep those of the reply.",
        )
    if replies.scored and 2 * replies.late > replies.scored:
        first = "token is" if replies.skipped == 1 else f"{replies.skipped} tokens are"
        return Fault(
            f"in {replies.late:,} of {replies.scored:,} scored replies, the first {first} not "
            "scored.",
            "the model is never taught how to begin an answer.",
            "too many labels are -100. Measure the prompt after applying the chat template. If you "
            "shift the labels yourself, mask one position fewer.",
        )
    return None


@rule(
    "eos-never-scored",
    "warning",
    needs=(padding.unscored_stop,),
    may_use=(tokens.unended_replies,),
    echo_of=("padding-scored", "reply-mask-off"),
)
def eos_never_scored(
    stop: padding.UnscoredStop | None, unended: tokens.Unended | None
) -> Fault | None:
    if unended and not stop:
        return Fault(
            f"{unended.rows:,} rows end in a scored reply with no {unended.name} after it, and no "
            "stop token is scored anywhere.",
            "the model will not learn to stop.",
            "apply the chat template to the whole conversation, with the reply in it.",
        )
    if stop is None:
        return None
    cause, fix = "The mask ends just before it.", "score the token that ends each reply or text."
    if stop.is_padding:
        cause = "Padding has the same id, and masking by that id hides both."
        fix = "mask the labels by the attention mask, or give padding an id of its own."
    return Fault(
        f"a stop token (id {stop.id}) follows scored text {stop.count:,} times but is never "
        "scored.",
        f"the model will not learn to stop. {cause}",
        fix,
    )
