"""From a step's notes to its plan. This reads values on the CPU, so it costs a host sync."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture import plan, weights
from ppl_callbacks.capture.choose import Choice, Chooser
from ppl_callbacks.capture.lessons import Lessons
from ppl_callbacks.capture.networks import Networks
from ppl_callbacks.capture.notes import Call, Step
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.replay import Unfollowed
from ppl_callbacks.capture.scores import Captured, per_target
from ppl_callbacks.capture.tape import Node
from ppl_callbacks.totals import IGNORE_INDEX


@dataclass(slots=True)
class Batch:
    """A step's batch, with what the caller knows and wants of it."""

    value: Any
    rows_hint: int | None = None  # the loader's batch size
    several_loaders: bool = False  # whether it holds one batch of each
    wants_batch_rows: bool = False  # which row of the batch each scored row is


def settle(
    step: Step,
    calls: list[Call],
    batch: Batch,
    networks: Networks,
    lessons: Lessons,
    before_backward: bool,
) -> tuple[Choice | None, Captured | Refusal]:
    """`calls` are those that could count: recorded, trained on, or in evaluation all."""
    if not calls:
        logged = any(networks.could_be_head(call.classes) for call in step.calls)
        return None, Refusal.NOT_TRAINED if logged else Refusal.NO_LOSS
    ids = plan.batch_ids(batch.value, batch.several_loaders)
    chooser = Chooser(step, list(ids.values()), networks, lessons)
    ends: list[list[Node]] = [step.roots] if before_backward else []
    choice: Choice | Refusal
    if calls[0].node is None:
        ends, choice = [], chooser.recorded({call: _weighted(call, None) for call in calls})
    elif not step.training and (refusal := lessons.refusal_for(calls)):
        return None, refusal
    else:
        own = calls if step.training else chooser.own_calls(calls)
        if isinstance(own, Refusal):
            return None, own
        try:
            ends = ends if step.training else lessons.ends(step, own)
            choice = _choose(step, own, ends, chooser, bool(ids))
        except Unfollowed:
            return None, Refusal.UNFOLLOWED
    if isinstance(choice, Refusal):
        return None, choice
    if ends and not step.training:  # without the sums of the calls that turned out not to count
        ends = lessons.ends(step, choice.calls)
    places = {node: i for i, node in enumerate(weights.nodes_of(step))}
    in_parts = lessons.most_parts > 1 and all(map(lessons.counted_here, choice.calls))
    made = plan.make(
        choice, step, calls, ids, tuple(tuple(places[node] for node in end) for end in ends),
        must_agree=not (step.training or _are_picks(choice) or in_parts),
        rows_hint=batch.rows_hint, with_batch_rows=batch.wants_batch_rows,
    )  # fmt: skip
    references = made.references(step, calls, batch.value)
    assert references is not None
    return choice, Captured(step, calls, made, references)


def _choose(
    step: Step, calls: list[Call], ends: list[list[Node]], chooser: Chooser, batch_has_ids: bool
) -> Choice | Refusal:
    found: dict[Call, Tensor | None] = dict.fromkeys(calls)
    if step.training and not ends:
        found = dict(zip(calls, weights.from_gradients(step, calls), strict=True))
    for end in reversed(ends):
        [gradients] = weights.from_sums([(step, calls, end)])
        found |= {c: g for c, g in zip(calls, gradients, strict=True) if g is not None}
    unsummed = [c for c in calls if found[c] is None and c.node and not c.node.scalar]
    followed = [call for call in calls if call not in unsummed]
    if not followed:
        return Refusal.UNFOLLOWED
    choice = chooser.choose({call: _weighted(call, found[call]) for call in followed})
    if isinstance(choice, Refusal):
        unknown = any(call.refusal == Refusal.UNKNOWN_FUSED for call in calls)
        return Refusal.UNKNOWN_FUSED if unknown else Refusal.UNFOLLOWED if unsummed else choice
    if not batch_has_ids and all(call.sign < 0 for call in choice.calls):
        return Refusal.SAMPLED  # log-probabilities of text that the step itself has made
    return choice


def _weighted(call: Call, gradient: Tensor | None) -> Tensor:
    """A call's targets on the CPU, without those that have no weight unless none has any."""
    targets = call.targets
    if gradient is not None:
        weight = per_target(call, gradient[None])[0]
        kept = targets.where((weight != 0) & ~weight.isnan(), IGNORE_INDEX)
        targets = torch.where((kept >= 0).any(), kept, targets)
    return (targets if call.pick is None else call.pick.put_back(targets, IGNORE_INDEX)).cpu()


def _are_picks(choice: Choice) -> bool:
    """Whether one loop picks its targets out of the batch, a domain at a time."""
    calls = choice.calls
    return all(call.pick is not None for call in calls) and len({c.site for c in calls}) == 1
