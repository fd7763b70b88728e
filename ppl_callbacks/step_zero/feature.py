"""The check on the first batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from ppl_callbacks.capture.select import ADD_THE_LINE, NOT_LANGUAGE, NOT_LOG_PROBS
from ppl_callbacks.capture.steps import Step
from ppl_callbacks.capture.survey import Survey
from ppl_callbacks.findings import Report, StepZeroError, known_codes
from ppl_callbacks.hosts import lightning
from ppl_callbacks.hosts.lightning_hooks import SessionCallback
from ppl_callbacks.output.console import say, show_report
from ppl_callbacks.step_zero.evidence.first_batch import FirstBatch, StrayIds
from ppl_callbacks.step_zero.evidence.weights import Origin, has_frequency_bias, origin_of
from ppl_callbacks.step_zero.examine import examine
from ppl_callbacks.step_zero.judge import CODES, judge
from ppl_callbacks.text.hub import load_tokenizer

VERDICT = ("loss-too-low", "loss-too-high")


class StepZeroCheck(SessionCallback):
    """Judges the first training batch, over all ranks, before the optimizer steps.

    It prints one report, keeps it as `.report`, and raises `StepZeroError` for a proved fault.

    >>> Trainer(callbacks=[StepZeroCheck(tokenizer="openai-community/gpt2")])  # doctest: +SKIP

    Args:
        tokenizer: A transformers tokenizer or its name. It gives the end-of-text and padding
            ids, and the size that the head should have.
        vocab_size: V, for a step that shows only a scalar loss.
        weights: "fresh" makes a leak an error, "pretrained" expects a low loss, "auto" infers.
        on_error: "warn" reports an error and lets the run go on.
        ignore: Codes to silence.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        vocab_size: int | None = None,
        weights: Literal["auto", "fresh", "pretrained"] = "auto",
        on_error: Literal["raise", "warn"] = "raise",
        ignore: Sequence[str] = (),
    ) -> None:
        if weights not in ("auto", "fresh", "pretrained"):
            raise ValueError(f'weights must be "auto", "fresh" or "pretrained", not {weights!r}.')
        if on_error not in ("raise", "warn"):
            raise ValueError(f'on_error must be "raise" or "warn", not {on_error!r}.')
        if vocab_size is not None and (not isinstance(vocab_size, int) or vocab_size < 2):
            raise ValueError(f"vocab_size must be an integer of 2 or more, not {vocab_size!r}.")
        self.tokenizer, self.vocab_size = load_tokenizer(tokenizer), vocab_size
        self.weights, self.on_error = weights, on_error
        self.ignore = known_codes("ignore", ignore, CODES)
        self.report = Report(not_checked=dict.fromkeys(CODES, "no training batch has run"))
        self._armed = False
        self._strays: StrayIds | None = None

    def on_session(self) -> None:
        self._armed, self._strays = self.session.trainer.state.fn == "fit", None

    def survey_for(self, stage: str) -> Survey | None:
        if not self._armed or stage not in ("train", "sanity"):
            return None
        return Survey(self.session.trainer.lightning_module, stage == "train", self._on_stray)

    def on_sanity_check_end(self, *_: Any) -> None:
        # Validation runs first, so a bad id would meet the device there.
        ranks = self.session.ranks.gather_objects(FirstBatch(strays=self._strays))
        if self._stops("ids-out-of-range") and any(rank.strays for rank in ranks):
            for rank in ranks:
                rank.skip("the sanity check stopped the run", *CODES)
            self._conclude(ranks)

    def on_surveyed(self, step: Step, batch: Any, loss: Tensor | None) -> None:
        trainer = self.session.trainer
        module = trainer.lightning_module
        skipped = module.automatic_optimization and loss is None and trainer.world_size == 1
        if skipped and not step.calls and not self._strays:
            return  # the step returned None, so the next one is the first
        found = FirstBatch(declared_vocab=self.vocab_size, strays=self._strays)
        try:
            self._examine(found, step, batch, loss)
        except Exception as error:  # ours, and the other ranks are waiting
            found.skip(f"the check failed ({error!r:.200})", *CODES)
        self._conclude(self.session.ranks.gather_objects(found))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._armed and self._strays:  # most likely the cause
            say(show_report(judge([FirstBatch(strays=self._strays)], ignore=self.ignore)))
        super().on_exception(trainer, pl_module, exception)

    def _examine(self, found: FirstBatch, step: Step, batch: Any, loss: Tensor | None) -> None:
        trainer = self.session.trainer
        module = trainer.lightning_module
        found.origin = self._origin()
        found.loss = None if loss is None else lightning.plain_loss(trainer, loss)
        found.tokenizer_size = None if self.tokenizer is None else len(self.tokenizer)
        if "ids-out-of-range" in self.ignore:
            found.strays = None
        if step.survey is not None and step.refusal in (None, NOT_LOG_PROBS):
            specials = {kind: set(self._stated(f"{kind}_token_id")) for kind in ("pad", "eos")}
            examine(found, step, step.survey, batch, specials, lightning.shards_the_model(trainer))
            if found.totals and (batches := trainer.accumulate_grad_batches) > 1:
                twice = "the tokens, and then accumulate_grad_batches, as Lightning does too"
                found.wrong_counts[twice] = batches * found.totals.tokens
            if self.tokenizer is None and self.vocab_size is None:
                found.skip("pass tokenizer= to compare it with the head", "vocab-mismatch")
            if step.compiled:
                found.skip("compiled code meets the ids first", "ids-out-of-range")
        else:
            sizes = [self.vocab_size, found.tokenizer_size, *self._stated("vocab_size")]
            if step.refusal != NOT_LANGUAGE:
                found.vocab_size = next(filter(None, sizes), None)
            judged = VERDICT if found.vocab_size and found.loss is not None else ()
            others = (code for code in CODES if code not in (*judged, "non-finite"))
            found.skip(f"{step.refusal}. {ADD_THE_LINE}", *others)
        if found.vocab_size:
            found.frequency_bias = has_frequency_bias(module, found.vocab_size)

    def _origin(self) -> Origin:
        trainer = self.session.trainer
        if trainer.global_step > 0:
            return "resumed"
        return origin_of(trainer.lightning_module) if self.weights == "auto" else self.weights

    def _stated(self, name: str) -> list[int]:
        """What the tokenizer or else a transformers config says of an id or size."""
        modules = self.session.trainer.lightning_module.modules()
        for source in (self.tokenizer, *(vars(module).get("config") for module in modules)):
            value = getattr(source, name, None)
            if isinstance(value, int | list):
                return value if isinstance(value, list) else [value]
        return []

    def _on_stray(self, strays: StrayIds) -> bool:
        self._strays = self._strays or strays
        return self._stops("ids-out-of-range")

    def _stops(self, code: str) -> bool:
        return self.on_error == "raise" and code not in self.ignore

    def _conclude(self, ranks: list[FirstBatch]) -> None:
        session, self._armed = self.session, False
        report = self.report = judge(ranks, session.step, self.ignore)
        if session.trainer.is_global_zero:
            with session.notices.survive("Printing the step-zero report"):
                say(show_report(report))
        summary: dict[str, Any] = {**report.figures, "not_checked": ", ".join(report.not_checked)}
        session.board.summary({f"step_zero/{key}": value for key, value in summary.items()})
        session.announce(report.findings)
        if any(f.level == "error" and self._stops(f.code) for f in report.findings):
            if session.trainer.world_size > 1:  # the first rank to exit gets the others killed
                session.trainer.strategy.barrier()
            raise StepZeroError(report)
