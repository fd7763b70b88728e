"""Capturing one step after another, at the least cost that still sees all that matters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.capture import weights
from ppl_callbacks.capture.choose import Choice
from ppl_callbacks.capture.functions import is_worth_retrying
from ppl_callbacks.capture.ids import FROM_THE_BATCH
from ppl_callbacks.capture.lessons import Lessons
from ppl_callbacks.capture.networks import Networks, fits_vocabulary
from ppl_callbacks.capture.notes import Call, Step, batch_tensors, is_ids
from ppl_callbacks.capture.observer import Observer
from ppl_callbacks.capture.plan import Plan
from ppl_callbacks.capture.recorder import Recorder
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.scores import Captured, Scores, Skipped, score
from ppl_callbacks.capture.settle import Batch, settle
from ppl_callbacks.capture.shorthand import Planned, Unread
from ppl_callbacks.capture.watch import Watch
from ppl_callbacks.trouble import Trouble
from ppl_callbacks.upstream.dynamo import Traces, holds_compiled
from ppl_callbacks.upstream.torch import unwatched

FIRST_SURVEYS = 3  # steps of each kind, since steps often take turns at two or three tasks
MAX_SEARCHES = 32  # further surveys of one kind, in search of a loss that a step hid
UNSURE_TRIES = 4  # before the only candidate of a step is taken on little evidence
MAX_PLANS = 256
MAX_OUTLINES = 4096  # each length of a batch has its own


@dataclass
class Kind:
    """What is known of the steps of training, or of one evaluation loader."""

    surveys_due: int = FIRST_SURVEYS
    searches_left: int = MAX_SEARCHES
    searching: bool = False
    scored: bool = False


@dataclass
class Stage:
    """What is known of all training steps, or all evaluation steps. Keys are signatures."""

    plans: dict[Hashable, list[Plan]] = field(default_factory=dict)
    refusals: dict[Hashable, Refusal] = field(default_factory=dict)  # the latest of each
    tries: Counter[Hashable] = field(default_factory=Counter)
    sites: set[int] = field(default_factory=set)  # of the calls that have counted
    varies: bool = False  # a step has broken its plan, so every step is settled afresh
    overlaps: bool = False  # two calls score the same rows, so each token's NLL is needed
    outlines: dict[Hashable, tuple[Plan, int]] = field(default_factory=dict)  # with their cells

    def remember(self, outline: Hashable, found: Captured) -> None:
        """Later steps with this outline need not be read until their scores are wanted."""
        if not found.plan.reads_the_batch:
            self.outlines = self.outlines if len(self.outlines) < MAX_OUTLINES else {}
            self.outlines[outline] = (found.plan, found.cells)


@dataclass
class Settled:
    """A step as step zero wants it: with the choice, and the refusal that may follow it."""

    step: Step
    choice: Choice | None
    scores: list[Scores]
    refusal: Refusal | None
    networks: Networks
    compiled: bool


class Capture:
    """The first steps of each kind are surveyed, op by op. Which of a step's calls count is
    settled once, with a host sync, for all steps that have the same signature: the same loss calls
    from the same lines, after the same embeddings. Later steps check that plan on the device.
    """

    def __init__(self, model: nn.Module, trouble: Trouble) -> None:
        self.model = model
        self.networks = Networks(model)
        self.lessons = Lessons(self.networks)
        self.compiled = holds_compiled(model)  # then every step must meet the same function mode
        self.is_open = False
        self._recorder = Recorder(self.networks, trouble)
        self._watch = Watch(self._recorder)
        self._stages = {True: Stage(), False: Stage()}
        self._is_teacher: dict[int, bool] = {}  # by the id of each table that a survey has met
        self._kinds: dict[Hashable, Kind] = {}
        self._kind, self._traces = Kind(), 0

    def open(
        self,
        kind: Hashable,
        batch: Any,
        outermost: CodeType | None,
        wants_rows: bool = False,
        observer: Observer | None = None,
    ) -> None:
        """Start on a step. `kind` is "train" or names a loader; `outermost` calls the step."""
        recorder, training = self._recorder, kind == "train"
        state = self._kind = self._kinds.get(kind) or self._kinds.setdefault(kind, Kind())
        stage = self._stages[training]
        recorder.training, recorder.observer = training, observer
        recorder.surveying = state.surveys_due > 0 or state.searching or observer is not None
        recorder.wants_rows, recorder.outermost = wants_rows or stage.overlaps, outermost
        every_op = recorder.surveying or self.compiled or recorder.needs.every_op
        self._traces, self.is_open = Traces.count, True
        self._watch.start(every_op)
        if recorder.needs.picks and not every_op:
            for _, tensor in batch_tensors(batch):
                if tensor.ndim > 1 and is_ids(tensor):
                    recorder.tag(tensor, FROM_THE_BATCH)

    def step_returned(self, loss: Any) -> None:
        """The user's step is over. What runs now is not theirs, but a backward pass may follow."""
        if isinstance(loss, Tensor):
            self._recorder.mark_root(loss)
        self._watch.stop_seeing()

    def pause(self, paused: bool) -> bool:
        """Returns whether it was paused before."""
        before, self._recorder.paused = self._recorder.paused, paused or not self.is_open
        return before

    def aside(self) -> AbstractContextManager[None]:
        """For a long piece of our own work in a paused step. Compiled graphs expect the mode."""
        is_compiled = self.compiled or Traces.count != self._traces
        return nullcontext() if is_compiled else self._watch.without_mode()

    @property
    def has_trained(self) -> bool:
        """Whether a backward pass has run, after something that could be a language model."""
        step = self._recorder.step()
        return step.ran_backward and bool(step.calls or step.lookups)

    @property
    def ran_backward(self) -> bool:
        return self._recorder.ran_backward

    def abandon(self) -> None:
        if self.is_open:
            self.is_open = False
            self._watch.stop()
            self._recorder.clear()
            self.compiled |= Traces.count != self._traces

    def close(self, batch: Batch) -> Planned | Refusal | Skipped | None:
        """End the step. None if it took no loss to train on, or ran no network."""
        recorder, kind = self._recorder, self._kind
        stage, outline = self._stages[recorder.training], recorder.outline()
        if (known := stage.outlines.get(outline)) is not None:
            unread = Unread(*known, recorder.training, recorder.jottings, recorder.last)
            kind.scored = True
            self.abandon()
            return unread
        step, surveyed, spans = recorder.step(), recorder.surveying, recorder.trains_earlier_steps
        self.abandon()
        if step.training and not step.ran_backward and all(call.node for call in step.calls):
            for node in weights.nodes_of(step):
                node.is_over = True
            return Skipped(step.calls[-1].nats) if step.calls else None
        if spans and not any(call.node is None for call in step.calls):
            return Refusal.EARLIER_BATCHES
        if not (step.calls or step.lookups or kind.scored or step.training):
            return Refusal.NO_LOSS
        if not (step.calls or step.lookups or step.training):
            return None
        kind.surveys_due -= surveyed
        if surveyed or self.compiled:
            self.compiled |= any(call.node and call.node.traced for call in step.calls)
            if self.compiled:
                with unwatched():
                    _copy_graph_outputs(step)
        found, is_new = self._planned(step, batch, surveyed, outline)
        self._note_outcome(kind, found, surveyed, is_new)
        if isinstance(found, Captured) and self._leaves_rows_unscored(found, surveyed):
            recorder.needs.see_any_loss(found.calls[0].classes, bool(step.heads))
        return found

    def settle_now(self, batch: Batch, before_backward: bool) -> Settled:
        """The open step so far, chosen afresh. Before its backward pass, by the tape alone."""
        step, compiled = self._recorder.step(), self.compiled or Traces.count != self._traces
        if before_backward and not any(call.node is None for call in step.calls):
            calls = weights.trained_calls(step, step.roots)
        else:
            calls = weights.candidates(step)
        choice, found = settle(step, calls, batch, self.networks, self.lessons, before_backward)
        if isinstance(found, Refusal):
            return Settled(step, None, [], found, self.networks, compiled)
        scores, [verdicts] = score([found])
        refusal = Refusal(code) if (code := int(verdicts.refusals)) else None
        return Settled(step, choice, scores, refusal, self.networks, compiled)

    def on_refusals(self, training: bool, refusals: set[Refusal], scored: bool) -> None:
        """Hear what the device decided, once that has been read."""
        if Refusal.CHANGED in refusals:
            self._stages[training].varies, self._stages[training].outlines = True, {}
            self._watch.functions.doubt()
        if training and (scored or Refusal.PUSHES_DOWN in refusals):
            self.lessons.pushes_down = not scored

    def _planned(
        self, step: Step, batch: Batch, surveyed: bool, outline: Hashable
    ) -> tuple[Captured | Refusal, bool]:
        stage, calls = self._stages[step.training], weights.candidates(step)
        signature = _signature(step, calls, batch)
        for plan in () if stage.varies else stage.plans.get(signature, ()):
            if (references := plan.references(step, calls, batch.value)) is not None:
                captured = Captured(step, calls, plan, references)
                if outline and not batch.wants_batch_rows:
                    stage.remember(outline, captured)
                return captured, False
        tries = stage.tries[signature] = stage.tries[signature] + 1
        # A step that was not surveyed shows less, so it cannot overturn a refusal.
        may_retry = (surveyed or self.compiled) and is_worth_retrying(tries)
        if signature in stage.refusals and not may_retry:
            return stage.refusals[signature], False
        with unwatched():
            choice, found = settle(step, calls, batch, self.networks, self.lessons, False)
            if choice and not (surveyed or self.compiled or self._is_known(choice, step.training)):
                choice, found = None, Refusal.UNKNOWN_HEAD
            if step.training and tries <= UNSURE_TRIES:
                self._learn(step, choice, found, surveyed)
        if len(stage.tries) > MAX_PLANS:
            stage.plans, stage.refusals, stage.tries = {}, {}, Counter()
        if isinstance(found, Refusal):
            stage.refusals[signature] = found
            return found, False
        assert choice is not None
        stage.refusals.pop(signature, None)
        stage.sites.update(call.site for call in choice.calls)
        stage.overlaps |= any(len(group) > 1 for group in choice.groups)
        only_one = (
            len(calls) == len(choice.calls) and len(choice.groups) == len(choice.groups[0]) == 1
        )
        if choice.sure or (only_one and tries >= UNSURE_TRIES):
            stage.outlines = {}
            stage.plans[signature] = [found.plan, *stage.plans.get(signature, [])[:MAX_PLANS]]
        return found, tries == 1

    def _is_known(self, choice: Choice, training: bool) -> bool:
        """Without a survey, a head that is not seen to predict the next token could be auxiliary.

        In evaluation any new call could be a statistic, beside a loss that only a survey shows.
        """
        sites = self._stages[training].sites
        parts = [part for group in choice.groups for part in group if len(part.scored)]
        return all(
            (part.predicts_next and (training or all(map(self.lessons.counted_here, part.calls))))
            or all(call.node is None or call.site in sites for call in part.calls)
            for part in parts
        )

    def _learn(self, step: Step, choice: Choice | None, found: Any, surveyed: bool) -> None:
        """Evaluation follows training, so what it settled before this lesson is void."""
        if choice is not None:
            parts = [part for group in choice.groups for part in group if len(part.scored)]
            ahead = all(part.predicts_next for part in parts)
            self.lessons.learn(
                step,
                choice.calls,
                max(map(len, choice.groups)),
                ahead,
                [torch.cat(part.targets) for part in parts],
            )
        elif found in (Refusal.UNKNOWN_HEAD, Refusal.TWO_PASSES):
            self.lessons.learn_refusal(step, found)
        else:
            self.lessons.learn(step, [], 0, True, [])
        self._stages[False] = Stage(sites=self._stages[False].sites)
        for name, kind in self._kinds.items():
            if name != "train" or not surveyed:
                kind.surveys_due = max(kind.surveys_due, 1 if name == "train" else FIRST_SURVEYS)

    def _note_outcome(self, kind: Kind, found: Any, surveyed: bool, is_new: bool) -> None:
        """A step that was not surveyed may have hidden its loss or its head, so look closer."""
        refused = isinstance(found, Refusal)
        kind.scored |= not refused
        if kind.searching:
            kind.searches_left -= 1
            kind.searching = not is_new and kind.searches_left > 0
        elif refused and not surveyed:
            kind.searching = kind.searches_left > 0

    def _leaves_rows_unscored(self, found: Captured, surveyed: bool) -> bool:
        """Whether the step embeds rows that its losses do not cover, and a later loss might.

        A teacher's rows would not count even then.
        """
        classes, lookups = found.calls[0].classes, found.step.lookups
        tables = [x.table for x in lookups if x.by_embedding and fits_vocabulary(classes, x.size)]
        layouts = [group[0].layout for group in found.plan.groups]
        scored = sum(x is not None and x.lookups_back is not None for x in layouts)
        if surveyed and len(tables) > scored:
            for table in filter(self.networks.name_of, tables):
                self._is_teacher[id(table)] = self.lessons.is_other_network(table, classes)
        return sum(not self._is_teacher.get(id(x)) for x in tables) > scored


def _signature(step: Step, calls: list[Call], batch: Batch) -> Hashable:
    found: list[Any] = [batch.wants_batch_rows and type(batch.value)]
    done = 0
    for call in calls:
        lookups, done = step.lookups[done : call.lookups_before], call.lookups_before
        tables = {
            id(x.table) if isinstance(x.table, nn.Parameter) else x.size
            for x in lookups
            if x.by_embedding
        }
        found += [frozenset(tables), call.site, call.classes, call.pick is None, call.sign]
        found.append(call.node and call.node.scalar)
    if not step.training:
        found += [(op.name, op.site) for op in step.tape]
    return tuple(found)


def _copy_graph_outputs(step: Step) -> None:
    """A CUDA graph writes over its outputs at its next call."""
    for lookup in step.lookups:
        lookup.ids = lookup.ids.clone()
    for call in step.calls:
        if call.node is None or call.node.traced:
            call.targets, call.nats = call.targets.clone(), call.nats.clone()
            call.only_if = None if call.only_if is None else call.only_if.clone()
        if call.node and call.node.traced and call.node.value is not None:
            call.node.value = call.node.value.clone()
    for op in step.tape:
        if any(node and node.traced for node in op.outputs):
            op.args = [x.clone() if isinstance(x, Tensor) else x for x in op.args]
