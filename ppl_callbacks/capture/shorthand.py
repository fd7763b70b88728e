"""Putting off work on a step's notes until it can be done for many steps in a row.

A network leaves the processor's caches cold, so Python that runs inside a step is several times as
slow. The commonest notes are therefore only jotted down as tuples, and a step whose outline is that
of an earlier one takes its plan unread.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ppl_callbacks.capture.notes import Call, Link, Lookup, Step
from ppl_callbacks.capture.plan import Plan
from ppl_callbacks.capture.scores import Captured
from ppl_callbacks.capture.tape import Node, Op
from ppl_callbacks.capture.weights import candidates

type Jotting = tuple[Any, ...]  # `Lookup` or `Call`, and then its arguments


def written_out(jotting: Jotting) -> Lookup | Call:
    note = jotting[0](*jotting[1:])
    if isinstance(note, Call) and note.node is None:
        note.node = Node(scalar=True)  # of a scalar in evaluation, which nothing has followed
    return note


def in_order(jottings: list[Jotting], last: Link) -> list[Any]:
    """A step's notes: those jotted down, and the chain of those that came after."""
    later = []
    while last.before is not None:
        later.append(last.note)
        last = last.before
    return [*map(written_out, jottings), *reversed(later)]


def outline_of(note: Any) -> Hashable:
    """What a step's signature and `Plan.references` read of a note."""
    if type(note) is Op:
        return note.name, note.site
    if type(note) is Call:
        result = note.node and (note.node.scalar, note.node.gradient is None)
        return note.site, note.classes, note.cells, note.pick is None, note.sign, result
    if type(note) is Lookup:
        return id(note.table), note.size, note.ids.shape, note.by_embedding
    return None


@dataclass(slots=True)
class Unread:
    """A step with the outline of one that fitted this plan. It stands in for a `Captured`."""

    plan: Plan
    cells: int
    training: bool
    jottings: list[Jotting]
    last: Link
    batch: int = 0

    def in_full(self) -> Captured:
        step = Step.of(in_order(self.jottings, self.last), self.training, [], self.training)
        calls = candidates(step)
        references = self.plan.references(step, calls, None)
        assert references is not None
        return Captured(step, calls, self.plan, references, self.batch)


type Planned = Captured | Unread
