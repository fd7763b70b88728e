"""Watching one step after another, for as little of each as possible."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from ppl_callbacks import upstream
from ppl_callbacks.capture import record
from ppl_callbacks.capture.calls import Call
from ppl_callbacks.capture.masks import Use
from ppl_callbacks.capture.scores import Captured, RowPlan, batch_tensors
from ppl_callbacks.capture.select import NO_LOSS, UNFOLLOWED, Choice, choose, walk
from ppl_callbacks.capture.survey import Lookup, Survey
from ppl_callbacks.capture.watcher import LOST, Tracing, Watcher

SURVEYS = 8  # the most steps of one kind that are watched whole, in search of a loss


@dataclass
class Plan:
    """What is known of one kind of step. No loss comes between `entry` and the `anchors`."""

    entry: nn.Module | None = None
    anchors: frozenset[nn.Module] = frozenset()
    skips: bool = False  # whether there is anything between them
    surveys: int = 0
    stale: bool = True
    tables: set[int] = field(default_factory=set)
    choices: dict[Hashable, Choice] = field(default_factory=dict)
    lone_head: int | None = None  # the width at which a step's only call needs no choice
    rows: RowPlan | None = None
    rows_tried: bool = False


@dataclass(slots=True)
class Step:
    """The calls of a step that count, by the `id` under which its survey knows them."""

    calls: dict[int, Call]
    lookups: list[Lookup]
    spliced: bool
    survey: Survey | None
    refusal: str | None  # why the step gives no figure
    compiled: bool = False  # whether ids went into compiled code


class Capture:
    """A mode that is on for a whole eager step slows a small model by a quarter. So the first
    step of each kind is surveyed, and later ones go unwatched from their first layer to their
    last. Compiled code pays nothing for the mode but must always meet it, so there it stays on.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._watcher = Watcher()
        self._plans: dict[Hashable, Plan] = {}
        self._plan = Plan()
        self._hooks = upstream.PreHooks()
        self._spies = ExitStack()
        self._on = self.compiled = self.is_open = False
        self._traces = 0

    def open(self, kind: Hashable, per_token: bool, survey: Survey | None = None) -> None:
        self.close()
        plan = self._plan = self._plans.get(kind) or self._plans.setdefault(kind, Plan())
        if survey is None and plan.stale:
            survey = Survey(self.module)
        if survey is not None:
            self.compiled |= upstream.holds_compiled(self.module)
            if survey.deep:
                self._spies = upstream.spy_on_compiled(self.module, survey.called)
        self._watcher.per_token, self._watcher.survey = per_token, survey
        self._traces, self.is_open = Tracing.count, True
        record.listening = self._watcher
        self.resume()

    @property
    def is_surveying(self) -> bool:
        return self._watcher.survey is not None

    def resume(self) -> None:
        if not self.is_open or self._on or self._hooks:
            return
        plan = self._plan
        self._switch_on()
        if plan.skips and self._watcher.survey is None and not self.compiled:
            self._hooks.add(plan.entry, self._skip_the_body)

    def pause(self) -> None:
        """Stop watching, before a backward pass that may run the loss again."""
        self._hooks.clear()
        if self._on:
            self._on = False
            self._watcher.__exit__(None, None, None)

    def close(self) -> None:
        if self.is_open:
            self.pause()
            self.compiled |= Tracing.count != self._traces
            if (survey := self._watcher.survey) is not None:
                self._spies.close()
                self.compiled |= self._watcher.ran_compiled()
                plan = self._plan
                plan.entry, plan.surveys = survey.first_leaf, plan.surveys + 1
                plan.anchors |= set(survey.last_leaves)
                plan.skips = plan.entry is not None and plan.entry not in plan.anchors
            self._watcher.reset()
            record.listening, self.is_open = None, False

    def step(self, batch: Any, loss: Tensor | None = None, like: Hashable = None) -> Step:
        """The open step so far. Where it cannot be told apart, it is read `like` another kind."""
        self.pause()
        plan, survey, events = self._plan, self._watcher.survey, self._watcher.events()
        if survey is not None and loss is not None:
            survey.trained_nodes.update(walk([loss.grad_fn]))
        only = events[0] if len(events) == 1 and survey is None else None
        if isinstance(only, Call) and only.classes == plan.lone_head:  # the usual step, quickly
            return Step({id(only): only}, [], False, None, None)
        calls = [event for event in events if isinstance(event, Call)]
        calls = [call for call in calls if call.recorded] or calls
        uses = [event for event in events if isinstance(event, Use)]
        lookups = [event for event in events if isinstance(event, Lookup)]
        lookups += survey.lookups if survey is not None else []
        plan.tables.update(lookup.size for lookup in lookups)
        # A step that showed no loss may have gone round the anchors, so look again.
        plan.stale = not calls and plan.surveys < SURVEYS
        spliced = survey is not None and (survey.spliced or "splice" in events)
        if not calls:
            return Step({}, lookups, spliced, survey, NO_LOSS)
        if LOST in events and not calls[0].recorded:
            return Step({}, lookups, spliced, survey, UNFOLLOWED)

        shape = (calls[0].recorded, sum(use.summed for use in uses), *(c.classes for c in calls))
        if shape not in plan.choices:
            borrowed = self._plans[like].choices.get(shape) if like in self._plans else None
            known = [choice.classes for choice in plan.choices.values() if not choice.refusal]
            tensors = [tensor for _, tensor in batch_tensors(batch)]
            plan.choices[shape] = borrowed or choose(
                calls, uses, plan.tables, known, tensors, survey
            )
        choice = plan.choices[shape]
        plan.lone_head = None if choice.refusal else choice.classes
        chosen, compiled = choice.apply(calls, uses), self._watcher.ran_compiled()
        return Step(chosen, lookups, spliced, survey, choice.refusal, compiled)

    def in_rows(self, step: Step, batch: Any, loader: Any, with_previous: bool) -> Captured:
        plan, calls = self._plan, list(step.calls.values())
        if step.compiled:  # a CUDA graph writes over its outputs at the next step
            calls = [replace(c, targets=c.targets.clone(), nats=c.nats.clone()) for c in calls]
        if not plan.rows_tried:
            plan.rows = RowPlan.learn(calls, batch, getattr(loader, "batch_size", None))
            plan.rows_tried = any(bool((call.targets >= 0).any()) for call in calls)
        return Captured.of(calls, plan.rows, batch, self._watcher.per_token, with_previous)

    @upstream.never_compiled_alone
    def _switch_on(self, *_: Any) -> None:
        if not self._on:
            self._hooks.clear()
            self._on = True
            self._watcher.__enter__()

    @upstream.never_compiled_alone
    def _skip_the_body(self, *_: Any) -> None:
        if upstream.top_function_mode() is self._watcher:
            self.pause()
            for anchor in self._plan.anchors:
                self._hooks.add(anchor, self._switch_on)
