"""Our figures under their keys, for the Trainer's loggers, checkpoints and progress bar."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.output.results import Output

IN_PROGRESS_BAR = ("train/ppl", "val/ppl", "test/ppl")


class Keys:
    """`LightningModule.log` would round counts to float32, send a value again at later steps, and
    average ours with a key of the module's. So we write to the Trainer's own dicts and loggers.
    """

    def __init__(self, trainer: Any, loggers: list[Any], output: Output) -> None:
        """`loggers` are all but W&B's, which the output writes to."""
        self._trainer, self._loggers, self._output = trainer, loggers, output
        self._ours: dict[str, Tensor] = {}
        self._theirs: set[str] = set()

    def offer(self, figures: dict[str, float]) -> None:
        """Let `ModelCheckpoint`, `EarlyStopping` and the progress bar see the figures."""
        monitored, shown = self._trainer.callback_metrics, self._trainer.progress_bar_metrics
        logged = self._trainer.logged_metrics
        for key, value in self._unclaimed(figures).items():
            monitored[key] = self._ours[key] = torch.tensor(
                value, dtype=torch.float64, device="cpu"
            )
            logged.pop(key, None)  # our last value, which would now pass for the module's
            if key.removeprefix(self._output.prefix) in IN_PROGRESS_BAR:
                shown[key] = value

    def write(self, figures: dict[str, float], step: int) -> dict[str, float]:
        """Send what was offered to the loggers, once the module has had its turn to log."""
        trainer, named = self._trainer, self._unclaimed(figures)
        trainer.logged_metrics.update({key: self._ours[key] for key in named})
        self._output.curves(named, step)
        for logger in self._loggers if named else ():
            with self._output.trouble.guard(
                f"Writing to {type(logger).__name__}", switch_off=False
            ):
                logger.log_metrics(dict(named), step=step)
                logger.save()
        return named

    def _unclaimed(self, named: dict[str, float]) -> dict[str, float]:
        for logged in (self._trainer.callback_metrics, self._trainer.logged_metrics):
            for key in named.keys() & logged.keys() - self._theirs:
                if logged[key] is not self._ours.get(key):
                    self._theirs.add(key)
                    self._output.notices.once(
                        f"the module logs {key!r} itself, so ours is left out. To have both, pass "
                        'PerplexityMonitor(prefix="exact/").'
                    )
        return {key: value for key, value in named.items() if key not in self._theirs}
