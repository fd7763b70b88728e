"""Lightning's hooks, passed on to the session."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import Tensor

from ppl_callbacks.feature import Listener
from ppl_callbacks.hosts.lightning import Callback, LightningModule, Trainer
from ppl_callbacks.run import Session

STATE_VERSION = 1


class SessionCallback(Listener, Callback):
    """The first of our callbacks in a Trainer drives one `Session`, which calls them all back.

    So a step is captured once, and their order does not matter.
    """

    _driven: Session | None = None

    @cached_property  # Lightning asks in every hook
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
        ours = [c for c in trainer.callbacks if isinstance(c, SessionCallback)]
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

    on_test_batch_start: Any = on_validation_batch_start
    on_test_batch_end: Any = on_validation_batch_end
    on_test_epoch_end: Any = on_validation_epoch_end
    on_test_end: Any = on_validation_end

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        # After an exception the other ranks may never come to a collective.
        if self._driven and not trainer.interrupted:
            self._driven.before_saving()
            ours = (c for c in trainer.callbacks if isinstance(c, SessionCallback))
            states = {callback.state_key: callback.state_dict() for callback in ours}
            checkpoint["callbacks"].update({key: state for key, state in states.items() if state})
