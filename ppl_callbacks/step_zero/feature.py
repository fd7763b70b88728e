"""Examines the first training batch, and later ones for as long as a check is unsettled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from ppl_callbacks.capture.observer import Observer
from ppl_callbacks.feature import Feature, Look, Results, Setting, Wishes
from ppl_callbacks.findings import Report, known_codes
from ppl_callbacks.step_zero.evidence import dependence, loss
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.first_row import first_row
from ppl_callbacks.step_zero.judge import Gathered, Verdict, evidence_of, judge
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.options import Options
from ppl_callbacks.step_zero.probe import choose
from ppl_callbacks.step_zero.probe.network import NetworkCalls
from ppl_callbacks.step_zero.probe.recall import Recall
from ppl_callbacks.step_zero.probe.untouched import Snapshot, untouched
from ppl_callbacks.step_zero.recorder import FirstStepRecorder, RangeGuard
from ppl_callbacks.step_zero.rule import Rule
from ppl_callbacks.step_zero.rules import CODES, RULES
from ppl_callbacks.step_zero.rules.verdict import Overall
from ppl_callbacks.text.hub import load_tokenizer

MAX_LOOKS = 8  # layers that start at zero take two or three updates to open, more in a warm-up
MAX_WAITING_BATCHES = 1024  # for the end of the first accumulation
NOT_RUN = Report(not_checked=dict.fromkeys(CODES, "no training batch has run"))


class StepZero(Feature):
    name = "StepZeroCheck"

    def __init__(
        self,
        tokenizer: Any = None,
        vocab_size: int | None = None,
        weights: Literal["auto", "fresh", "pretrained"] = "auto",
        on_error: Literal["raise", "warn"] = "raise",
        ignore: Sequence[str] = (),
        show_text: bool = False,
    ) -> None:
        if weights not in ("auto", "fresh", "pretrained"):
            raise ValueError(f'weights must be "auto", "fresh" or "pretrained", not {weights!r}.')
        if on_error not in ("raise", "warn"):
            raise ValueError(f'on_error must be "raise" or "warn", not {on_error!r}.')
        if vocab_size is not None and (not isinstance(vocab_size, int) or vocab_size < 2):
            raise ValueError(f"vocab_size must be an integer of 2 or more, not {vocab_size!r}.")
        self.on_error, self.ignore = on_error, known_codes("ignore", ignore, CODES)
        self.report = NOT_RUN
        self._given = self._options = Options(
            load_tokenizer(tokenizer), vocab_size, weights, show_text
        )
        self._guard: RangeGuard | None = None
        self._recorder: FirstStepRecorder | None = None
        self._calls: NetworkCalls | None = None

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return state | {"_calls": None, "_recorder": None, "_probed": {}}

    def start(self, setting: Setting) -> Wishes:
        self._setting, self.looks, self._guard = setting, setting.fitting, None
        self._verdict = Verdict(
            missing=dict.fromkeys(CODES, Missing("no training batch has run", "batch"))
        )
        self._looks_left, self._batches_left, self._looked_at = MAX_LOOKS, MAX_WAITING_BATCHES, -1
        self._has_reported, self._calls = False, None
        self._probed: dict[Any, Any] = {}
        return Wishes()

    def start_training(self, updates: int, resumed: bool) -> None:
        self._options = replace(self._given, weights="resumed") if updates else self._given
        self.report = NOT_RUN if self.looks else self.report

    # On each rank

    def observer(self, look: Look | None) -> Observer | None:
        self.stop_observing()
        clamps = self._stops("ids-out-of-range")
        if look is None:
            self._guard = self._guard or RangeGuard(clamps)
            return self._guard
        if not self._due(look.updates):
            self.keep_graphs_valid()
            return None
        model = self._setting.model
        self._calls = self._calls or NetworkCalls(model)
        self._calls.open(only_traced=False)
        self._guard = self._recorder = FirstStepRecorder(
            model, self._calls, clamps, lambda: self._probe(look)
        )
        return self._recorder

    def keep_graphs_valid(self) -> None:
        if self._calls is not None:
            self._calls.open(only_traced=True)

    def stop_observing(self) -> None:
        if self._calls is not None:
            self._calls.close()
        if self._recorder is not None:
            self._guard = RangeGuard(False)
            self._guard.strays, self._recorder, self._probed = self._recorder.strays, None, {}

    def _due(self, updates: int) -> list[Rule]:
        """The rules that are unsettled, and that this batch could settle."""
        waits = {"batch", "gradients", *["update"] * (updates != self._looked_at)}
        missing = self._verdict.missing
        return [
            rule for rule in RULES if rule.code in missing and missing[rule.code].retry in waits
        ]

    def _probe(self, look: Look) -> None:
        """Walk the step's own graph, before the backward pass frees it."""
        recorder, setting = self._recorder, self._setting
        wanted = {*evidence_of(self._due(look.updates))}
        if recorder is None or recorder.strays or wanted.isdisjoint(dependence.PROBED):
            return
        step = ExaminedStep(
            setting, self._options, look, look.settle(True), recorder, choose.by_gradients
        )
        roots = [setting.model] * recorder.checkpointed
        with untouched(setting.ranks.device, Snapshot(*roots)):
            for evidence in dependence.PROBED:
                step.maybe(evidence)
        if not isinstance(step.known.get(dependence.row_use), Missing | None):
            probed = (*dependence.PROBED, dependence.experiment, dependence.row_use)
            self._probed = {
                evidence: step.known[evidence] for evidence in probed if evidence in step.known
            }

    def examine(self, look: Look | None, together: Callable[[Any], list[Any]]) -> Any:
        rank, recorder = self._setting.ranks.rank, self._recorder
        if look is None:
            return rank, None, {loss.stray_ids: self._guard and self._guard.strays}
        if recorder is None:
            return rank, look.updates, None
        settled = look.settle(False)
        step = ExaminedStep(self._setting, self._options, look, settled, recorder, choose.by_recall)
        step.known |= self._probed
        step.recall = Recall(self._setting.model, step.maybe(choose.network_call), together)
        wanted = [
            *evidence_of(self._due(look.updates)),
            *([] if self.report.figures else [loss.start, first_row]),
        ]
        for evidence in wanted:
            step.maybe(evidence)
        step.recall.finish()
        gathered = {evidence: step.known[evidence] for evidence in wanted}
        skipped = not (settled.step.ran_backward or recorder.strays or settled.choice)
        return rank, look.updates, None if skipped else gathered

    # On all ranks alike

    def judge(self, evidence: list[Any]) -> Results:
        updates = evidence[0][1]
        ranks: dict[int, Gathered] = {
            rank: found for rank, _, found in evidence if found is not None
        }
        if updates is None:
            return self._judge_strays(ranks)
        self._batches_left -= 1
        due, earlier = self._due(updates), dict(self._verdict.findings)
        if ranks:
            new = judge(due, ranks, self.ignore, earlier.keys() - {"no-targets"})
            self._looks_left -= any(
                self._verdict.missing[rule.code].retry != "gradients" for rule in due
            )
            self._looked_at, settled = updates, {rule.code for rule in due}
            missing = {code: x for code, x in self._verdict.missing.items() if code not in settled}
            self._verdict = Verdict(earlier | new.findings, missing | new.missing)
        waiting = any(
            x.retry for code, x in self._verdict.missing.items() if code not in self.ignore
        )
        self.looks = waiting and self._looks_left > 0 and self._batches_left > 0
        had_figures = bool(self.report.figures)
        if ranks or self._has_reported:
            self.report = self._report(ranks, updates)
        findings = [f for f in self.report.findings if f.code not in earlier]
        is_news = (
            findings
            or not self._has_reported
            or not self.looks
            or had_figures != bool(self.report.figures)
        )
        if not is_news or not (ranks or self._has_reported):
            return Results()
        self._has_reported = True
        stop = any(f.level == "error" and self._stops(f.code) for f in findings)
        return Results(findings=findings, report=self.report, stop=stop)

    def on_crash(self) -> Results:
        """Ids out of range were most likely the cause."""
        if not self.looks or self._guard is None or self._guard.strays is None:
            return Results()
        return self._judge_strays({0: {loss.stray_ids: self._guard.strays}}, crashed=True)

    def _judge_strays(self, ranks: dict[int, Gathered], crashed: bool = False) -> Results:
        findings = tuple(judge(RULES[:1], ranks).findings.values())
        if (
            not findings
            or "ids-out-of-range" in self.ignore
            or not (crashed or self._stops("ids-out-of-range"))
        ):
            return Results()
        self.looks, others = False, dict.fromkeys(CODES[1:], "fix ids-out-of-range first")
        self.report = Report(0, {}, findings, others, CODES[:1])
        return Results(findings=list(findings), report=self.report, stop=True)

    def _report(self, ranks: dict[int, Gathered], updates: int) -> Report:
        verdict, report = self._verdict, self.report
        starts = [gathered.get(loss.start) for gathered in ranks.values()]
        if not report.figures and starts and not any(isinstance(x, Missing) for x in starts):
            with suppress(Missing):
                overall = Overall.of(starts)
                report = replace(report, figures=overall.figures(), reading=overall.reading())
        drawn = (x for gathered in ranks.values() if isinstance(x := gathered.get(first_row), str))
        reasons = {code: missing.reason for code, missing in verdict.missing.items()}
        reasons |= dict.fromkeys(self.ignore, "silenced by ignore=")
        return replace(
            report,
            step=updates,
            findings=tuple(f for code, f in verdict.findings.items() if code not in self.ignore),
            not_checked={code: reasons[code] for code in CODES if code in reasons},
            checked=tuple(code for code in CODES if code not in reasons),
            first_row=report.first_row or next(drawn, ""),
            pending=tuple(
                c
                for c, x in verdict.missing.items()
                if x.retry and self.looks and c not in self.ignore
            ),
        )

    def _stops(self, code: str) -> bool:
        return self.on_error == "raise" and code not in self.ignore
