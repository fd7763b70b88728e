"""`Loop`: the callbacks in a training loop of your own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import ExitStack
from functools import cached_property
from types import CodeType
from typing import Any

from torch import nn

from ppl_callbacks.distributed import Ranks, has_zero_3
from ppl_callbacks.feature import Feature, Moment, Scaling, Setting
from ppl_callbacks.findings import Finding
from ppl_callbacks.hosts import common
from ppl_callbacks.hosts.batches import Batches, Generators, Turns
from ppl_callbacks.hosts.repeats import source_of
from ppl_callbacks.hosts.updates import Updates
from ppl_callbacks.output.console import say, show_figures
from ppl_callbacks.output.results import Output
from ppl_callbacks.output.wandb import WandbSink
from ppl_callbacks.run import Run, Source
from ppl_callbacks.tally.training import Place
from ppl_callbacks.upstream.frames import left_loop_on_purpose, loop_code
from ppl_callbacks.upstream.torch import in_backward

# Batches with no optimizer step that are more than accumulation: so far, and in a whole epoch.
MAX_ACCUMULATED_BATCHES, MAX_ACCUMULATED_EPOCH = 1024, 64
NO_STEP = (
    "no optimizer step has run inside `loop.train`. Check that optimizer.step() is called, and "
    "that `loop.train` wraps the loop that calls it, as in `for step in loop.train(range(steps))`."
)
LEFT_OPEN = (
    "a loop was left by `break` while a variable, such as a progress bar, still held its batches, "
    "so its last figures are lost. Call `loop.end_pass()` or `loop.end_epoch()` after that loop."
)


class Figures(dict[str, float]):
    def __missing__(self, key: str) -> float:
        raise KeyError(
            f"{key} has no value. A pass gives its figures when it ends, and a notice says why if "
            "it has none. If you left it by `break`, call `loop.end_pass()` first."
        )


class Loop:
    """Runs the callbacks in plain PyTorch, Fabric or Accelerate. Wrap your batches, as with tqdm.

    >>> loop = Loop(model, optimizer)  # doctest: +SKIP
    >>> for batch in loop.train(train_loader):  # doctest: +SKIP
    ...     ...  # forward, backward and optimizer.step(), as before

    Args:
        model: The model as you call it, wrapped or not.
        optimizer: Its optimizer, or a list of them. None if you only evaluate, or update the
            weights yourself.
        callbacks: By default all three.
        log: Gets `(figures, step)` for each point. By default they go to the active W&B run, or
            else to the terminal.
        log_every_n_steps: Optimizer steps between training points.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        *callbacks: Feature,
        log: Callable[[dict[str, float], int], Any] | None = None,
        log_every_n_steps: int = 50,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected the model first, but got a {type(model).__name__}.")
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [common.inner_optimizer(x) for x in given if x is not None]
        if not all(hasattr(x, "param_groups") for x in optimizers):
            raise TypeError(f"Expected an optimizer, a list of them or None, not {optimizer!r}.")
        if not isinstance(log_every_n_steps, int) or log_every_n_steps < 1:
            raise ValueError(f"log_every_n_steps must be 1 or more, not {log_every_n_steps!r}.")
        self.callbacks = common.distinct(callbacks or common.all_three())
        self.figures = Figures()  # the latest value of each key
        self.updates = 0  # optimizer steps so far
        self._model, self._log, self._every = model, log, log_every_n_steps
        self._epoch = self._index = 0  # of the next training batch
        self._started = self._resumed = self._validated = False
        self._updates = Updates(model, optimizers, self._before_update, self._after_update)
        self._optimizers, self._fits = self._updates.optimizers, bool(optimizers)
        self._training, self._evaluation = Generators(), Generators()
        self._keys: dict[tuple[str, str], list[str]] = {}  # that each set's last pass gave
        self._set_name, self._is_told_late = "", False
        self._open: tuple[Any, int | None] | None = None  # the batch, and its epoch's length
        self._stepped = self._should_stop = self._is_reopened = False
        self._logged_at, self._loss_scale = 0, 1.0

    def train[T](self, batches: Iterable[T]) -> Batches[T]:
        """The same batches. Each call is an epoch, and ends with a point."""
        return Batches(batches, lambda: self._training.add(self._train(batches)))

    def validate[T](self, batches: Iterable[T], name: str = "") -> Batches[T]:
        """The same batches, as one validation pass. A `name` gives keys `val/{name}/...`."""
        return self._passing("val", batches, name)

    def test[T](self, batches: Iterable[T], name: str = "") -> Batches[T]:
        """As `validate`, under `test/`."""
        return self._passing("test", batches, name)

    def end_pass(self) -> None:
        """End an evaluation that `break` left open, because a variable still holds its batches."""
        self._evaluation.end()

    def end_epoch(self) -> None:
        """As `end_pass`, for training. It also ends batches that were drawn with `next`."""
        self._evaluation.end()
        self._training.end()

    def flush(self) -> None:
        """Bring all ranks' batches into `state_dict`. Call it on every rank, before one saves."""
        self._finish_batch_so_far()
        self._run.pool("checkpoint")

    def state_dict(self) -> dict[str, Any]:
        """Only numbers, strings, lists and tensors. It waits for no other rank."""
        self._finish_batch_so_far()
        self._run.prepare_checkpoint(all_ranks_are_here=False)
        place = {"updates": self.updates, "epoch": self._epoch, "batch": self._index}
        if self._open is not None and self._index == self._open[1]:
            place |= {"epoch": self._epoch + 1, "batch": 0}
        return {**place, "callbacks": common.states_of(self.callbacks)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        common.load_states(self.callbacks, state["callbacks"])
        self.updates, self._epoch, self._index = state["updates"], state["epoch"], state["batch"]
        self._logged_at, self._started, self._resumed = self.updates, False, True
        if self._open is not None:  # a roll-back, inside the loop
            self._stepped = False
            self._run.forget_unpooled()
            self._start_training()
            self._reopen(counted=True)

    # What a `Run` asks of its host

    @property
    def step(self) -> int:
        return self.updates

    def scaling(self) -> Scaling:
        return Scaling(self._loss_scale, known=False)

    def stop(self) -> None:
        self._should_stop = True

    @cached_property
    def _run(self) -> Run:
        """Made on first use, when the model is on its device and the process group is up."""
        ranks = Ranks.of(self._model)
        output = Output(
            ranks.rank == 0, WandbSink(_wandb_run, "trainer/global_step", self._named), self._keep
        )
        setting = Setting(
            self._model, ranks, self._fits, lambda: self._optimizers,
            lambda: self._validated, has_wandb=_wandb_run() is not None, has_all_optimizers=False,
        )  # fmt: skip
        return Run(setting, self, self.callbacks, output)

    # Training

    def _train[T](self, batches: Iterable[T]) -> Turns[T]:
        self.end_epoch()
        if not self._fits:  # any run so far only evaluated
            self._fits = True
            vars(self).pop("_run", None)
        run, caller = self._run, loop_code()
        self._start_training()
        length = _length(batches)
        with ExitStack() as undo:
            self._updates.watch(undo)
            undo.callback(self._leave_training)
            for batch in () if self._should_stop else batches:
                self._open, self._is_reopened = (batch, length), False
                run.begin_step(batch, caller)
                try:
                    is_last = yield batch
                except GeneratorExit:
                    if not (is_last := self._open is not None and self._may_finish(caller)):
                        run.crash()
                        raise
                self._evaluation.end()
                self._end_batch()
                if is_last or self._should_stop:
                    break
            if not self.updates and (self._epoch > 1 or self._index > MAX_ACCUMULATED_EPOCH):
                run.output.notices.once(NO_STEP)
            self._open, self._epoch, self._index = None, self._epoch + 1, 0
            self._point("end")

    def _leave_training(self) -> None:
        self._open = None
        self._run.close()

    def _start_training(self) -> None:
        if not self._started:
            self._started, self._is_told_late = True, has_zero_3(self._model)
            self._run.start_training(self._resumed)

    def _may_finish(self, caller: CodeType | None) -> bool:
        """For batches that were dropped. After an exception the other ranks may never come."""
        if (on_purpose := left_loop_on_purpose(caller)) is not None:
            return on_purpose
        if not self._run.is_alone:
            self._run.output.notices.once(LEFT_OPEN)
        return self._run.is_alone

    def _before_update(self, scaler: Any) -> None:
        run, self._stepped = self._run, True
        # The network must not run in the midst of a backward pass, or of ZeRO-3's own step.
        self._is_told_late |= in_backward()
        if self._is_told_late:
            return
        if scaler is not None and run.is_looking:
            self._loss_scale = scaler.get_scale()
        try:
            run.before_update()
        except BaseException:
            self._open = None
            raise
        run.pause(run.ran_backward)  # else a closure is about to run the step

    def _after_update(self) -> None:
        if not self._is_told_late:
            self._run.pause(False)

    @property
    def _has_updated(self) -> bool:
        """In this batch. With no optimizer, each batch that has a backward pass is a step."""
        return self._stepped if self._optimizers else self._run.ran_backward

    def _end_batch(self) -> None:
        if self._open is None:
            return
        (batch, length), run = self._open, self._run
        if self._has_updated and (self._is_told_late or not self._optimizers):
            self._stepped = True
            run.before_update()
        if self._is_reopened and not run.ran_backward:
            run.abandon_step()
        else:
            run.end_step(Place(self.updates + 1, self._epoch, self._index, length), batch)
        self._index += not self._is_reopened
        self.updates, self._stepped = self.updates + self._stepped, False
        if not self.updates and self._index > MAX_ACCUMULATED_BATCHES:
            run.output.notices.once(NO_STEP)
        if self.updates // self._every > self._logged_at // self._every:
            self._point("point")

    def _finish_batch_so_far(self) -> None:
        """Count the batch in hand if it has been trained on, and watch on in case more follows."""
        if self._open is not None and self._run.ran_backward and self._has_updated:
            self._run.step_returned(None)
            self._end_batch_alone()
            self._reopen(counted=True)

    def _end_batch_alone(self) -> None:
        """`_end_batch` without its logging point, which only one rank may have come to."""
        logged_at, self._logged_at = self._logged_at, sys.maxsize
        self._end_batch()
        self._logged_at = logged_at

    def _reopen(self, counted: bool) -> None:
        if self._open is not None:
            self._is_reopened |= counted
            self._run.begin_step(self._open[0], loop_code(), look=not self._is_reopened)

    def _point(self, moment: Moment) -> None:
        self._logged_at = self.updates
        self._write(self._run.pool(moment))

    # Evaluation

    def _passing[T](self, stage: str, batches: Iterable[T], name: str) -> Batches[T]:
        return Batches(batches, lambda: self._evaluation.add(self._evaluate(stage, batches, name)))

    def _evaluate[T](self, stage: str, batches: Iterable[T], name: str) -> Turns[T]:
        self._evaluation.end()
        run, caller, counted = self._run, loop_code(), self._run.ran_backward
        self._validated |= stage == "val"
        if counted:
            self._end_batch()
        run.abandon_step()
        for key in self._keys.pop((stage, name), ()):  # they must not be taken for this pass's
            self.figures.pop(key, None)
        source = Source(stage)
        with run.guard:
            source = source_of(batches, stage)
        for index, batch in enumerate(batches):
            run.begin_batch(source, batch, index, caller)
            try:
                is_last = yield batch
            except GeneratorExit:
                if not (is_last := self._may_finish(caller)):
                    run.abandon_pass(stage)
                    raise
            run.end_batch()
            if is_last:
                break
        self._set_name = name
        self._write(figures := run.end_pass(stage, [name], name))
        self._keys[stage, name] = [self._named(key) for key in figures if f"{stage}/" in key]
        self._set_name = ""
        if self._open is None:
            run.close()
        self._reopen(counted)

    # Output

    def _named(self, key: str) -> str:
        """The key, with the name of the set that is being evaluated."""
        return common.with_set_name(key, self._set_name, self._run.output.prefix)

    def _write(self, figures: dict[str, float]) -> None:
        if not figures:
            return
        output, named = self._run.output, {self._named(key): x for key, x in figures.items()}
        self.figures.update(named)
        output.curves(figures, self.step, host_logs_them=self._log is not None)
        with output.trouble.guard("The loop's log function", switch_off=False):
            if self._log is not None:
                self._log(named, self.step)
            elif _wandb_run() is None and self._run.speaks and any("ppl" in key for key in named):
                say(show_figures(named, self.step))

    def _keep(self, figures: dict[str, float], findings: Sequence[Finding], step: int) -> None:
        self.figures.update(figures)
        if figures and self._log is not None and _wandb_run() is None:
            self._log(figures, step)


def _wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over an IterableDataset
        return None
