"""One `fit`, `validate` or `test`: steps go to capture, scores to tallies, figures to reporting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from operator import add
from typing import Any

from torch import Tensor

from ppl_callbacks import upstream
from ppl_callbacks.capture.scores import Captured, Scores
from ppl_callbacks.capture.select import ADD_THE_LINE
from ppl_callbacks.capture.steps import Capture, Step
from ppl_callbacks.capture.survey import Survey
from ppl_callbacks.feature import Listener
from ppl_callbacks.findings import Finding
from ppl_callbacks.hosts import lightning
from ppl_callbacks.hosts.lightning_keys import Keys
from ppl_callbacks.output.console import Notices
from ppl_callbacks.output.wandb import Board
from ppl_callbacks.tally.evaluation import EvaluationTally
from ppl_callbacks.tally.repeats import Repeats
from ppl_callbacks.tally.training import TrainingTally
from ppl_callbacks.text.sizes import TokenSizes

MAX_UNPOOLED_STEPS = 10_000  # bounds memory where logging points are far apart, or off


class Session:
    def __init__(self, trainer: lightning.Trainer, listeners: Sequence[Listener]) -> None:
        self.trainer, self.listeners = trainer, listeners
        self.ranks = lightning.data_parallel_ranks(trainer)
        self.notices = Notices(speaks=trainer.is_global_zero)
        self.keys = Keys(trainer, self.notices)
        self.board = Board(lightning.wandb_logger(trainer), self.notices)
        self.capture = Capture(trainer.lightning_module)
        self.sizes: TokenSizes | None = None
        self.references: dict[str, float] = {}  # for W&B alone, in the next row
        for listener in listeners:
            listener.session = self
            listener.on_session()

        self._tallying = any(listener.wants_totals for listener in listeners)
        self._with_previous = bool(self.sizes and self.sizes.dummy_prefix)
        self._training = TrainingTally(self.ranks.device, self.sizes, self._listen("train"))
        self._loaders: dict[str, Any] = {}
        self._passes: list[EvaluationTally] = []
        self._figures: dict[str, float] = {}
        self._results: list[dict[str, Any]] = []
        self._refusals: dict[str, str | None] = {}  # by stage; None once a step was scored
        self._batch: Any = None
        self.surveying = self._side_by_side = False
        self._undo = ExitStack()
        sources = (trainer.lightning_module, getattr(trainer, "datamodule", None))
        if any(
            getattr(s, "allow_zero_length_dataloader_with_multiple_devices", 0) for s in sources
        ):
            self._undo = upstream.on_skipped_evaluation(trainer, self._join_evaluation)

    def end(self) -> None:
        self.capture.close()
        self._undo.close()
        for listener in self.listeners:
            vars(listener).pop("session", None)

    @property
    def step(self) -> int:
        return upstream.logger_step(self.trainer)

    def announce(self, findings: Sequence[Finding]) -> None:
        self.board.findings(findings, self.step)

    # Training

    def start_training(self) -> None:
        for listener in self.listeners:
            if self.trainer.global_step == 0:
                listener.on_new_run()
            listener.on_training_start()

    def open_training_step(self, batch: Any) -> None:
        survey = self._survey("train")
        self.surveying, self._batch = survey is not None, batch
        if self._tallying or survey is not None:
            self.capture.open("train", per_token=False, survey=survey)
        elif self.capture.compiled:  # its graphs expect the mode
            self.capture.open("train", per_token=False)

    def before_update(self, loss: Tensor | None) -> None:
        self.capture.pause()
        if self.capture.is_open and (self.surveying or self.capture.is_surveying):
            step = self.capture.step(self._batch, loss)
            if self.surveying:
                self.surveying = False
                for listener in self.listeners:
                    listener.on_surveyed(step, self._batch, loss)

    def close_training_step(self, batch: Any) -> None:
        if self.surveying:
            self.before_update(None)
        self._batch = None
        if not self._tallying:
            return self.capture.close()
        trainer, step = self.trainer, self.step
        self._training.add(step, self._captured("train", self.capture.step(batch), batch))
        every = trainer.log_every_n_steps
        # Not Lightning's `should_update_logs`, which can differ between ranks.
        if every and (step + 1) % every == 0 and not upstream.is_accumulating(trainer):
            self._log_training()
        elif len(self._training) >= MAX_UNPOOLED_STEPS:
            self._pool([])
        return None

    def end_training(self) -> None:
        if self._tallying:
            self._log_training(self.step - 1)
        for listener in self.listeners:
            listener.on_training_end()
            listener.before_saving()

    def _log_training(self, step: int | None = None) -> None:
        self._pool([])
        figures = self._collect(lambda listener: listener.on_training_point())
        self._explain_silence("train")
        self.keys.offer(figures)
        self._write(figures, self.step if step is None else step)

    # Evaluation

    def open_evaluation_step(self, loader: int) -> None:
        stage = self._stage()
        survey = self._survey(stage)
        # The sanity check too: compiled code must meet the same mode there as later.
        if self._tallying or survey is not None or self.capture.compiled:
            self.capture.open((stage, loader), per_token=self._tallying, survey=survey)

    def close_evaluation_step(self, batch: Any, batch_index: int, loader: int) -> None:
        stage = self._stage()
        if not self._tallying or stage == "sanity":
            return self.capture.close()
        passes = self._passes or self._start_evaluation(side_by_side=loader < 0)
        step, index = self.capture.step(batch, like="train"), max(loader, 0)
        if captured := self._captured(stage, step, batch, [*self._loaders.values()][index]):
            passes[index].add(captured, batch_index)
        return None

    def pool_evaluation(self) -> None:
        stage = self._stage()
        if not self._tallying or stage == "sanity":
            return
        tallies = self._passes or self._start_evaluation(side_by_side=False)
        self._passes = []
        passes = self._pool(tallies)
        whole, named = reduce(add, passes), dict(zip(self._loaders, passes, strict=True))
        named = named if len(named) > 1 and not self._side_by_side else {}
        self._figures = self._collect(lambda listener: listener.on_pass(stage, whole, named))
        self._explain_silence(stage)
        self._results = upstream.evaluation_results(self.trainer)
        self.keys.offer(self._figures)

    def write_evaluation(self) -> None:
        figures, self._figures = self._figures, {}
        written = self._write(figures, self.step)
        for result in self._results:
            result.update(written)
        self._results = []

    def _start_evaluation(self, side_by_side: bool) -> list[EvaluationTally]:
        """A `CombinedLoader` that is not sequential gives its loaders' batches `side_by_side`."""
        self._loaders, self._side_by_side = lightning.evaluation_loaders(self.trainer), side_by_side
        listen = self._listen(self._stage())
        self._passes = [
            EvaluationTally(self.ranks.device, self.sizes, Repeats.of(loader), listen)
            for loader in self._loaders.values()
        ]
        return self._passes

    def _join_evaluation(self) -> None:
        if upstream.flat_loaders(self.trainer):
            self.pool_evaluation()
            self.write_evaluation()

    def _stage(self) -> str:
        trainer = self.trainer
        return "test" if trainer.testing else "sanity" if trainer.sanity_checking else "val"

    # Both

    def before_saving(self) -> None:
        """Steps since the last logging point belong in a checkpoint too."""
        if self._tallying:
            self._pool([])
        for listener in self.listeners:
            listener.before_saving()

    def _survey(self, stage: str) -> Survey | None:
        for listener in self.listeners:
            if (survey := listener.survey_for(stage)) is not None:
                return survey
        return None

    def _captured(self, stage: str, step: Step, batch: Any, loader: Any = None) -> Captured | None:
        captured = None
        if step.refusal is None:
            captured = self.capture.in_rows(step, batch, loader, self._with_previous)
        if captured is not None or stage not in self._refusals:
            self._refusals[stage] = step.refusal
        self.capture.close()
        return captured

    def _explain_silence(self, stage: str) -> None:
        if reason := self._refusals.get(stage):
            stages = " or ".join(name for name, why in self._refusals.items() if why == reason)
            self.notices.once(f"no {stages} perplexity, because {reason}. {ADD_THE_LINE}", reason)

    def _pool(self, tallies: Sequence[EvaluationTally]) -> list[Any]:
        """The one collective: the training steps so far, and an evaluation pass if one ends."""
        if not tallies and not len(self._training):
            return []
        every: list[Any] = [self._training, *tallies]
        outgoing = [tally.outgoing() for tally in every]
        gathered = iter(self.ranks.gather([tensor for part in outgoing for tensor in part]))
        pairs = zip(every, outgoing, strict=True)
        steps, *passes = [tally.pooled([next(gathered) for _ in part]) for tally, part in pairs]
        for listener in self.listeners if steps.totals else ():
            listener.on_steps(steps)
        return passes

    def _listen(self, stage: str) -> Callable[[Scores], None] | None:
        def tell(listeners: list[Listener], scores: Scores) -> None:
            for listener in listeners:
                listener.on_scores(stage, scores)

        wanting = [listener for listener in self.listeners if listener.wants_scores]
        return partial(tell, wanting) if wanting else None

    def _collect(self, ask: Callable[[Listener], dict[str, float]]) -> dict[str, float]:
        return {key: x for listener in self.listeners for key, x in ask(listener).items()}

    def _write(self, figures: dict[str, float], step: int) -> dict[str, float]:
        references, self.references = self.references, {}
        if not figures:
            return {}
        prefix = self.keys.prefix
        self.board.curves(
            [prefix + key for key in figures], {prefix + k: x for k, x in references.items()}
        )
        return self.keys.write(figures, step)
