"""The part of a surveyed step that is the language model's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.calls import Call
from ppl_callbacks.capture.layout import Alignment, arrange
from ppl_callbacks.capture.steps import Step
from ppl_callbacks.capture.survey import Detail, Lookup, Survey
from ppl_callbacks.step_zero.probe.gradients import graph_behind
from ppl_callbacks.tensors import full_tensor
from ppl_callbacks.totals import IGNORE_INDEX

MAX_LOOKUPS = 8


@dataclass
class Subject:
    """Targets that were picked by a mask are put back where they were, so rows show again."""

    survey: Survey
    keys: set[int]
    calls: list[Call]
    details: list[Detail | None]
    present: list[Tensor]  # for each call, which of its `parts` cells it has a prediction for
    lookups: list[Lookup]  # of tokens, on the CPU
    graph: set[Any]  # the autograd nodes behind the predictions

    @classmethod
    def of(cls, step: Step, survey: Survey) -> Subject:
        calls, details = list(step.calls.values()), [survey.details.get(key) for key in step.calls]
        present = [
            torch.ones(len(call.targets), dtype=torch.bool)
            if detail is None or detail.gathered is None
            else detail.gathered.flatten().cpu()
            for call, detail in zip(calls, details, strict=True)
        ]
        graph = graph_behind([detail.port for detail in details if detail and detail.port])
        lookups = [x for x in step.lookups if x.ids.numel() > 1]
        # Leave out a teacher's lookups, and tables of positions or token types.
        lookups = [x for x in lookups if x.port and x.port.edge.node in graph] or lookups
        near = [x for x in lookups if abs(x.size - calls[0].classes) <= max(3, x.size / 10)]
        lookups = near or [x for x in lookups if 2 * x.size > calls[0].classes] or lookups
        lookups = [replace(x, ids=full_tensor(x.ids).cpu()) for x in lookups[-MAX_LOOKUPS:]]
        return cls(survey, set(step.calls), calls, details, present, lookups, graph)

    @cached_property
    def parts(self) -> list[Tensor]:
        """Each call's flat targets."""
        return [
            torch.full(present.shape, IGNORE_INDEX).masked_scatter_(present, call.targets.cpu())
            for call, present in zip(self.calls, self.present, strict=True)
        ]

    @cached_property
    def scored(self) -> Tensor:
        return torch.cat(self.parts) >= 0

    def cells(self, layout: Alignment) -> Tensor:
        """For each cell of the layout's targets, its place in the joined `parts`."""
        places = torch.arange(len(self.scored)).split([len(part) for part in self.parts])
        return arrange(places, len(layout.targets), layout.order)

    def per_call(self, values: Tensor) -> list[Tensor]:
        """Values for the joined `parts`, as each call has them."""
        split = values.split([len(part) for part in self.parts])
        return [part[present] for part, present in zip(split, self.present, strict=True)]

    def prediction(self, place: int) -> tuple[Detail | None, int]:
        """The call that holds a place in the joined `parts`, and the index in that call."""
        for detail, present in zip(self.details, self.present, strict=True):
            if place < len(present):
                return detail, int(present[:place].sum())
            place -= len(present)
        raise IndexError(place)
