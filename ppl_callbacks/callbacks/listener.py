"""What the three callbacks have in common: Lightning's hooks, turned into a few events."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppl_callbacks.callbacks.lightning import Callback, LightningModule, Trainer
from ppl_callbacks.callbacks.session import Session

if TYPE_CHECKING:
    from ppl_callbacks.capture.scores import Scores
    from ppl_callbacks.capture.steps import Step
    from ppl_callbacks.capture.survey import Survey
    from ppl_callbacks.tally.evaluation import Pass
    from ppl_callbacks.tally.training import Steps

STATE_VERSION = 1


class Listener(Callback):
    """The first of our callbacks in a Trainer drives one `Session`, which calls them all back.

    So a step is captured once, and their order does not matter. Every event comes on all ranks.
    """

    session: Session
    _driven: Session | None = None
    wants_totals = False  # the pooled events
    wants_scores = False  # `on_scores`

    # Events

    def on_session(self) -> None:
        """The session is new."""

    def on_new_run(self) -> None:
        """Training starts from step 0, so anything remembered is of another run."""

    def on_training_start(self) -> None:
        """Any checkpoint has been loaded."""

    def on_training_end(self) -> None:
        """The last steps have been pooled."""

    def survey_for(self, stage: str) -> Survey | None:
        """A survey that the coming step should run under."""
        return None

    def on_surveyed(self, step: Step, batch: Any, loss: Tensor | None) -> None:
        """That training step has its loss, and the optimizer has not stepped."""

    def on_scores(self, stage: str, scores: Scores) -> None:
        """This rank's scores, several steps at a time. No host sync belongs here."""

    def on_steps(self, steps: Steps) -> None:
        """Training steps, pooled."""

    def on_training_point(self) -> dict[str, float]:
        """Figures to log at `log_every_n_steps`, and when training ends."""
        return {}

    def on_pass(self, stage: str, whole: Pass, named: dict[str, Pass]) -> dict[str, float]:
        """Figures to log for an evaluation pass, given whole and by dataloader."""
        return {}

    def before_saving(self) -> None:
        """Only rank 0's state is saved, so bring to it what the others hold."""

    def saved(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """From what `saved` gave."""

    # Lightning's hooks

    @property
    def state_key(self) -> str:
        return f"ppl_callbacks.{type(self).__name__}"

    def state_dict(self) -> dict[str, Any]:
        state = self.saved()
        return state and {"version": STATE_VERSION, **state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) != STATE_VERSION:
            raise ValueError(
                f"The checkpoint holds {self.state_key} state of format {version}, and this "
                f"release reads format {STATE_VERSION}. Upgrade ppl_callbacks."
            )
        self.restore(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("session", "_driven")}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        ours = [c for c in trainer.callbacks if isinstance(c, Listener)]  # type: ignore[attr-defined]
        if sum(isinstance(other, type(self)) for other in ours) > 1:
            raise ValueError(f"The Trainer has {type(self).__name__} twice. Remove one.")
        if self is ours[0]:
            self._driven = Session(trainer, ours)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._driven:
            self._driven.end()
            self._driven = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, *_: Any) -> None:
        if self._driven:
            self._driven.start_training()

    def on_train_batch_start(self, _: Trainer, __: LightningModule, batch: Any, *___: Any) -> None:
        if self._driven:
            self._driven.open_training_step(batch)

    def on_before_zero_grad(self, _: Trainer, pl_module: LightningModule, *__: Any) -> None:
        if self._driven and pl_module.automatic_optimization:
            self._driven.capture.pause()

    def on_before_backward(self, _: Trainer, __: LightningModule, loss: Tensor) -> None:
        if self._driven:
            self._driven.before_update(loss)

    def on_after_backward(self, _: Trainer, pl_module: LightningModule) -> None:
        if self._driven and not pl_module.automatic_optimization:
            self._driven.capture.resume()

    def on_before_optimizer_step(self, _: Trainer, pl_module: LightningModule, *__: Any) -> None:
        if self._driven and self._driven.surveying:
            self._driven.before_update(None)
            self.on_after_backward(_, pl_module)

    def on_train_batch_end(self, _: Trainer, __: Any, outputs: Any, batch: Any, *___: Any) -> None:
        if self._driven:
            self._driven.close_training_step(batch)

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._driven:  # `on_train_batch_start` can end an epoch with a step open
            self._driven.capture.close()

    def on_train_end(self, *_: Any) -> None:
        if self._driven:
            self._driven.end_training()

    def on_validation_batch_start(
        self, _: Trainer, __: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = -1
    ) -> None:
        if self._driven:
            self._driven.open_evaluation_step(dataloader_idx)

    def on_validation_batch_end(
        self,
        _: Trainer,
        __: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = -1,
    ) -> None:
        if self._driven:
            self._driven.close_evaluation_step(batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, *_: Any) -> None:
        if self._driven:
            self._driven.pool_evaluation()

    def on_validation_end(self, *_: Any) -> None:
        if self._driven:
            self._driven.write_evaluation()

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end
    on_test_epoch_end, on_test_end = on_validation_epoch_end, on_validation_end

    def on_save_checkpoint(self, _: Trainer, __: Any, checkpoint: dict[str, Any]) -> None:
        if self._driven:
            self._driven.save(checkpoint["callbacks"])
