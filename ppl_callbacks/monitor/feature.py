"""Turns pooled sums into figures, summaries and charts."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, astuple
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks import sequences
from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.feature import Feature, Lines, Moment, Results, Setting, Wishes
from ppl_callbacks.monitor.baselines import Baselines
from ppl_callbacks.monitor.curves import MAX_LINES, group_key, thinned
from ppl_callbacks.monitor.state import Progress, migrated
from ppl_callbacks.monitor.token_costs import TokenCostTally
from ppl_callbacks.monitor.token_view import token_charts
from ppl_callbacks.score_files import SequenceScores, save_pass
from ppl_callbacks.sequences import SequenceTotals
from ppl_callbacks.tally.evaluation import LoaderSums, Pass
from ppl_callbacks.tally.training import Batches
from ppl_callbacks.text.hub import load_tokenizer
from ppl_callbacks.text.sizes import TokenSizes, unknown_caveat
from ppl_callbacks.totals import TextSize, Totals, figures

MAX_GROUPS = 1000
MAX_SHOWN_SEQUENCES = 64


class Monitor(Feature):
    name = "PerplexityMonitor"

    def __init__(
        self,
        tokenizer: Any = None,
        prefix: str = "",
        baselines: bool = False,
        show_tokens: int = 0,
        group_by: str | int | Callable[[Any], Any] | None = None,
        save_scores: str | Path | None = None,
    ) -> None:
        if not isinstance(show_tokens, int) or not 0 <= show_tokens <= MAX_SHOWN_SEQUENCES:
            raise ValueError(
                f"show_tokens must be from 0 to {MAX_SHOWN_SEQUENCES} sequences, not "
                f"{show_tokens!r}."
            )
        if not (group_by is None or isinstance(group_by, str | int) or callable(group_by)):
            raise TypeError(f"group_by must be a key of the batch or a function, not {group_by!r}.")
        if save_scores is not None and Path(save_scores).is_file():
            raise ValueError(f"save_scores must be a folder, but {save_scores} is a file.")
        self.prefix = f"{prefix}/" if prefix[-1:].isalnum() else prefix
        self.group_by, self.save_scores, self.show_tokens = group_by, save_scores, show_tokens
        self._sizes = None if tokenizer is None else TokenSizes(load_tokenizer(tokenizer))
        self._baselines = Baselines() if baselines else None
        self._costs = TokenCostTally(show_tokens)
        self._progress = Progress()
        self._notices: dict[str, str | None] = {}

    def start(self, setting: Setting) -> Wishes:
        self._setting = setting
        if self._sizes is not None:
            self._notices["bytes"] = self._sizes.caveat()
        elif setting.tokenizer is not None:
            self._sizes = TokenSizes(setting.tokenizer)
        if self.show_tokens and (self._sizes is None or not setting.has_wandb):
            self._notices["tokens"] = "show_tokens shows nothing without tokenizer= and a W&B run."
        if not setting.fitting:
            self._progress.fingerprint = ""
        return Wishes(
            totals=True,
            scores=bool(self._baselines or self.show_tokens),
            sizes=self._sizes and self._sizes.to(setting.ranks.device),
            group_by=self.group_by,
            sequences=self.save_scores is not None,
            prefix=self.prefix,
        )

    def start_training(self, updates: int, resumed: bool) -> None:
        progress = self._progress
        if not updates:
            self._progress, self._baselines = Progress(), self._baselines and Baselines()
        elif resumed and not progress.vocab_size:
            self._notices["count"] = (
                f"the checkpoint has no token count, so tokens_seen starts at step {updates}."
            )
        elif progress.unpooled_batches:
            self._notices["count"] = (
                f"tokens_seen leaves out the last {progress.unpooled_batches} batches before the "
                "checkpoint, which was saved when the ranks could not wait for each other."
            )

    def see(self, stage: str, scores: Scores) -> None:
        if self._baselines:
            self._baselines.add(stage, scores, self._setting.ranks.size)
        if self.show_tokens and stage == "val":
            self._costs.add(scores)

    # Training

    def share_training(self, moment: Moment, updates: int) -> Tensor | None:
        return self._baselines.take("train") if self._baselines else None

    def on_training(self, batches: Batches, shared: list[Any]) -> Results:
        progress, new, results = self._progress, batches.totals, self._results()
        if self._baselines:
            self._baselines.train(shared)
        if new.tokens and not progress.vocab_size:
            results.summary |= self._description(batches.vocab_size)
        progress.vocab_size = batches.vocab_size or progress.vocab_size
        progress.tokens_seen += new.tokens
        progress.nats, progress.tokens = progress.nats + new.nats, progress.tokens + new.tokens
        progress.text = list(astuple(TextSize(*progress.text) + batches.text))
        progress.sized_tokens += new.tokens * (self._sizes is not None)
        for kept, labelled in (
            (progress.groups, batches.groups),
            (progress.loaders, batches.loaders),
        ):
            for label, sums in labelled.sums.items():
                if kept is progress.loaders or self._admits(label, results):
                    kept[label] = (
                        sums + torch.tensor(kept.get(label, 0.0), dtype=sums.dtype)
                    ).tolist()
            if labelled.problem:
                progress.unlabelled = True
                what = "groups" if kept is progress.groups else "dataloaders"
                results.notices[what] = f"no training figures by {what[:-1]}: {labelled.problem}."
        if batches.moment in ("point", "end"):
            self._training_point(results, batches)
        return results

    def _training_point(self, results: Results, batches: Batches) -> None:
        progress = self._progress
        if progress.tokens:
            is_sized = progress.sized_tokens == progress.tokens
            totals, text = Totals(progress.nats, progress.tokens), TextSize(*progress.text)
            self._add(results, "train", totals, progress.vocab_size, text if is_sized else None)
            results.figures["train/tokens_seen"] = progress.tokens_seen
            parts = {group_key(label, progress.loaders): x for label, x in progress.groups.items()}
            parts = {} if progress.unlabelled else progress.loaders | parts
            for key, sums in parts.items():
                part = SequenceTotals.of(torch.tensor(sums, dtype=torch.float64))
                size = part.text if is_sized else None
                self._add(results, f"train/{key}", part.totals, progress.vocab_size, size)
                self._extend("train", key, batches.step, part.totals.ppl)
        if batches.moment == "end":
            results.charts |= self._chart("train")
        progress.nats, progress.tokens, progress.sized_tokens, progress.text = 0.0, 0, 0, []
        progress.groups, progress.loaders, progress.unlabelled = {}, {}, False

    # Evaluation

    def share_pass(self, stage: str) -> Any:
        costs, self._costs = self._costs, TokenCostTally(self.show_tokens)
        return self._baselines.take(stage) if self._baselines else None, costs.costs()

    def on_pass(self, evaluation: Pass, shared: list[Any]) -> Results:
        stage, whole, results = evaluation.stage, evaluation.whole, self._results()
        loaders = evaluation.loaders if len(evaluation.loaders) > 1 else {}
        parts = {name: (x.sums, x) for name, x in loaders.items() if x.has_figure}
        if whole is not None:
            if problem := whole.groups.problem:
                results.notices[f"{stage} groups"] = f"no {stage} figures by group: {problem}."
            admitted = {k: x for k, x in whole.groups.sums.items() if self._admits(k, results)}
            parts |= {group_key(label, loaders): (x, whole) for label, x in admitted.items()}
            self._add_sums(results, stage, whole.sums, whole)
        for key, (sums, source) in parts.items():
            self._add_sums(results, f"{stage}/{key}", sums, source)
            line = f"{evaluation.name}/{key}" if evaluation.name else key
            self._extend(stage, line, evaluation.step, results.figures[f"{stage}/{key}/ppl"])
        if evaluation.name and whole is not None:
            self._extend(stage, evaluation.name, evaluation.step, whole.sequences.totals.ppl)
        results.charts |= self._chart(stage) | self._chart("train")
        if whole is None:
            return results
        if self._progress.tokens_seen and evaluation.during_training:
            results.figures["train/tokens_seen"] = self._progress.tokens_seen  # the other x-axis
        results.summary |= self._description(whole.vocab_size)
        results.summary[f"{stage}/fingerprint"] = whole.sequences.fingerprint
        if self.save_scores is not None:
            self._save(results, evaluation, whole)
        if stage == "val" and self._progress.followed_set in (None, evaluation.name):
            self._follow_validation(results, evaluation, whole, shared)
        return results

    def _follow_validation(
        self, results: Results, evaluation: Pass, whole: LoaderSums, shared: list[Any]
    ) -> None:
        progress, scored = self._progress, whole.sequences
        if progress.fingerprint not in ("", scored.fingerprint):
            results.notices["fingerprint"] = (
                "the scored validation tokens changed between passes (random masking, shuffling "
                "with a limit on batches, or a stream), so its perplexity moves with the text too."
            )
        progress.fingerprint, progress.followed_set = scored.fingerprint, evaluation.name
        if scored.totals.ppl < progress.best_ppl:  # W&B's own summary="min" is spoilt by one NaN
            progress.best_ppl, progress.best_step = scored.totals.ppl, evaluation.updates
        if progress.best_ppl < math.inf:
            results.summary |= {
                "val/best_ppl": progress.best_ppl,
                "val/best_step": progress.best_step,
            }
        if points := [(position, totals.nll) for position, totals in whole.by_position()]:
            results.charts["val/nll_by_position"] = Lines("position", {"nll": points})
        ids, costs = zip(*shared, strict=True)
        if self._sizes and (pooled := reduce(add, costs)).sequences:
            results.charts |= token_charts(pooled, self._sizes.spell)
        if self._baselines:
            more = self._baselines.score(
                list(ids), whole.vocab_size, scored.totals.ppl, evaluation.step
            )
            results.figures |= more.figures
            results.charts |= more.charts

    def _save(self, results: Results, evaluation: Pass, whole: LoaderSums) -> None:
        if not whole.by_sequence or whole.rows is None:
            results.notices["save"] = "no scores are saved: the loss of each row is not known."
            return
        rows, labels = whole.rows, whole.row_labels
        if self.group_by is None and len(evaluation.loaders) > 1:
            labels = [name for name, part in evaluation.loaders.items() for _ in part.row_labels]
        names = sorted({label for label in labels if label is not None})
        numbers: dict[str | None, int] = {name: i for i, name in enumerate(names)}
        scored = rows[:, 1] > 0
        groups, rows = torch.tensor([numbers.get(x, -1) for x in labels])[scored], rows[scored]
        stage = "_".join(filter(None, (evaluation.stage, evaluation.name)))
        hashes, nats, tokens = sequences.hashes(rows), rows[:, 0], rows[:, 1].long()
        scores = SequenceScores(hashes, nats, tokens, groups, names, stage, evaluation.updates)
        try:
            if self._setting.ranks.rank == 0 and self.save_scores is not None:
                save_pass(self.save_scores, scores)
        except OSError as error:
            results.notices["save"] = f"the scores could not be saved: {error}"

    # Both

    def _results(self) -> Results:
        notices, self._notices = self._notices, {}
        return Results(notices=notices)

    def _admits(self, label: str, results: Results) -> bool:
        known = self._progress.known_groups
        if label not in known and len(known) >= MAX_GROUPS:
            results.notices["many groups"] = (
                f"group_by has given over {MAX_GROUPS:,} groups. Further ones get no keys of their "
                "own, but still count in the overall figures."
            )
            return False
        known += [label] * (label not in known)
        return True

    def _add_sums(self, results: Results, key: str, sums: Tensor, source: LoaderSums) -> None:
        scored = SequenceTotals.of(sums)
        self._add(results, key, scored.totals, source.vocab_size, scored.text)
        if source.by_sequence and not math.isnan(scored.nll_stderr):
            results.figures[f"{key}/nll_stderr"] = scored.nll_stderr

    def _add(
        self, results: Results, key: str, totals: Totals, vocab_size: int, text: TextSize | None
    ) -> None:
        named = figures(totals, vocab_size, text if self._sizes else None)
        results.figures |= {f"{key}/{name}": value for name, value in named.items()}
        if "/" in key:
            return
        results.references |= {
            f"{key}/uniform_nll": math.log(vocab_size),
            f"{key}/uniform_ppl": vocab_size,
        }
        results.notices["unknown"] = unknown_caveat(named.get("unk_rate", 0.0))
        if text and text.unsized and self._sizes and self._sizes.lossless:
            results.notices["bytes"] = (
                "No bits_per_byte or bits_per_char: this tokenizer adds a space before each text, "
                "and the batch does not show the input ids by which to tell it from a real one."
            )

    def _extend(self, stage: str, line: str, step: int, ppl: float) -> None:
        lines = self._progress.curves.setdefault(stage, {})
        if math.isfinite(ppl) and (line in lines or len(lines) < MAX_LINES):
            lines[line] = thinned([*lines.get(line, []), [step, ppl]])

    def _chart(self, stage: str) -> dict[str, Lines]:
        lines = self._progress.curves.get(stage)
        return {f"ppl_by_group/{stage}": Lines("step", lines)} if lines else {}

    def _description(self, vocab_size: int) -> dict[str, Any]:
        name = {"tokenizer": self._sizes.identity} if self._sizes else {}
        return {"vocab_size": vocab_size, "ln_vocab": math.log(vocab_size), **name}

    def saved(self) -> dict[str, Any]:
        baselines = {"baselines": self._baselines.saved()} if self._baselines else {}
        unpooled = {"unpooled_batches": self._progress.unpooled_batches + self.unpooled_batches}
        return {"progress": asdict(self._progress) | unpooled, **baselines}

    def restore(self, state: dict[str, Any]) -> None:
        state = migrated(state)
        self._progress = Progress(**copy.deepcopy(state["progress"]))
        if self._baselines and "baselines" in state:
            self._baselines = Baselines(state["baselines"])
