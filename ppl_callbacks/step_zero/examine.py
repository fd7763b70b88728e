"""Filling in a `FirstBatch` from a surveyed step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.alarms.seen import entropy
from ppl_callbacks.capture.calls import total
from ppl_callbacks.capture.layout import Alignment, align, arrange, as_rows
from ppl_callbacks.capture.scores import batch_tensors
from ppl_callbacks.capture.steps import Step
from ppl_callbacks.capture.survey import Survey
from ppl_callbacks.step_zero.evidence import padding
from ppl_callbacks.step_zero.evidence.first_batch import (
    FROM_LAYOUT,
    FROM_LOGITS,
    FirstBatch,
    Placement,
)
from ppl_callbacks.step_zero.evidence.split import Split
from ppl_callbacks.step_zero.probe.paths import probe
from ppl_callbacks.step_zero.subject import Subject
from ppl_callbacks.tensors import mix
from ppl_callbacks.totals import Totals


def examine(
    found: FirstBatch,
    step: Step,
    survey: Survey,
    batch: Any,
    specials: Mapping[str, set[int]],
    sharded: bool,
) -> None:
    """`specials` has the known "pad" and "eos" ids."""
    subject = Subject.of(step, survey)
    _add_totals(found, subject)
    if not subject.scored.any() or found.strays:
        return
    ties = align(subject.parts, [lookup.ids for lookup in subject.lookups])
    best = probe(found, subject, ties, isinstance(batch, Mapping), sharded)
    _add_split(found, subject, best)
    _add_layout(found, subject, best, batch, specials, step.spliced)


def _add_totals(found: FirstBatch, subject: Subject) -> None:
    calls, targets = subject.calls, torch.cat(subject.parts)
    nats = [float(total([call])[0]) for call in calls]
    found.totals = Totals(sum(nats), int(subject.scored.sum()))
    found.vocab_size = calls[0].classes
    own = [detail.own_loss if detail else None for detail in subject.details]
    found.own_nats = sum(n if o is None else o for n, o in zip(nats, own, strict=True))
    found.broken = sum(detail.profile.broken for detail in subject.details if detail)
    found.probabilities = all(detail and detail.profile.probabilities for detail in subject.details)
    found.unnormalised = bool(subject.survey.unnormalised & subject.keys)
    if found.totals.tokens:
        found.largest_target = int(targets.max())
        found.entropy = entropy(targets[subject.scored].bincount())
        seen = torch.cat([targets, *(lookup.ids.flatten().long() for lookup in subject.lookups)])
        found.digest = int(mix(seen + (torch.arange(len(seen)) << 32)).sum())


def _add_split(found: FirstBatch, subject: Subject, best: Alignment | None) -> None:
    calls = zip(subject.calls, subject.details, strict=True)
    if not all(detail or not call.targets.numel() for call, detail in calls):
        found.skip("the logits were not seen: the loss is fused or compiled", *FROM_LOGITS)
        return
    targets = torch.cat(subject.parts)
    novel = targets != targets.roll(1)
    if best is not None and best.shift > 0:
        novel[subject.cells(best)] = best.at(best.shift - 1) != best.targets
    splits = [
        Split.of(detail.profile, call.targets.cpu() >= 0, flags)
        for call, detail, flags in zip(
            subject.calls, subject.details, subject.per_call(novel), strict=True
        )
        if detail
    ]
    found.split = Split.total(splits)


def _add_layout(
    found: FirstBatch,
    subject: Subject,
    best: Alignment | None,
    batch: Any,
    specials: Mapping[str, set[int]],
    spliced: bool,
) -> None:
    targets = torch.cat(subject.parts)
    ids = subject.lookups[best.source if best else -1].ids if subject.lookups else None
    if ids is not None and ids.numel() == len(targets) and (best is None or best.shift == 0):
        found.visible = padding.visible_targets(ids.flatten().long(), targets)
    pad_ids, grid = set(specials["pad"]), None
    if best is None:
        why = "the targets are not among the inputs" if subject.lookups else "no embedding was seen"
        found.skip(why, *FROM_LAYOUT, *(() if subject.lookups else ("targets-unmasked",)))
        if ids is not None and ids.ndim == 2 and ids.numel() == len(targets):
            grid = arrange(subject.parts, len(ids), "rows")
    else:
        grid, found.placement = best.targets, _placement(best, spliced)
        real = padding.real_cells(best.ids, _masks(batch, best))
        masked_ids = set() if real is None else {int(best.ids[~real][0])}
        pad_ids |= masked_ids
        # A real token with the padding's id is an end of text, even if nobody told us its id.
        if eos_ids := specials["eos"] or masked_ids:
            found.unscored_eos = padding.unscored_ends(best, eos_ids, real)
        else:
            found.skip("pass tokenizer= to name the end-of-text id", "eos-never-scored")
    if grid is None:
        found.skip("the targets' rows are not known", "padding-scored")
    else:
        found.padding = padding.scored_padding(grid, pad_ids)
        rows, length = grid.shape
        found.wrong_counts |= {"the number of rows": rows, "the length of a row": length}
        found.wrong_counts["all positions, scored or not"] = rows * length
        if rows > 2:  # a half is more often a weight
            found.wrong_counts["the tokens, and then the rows"] = rows * int((grid >= 0).sum())
        if best is not None:
            found.wrong_counts["all input tokens"] = best.ids.numel()


def _placement(best: Alignment, spliced: bool) -> Placement:
    scored = best.targets >= 0
    row = int(best.compared.sum(1).argmax())
    columns = best.compared[row].nonzero().flatten()[:4]
    return Placement(
        shift=best.shift,
        slack=best.ids.shape[1] - best.targets.shape[1],
        matched=best.count(best.shift),
        compared=int(best.compared.sum()),
        matched_next=best.count(1),
        scattered=bool((scored[:, 1:] & ~scored[:, :-1]).sum() > 0.4 * scored.sum()),
        spliced=spliced,
        ids=best.at(0)[row, columns].clamp(min=-1).tolist(),
        targets=best.targets[row, columns].tolist(),
    )


def _masks(batch: Any, best: Alignment) -> list[Tensor]:
    """The batch's 0/1 tensors that cover the embedded ids, which may lack a last column."""
    rows, length = best.ids.shape
    grids = [as_rows(t, best.axis) for _, t in batch_tensors(batch) if t.ndim == 2 and t.numel()]
    fitting = [
        g[:, :length].cpu() for g in grids if g.shape in ((rows, length), (rows, length + 1))
    ]
    return [grid for grid in fitting if ((grid == 0) | (grid == 1)).all()]
