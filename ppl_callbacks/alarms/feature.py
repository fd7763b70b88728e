"""Feeds a run's batches and passes to the watches, and raises each alarm once per episode."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from ppl_callbacks.alarms import rules
from ppl_callbacks.alarms.repeats import RepeatWatch
from ppl_callbacks.alarms.seen import Overlap
from ppl_callbacks.alarms.spikes import RecentBatches, Spike, SpikeWatch
from ppl_callbacks.alarms.state import EpochState, History, SpikeState, migrated
from ppl_callbacks.alarms.texts import EvaluationText, TrainingText, pooled_entropy
from ppl_callbacks.alarms.weights import Snapshot, WeightReader, WeightWatch
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.feature import Feature, Moment, Results, Setting, Wishes
from ppl_callbacks.findings import Finding, known_codes
from ppl_callbacks.tally.evaluation import Pass
from ppl_callbacks.tally.training import Batches, BatchScore
from ppl_callbacks.totals import Totals

MAX_FINDINGS = 1000
JUDGED_EVERY = 25  # steps, for the rules that read many of them
TRAINING_LEVEL_STEPS = 50  # whose mean stands for the training loss at a validation pass
MIN_TOLD_NGRAMS = 8


@dataclass(frozen=True)
class TrainingShare:
    """What one rank adds to its batches."""

    frequencies: tuple[float, int]
    repeats: list[int]
    snapshots: list[Snapshot]


class Alarms(Feature):
    name = "PerplexityAlarms"

    def __init__(self, stop_on: Sequence[str] = (), save_spikes: str | Path | None = None) -> None:
        self.stop_on, self.save_spikes = known_codes("stop_on", stop_on, rules.CODES), save_spikes
        self._forget()

    def _forget(self) -> None:
        self.findings: list[Finding] = []
        self._history, self._repeats = History(), RepeatWatch()
        self._spikes, self._batch_spikes = SpikeWatch(), SpikeWatch()
        self._text, self._evaluated = TrainingText(), EvaluationText()
        self._results, self._has_rewards, self._is_placed = Results(), False, False
        self._reader: WeightReader | None = None

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return state | {"_reader": None}

    def start(self, setting: Setting) -> Wishes:
        self._setting, self._is_placed, self._reader = setting, False, None
        return Wishes(totals=True, scores=True)

    def start_training(self, updates: int, resumed: bool) -> None:
        if not updates:
            self._forget()
        elif resumed:
            self._repeats.resume()
        setting = self._setting
        self._text.move_to(setting.ranks.device, training=True)
        self._is_placed, self._is_merged, self._recent = True, False, RecentBatches()
        self._weights, self._met_and_told = WeightWatch(), [0, 0]
        self._reader = WeightReader(setting.model, setting.optimizers(), setting.ranks.rank)
        self._snapshots = [self._reader.read(updates, set())]

    def see(self, stage: str, scores: Scores) -> None:
        if not self._is_placed:
            self._text.move_to(scores.targets.device, training=False)
            self._is_placed = True
        if stage != "train":
            return self._evaluated.add(scores, self._text)
        self._text.add(scores)
        return self._recent.add(scores) if self.save_spikes is not None else None

    def before_update(self) -> None:
        if self._reader is not None and self._reader.wants_gradients:
            self._reader.note_gradients(self._weights.nothing_moves)

    # Training

    def to_merge(self, moment: Moment) -> Tensor | None:
        """The sketch, when text that only another rank has met is about to matter."""
        wanted = moment in ("checkpoint", "end", "evaluation") or (
            self._text.doubting and not self._is_merged
        )
        return self._text.sketch.slots if wanted and self._reader and self._text.sketch else None

    def share_training(self, moment: Moment, updates: int) -> TrainingShare | None:
        if self._reader is None:
            return None
        snapshots, self._snapshots = self._snapshots, []
        since = updates - snapshots[0].updates if snapshots else 0
        if since >= JUDGED_EVERY or self._weights.is_due(updates, moment == "end"):
            snapshots.append(self._reader.read(updates, self._weights.suspects))
        return TrainingShare(self._text.frequencies.summary(), self._text.take_repeats(), snapshots)

    def on_training(self, batches: Batches, shared: list[Any]) -> Results:
        if shared[0] is None:
            return Results()
        history = self._history
        self._has_rewards |= Refusal.PUSHES_DOWN in batches.refusals
        for step, scores in groupby(batches.scores, lambda score: score.place.step):
            self._see_step(step, list(scores))
        del history.recent[: -max(rules.STALL_STEPS, history.unlogged_steps + history.point_steps)]
        if batches.scores or batches.skipped:
            self._judge_batches(batches)
        for snapshots in zip(*(share.snapshots for share in shared), strict=True):
            stuck, diverged = self._weights.see(list(snapshots))
            if stuck or not self._weights.suspects:
                self._episode(
                    "weights-stuck",
                    rules.weights_stuck(stuck) if stuck else None,
                    echo_of="non-finite",
                )
            if diverged:
                self._episode("ranks-diverge", rules.ranks_diverge(diverged))
        self._count_repeats(shared)
        if history.steps - history.judged_at >= JUDGED_EVERY:
            history.judged_at = history.steps
            self._judge_training(batches.step, pooled_entropy([x.frequencies for x in shared]))
        if batches.moment in ("point", "end") and history.unlogged_steps:
            history.point_steps, history.unlogged_steps = history.unlogged_steps, 0
        if batches.moment == "end":
            self._tell_spike(self._batch_spikes.finish() or self._spikes.finish())
        return self._take_results()

    def _see_step(self, step: int, scores: list[BatchScore]) -> None:
        history = self._history
        for score in scores:
            if score.rank == scores[0].rank and (repetition := self._repeats.see(score)):
                self._episode("batches-repeated", rules.batches_repeated(repetition), step=step)
        history.empty += [int(not score.tokens) for score in scores]
        del history.empty[: -max(rules.EMPTY_WINDOW, len(scores))]
        scored = [score for score in scores if score.tokens]
        totals = Totals(sum(x.nats for x in scored), sum(x.tokens for x in scored))
        if not scored or not math.isfinite(totals.nats):
            return
        history.recent.append([totals.nats, totals.tokens])
        history.steps, history.unlogged_steps = history.steps + 1, history.unlogged_steps + 1
        # A step's mean hides one bad batch among many, so each batch is judged too, by the rank
        # on which it cost most.
        for _, same_batch in groupby(scored, lambda score: score.place) if scored[1:] else ():
            worst = self._costliest(list(same_batch))
            self._tell_spike(self._batch_spikes.see(step, Totals(worst.nats, worst.tokens), worst))
        self._tell_spike(self._spikes.see(step, totals, self._costliest(scored)))

    def _costliest(self, scores: list[BatchScore]) -> BatchScore:
        level = self._spikes.state.level
        return max(scores, key=lambda x: (x.nats / x.tokens - level) * math.sqrt(x.tokens))

    def _tell_spike(self, spike: Spike | None) -> None:
        if spike is None or self._history.last_spike in (spike.step, spike.step - 1):
            return
        self._history.last_spike, path = spike.step, ""
        if self.save_spikes is not None and (batch := spike.culprit) is not None:
            path = str(Path(self.save_spikes, f"step{spike.step}-rank{batch.rank}.pt"))
            if batch.rank == self._setting.ranks.rank:
                with suppress(OSError):
                    self._recent.save(batch, Path(path))
        self._raise(replace(rules.spike(spike, path), step=spike.step))

    def _judge_batches(self, batches: Batches) -> None:
        broken = next((x for x in batches.scores if not math.isfinite(x.nats)), batches.skipped)
        where = broken and f"at step {broken.place.step:,}"
        finding = broken and rules.non_finite(broken.nats, where or "", broken.rank)
        self._episode("non-finite", finding, step=broken and broken.place.step)
        empty = self._history.empty
        if (finding := rules.no_targets(empty, batches.step)) or not any(empty):
            self._episode("no-targets", None if self._has_rewards else finding)

    def _count_repeats(self, shared: list[TrainingShare]) -> None:
        """Those looked up before the ranks' sketches were merged do not count."""
        counts = [sum(column) for column in zip(*(share.repeats for share in shared), strict=True)]
        is_valid = self._is_merged or self._setting.ranks.size == 1
        pairs = zip(self._met_and_told, counts, strict=True)
        self._met_and_told = [before + new * is_valid for before, new in pairs]
        self._is_merged = self._text.doubting

    def _judge_training(self, step: int, entropy: float) -> None:
        history, text = self._history, self._text
        lately = self._last_steps(JUDGED_EVERY)
        (met, told), self._met_and_told = self._met_and_told, [0, 0]
        if lately.nll > 2 * rules.COLLAPSE_NLL:
            text.doubting = False
            self._episode("collapse", None)
        elif lately.nll < rules.COLLAPSE_NLL:
            text.doubting = True  # a leak or a repeat? The next steps will tell
            if told >= MIN_TOLD_NGRAMS and "collapse" not in history.episodes:
                seen, where = met / told, f"the training text by step {step:,}"
                self._episode(
                    "collapse", rules.collapse(lately, entropy, where, seen), "collapse val"
                )
                is_memory = seen >= rules.MOSTLY_MET and entropy >= rules.MIN_ENTROPY
                if is_memory and not self._setting.validates():
                    self._episode("overfit", rules.memorised(step, lately, seen))
        if history.steps >= rules.STALL_STEPS:
            losses = [nats / tokens for nats, tokens in history.recent[-rules.STALL_STEPS :]]
            finding = rules.stalled(step, losses, entropy)
            if finding is None or rules.flat(losses):
                self._episode("stalled", finding, echo_of="weights-stuck")

    def _last_steps(self, steps: int) -> Totals:
        rows = self._history.recent[-steps:] if steps else []
        return Totals(sum(nats for nats, _ in rows), int(sum(tokens for _, tokens in rows)))

    # Evaluation

    def share_pass(self, stage: str) -> Any:
        text, self._evaluated = self._evaluated, EvaluationText()
        return text.overlap(self._text), text.frequencies.summary()

    def on_pass(self, evaluation: Pass, shared: list[Any]) -> Results:
        if (whole := evaluation.whole) is None:
            return self._take_results()
        stage, totals, history = evaluation.stage, whole.sequences.totals, self._history
        which = f"{stage} {evaluation.name}".strip()
        overlaps, frequencies = zip(*shared, strict=True)
        overlap = Overlap(*map(sum, zip(*overlaps, strict=True)))
        if (seen := overlap.share) is not None:
            self._results.figures[f"{stage}/seen_in_train"] = seen
            self._episode(f"val-in-train {which}", rules.val_in_train(overlap, which))
        broken = None
        if whole.broken_rank is not None:
            broken = rules.non_finite(
                totals.nats, f"in {which} at step {evaluation.step:,}", whole.broken_rank
            )
        self._episode(f"non-finite {which}", broken, echo_of="non-finite")
        if totals.nll < rules.COLLAPSE_NLL:
            finding = rules.collapse(
                totals, pooled_entropy(list(frequencies)), f"the {which} text", seen
            )
            self._episode(f"collapse {which}", finding, echo_of="collapse")
        elif totals.nll > 2 * rules.COLLAPSE_NLL:
            self._episode(f"collapse {which}", None)
        if stage == "val" and evaluation.during_training and history.recent:
            latest = self._last_steps(history.point_steps + history.unlogged_steps)
            self._results.figures["val/gap"] = totals.nll - latest.nll
            if broken is None and history.followed_set in (None, evaluation.name):
                history.followed_set = evaluation.name
                self._judge_validation(evaluation.updates, totals.nll, whole.sequences.nll_stderr)
        return self._take_results()

    def _judge_validation(self, updates: int, nll: float, stderr: float) -> None:
        history, training = self._history, self._last_steps(TRAINING_LEVEL_STEPS).nll
        now = [updates, nll, 0.0 if math.isnan(stderr) else stderr, training]
        if not history.passes or nll < history.passes[0][1]:
            history.passes = [now]
            self._episode("overfit", None)
        else:
            history.passes = [history.passes[0], *history.passes[1:][-1:], now]
            if finding := rules.overfit(history.passes):
                self._episode("overfit", finding)

    # Both

    def _episode(
        self, name: str, finding: Finding | None, echo_of: str = "", step: int | None = None
    ) -> None:
        """Report a finding unless its episode, or its cause's, is open. None ends the episode."""
        episodes = self._history.episodes
        if finding is None and name in episodes:
            episodes.remove(name)
        elif finding is not None and name not in episodes:
            episodes.append(name)
            if echo_of not in episodes:
                self._raise(replace(finding, step=step))

    def _raise(self, finding: Finding) -> None:
        self.findings = [*self.findings[1 - MAX_FINDINGS :], finding]
        self._results.findings.append(finding)
        self._results.stop |= finding.code in self.stop_on and self._setting.fitting

    def _take_results(self) -> Results:
        results, self._results = self._results, Results()
        return results

    def saved(self) -> dict[str, Any]:
        return {
            "history": asdict(self._history),
            "spikes": asdict(self._spikes.state),
            "batch_spikes": asdict(self._batch_spikes.state),
            "epoch": asdict(self._repeats.state),
            "findings": [list(astuple(finding)) for finding in self.findings],
            "text": self._text.saved(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(migrated(state))
        self._history = History(**state["history"])
        self._spikes = SpikeWatch(SpikeState(**state["spikes"]))
        self._batch_spikes = SpikeWatch(SpikeState(**state["batch_spikes"]))
        self._repeats = RepeatWatch(EpochState(**state["epoch"]))
        self.findings = [Finding(*fields) for fields in state["findings"]]
        self._text, self._is_placed = TrainingText(**state["text"]), False
