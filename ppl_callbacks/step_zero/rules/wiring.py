"""Rules about what a prediction can see."""

from __future__ import annotations

from ppl_callbacks.step_zero.evidence import dependence
from ppl_callbacks.step_zero.evidence.dependence import Leak, Reach, RowUse
from ppl_callbacks.step_zero.evidence.placement import Placement, placement
from ppl_callbacks.step_zero.rule import Fault, rule
from ppl_callbacks.step_zero.rules.labels import CHAIN, NEARLY_ALL


@rule("answer-visible", "error", needs=(dependence.leak, placement), echo_of=CHAIN)
def answer_visible(leak: Leak, place: Placement) -> Fault | None:
    denoises = place.shift == 0 and place.matched < NEARLY_ALL * place.compared
    if not leak.cells or denoises:
        return None
    cell, later = leak.cells[0], leak.reads_later_inputs
    fix = "move the mask or the padding back by one: position t may see only inputs up to t."
    if len(leak.cells) < leak.tried:
        fix = (
            "make the mask causal at every position, also within blocks. If a prefix is meant to "
            "be read both ways, do not score it."
        )
    elif later:
        fix = (
            "pass a causal mask (is_causal=True), pad convolutions on the left only, and run "
            "recurrent layers one way."
        )
    return Fault(
        f"{len(leak.cells)} of {leak.tried} predictions that were tried depend on the input that "
        f"holds their own target, such as id {cell.target} at row {cell.row}, position "
        f"{cell.holder}. They see {'later inputs too' if later else 'nothing after it'}.",
        "the model can read the answer. The first loss may look normal. Then perplexity falls "
        "towards 1 while the model learns nothing.",
        fix,
    )


@rule("rows-mixed", "warning", needs=(dependence.rows_apart,), echo_of=CHAIN)
def rows_mixed(use: RowUse) -> Fault | None:
    if not (use.own_row and use.other_rows):
        return None
    return Fault(
        "a prediction depends on the inputs of other rows of the batch.",
        "the model mixes along the batch axis, so its result depends on which rows meet. It may "
        "not be looking along time at all.",
        "check batch_first in attention and recurrent layers, any view or reshape that stands for "
        "a transpose, and batch normalisation.",
    )


@rule("documents-leak", "warning", needs=(dependence.earlier_documents,), echo_of=CHAIN)
def documents_leak(reach: Reach | None) -> Fault | None:
    if reach is None:
        return None
    return Fault(
        f"by {reach.declared_by or 'the batch'}, a new document starts at position "
        f"{reach.boundary} "
        f"of row {reach.cell.row}. Its prediction of position {reach.cell.holder} depends on the "
        "documents before it.",
        "packed documents read each other, so the model learns from context that it will not have.",
        "use an attention that honours the boundaries, such as FlashAttention or a block-diagonal "
        "mask. In transformers, pass position_ids and use_cache=False, and no attention_mask.",
    )


@rule(
    "padding-attended",
    "warning",
    needs=(dependence.left_padding,),
    echo_of=(*CHAIN, "padding-scored"),
)
def padding_attended(reach: Reach | None) -> Fault | None:
    if reach is None:
        return None
    return Fault(
        f"row {reach.cell.row} begins with {reach.boundary} padding tokens, and its prediction of "
        f"position {reach.cell.holder} depends on them.",
        "the model reads the padding, so its result depends on how long the other rows are.",
        "pass an attention mask that is 0 on the padding, or pad on the right.",
    )
