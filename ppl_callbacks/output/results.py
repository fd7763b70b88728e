"""Sends what the features return to the terminal, to W&B and to the host's own loggers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ppl_callbacks.capture.refusals import ADD_THE_LINE, Refusal
from ppl_callbacks.feature import Results
from ppl_callbacks.findings import Finding
from ppl_callbacks.output.console import say, show_finding, show_report
from ppl_callbacks.output.wandb import WandbSink
from ppl_callbacks.tally.evaluation import Pass
from ppl_callbacks.tally.training import Batches
from ppl_callbacks.trouble import Notices, Trouble

Keep = Callable[[dict[str, float], Sequence[Finding], int], None]


class Output:
    """Only the rank that `speaks` writes. `keep` gives the step-zero figures and the findings to
    loggers other than W&B.
    """

    def __init__(self, speaks: bool, wandb: WandbSink | None, keep: Keep) -> None:
        self.trouble, self.notices = Trouble(), Notices(speaks)
        self.prefix = ""
        self._speaks, self._wandb, self._keep = speaks, wandb if speaks else None, keep
        self._references: dict[str, float] = {}
        self._refused = self._scored = 0  # training batches
        self._refusal: Refusal | None = None
        self._reported = False

    @property
    def is_holding(self) -> bool:
        return self._wandb is not None and self._wandb.is_holding

    def release(self, updates: int) -> None:
        self._to_wandb("release", updates)

    def close(self, updates: int) -> None:
        if self.is_holding:
            self.release(updates)

    def emit(self, results: Sequence[Results], step: int) -> dict[str, float]:
        """Write all but the figures, and return those under their final keys."""
        figures: dict[str, float] = {}
        for one in results:
            findings = [replace(f, step=step) if f.step is None else f for f in one.findings]
            for topic, text in one.notices.items():
                self.notices.once(text, topic)
            self._print(one)
            summary = {self.prefix + key: value for key, value in one.summary.items()}
            first = {}
            if one.report is not None:
                first = {f"step_zero/{key}": value for key, value in one.report.figures.items()}
                summary |= {**first, "step_zero/not_checked": ", ".join(one.report.not_checked)}
                first, self._reported = (
                    {} if self._reported else first,
                    self._reported or bool(first),
                )
            if summary:
                self._to_wandb("summary", summary)
            if findings:
                self._to_wandb("findings", findings, step)
            if one.charts:
                self._to_wandb("charts", self._prefixed(one.charts), step)
            if (first or findings) and self._speaks:
                with self.trouble.guard("Keeping the findings", switch_off=False):
                    self._keep(first, findings, step)
            figures |= self._prefixed(one.figures)
            self._references |= self._prefixed(one.references)
        return figures

    def curves(self, figures: dict[str, float], step: int, host_logs_them: bool = False) -> None:
        """Send figures to W&B, with the reference lines that belong to them."""
        references, self._references = self._references, {}
        if figures:
            self._to_wandb("define", [*figures, *references], self.prefix)
            if row := references if host_logs_them else figures | references:
                self._to_wandb("row", row, step)

    def explain_training(self, batches: Batches) -> None:
        """Say once why training points are missing, or leave batches out."""
        self._refused += batches.refusals.total()
        self._scored += len(batches.scores)
        self._refusal = max([*batches.refusals, *filter(None, [self._refusal])], default=None)
        if self._refusal is None or batches.moment not in ("point", "end"):
            return
        what = "no training perplexity"
        if self._scored:
            counts = f"{self._refused:,} of the {self._refused + self._scored:,} batches so far"
            what = f"training perplexity leaves out {counts}"
        self._explain(what, self._refusal, f"train {bool(self._scored)}")

    def explain_pass(self, evaluation: Pass) -> None:
        stage = "validation" if evaluation.stage == "val" else evaluation.stage
        several = len(evaluation.loaders) > 1
        for name, part in evaluation.loaders.items():
            if not part.refusals:
                continue
            named = repr(name if several else evaluation.name)
            what = f"no {stage} perplexity" + f" for {named}" * (several or bool(evaluation.name))
            if several and part.has_no_language_loss:
                what += ", which is left out of the overall figure"
            elif several:
                what += " and so no overall figure"
            refusal = max(part.refusals)
            if several or refusal != self._refusal or self._scored:  # else training has said it
                self._explain(what, refusal, what)
            else:
                self._explain("no training or validation perplexity", refusal, "train False")

    def _explain(self, what: str, refusal: Refusal, topic: str) -> None:
        remedy = "" if refusal == Refusal.REPEATS else f" {ADD_THE_LINE}"
        self.notices.once(f"{what}, because {refusal.reason}.{remedy}", f"{topic} {refusal}")

    def _print(self, results: Results) -> None:
        if not self._speaks:
            return
        with self.trouble.guard("Printing", switch_off=False):
            if results.report is not None:
                say(show_report(results.report, results.findings, again=self._reported))
            elif results.findings:
                text = "\n".join(map(show_finding, results.findings))
                say(text + "\n  Stopping, as stop_on asks." * results.stop)

    def _prefixed(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self.prefix + key: value for key, value in values.items()}

    def _to_wandb(self, method: str, *args: Any) -> None:
        if self._wandb is not None:
            with self.trouble.guard("Writing to W&B", switch_off=False):
                if self._wandb.is_there or method == "release":
                    getattr(self._wandb, method)(*args)
