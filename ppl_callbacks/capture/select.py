"""Choosing, among a step's loss calls, those that score the trained language model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppl_callbacks.capture.calls import Call, total
from ppl_callbacks.capture.masks import Use, kept_tokens
from ppl_callbacks.capture.survey import Survey
from ppl_callbacks.totals import IGNORE_INDEX

E = TypeVar("E", Call, Use)

ADD_THE_LINE = (
    "Add `ppl_callbacks.record_logits(logits, targets)` to the step, or for a fused loss "
    "`ppl_callbacks.record_loss(loss, targets, vocab_size)`."
)
NO_LOSS = "the step made no cross_entropy, nll_loss or linear_cross_entropy call on token ids"
TWO_PASSES = "the step scores the same targets twice, and we cannot tell which pass is the model's"
UNFOLLOWED = "we could not follow which of its per-token losses the step keeps"
NOT_LOG_PROBS = "what the step gives to nll_loss is not log-probabilities"
NOT_LANGUAGE = (
    "this does not look like a language model: it scores one class a row, and embeds no such ids"
)


@dataclass(frozen=True)
class Choice:
    """Which calls and sums count, in steps that make the same calls.

    It is made once, with host syncs, and then only applied. None stands for all.
    """

    classes: int
    calls: tuple[bool, ...] | None = None
    sums: tuple[bool, ...] | None = None
    refusal: str | None = None

    def apply(self, calls: Sequence[Call], uses: Sequence[Use]) -> dict[int, Call]:
        """The chosen calls by `id`, with the tokens that were masked afterwards ignored."""
        chosen = calls if self.calls is None else list(compress(calls, self.calls))
        if self.sums is not None:
            uses = list(compress((use for use in uses if use.summed), self.sums))
        kept = kept_tokens(list(uses))
        return {
            id(call): replace(call, targets=call.targets.where(kept[id(call)], IGNORE_INDEX))
            if id(call) in kept
            else call
            for call in chosen
        }


def choose(
    calls: list[Call],
    uses: list[Use],
    tables: Collection[int],
    known: Collection[int],
    batch: list[Tensor],
    survey: Survey | None,
) -> Choice:
    """`tables` are the sizes of the embeddings seen so far, and `known` the widths of the heads
    chosen so far.
    """
    rows = next((len(tensor) for tensor in batch if tensor.ndim), 1) or 1

    def embedded(classes: int) -> bool:
        return any(abs(size - classes) <= max(3, classes / 10) for size in tables)

    def predictions(classes: int) -> int:
        return sum(call.targets.numel() for call in calls if call.classes == classes)

    widths = {
        *(call.classes for call in calls),
        *(() if calls[0].recorded else filter(embedded, known)),
    }
    classes = max(widths, key=lambda c: (embedded(c) or predictions(c) > rows, embedded(c), c))
    ours = [call for call in calls if call.classes == classes]
    if calls[0].recorded:
        return Choice(classes, _flags(calls, ours))
    if not ours:
        return Choice(classes, refusal=NO_LOSS)
    if not embedded(classes) and predictions(classes) == rows:
        return Choice(classes, refusal=NOT_LANGUAGE)

    graph = survey.trained_nodes if survey is not None else set()
    nodes = survey.nodes if survey is not None else {}

    def trained_on(events: list[E]) -> list[E]:
        fed = [event for event in events if nodes.get(id(event)) in graph]
        return fed or [event for event in events if event.trained] or events

    sums = [use for use in uses if use.summed]
    about_ours = [use for use in sums if any(c.classes == classes for c in use.shadow.calls)]
    choice = Choice(classes, sums=_flags(sums, trained_on(about_ours)))
    masked = choice.apply(calls, uses)
    cells = max((t.numel() for t in batch if not t.is_floating_point()), default=0)
    chosen, refusal = _first_pass(trained_on(ours), masked, rows, cells)
    if survey is not None and any(id(call) in survey.unnormalised for call in chosen):
        refusal = NOT_LOG_PROBS
    return replace(choice, calls=_flags(calls, chosen), refusal=refusal)


def walk(roots: Iterable[Any]) -> Iterator[Any]:
    """Every autograd node behind these, once."""
    seen, stack = {None}, list(roots)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [after for after, _ in node.next_functions]


def _flags(events: list[E], chosen: list[E]) -> tuple[bool, ...] | None:
    ids = set(map(id, chosen))
    return None if len(ids) == len(events) else tuple(id(event) in ids for event in events)


def _first_pass(
    calls: list[Call], masked: dict[int, Call], rows: int, cells: int
) -> tuple[list[Call], str | None]:
    """Chunks of one pass all count. A later pass over the same targets does not."""
    predictions = sum(call.targets.numel() for call in calls)
    if cells - 2 * rows <= predictions <= cells:  # one for each of the batch's ids
        return calls, None
    for passes in range(2, min(len(calls), 8) + 1):
        size, uneven = divmod(len(calls), passes)
        for groups in (
            ()
            if uneven
            else (
                [calls[i * size : (i + 1) * size] for i in range(passes)],
                [calls[i::passes] for i in range(passes)],
            )
        ):
            targets = [torch.cat([call.targets for call in group]) for group in groups]
            shifts = [_repeats(targets[0], later, rows, cells // rows) for later in targets[1:]]
            if None in shifts or (any(shifts) and predictions <= cells):
                continue
            nll = [_mean([masked[id(call)] for call in group]) for group in groups]
            # A head that looks further ahead is auxiliary, and the same logits twice are harmless.
            agree = all(
                shift or abs(x - nll[0]) < 1e-5 for shift, x in zip(shifts, nll[1:], strict=True)
            )
            return groups[0], None if agree else TWO_PASSES
    return calls, None


def _repeats(first: Tensor, later: Tensor, rows: int, columns: int) -> int | None:
    """By how many positions `later` is `first` moved ahead, along either axis of the batch."""
    if len(first) % rows or len(later) % rows:
        rows = 1
    shift = _ahead(first.view(rows, -1), later.view(rows, -1))
    if shift is None and columns and not (len(first) % columns or len(later) % columns):
        return _ahead(first.view(-1, columns).T, later.view(-1, columns).T)
    return shift


def _ahead(first: Tensor, later: Tensor) -> int | None:
    for shift in range(8):
        length = min(first.shape[1] - shift, later.shape[1])
        if length <= 0:
            break
        a, b = first[:, shift : shift + length], later[:, :length]
        both = (a >= 0) & (b >= 0)
        enough = both.sum() >= max(4, 0.5 * int((later >= 0).sum()))
        if enough and torch.equal(a[both], b[both]) and len(a[both].unique()) > 1:
            return shift
    return None


def _mean(calls: list[Call]) -> float:
    nats, tokens = total(calls)
    return float(nats) / max(1, int(tokens))
