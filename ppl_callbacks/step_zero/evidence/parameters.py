"""Whether the parameters that should learn can: their gradients, optimizers and frozen rows."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.step_zero.evidence.loss import start
from ppl_callbacks.step_zero.evidence.rows_of_tables import untrained_rows
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.probe.recall import Question
from ppl_callbacks.step_zero.probe.usage import Usage


def _with_gradient(step: ExaminedStep) -> dict[str, Tensor]:
    named = step.setting.model.named_parameters()
    found: dict[str, Tensor] = {name: p for name, p in named if p.grad is not None}
    if found:
        return found
    if not step.settled.step.ran_backward:
        raise Missing("the step made no backward pass", "batch")
    if not step.look.update_follows:  # FSDP keeps them to itself while it accumulates
        raise Missing("the gradients are still being accumulated", "gradients")
    raise Missing(
        "no parameter has a gradient at the update: zero_grad() came first, or DeepSpeed keeps them"
    )


def _held(optimizers: Iterable[Any]) -> dict[int, Tensor]:
    groups = [group for x in optimizers for group in getattr(x, "param_groups", ())]
    return {id(p): p for group in groups for p in group["params"]}


@dataclass(frozen=True)
class Unheld:
    """The parameters that get a gradient and are in no optimizer, out of all that get one."""

    names: list[str]
    of: int
    strangers: int  # tensors that an optimizer holds and the model lacks


def unheld(step: ExaminedStep) -> Unheld:
    trained, held = _with_gradient(step), _held(step.setting.optimizers())
    if not held:
        raise Missing("no optimizer was given")
    left = {name: p for name, p in trained.items() if id(p) not in held}
    if left and not step.setting.has_all_optimizers:
        held |= _held(x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))
        left = {name: p for name, p in left.items() if id(p) not in held}
    own = set(map(id, step.setting.model.parameters()))
    strangers = [p for key, p in _held(step.setting.optimizers()).items() if key not in own]
    if left and strangers:
        # Master weights are wider, or elsewhere, or are handed the gradients before the update.
        sample = next(iter(left.values()))
        masters = [
            p for p in strangers
            if p.grad is not None or p.itemsize > sample.itemsize or p.device != sample.device
        ]  # fmt: skip
        share = sum(p.numel() for p in left.values()) // step.setting.ranks.size  # of one rank
        if masters and sum(p.numel() for p in masters) >= share:
            left = {}
        elif sum(p.numel() for p in strangers) >= share and not step.look.update_follows:
            raise Missing("the gradients are still being accumulated", "gradients")
    return Unheld(list(left), len(trained), len(strangers))


def cut_off(step: ExaminedStep) -> list[str]:
    """The trainable parameters that went into the predictions and got no gradient."""
    trained, model, held = (
        _with_gradient(step),
        step.setting.model,
        _held(step.setting.optimizers()),
    )
    # One that no optimizer holds is as good as frozen, unless the optimizers hold only copies.
    holds_own = any(id(p) in held for p in trained.values())
    suspects = {
        name
        for name, p in model.named_parameters()
        if p.requires_grad
        and name not in trained
        and p.numel()
        and (id(p) in held or not holds_own)
    }
    if not suspects:
        return []
    details = [step.recorder.details.get(call) for call in step.calls]
    if all(detail and detail.used for detail in details) and not step.settled.compiled:
        usage, used = step.recorder.usage, [detail.used for detail in details if detail]
    elif step.recall is not None:
        usage, ids = Usage(model), step.lookup.ids.cpu().long()
        used = [step.recall.ask(Question(ids, step.part.classes, [ids.shape], usage=usage)).used]
    return [
        name
        for name in dict.fromkeys(n for mask in used for n in usage.names(mask))
        if name in suspects
    ]


@dataclass(frozen=True)
class UntrainedTokens:
    where: str  # "head" or "embedding"
    ids: list[int]
    names: list[str]


def untrained_tokens(step: ExaminedStep) -> UntrainedTokens | None:
    """Scored ids whose rows were never trained, and cannot be now."""
    begun, lookup, call = step.get(start), step.lookup, step.calls[0]
    if begun is None or begun.origin in ("fresh", "untrained"):
        return None  # then no row was trained, and freezing them is a choice
    details = [step.recorder.details.get(call) for call in step.calls]
    in_head = [i for detail in details if detail for i in detail.untrained or ()]
    if not all(detail and detail.untrained is not None for detail in details):
        in_head = untrained_rows(call.head, step.part.scored)  # type: ignore[assignment]
    in_table = step.recorder.untrained.get(lookup)
    in_table = untrained_rows(lookup.table, lookup.ids) if in_table is None else in_table
    if in_head is None and in_table is None:
        raise Missing("the weights of the embedding and the head could not be read")
    # An adapter on either, or on single tokens, lets their rows learn.
    own = {step.settled.networks.name_of(weight) for weight in (call.head, lookup.table)}
    if any(
        p.requires_grad
        and name not in own
        and ((call.classes in p.shape[-2:] and p.ndim > 1) or "trainable_tokens" in name)
        for name, p in step.setting.model.named_parameters()
    ):
        return None
    scored, vocabulary = set(step.part.scored.tolist()), step.vocabulary
    for where, ids in (
        ("head", set(in_head or ())),
        ("embedding", set(in_table or ()) - vocabulary.pads),
    ):
        if found := sorted(ids & scored):
            return UntrainedTokens(where, found, [vocabulary.names.get(i, str(i)) for i in found])
    return None
