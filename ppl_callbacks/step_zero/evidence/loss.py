"""The first loss, and the logits behind it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture.logits import Logits
from ppl_callbacks.capture.notes import Call, batch_tensors, is_ids
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.trail import repeat
from ppl_callbacks.step_zero.evidence.origin import Origin, has_frequency_bias, origin_of
from ppl_callbacks.step_zero.evidence.split import Profile, Split, profile
from ppl_callbacks.step_zero.examined import NO_TARGETS, ExaminedStep
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.probe.recall import Question
from ppl_callbacks.step_zero.probe.states import as_predictions
from ppl_callbacks.step_zero.recorder import StrayIds
from ppl_callbacks.tensors import mix, own_shard
from ppl_callbacks.totals import IGNORE_INDEX, Totals, entropy

NO_LOGITS = "the step's logits were not seen. `record_logits` would show them"


def stray_ids(step: ExaminedStep) -> StrayIds | None:
    if step.recorder.strays is None and not step.settled.step.lookups:
        raise Missing(
            "the step embeds no token ids", None if step.settled.step.ran_backward else "batch"
        )
    return step.recorder.strays


def step_loss(step: ExaminedStep) -> float:
    """What the step gave to its backward pass, without the host's scaling."""
    losses = step.recorder.losses
    if not losses or any(loss.numel() != 1 for loss in losses):
        raise Missing("the step made no backward pass from one loss", "batch")
    return sum(float(own_shard(loss)) for loss in losses) / step.look.scaling.factor


def scored_tokens(step: ExaminedStep) -> int:
    if not step.totals.tokens and all(call.sign < 0 for call in step.settled.choice.calls):  # type: ignore[union-attr]
        tensors = [x for _, x in batch_tensors(step.look.batch) if is_ids(x) and x.numel()]
        if not any((x[..., 1:] == IGNORE_INDEX).all() for x in tensors if x.ndim > 1):
            raise NO_TARGETS  # rewards that are all equal give every token a weight of zero
    return step.totals.tokens


def profiles(step: ExaminedStep) -> list[Profile]:
    """One for each examined call. Compiled code hides its logits, so they are made again."""
    made = [(detail := step.recorder.details.get(call)) and detail.profile for call in step.calls]
    if all(made):
        return made  # type: ignore[return-value]
    rebuilt: dict[Call, Profile] = {}

    def on_logits(logits: Tensor, is_loss_input: bool) -> None:
        for call in step.calls:
            given = logits if is_loss_input else _after_the_steps_moves(call, logits)
            if given is not None and call not in rebuilt:
                given = as_predictions(given, call.classes, len(call.targets))
                rebuilt.update(
                    {} if given is None else {call: profile(Logits(given).blocks(), call.targets)}
                )

    shapes = {id(call.trail.shape) if call.trail else None for call in step.calls}
    if step.recall is None or len(shapes) > 1 or not step.settled.compiled:
        raise Missing(NO_LOGITS)
    ids = step.lookup.ids.cpu().long()
    step.recall.ask(Question(ids, step.part.classes, [], on_logits=on_logits))
    if len(rebuilt) < len(step.calls):
        raise Missing(NO_LOGITS)
    return [rebuilt[call] for call in step.calls]


def _after_the_steps_moves(call: Call, logits: Tensor) -> Tensor | None:
    trail = call.trail
    if trail is None or trail.shape != list(logits.shape):
        return None
    for move in trail.moves():
        if move.function is None or move.name.startswith("i") or move.name == "setitem":
            return None
        logits = repeat(move, logits)
    return logits


@dataclass(frozen=True)
class Finiteness:
    loss: float | None  # a loss that is not finite
    broken_predictions: int


def finiteness(step: ExaminedStep) -> Finiteness:
    tokens = step.maybe(lambda step: step.totals.tokens)
    if tokens == 0:
        raise NO_TARGETS  # and a mean over none is NaN
    losses = [step.totals.nll, step.maybe(step_loss)] if tokens else [step.get(step_loss)]
    details = [
        step.recorder.details.get(call) for call in step.maybe(lambda step: step.calls) or ()
    ]
    broken = sum(detail.profile.broken for detail in details if detail and detail.profile)
    return Finiteness(
        next((x for x in losses if x is not None and not math.isfinite(x)), None), broken
    )


@dataclass(frozen=True)
class LossInput:
    unnormalised: bool  # `nll_loss` got something other than log-probabilities
    probabilities: bool
    classes: int


def loss_input(step: ExaminedStep) -> LossInput:
    unnormalised = step.settled.refusal == Refusal.NOT_LOG_PROBS
    seen = step.maybe(profiles) if unnormalised else step.get(profiles)
    by_hand = all(call.sign < 0 for call in step.calls)  # which may take their logarithm itself
    probabilities = bool(seen) and not by_hand and all(x.probabilities for x in seen or ())
    return LossInput(unnormalised, probabilities, step.part.classes)


def split(step: ExaminedStep) -> Split:
    targets, best = torch.cat(step.part.targets), step.part.alignment
    novel = targets != targets.roll(1)
    if best is not None and best.shift > 0:
        novel[step.places(best)] = best.at(best.shift - 1) != best.targets
    columns = (step.get(profiles), step.per_call(targets >= 0), step.per_call(novel))
    return Split.total([Split.of(*row) for row in zip(*columns, strict=True)])


@dataclass(frozen=True)
class Start:
    """Where one rank starts. `totals.tokens` is 0 where only the step's scalar loss is known."""

    nll: float
    totals: Totals
    vocab_size: int
    split: Split | None
    origin: Origin
    frequency_bias: bool
    entropy: float  # of the targets' own frequencies


def start(step: ExaminedStep) -> Start | None:
    """None on a rank that scored nothing."""
    if step.recorder.strays:
        raise Missing("fix ids-out-of-range first")
    refusal, declared = step.settled.refusal, step.options.vocab_size
    weights = step.options.weights
    origin: Origin = origin_of(step.network) if weights == "auto" else weights
    if refusal is None and not step.totals.tokens:
        return None
    if refusal is None:
        classes, totals = step.part.classes, step.totals
        facts = (
            origin,
            has_frequency_bias(step.network, classes),
            entropy(step.part.scored.bincount()),
        )
        return Start(totals.nll, totals, classes, step.maybe(split), *facts)
    is_mean = step.look.scaling.known or step.look.update_follows
    if not declared or not is_mean or refusal in (Refusal.PUSHES_DOWN, Refusal.SAMPLED):
        raise step.refused
    bias = has_frequency_bias(step.network, declared)
    return Start(step.get(step_loss), Totals(), declared, None, origin, bias, 0.0)


@dataclass(frozen=True)
class Scale:
    """What the step's summed criterion was divided by, and counts that it should not have been."""

    loss: float
    criterion: float  # summed over tokens, smoothing and all
    tokens: int
    wrong_counts: dict[str, float]


def scale(step: ExaminedStep) -> Scale:
    tokens, scaling, calls = step.totals.tokens, step.look.scaling, step.calls
    if not (scaling.known or step.look.update_follows or scaling.right_divisor):
        raise Missing("no update followed this batch, so its loss may be scaled for accumulation")
    loss, criterion = step.get(step_loss), step.totals.nats
    detail = step.recorder.details.get(calls[0])
    if detail and detail.criterion is not None and step.settled.choice.calls == calls[:1]:  # type: ignore[union-attr]
        own = float(detail.criterion)  # a mean or a sum
        criterion = min(
            (own, own * tokens), key=lambda x: abs(math.log(abs(x / (criterion or 1)) or 1))
        )
    counts: dict[str, float] = {"nothing": 1}
    if (best := step.part.alignment) is not None and len(step.settled.scores) == 1:
        rows, length = best.targets.shape
        counts |= {"the number of rows": rows, "the length of a row": length}
        counts |= {
            "all positions, scored or not": rows * length,
            "all input tokens": best.ids.numel(),
        }
        if rows > 2:  # a half is more often a weight
            counts["the tokens, and then the rows"] = rows * tokens
    if scaling.accumulated > 1:
        counts["the tokens, and then the accumulated batches, as the trainer does too"] = (
            scaling.accumulated * tokens
        )
    if scaling.right_divisor:  # alone, or shared out among the ranks
        right = (scaling.right_divisor, scaling.right_divisor / step.setting.ranks.size)
        counts = {k: n for k, n in counts.items() if all(abs(math.log(n / x)) > 0.1 for x in right)}
    return Scale(loss, criterion, tokens, counts)


def digest(step: ExaminedStep) -> int:
    """A hash of the batch's ids and targets, or 0 for a batch that scores nothing."""
    if not step.totals.tokens:
        return 0
    seen = torch.cat(
        [*step.part.targets, *(x.ids.cpu().flatten().long() for x in step.part.lookups)]
    )
    return int(mix(seen + (torch.arange(len(seen)) << 32)).sum())
