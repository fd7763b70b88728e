"""Live perplexity and bits."""

from __future__ import annotations

import math
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.hosts.lightning_hooks import SessionCallback
from ppl_callbacks.monitor.views import Baselines, TokenView
from ppl_callbacks.tally.evaluation import Pass
from ppl_callbacks.tally.training import Steps
from ppl_callbacks.text.hub import load_tokenizer
from ppl_callbacks.text.sizes import TokenSizes, unknown_caveat
from ppl_callbacks.totals import TextSize, Totals, figures


@dataclass
class Progress:
    """What a resumed run needs. `nats`, `tokens` and `text` are since the last training point."""

    tokens_seen: int = 0
    nats: float = 0.0
    tokens: int = 0
    text: list[int] = field(default_factory=list)
    vocab_size: int = 0
    best_ppl: float = math.inf
    best_step: int = 0
    fingerprint: str = ""


class PerplexityMonitor(SessionCallback):
    """Logs `nll`, `ppl`, `bits_per_token`, `vocab_share` and `tokens` for training, validation
    and test, from the module's own loss call. docs/figures.md lists every key.

    >>> Trainer(callbacks=[PerplexityMonitor(), EarlyStopping("val/ppl")])  # doctest: +SKIP

    Args:
        tokenizer: A transformers tokenizer or its name. It adds `bits_per_byte`, `bits_per_char`
            and `unk_rate`.
        prefix: Put before every key, for a module that logs the same names itself.
        baselines: Also log the unigram's and the bigram's perplexity on the validation text.
        show_tokens: Send this many validation sequences to W&B, shaded by their bits, and the
            tokens that cost most. This uploads your text, and needs `tokenizer`.
    """

    wants_totals = True

    def __init__(
        self, tokenizer: Any = None, prefix: str = "", baselines: bool = False, show_tokens: int = 0
    ) -> None:
        if not isinstance(show_tokens, int) or not 0 <= show_tokens <= 64:
            raise ValueError(f"show_tokens must be from 0 to 64 sequences, not {show_tokens!r}.")
        if show_tokens and tokenizer is None:
            raise ValueError("show_tokens needs tokenizer=, to turn ids into text.")
        self.prefix = f"{prefix}/" if prefix[-1:].isalnum() else prefix
        self._sizes = None if tokenizer is None else TokenSizes(load_tokenizer(tokenizer))
        self._baselines = Baselines() if baselines else None
        self._tokens = TokenView(show_tokens, self._sizes) if show_tokens and self._sizes else None
        self.wants_scores = bool(baselines or show_tokens)
        self._progress = Progress()

    def on_session(self) -> None:
        session = self.session
        session.keys.prefix = self.prefix
        if self._sizes:
            session.sizes = self._sizes.to(session.ranks.device)
            session.notices.once(self._sizes.caveat(), "bytes")
        if session.trainer.state.fn != "fit":
            self._progress.fingerprint = ""

    def on_new_run(self) -> None:
        self._progress = Progress()
        if self._baselines:
            self._baselines = Baselines()

    def on_scores(self, stage: str, scores: Scores) -> None:
        if self._baselines:
            self._baselines.add(stage, scores, self.session.ranks.size)
        if self._tokens and stage == "val":
            self._tokens.add(scores)

    def on_steps(self, steps: Steps) -> None:
        progress, new = self._progress, sum(steps.totals.values(), Totals())
        if new.tokens and not progress.vocab_size:
            self._describe(steps.vocab_size)
            if (first := min(steps.totals)) > 0 and self.session.trainer.ckpt_path:
                self.session.notices.once(
                    f"the checkpoint has no token count, so tokens_seen starts at step {first}."
                )
        progress.vocab_size = steps.vocab_size or progress.vocab_size
        progress.tokens_seen += new.tokens
        progress.nats, progress.tokens = astuple(Totals(progress.nats, progress.tokens) + new)
        progress.text = list(astuple(TextSize(*progress.text) + steps.text))

    def on_training_point(self) -> dict[str, float]:
        progress = self._progress
        totals, text = Totals(progress.nats, progress.tokens), TextSize(*progress.text)
        progress.nats, progress.tokens, progress.text = 0.0, 0, []
        if not totals.tokens:
            return {}
        named = self._figures("train", totals, progress.vocab_size, text)
        return named | {"train/tokens_seen": progress.tokens_seen}

    def on_pass(self, stage: str, whole: Pass, named: dict[str, Pass]) -> dict[str, float]:
        logged: dict[str, float] = {}
        for key, part in {
            **{f"{stage}/{name}": x for name, x in named.items()},
            stage: whole,
        }.items():
            found = part.sequences
            if found.totals.tokens:
                logged |= self._figures(key, found.totals, part.vocab_size, found.text)
                if part.by_sequence and not math.isnan(found.nll_stderr):
                    logged[f"{key}/nll_stderr"] = found.nll_stderr
        if not logged:
            return {}
        if self._progress.tokens_seen and self.session.trainer.state.fn == "fit":
            logged["train/tokens_seen"] = self._progress.tokens_seen  # the other x-axis
        self._explain(stage, whole)
        self._describe(whole.vocab_size)
        self._summary({f"{stage}/fingerprint": whole.sequences.fingerprint})
        if stage == "val":
            logged |= self._follow_validation(whole)
        return logged

    def before_saving(self) -> None:
        if self._baselines:
            self._baselines.pool_training(self.session.ranks)

    def saved(self) -> dict[str, Any]:
        baselines = {"baselines": self._baselines.saved()} if self._baselines else {}
        return {"progress": asdict(self._progress), **baselines}

    def restore(self, state: dict[str, Any]) -> None:
        self._progress = Progress(**state["progress"])
        if self._baselines and "baselines" in state:
            self._baselines = Baselines(**state["baselines"])

    def _figures(
        self, key: str, totals: Totals, vocab_size: int, text: TextSize
    ) -> dict[str, float]:
        named = figures(totals, vocab_size, text if self._sizes else None)
        notices = self.session.notices
        notices.once(unknown_caveat(named.get("unk_rate", 0.0)), "unknown")
        if text.unsized:
            notices.once(
                "No bits_per_byte or bits_per_char: this tokenizer adds a space before each text, "
                "and the batch does not show the input ids by which to tell it from a real one.",
                "bytes",
            )
        if "/" not in key:
            uniform = {"uniform_nll": math.log(vocab_size), "uniform_ppl": vocab_size}
            self.session.references |= {f"{key}/{name}": x for name, x in uniform.items()}
        return {f"{key}/{name}": value for name, value in named.items()}

    def _follow_validation(self, whole: Pass) -> dict[str, float]:
        session, progress, found = self.session, self._progress, whole.sequences
        if progress.fingerprint not in ("", found.fingerprint):
            session.notices.once(
                "the scored validation tokens changed between passes (random masking, shuffling "
                "with limit_val_batches, or a stream), so val/ppl moves with the text too."
            )
        progress.fingerprint = found.fingerprint
        if found.totals.ppl < progress.best_ppl:  # W&B's own summary="min" is spoilt by one NaN
            progress.best_ppl, progress.best_step = found.totals.ppl, session.step
        if progress.best_ppl < math.inf:
            self._summary({"val/best_ppl": progress.best_ppl, "val/best_step": progress.best_step})
        if points := [(position, totals.nll) for position, totals in whole.by_position()]:
            key = f"{self.prefix}val/nll_by_position"
            session.board.lines(key, "position", {"nll": points}, session.step)
        if self._tokens:
            self._tokens.show(session)
        return self._baselines.score(session, whole) if self._baselines else {}

    def _explain(self, stage: str, whole: Pass) -> None:
        notices = self.session.notices
        if not whole.by_sequence:
            notices.once(
                f"no {stage}/nll_stderr: the loss of each sequence cannot be told apart. Give "
                "`record_logits` or `record_loss` per-token values in the batch's rows.",
                "rows",
            )
        if whole.repeats_kept:
            notices.once(
                f"DistributedSampler repeated {whole.repeats_kept} {stage} rows, which cannot be "
                "told from the others and count twice. Use a set whose length the ranks divide."
            )

    def _describe(self, vocab_size: int) -> None:
        name = {"tokenizer": self._sizes.name} if self._sizes else {}
        self._summary({"vocab_size": vocab_size, "ln_vocab": math.log(vocab_size), **name})

    def _summary(self, values: dict[str, Any]) -> None:
        self.session.board.summary({self.prefix + key: value for key, value in values.items()})
