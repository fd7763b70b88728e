"""Alarms for the rest of the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from ppl_callbacks.alarms import rules as alarms
from ppl_callbacks.alarms.spikes import SpikeWatch
from ppl_callbacks.alarms.texts import EvaluationText, TrainingText
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.findings import Finding, known_codes
from ppl_callbacks.hosts.lightning_hooks import SessionCallback
from ppl_callbacks.output.console import say, show_finding
from ppl_callbacks.tally.evaluation import Pass
from ppl_callbacks.tally.training import Steps
from ppl_callbacks.totals import Totals

MAX_FINDINGS = 1000
JUDGED_EVERY = 25  # steps, for the rules that read many of them


@dataclass
class History:
    """The same on every rank, so all reach the same findings. Plain values, for checkpoints."""

    steps: int = 0
    judged_at: int = 0
    recent: list[list[float]] = field(default_factory=list)  # nats and tokens of the last steps
    point_steps: int = 0  # how many of them the latest training point covers
    unlogged_steps: int = 0
    passes: list[list[float]] = field(default_factory=list)  # the best, then up to two later ones
    episodes: list[str] = field(default_factory=list)  # alarms that have fired and not cleared

    def last(self, steps: int) -> Totals:
        rows = self.recent[-steps:] if steps else []
        return Totals(sum(nats for nats, _ in rows), int(sum(tokens for _, tokens in rows)))


class PerplexityAlarms(SessionCallback):
    """Watches for `collapse`, `spike`, `non-finite`, `stalled`, `overfit` and `val-in-train`.

    Each goes to the terminal, to `.findings` and to a W&B alert, once per episode. It also logs
    `val/gap` and `{stage}/seen_in_train`.

    >>> Trainer(callbacks=[PerplexityAlarms(stop_on=["collapse"])])  # doctest: +SKIP

    Args:
        stop_on: Codes that end training, cleanly and on all ranks.
    """

    wants_totals = wants_scores = True

    def __init__(self, stop_on: Sequence[str] = ()) -> None:
        self.stop_on = known_codes("stop_on", stop_on, alarms.CODES)
        self.on_new_run()

    def on_new_run(self) -> None:
        self.findings: list[Finding] = []
        self._history, self._spikes = History(), SpikeWatch()
        self._training, self._evaluation = TrainingText(), EvaluationText()

    def on_training_start(self) -> None:
        self._training.start(self.session.ranks.device)

    def on_training_end(self) -> None:
        self._raise(self._spikes.finish())

    def on_scores(self, stage: str, scores: Scores) -> None:
        if stage == "train":
            self._training.add(scores)
        else:
            self._evaluation.add(scores, self._training)

    def on_steps(self, steps: Steps) -> None:
        history = self._history
        self._training.changed()
        for step, totals in steps.totals.items():
            if totals.tokens and math.isfinite(totals.nats):
                history.recent.append([totals.nats, totals.tokens])
                history.steps += 1
                history.unlogged_steps += 1
                self._raise(self._spikes.see(step, totals))
        del history.recent[: -max(alarms.STALL_STEPS, history.unlogged_steps + history.point_steps)]
        found = None
        if steps.broken:
            step, rank = steps.broken
            found = alarms.non_finite(steps.totals[step].nats, f"at step {step:,}", rank)
        self._episode("non-finite", found)
        if history.steps - history.judged_at >= JUDGED_EVERY:
            history.judged_at = history.steps
            self._judge_training(max(steps.totals))

    def on_training_point(self) -> dict[str, float]:
        history = self._history
        if history.unlogged_steps:
            history.point_steps, history.unlogged_steps = history.unlogged_steps, 0
        return {}

    def on_pass(self, stage: str, whole: Pass, named: dict[str, Pass]) -> dict[str, float]:
        session, totals = self.session, whole.sequences.totals
        text, self._evaluation = self._evaluation, EvaluationText()
        if not totals.tokens:
            return {}
        logged, overlap = {}, text.overlap(self._training, session.ranks)
        seen = None if overlap is None else overlap.share
        if overlap is not None and seen is not None:
            logged[f"{stage}/seen_in_train"] = seen
            self._episode(f"val-in-train {stage}", alarms.val_in_train(overlap, stage))
        broken = None
        if not math.isfinite(totals.nats):
            rank = int(whole.sums[:, 0].isfinite().int().argmin())
            broken = alarms.non_finite(totals.nats, f"in {stage} at step {session.step:,}", rank)
        self._episode(f"non-finite {stage}", broken, echo_of="non-finite")
        if totals.nll < alarms.COLLAPSE_NLL:
            entropy = text.frequencies.entropy(session.ranks)
            found = alarms.collapse(totals, entropy, f"the {stage} text", seen)
            self._episode(f"collapse {stage}", found, echo_of="collapse")
        elif totals.nll > 2 * alarms.COLLAPSE_NLL:
            self._episode(f"collapse {stage}", None)
        if stage == "val" and session.trainer.state.fn == "fit" and self._history.recent:
            history = self._history
            latest = history.last(history.point_steps + history.unlogged_steps)
            logged["val/gap"] = totals.nll - latest.nll
            if broken is None:
                self._judge_validation(totals.nll, whole.sequences.nll_stderr)
        return logged

    def before_saving(self) -> None:
        self._training.share(self.session.ranks)

    def saved(self) -> dict[str, Any]:
        return {
            "history": asdict(self._history),
            "spikes": asdict(self._spikes),
            "findings": [list(astuple(found)) for found in self.findings],
            "text": self._training.saved(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._history, self._spikes = History(**state["history"]), SpikeWatch(**state["spikes"])
        self.findings = [Finding(*found) for found in state["findings"]]
        self._training = TrainingText(**state["text"])

    def _judge_training(self, step: int) -> None:
        history, text, ranks = self._history, self._training, self.session.ranks
        lately = history.last(JUDGED_EVERY)
        if lately.nll < alarms.COLLAPSE_NLL and not text.doubting:
            text.share(ranks)  # a leak or a repeat? The next steps will tell
            text.doubting = True
        elif lately.nll < alarms.COLLAPSE_NLL and "collapse" not in history.episodes:
            if (seen := text.repeated(ranks)) is not None:
                entropy = text.frequencies.entropy(ranks)
                found = alarms.collapse(
                    lately, entropy, f"the training text by step {step:,}", seen
                )
                self._episode("collapse", found, echo_of="collapse val")
                if seen >= 0.5 and entropy >= 1 and not self.session.trainer.enable_validation:
                    self._episode("overfit", alarms.memorised(step, lately, seen))
        elif lately.nll > 2 * alarms.COLLAPSE_NLL:
            text.doubting = False
            self._episode("collapse", None)

        if history.steps >= alarms.STALL_STEPS:
            losses = [nats / tokens for nats, tokens in history.recent[-alarms.STALL_STEPS :]]
            found = None
            if (flat := alarms.flat(losses)) or "stalled" in history.episodes:
                found = alarms.stalled(step, losses, text.frequencies.entropy(ranks))
            if flat or found is None:
                self._episode("stalled", found)

    def _judge_validation(self, nll: float, stderr: float) -> None:
        history = self._history
        now = [self.session.step, nll, 0.0 if math.isnan(stderr) else stderr, history.last(50).nll]
        if not history.passes or nll < history.passes[0][1]:
            history.passes = [now]
            self._episode("overfit", None)
        else:
            history.passes = [history.passes[0], *history.passes[1:][-1:], now]
            if found := alarms.overfit(history.passes):
                self._episode("overfit", found)

    def _episode(self, name: str, found: Finding | None, echo_of: str = "") -> None:
        """Raise a finding unless its episode is open. None ends the episode."""
        episodes = self._history.episodes
        if found is None and name in episodes:
            episodes.remove(name)
        elif found is not None and name not in episodes:
            episodes.append(name)
            self._raise(None if echo_of in episodes else found)

    def _raise(self, found: Finding | None) -> None:
        if found is None:
            return
        session = self.session
        self.findings = [*self.findings[1 - MAX_FINDINGS :], found]
        stops = found.code in self.stop_on and session.trainer.state.fn == "fit"
        if session.trainer.is_global_zero:
            with session.notices.survive("Printing an alarm"):
                say(show_finding(found) + "\n  Stopping, as stop_on asks." * stops)
        session.announce([found])
        session.trainer.should_stop |= stops
