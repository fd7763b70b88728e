"""Steps' scores, laid out in rows. Many steps are worked on at once, with no host sync."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture import tape, weights
from ppl_callbacks.capture.layout import OUTSIDE, arrange, shifted
from ppl_callbacks.capture.notes import Call, Step
from ppl_callbacks.capture.plan import PartPlan, Path, Plan
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.replay import Unfollowed
from ppl_callbacks.totals import IGNORE_INDEX

SAME_NATS = 1e-5  # two calls on the same logits agree to this
LEAST_NLL = -0.01  # a mean below this is no NLL, however it was rounded


@dataclass(slots=True)
class Captured:
    """A step and the plan that it fits. Making `Scores` of it can wait."""

    step: Step
    calls: list[Call]
    plan: Plan
    references: list[Any]
    batch: int = 0  # the caller's number for it

    @property
    def cells(self) -> int:
        return sum([call.cells for call in self.calls])

    def in_full(self) -> Captured:
        return self


@dataclass(frozen=True)
class Skipped:
    """A training step that took a loss and made no backward pass, as behind a guard for NaN."""

    nats: Tensor


@dataclass(frozen=True, slots=True)
class Span:
    """Some consecutive rows of `Scores`, and where in which batch they came from."""

    batch: int
    rows: int
    path: Path | None = None  # None if they are not known to be the batch's rows, in order
    first: int = 0


@dataclass
class Scores:
    """What some steps scored. All grids are `(rows, length)`."""

    targets: Tensor  # -100 where nothing was scored
    nats: Tensor  # 0 there. Unless `per_token`, a step's total is shared out evenly
    inputs: Tensor | None  # the id before each target, where that is known
    vocab_size: int
    per_token: bool
    in_rows: bool  # whether each row is one sequence; if not, a step has just one
    spans: list[Span]


@dataclass
class Verdicts:
    """For each of some batches, on the device: its `Refusal` or 0, and whether its rows moved."""

    batches: list[int]
    refusals: Tensor
    reordered: Tensor


def score(steps: Sequence[Captured]) -> tuple[list[Scores], list[Verdicts]]:
    """A refused step's rows are there too, with nothing scored."""
    alike: dict[Hashable, list[Captured]] = {}
    for one in steps:
        ids = [x if x is None else x.shape for pair in one.references for x in pair]
        alike.setdefault((one.plan, *map(_form_of, one.calls), *ids), []).append(one)
    stacks = [Stack(group) for group in alike.values()]
    return [found for stack in stacks for found in stack.scores], [s.verdicts for s in stacks]


def _form_of(call: Call) -> Hashable:
    """What must be equal in the calls of a `Stack`, beyond their signature."""
    results = (call.node.value, call.node.gradient) if call.node else ()
    shapes = tuple([x.shape for x in (call.targets, call.nats, *results) if x is not None])
    return shapes, call.cells, call.reduction, call.lag, call.refusal, call.must_score_all


def joined(many: Sequence[Scores]) -> Iterator[Scores]:
    """The same rows in fewer `Scores`, padded to at most twice their length."""
    groups: dict[Hashable, list[Scores]] = {}
    for scores in many:
        kind = (scores.per_token, scores.in_rows, scores.inputs is None, scores.vocab_size)
        groups.setdefault((scores.targets.shape[1].bit_length(), *kind), []).append(scores)
    for group in groups.values():
        if len(group) == 1:
            yield group[0]
            continue
        length = max(scores.targets.shape[1] for scores in group)
        grids: dict[str, Any] = {}
        for name, filler in (("targets", IGNORE_INDEX), ("nats", 0), ("inputs", OUTSIDE)):
            if getattr(group[0], name) is not None:
                parts = [getattr(scores, name) for scores in group]
                grids[name] = torch.cat([_widened(x, 0, length, filler) for x in parts])
        yield replace(group[0], **grids, spans=[span for scores in group for span in scores.spans])


def _widened(grid: Tensor, left: int, length: int, filler: float) -> Tensor:
    right = length - left - grid.shape[-1]
    return F.pad(grid, (left, right), value=filler) if left or right else grid


def token_weights(steps: Sequence[Captured]) -> list[list[list[Tensor | None]]]:
    """For each sum that must agree, each step and each call: the gradient of its result."""
    first = steps[0]
    if first.step.training and not first.plan.ends:
        return [[weights.from_gradients(one.step, one.calls) for one in steps]]
    if len(steps) > 1 and all(tape.weighs_all_alike(one.step.tape) for one in steps):
        return [gradients * len(steps) for gradients in token_weights(steps[:1])]
    nodes = [weights.nodes_of(one.step) for one in steps] if first.plan.ends else []
    return [
        weights.from_sums(
            [
                (one.step, one.calls, [made[i] for i in end])
                for one, made in zip(steps, nodes, strict=True)
            ]
        )
        for end in first.plan.ends
    ]


def per_target(call: Call, weight: Tensor) -> Tensor:
    """`(steps, ...)` gradients of a call's result, as the weight of each target's NLL."""
    weight = weight.reshape(len(weight), -1)
    if call.refusal == Refusal.UNKNOWN_FUSED:  # its sign is unknown, and it may have a value a row
        fits = weight.shape[1] == len(call.targets)
        return weight.abs() if fits else weight.abs().sum(1, keepdim=True)
    weight = weight.roll(-1, 1) if call.lag else weight
    return weight if call.sign > 0 else -weight


class Stack:
    """Steps of one plan and one shape. Every tensor has the step as its first axis."""

    def __init__(self, steps: list[Captured]) -> None:
        self._steps, first = steps, steps[0]
        self._refusals = first.calls[0].targets.new_zeros(len(steps))
        self._reordered = self._refusals.bool()
        self._signs: dict[int, list[Tensor]] = {}  # for each sum: some weight up, some down
        try:
            self._weights = token_weights(steps)
        except Unfollowed:
            self._weights = []
            self._refusals += Refusal.UNFOLLOWED
        references = iter(zip(*(one.references for one in steps), strict=True))
        grids = [
            self._merged(group, [self._part(part, next(references)) for part in group])
            for group in first.plan.groups
        ]
        for up, down in self._signs.values():
            self._refuse(Refusal.PUSHES_DOWN, down if first.step.training else up & down)
        refused = (self._refusals != 0)[:, None, None]
        self.scores = [
            self._finished(group[0], grid, refused)
            for group, grid in zip(first.plan.groups, grids, strict=True)
        ]
        self.verdicts = Verdicts([one.batch for one in steps], self._refusals, self._reordered)

    def _refuse(self, refusal: Refusal, which: Tensor) -> None:
        self._refusals = self._refusals.maximum(which * int(refusal))

    def _call(self, index: int) -> tuple[Tensor, Tensor]:
        """One call's flat targets and nats, without the targets that have no weight."""
        calls = [one.calls[index] for one in self._steps]
        call = calls[0]
        targets, nats = (
            torch.stack(x) for x in zip(*((c.targets, c.nats) for c in calls), strict=True)
        )
        scored = targets >= 0
        if call.reduction != "none":
            nats = (nats if call.reduction == "mean" else nats / scored.sum(1))[:, None]
            self._refuse(Refusal.CHANGED, (scored & (nats < LEAST_NLL)).any(1))
        if call.must_score_all:
            self._refuse(Refusal.CHANGED, ~scored.all(1))
        if call.refusal is not None:
            holds = [scored.any() if c.only_if is None else c.only_if for c in calls]
            self._refuse(call.refusal, torch.stack(holds))
        kept = None
        for end, gradients in enumerate(self._weights):
            if all(step[index] is not None for step in gradients):
                weight = per_target(call, torch.stack([step[index] for step in gradients]))  # type: ignore[misc]
                up, down = (weight > 0) & scored, (weight < 0) & scored
                signs = [up.any(1), down.any(1)]
                before = self._signs.get(end)
                self._signs[end] = (
                    [a | b for a, b in zip(signs, before, strict=True)] if before else signs
                )
                # Dividing by no tokens gives NaN weights. Only a NaN loss is meant by them.
                now = up | down | (weight.isnan() & ~nats.isfinite() & scored)
                if kept is not None:
                    self._refuse(Refusal.SUMS_DISAGREE, (now != kept).any(1))
                kept = now if kept is None else kept
        if kept is not None:
            targets, scored = targets.where(kept, IGNORE_INDEX), kept
        nats = nats.where(scored, 0)
        if call.pick is not None:
            picks = [c.pick for c in calls if c.pick is not None]
            targets = torch.stack(
                [p.put_back(x, IGNORE_INDEX) for p, x in zip(picks, targets, strict=True)]
            )
            nats = torch.stack([p.put_back(x, 0) for p, x in zip(picks, nats, strict=True)])
        return targets, nats

    def _part(self, part: PartPlan, references: Sequence[Any]) -> list[Any]:
        """A part's targets, nats and inputs, as `(steps, rows, length)`."""
        flat_targets, flat_nats = zip(*map(self._call, part.calls), strict=True)
        if (layout := part.layout) is None:
            return [arrange(flat_targets, 1, "rows"), arrange(flat_nats, 1, "rows"), None]
        rows = len(references[0][0])
        targets, nats = (arrange(x, rows, layout.order) for x in (flat_targets, flat_nats))
        inputs = None
        if layout.shift is not None:
            ids = torch.stack([ids for ids, _ in references]).to(targets)
            differ, compared = _mismatches(targets, ids, layout.shift)
            self._refuse(Refusal.CHANGED, 2 * differ > compared + rows)  # one a row may be padding
            if layout.shift > 0:
                inputs = shifted(ids, layout.shift - 1, targets.shape[-1])
        if part.batch_rows is not None:
            ids = torch.stack([ids for _, ids in references]).to(targets)
            self._reordered = self._reordered | (
                _mismatches(targets, ids, part.batch_rows.shift)[0] > 0
            )
        return [targets, nats, inputs]

    def _merged(self, group: Sequence[PartPlan], grids: list[list[Any]]) -> list[Any]:
        """Parts on the same rows as one, in which a target that several score counts once."""
        if len(grids) == 1:
            return grids[0]
        shifts = [part.layout.shift if part.layout else None for part in group]
        starts = [
            shift - min(x or 0 for x in shifts) if shift is not None else 0 for shift in shifts
        ]
        length = max(start + grid[0].shape[-1] for start, grid in zip(starts, grids, strict=True))
        (targets, nats), *others = (
            (_widened(grid[0], start, length, IGNORE_INDEX), _widened(grid[1], start, length, 0))
            for start, grid in zip(starts, grids, strict=True)
        )
        for more_targets, more_nats in others:
            ours, theirs = targets >= 0, more_targets >= 0
            differ = ((nats - more_nats).abs() > SAME_NATS) | (targets != more_targets)
            self._refuse(Refusal.TWO_PASSES, (ours & theirs & differ).flatten(1).any(1))
            if self._steps[0].plan.must_agree:
                self._refuse(Refusal.SUMS_DISAGREE, (ours != theirs).flatten(1).any(1))
            targets, nats = targets.where(ours, more_targets), nats.where(ours, more_nats)
        whole = [grid[2] for grid in grids if grid[2] is not None and grid[2].shape[-1] == length]
        return [targets, nats, next(iter(whole), None)]

    def _finished(self, part: PartPlan, grid: list[Any], refused: Tensor) -> Scores:
        targets, nats, inputs = grid
        first, rows, place = self._steps[0], targets.shape[1], part.batch_rows
        calls = [first.calls[i] for group in first.plan.groups for p in group for i in p.calls]
        where = (place.path, place.first) if place else ()
        return Scores(
            targets.masked_fill(refused, IGNORE_INDEX).flatten(0, 1),
            nats.masked_fill(refused, 0).flatten(0, 1),
            None if inputs is None else inputs.flatten(0, 1),
            first.calls[part.calls[0]].classes,
            all(call.reduction == "none" for call in calls),
            part.layout is not None,
            [Span(one.batch, rows, *where) for one in self._steps],
        )


def _mismatches(targets: Tensor, ids: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """For each step: how many scored targets differ from the ids, and how many were compared."""
    expected = shifted(ids, shift, targets.shape[-1])
    compared = (targets >= 0) & (expected != OUTSIDE)
    return (compared & (expected != targets)).sum((1, 2)), compared.sum((1, 2))
