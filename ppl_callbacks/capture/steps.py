"""Watching one step after another, for as little of each as possible."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ppl_callbacks import upstream
from ppl_callbacks.capture import record
from ppl_callbacks.capture.calls import Call
from ppl_callbacks.capture.masks import Use
from ppl_callbacks.capture.scores import Captured, RowPlan, batch_tensors
from ppl_callbacks.capture.select import NO_LOSS, Choice, choose
from ppl_callbacks.capture.survey import Lookup, Survey
from ppl_callbacks.capture.watcher import Tracing, Watcher

SURVEYS = 8  # the most steps of one kind that are watched whole, in search of a loss

# Kinds of model that run compiled code. A second run of one may hit Dynamo's cache, and show
# no tracing.
COMPILED_KINDS: set[frozenset[type]] = set()


@dataclass
class Plan:
    """What is known of one kind of step. No loss comes between `entry` and the `anchors`."""

    entry: nn.Module | None = None
    anchors: frozenset[nn.Module] = frozenset()
    surveys: int = 0
    stale: bool = True
    choice: Choice | None = None
    rows: RowPlan | None = None
    rows_tried: bool = False
    skips: bool = False  # whether there is anything between them


@dataclass(slots=True)
class Step:
    """The calls of a step that count, by the `id` under which its survey knows them."""

    calls: dict[int, Call]
    lookups: list[Lookup]
    spliced: bool
    survey: Survey | None
    refusal: str | None  # why the step gives no figure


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
            self.compiled |= self._kind() in COMPILED_KINDS
            if survey.deep:
                self._spies = upstream.spy_on_compiled(self.module, survey.called)
        self._watcher.per_token, self._watcher.survey = per_token, survey
        self._traces, self.is_open = Tracing.count, True
        record.listening = self._watcher
        self.resume()

    @property
    def is_surveying(self) -> bool:
        return self._watcher.survey is not None

    @property
    def traced(self) -> bool:
        """Whether compiled code is known to run, the open step included."""
        return self.compiled or Tracing.count != self._traces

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
            if self.traced and not self.compiled:
                self.compiled = True
                COMPILED_KINDS.add(self._kind())
            if (survey := self._watcher.survey) is not None:
                self._spies.close()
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
        only = events[0] if len(events) == 1 and survey is None else None
        if isinstance(only, Call) and plan.choice and plan.choice.takes_alone(only):
            return Step({id(only): only}, [], False, None, None)  # the usual step, quickly
        calls = [event for event in events if isinstance(event, Call)]
        calls = [call for call in calls if call.recorded] or calls
        uses = [event for event in events if isinstance(event, Use)]
        lookups = [event for event in events if isinstance(event, Lookup)]
        if survey is not None:
            lookups += survey.lookups
        # A step that showed no loss may have gone round the anchors, so look again.
        plan.stale = not calls and plan.surveys < SURVEYS
        spliced = survey is not None and (survey.spliced or "splice" in events)
        if not calls:
            return Step({}, lookups, spliced, survey, NO_LOSS)

        if plan.choice is None or not plan.choice.fits(calls, uses):
            known = self._plans[like].choice if like in self._plans else None
            if (
                known
                and known.widths == tuple(c.classes for c in calls)
                and known.fits(calls, uses)
            ):
                plan.choice = known
            else:
                rows = next((len(t) for _, t in batch_tensors(batch) if t.ndim), 1) or 1
                plan.choice = choose(calls, uses, lookups, rows, survey, loss)
        chosen = plan.choice.apply(calls, uses)
        return Step(chosen, lookups, spliced, survey, plan.choice.refusal if chosen else NO_LOSS)

    def in_rows(self, step: Step, batch: Any, loader: Any, with_previous: bool) -> Captured:
        plan, calls = self._plan, list(step.calls.values())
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

    def _kind(self) -> frozenset[type]:
        return frozenset(map(type, self.module.modules()))
