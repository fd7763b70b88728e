"""The notes of an ordinary step, as plain tuples that are written out later.

A step leaves the processor's caches cold, so Python that runs in it is several times as slow as the
same work done for many steps in a row. Most steps only embed ids and call `cross_entropy`. Their
outline says whether they match an earlier step, and all else can wait.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ppl_callbacks.capture.notes import Call, Lookup, Step
from ppl_callbacks.capture.plan import Plan
from ppl_callbacks.capture.scores import Captured
from ppl_callbacks.capture.tape import Node

type Jotting = tuple[Any, ...]  # `Lookup` or `Call`, and then its arguments


def written_out(jotting: Jotting) -> Lookup | Call:
    note = jotting[0](*jotting[1:])
    if (
        isinstance(note, Call) and note.node is None
    ):  # a scalar in evaluation, which nothing follows
        note.node = Node(scalar=True)
    return note


@dataclass(slots=True)
class Jotted:
    """A step with the outline of one that fitted this plan. It stands in for a `Captured`."""

    plan: Plan
    cells: int
    training: bool
    jottings: list[Jotting]
    batch: int = 0

    def in_full(self) -> Captured:
        step = Step.of(map(written_out, self.jottings), self.training, [], self.training)
        references = self.plan.references(step, step.calls, None)
        assert references is not None
        return Captured(step, step.calls, self.plan, references, self.batch)


type Planned = Captured | Jotted
