"""From every rank's evidence to one report, with each cause once and none of its echoes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ppl_callbacks.findings import Finding, Report, finding
from ppl_callbacks.step_zero.evidence.first_batch import FirstBatch
from ppl_callbacks.step_zero.rules import causes, verdict

CODES = (
    "loss-too-low", "loss-too-high", "labels-not-shifted", "answer-visible", "wrong-loss-input",
    "ids-out-of-range", "non-finite", "labels-shifted-twice", "labels-misaligned", "rows-mixed",
    "targets-unmasked", "padding-scored", "eos-never-scored", "no-targets", "loss-scale",
    "logits-too-wide", "vocab-mismatch", "pretrained-at-chance", "ranks-share-data",
)  # fmt: skip

Rule = Callable[[FirstBatch], Finding | None]

# In each group the first rule to fire is the cause, and the later ones would be its echoes.
SPOILS_ALL: list[Rule] = [causes.ids_out_of_range, causes.non_finite, causes.wrong_loss_input]
SPOILS_THE_LOSS: list[list[Rule]] = [
    [
        causes.classes_scrambled,
        causes.targets_unmasked,
        causes.labels_not_shifted,
        causes.answer_visible,
        causes.rows_mixed,
        causes.labels_misaligned,
        causes.labels_shifted_twice,
    ],
    [causes.padding_scored, causes.eos_never_scored],
    [causes.vocab_mismatch],
]


def no_targets(ranks: Sequence[FirstBatch]) -> Finding | None:
    if not all(rank.totals is not None and rank.totals.tokens == 0 for rank in ranks):
        return None
    return finding(
        "no-targets", "warning", "every target in the first batch is ignored.",
        "this batch teaches nothing, and its mean loss is NaN.",
        "check the code that masks the labels, and that truncation leaves some of each answer.",
    )  # fmt: skip


def ranks_share_data(ranks: Sequence[FirstBatch]) -> Finding | None:
    digests = [rank.digest for rank in ranks]
    same = [i for i, digest in enumerate(digests) if digest and digests.count(digest) > 1]
    if not same:
        return None
    return finding(
        "ranks-share-data", "warning",
        f"{len(same)} of {len(ranks)} data-parallel ranks, such as {same[:4]}, have the same first "
        "batch as another.",
        "they repeat each other's work, so the batch is smaller than it seems. Lightning does not "
        "shard an IterableDataset.",
        "split the dataset by rank, or seed its sampling by rank.",
    )  # fmt: skip


def judge(ranks: Sequence[FirstBatch], step: int = 0, ignore: Collection[str] = ()) -> Report:
    def first(rules: list[Rule]) -> Finding | None:
        for rule in rules:
            for number, rank in enumerate(ranks):
                if found := rule(rank):
                    where = f"Seen: on rank {number}, " if len(ranks) > 1 else "Seen: "
                    return replace(found, message=found.message.replace("Seen: ", where, 1))
        return None

    start = verdict.Start.of(ranks)
    spoiler = first(SPOILS_ALL) or no_targets(ranks)
    found = [spoiler]
    if spoiler is None or spoiler.code in ignore:
        found = [first(group) for group in SPOILS_THE_LOSS]
        if start is not None:
            found += [None if any(found) else verdict.pretrained_at_chance(start)]
            found += [verdict.logits_too_wide(start)]
        found += [first([causes.loss_scale]), ranks_share_data(ranks)]
    if start is not None:
        found += [verdict.loss_too_low(start), verdict.loss_too_high(start)]

    named = [f for f in found if f is not None]
    reasons = {code: why for rank in reversed(ranks) for code, why in rank.not_checked.items()}
    settled = {*ignore, *(f.code for f in named)}
    return Report(
        step,
        start.figures() if start else {},
        tuple(_with_silencer(f) for f in named if f.code not in ignore),
        {code: reasons[code] for code in CODES if code in reasons and code not in settled},
    )


def _with_silencer(found: Finding) -> Finding:
    if found.level == "note":
        return found
    silence = f'If this is meant: StepZeroCheck(ignore=["{found.code}"]).'
    return replace(found, message=f"{found.message}\n{silence}")
