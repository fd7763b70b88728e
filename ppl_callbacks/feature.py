"""The events that a session sends to our callbacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from ppl_callbacks.capture.scores import Scores
    from ppl_callbacks.capture.steps import Step
    from ppl_callbacks.capture.survey import Survey
    from ppl_callbacks.run import Session
    from ppl_callbacks.tally.evaluation import Pass
    from ppl_callbacks.tally.training import Steps


class Listener:
    """Every event but `on_scores` comes on all ranks together, so it may hold a collective."""

    session: Session
    wants_totals = False  # the pooled events
    wants_scores = False  # `on_scores`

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
