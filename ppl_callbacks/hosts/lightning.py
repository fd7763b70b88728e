"""PyTorch Lightning's hooks, turned into calls on a `Run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from ppl_callbacks.distributed import Ranks
from ppl_callbacks.feature import Feature, Scaling, Setting
from ppl_callbacks.findings import Finding
from ppl_callbacks.hosts.common import distinct, wrap
from ppl_callbacks.hosts.lightning_keys import Keys
from ppl_callbacks.hosts.repeats import source_of
from ppl_callbacks.output import files
from ppl_callbacks.output.results import Output
from ppl_callbacks.output.wandb import WandbSink
from ppl_callbacks.run import Run, Source
from ppl_callbacks.tally.training import Place
from ppl_callbacks.upstream.frames import in_signal_handler

# `pytorch_lightning` and `lightning.pytorch` are separate class trees. One callback serves both.
TREES: list[Any] = [pl]
with suppress(ImportError):
    TREES.append(import_module("lightning.pytorch"))

if TYPE_CHECKING:
    Callback = pl.Callback
else:
    Callback = type("Callback", tuple(tree.Callback for tree in TREES), {"__module__": __name__})


class LightningHost:
    """One `fit`, `validate` or `test`.

    The strategy's step methods are wrapped, so that a step is watched from its first line to its
    last, and other callbacks' work is not.
    """

    def __init__(self, trainer: Any, features: Sequence[Feature]) -> None:
        self.trainer, module = trainer, trainer.lightning_module
        kinds = tuple(tree.loggers.WandbLogger for tree in TREES)
        wandb = next((x for x in trainer.loggers if isinstance(x, kinds)), None)
        self._loggers = [logger for logger in trainer.loggers if logger is not wandb]
        output = Output(trainer.is_global_zero, wandb and _sink(wandb), self._keep)
        setting = Setting(
            module, _ranks(trainer), trainer.state.fn == "fit", lambda: trainer.optimizers,
            lambda: trainer.enable_validation, has_wandb=wandb is not None,
            has_all_optimizers=module.automatic_optimization,
        )  # fmt: skip
        self.run = Run(setting, self, features, output)
        self._keys = Keys(trainer, self._loggers, output)
        self._source: Source | None = None  # of the evaluation batch under way
        self._evaluated: tuple[dict[str, float], list[dict[str, Any]]] = ({}, [])
        self._is_stepping = self._several_loaders = False
        self.indices = (0, 0)  # of the evaluation batch under way, and of its loader
        self.undo = ExitStack()
        self.undo.callback(self.run.close)
        wrap(self.undo, trainer.strategy, "training_step", self._training_step)
        wrap(self.undo, trainer.strategy, "validation_step", self._evaluation_step)
        wrap(self.undo, trainer.strategy, "test_step", self._evaluation_step)
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
        ):
            wrap(self.undo, loop, "run", lambda run, loop=loop: self._evaluation_loop(run, loop))

    @property
    def updates(self) -> int:
        return self.trainer.global_step

    @property
    def step(self) -> int:
        """The x value of Lightning's own points. Unlike `global_step`, it counts one a batch."""
        return self.trainer.fit_loop.epoch_loop._batches_that_stepped

    def scaling(self) -> Scaling:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        scale, batches = scaler.get_scale() if scaler else 1.0, self.trainer.accumulate_grad_batches
        return Scaling(scale / batches, batches, known=self._is_automatic)

    def stop(self) -> None:
        self.trainer.should_stop = True

    @property
    def _is_automatic(self) -> bool:
        return self.trainer.lightning_module.automatic_optimization

    # Training

    def start_training(self) -> None:
        trainer = self.trainer
        self._several_loaders = len(trainer.fit_loop._combined_loader.flattened) > 1
        self.run.start_training(resumed=bool(trainer.ckpt_path))
        for optimizer in () if self._is_automatic else trainer.optimizers:
            # A module may step its optimizers past Lightning's wrappers, and so past its hooks.
            with suppress(AttributeError):
                hook = optimizer.register_step_pre_hook(lambda *_: self.run.before_update())
                self.undo.callback(hook.remove)

    def _training_step(self, step: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping:  # an optimizer such as L-BFGS runs its closure again
            return step(*args, **kwargs)
        self._is_stepping, output = True, None
        self.run.begin_step(args[0] if args else None, TRAINING_STEP, self._several_loaders)
        try:
            output = step(*args, **kwargs)
        finally:
            self.run.step_returned(output.get("loss") if isinstance(output, Mapping) else output)
        return output

    def end_step(self, batch: Any, index: int) -> None:
        trainer, step, self._is_stepping = self.trainer, self.step, False
        length = trainer.num_training_batches
        place = Place(
            step,
            trainer.current_epoch,
            index,
            length if isinstance(length, int) else None,
            trainer.is_last_batch or index + 1 == length,
        )
        self.run.end_step(place, batch)
        # Not Lightning's `should_update_logs`, which can differ between ranks.
        every = trainer.log_every_n_steps
        if every and (step + 1) % every == 0 and not trainer.fit_loop._should_accumulate():
            self._log(self.run.pool("point"), step)

    def end_training(self) -> None:
        self._log(self.run.pool("end", self.step - 1), self.step - 1)

    def _log(self, figures: dict[str, float], step: int) -> None:
        self._keys.offer(figures)
        self._keys.write(figures, step)

    def _keep(self, figures: dict[str, float], findings: Sequence[Finding], step: int) -> None:
        boards: Any = tuple(tree.loggers.TensorBoardLogger for tree in TREES)
        for logger in self._loggers:
            if figures:
                logger.log_metrics(dict(figures), step=step)
            if findings and logger.log_dir and "://" not in logger.log_dir:
                files.append_findings(logger.log_dir, findings)
            if isinstance(logger, boards):
                files.add_to_tensorboard(logger.experiment, findings)
            logger.save()

    # Evaluation

    @property
    def _stage(self) -> str:
        trainer = self.trainer
        return "test" if trainer.testing else "sanity" if trainer.sanity_checking else "val"

    def _flat_loaders(self) -> list[Any]:
        combined = self.trainer._active_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _evaluation_loop(self, run: Callable, loop: Any) -> Any:
        self._source = None
        results = run()
        # On a rank with no batches Lightning skips the pass, hooks and all. The others wait for it.
        sources = (self.trainer.lightning_module, self.trainer.datamodule)
        allowed = any(
            getattr(s, "allow_zero_length_dataloader_with_multiple_devices", 0) for s in sources
        )
        if allowed and loop.skip and self._flat_loaders():
            self.pool_evaluation()
            self.write_evaluation()
        return results

    def _evaluation_step(self, step: Callable, *args: Any, **kwargs: Any) -> Any:
        # A step need not take its indices, so they come from `on_validation_batch_start`.
        run, (batch_index, loader) = self.run, self.indices
        if (source := self._source) is None or source.loader != loader:
            source = self._source = self._source_at(loader)
        run.begin_batch(source, args[0] if args else None, batch_index, EVALUATION_STEP)
        try:
            output = step(*args, **kwargs)
        except BaseException:
            run.abandon_step()
            raise
        run.end_batch()
        return output

    def _source_at(self, index: int) -> Source:
        with self.run.guard:
            return source_of(self._flat_loaders()[index], self._stage, index)
        return Source(self._stage, index)

    def pool_evaluation(self) -> None:
        if (stage := self._stage) == "sanity":
            return
        trainer, count = self.trainer, len(self._flat_loaders())
        given = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        keyed = isinstance(given, dict) and len(given) == count
        names = [*map(str, given if keyed else range(count))]
        side_by_side = trainer._active_loop._combined_loader._mode != "sequential"
        figures = self.run.end_pass(stage, names[:1] if side_by_side else names)
        self._evaluated = (figures, trainer._active_loop._logged_outputs)
        self._keys.offer(figures)

    def write_evaluation(self) -> None:
        """After the module's own hooks, which may have logged the same keys."""
        (figures, returned), self._evaluated = self._evaluated, ({}, [])
        written = self._keys.write(figures, self.step)
        for result in returned:  # the dicts that `validate` or `test` prints and returns
            result.update(written)


TRAINING_STEP = LightningHost._training_step.__code__
EVALUATION_STEP = LightningHost._evaluation_step.__code__


def _ranks(trainer: Any) -> Ranks:
    strategy = trainer.strategy
    if trainer.world_size == 1:
        return Ranks(strategy.root_device)
    is_parallel = isinstance(strategy, tuple(t.strategies.ModelParallelStrategy for t in TREES))
    counts = not is_parallel or strategy.device_mesh["tensor_parallel"].get_local_rank() == 0
    return Ranks(strategy.root_device, trainer.global_rank, trainer.world_size, counts)


def _sink(logger: Any) -> WandbSink:
    prefix = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
    return WandbSink(lambda: logger.experiment, "trainer/global_step", lambda key: prefix + key)


class LightningCallback(Feature, Callback):
    """The first of our callbacks in a Trainer drives one run for all, so any order works."""

    _host: LightningHost | None = None
    _set_aside: dict[str, Any] | None = None

    @cached_property  # Lightning asks in every hook
    def state_key(self) -> str:
        return f"ppl_callbacks.{type(self).__name__}"

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """The first thing that a transformers Trainer calls on each of its callbacks."""
        raise TypeError(
            f"{type(self).__name__} cannot go in a transformers Trainer's callbacks, which never "
            "see the loss. Build the trainer without it, then call "
            f"ppl_callbacks.attach(trainer, {type(self).__name__}())."
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ours = distinct([c for c in trainer.callbacks if isinstance(c, LightningCallback)])
        if stage != "fit" and trainer.global_step:
            # `validate(ckpt_path=...)` loads an older state, but a later `fit` counts on from here.
            self._set_aside = self.state_dict()
        if self is ours[0] and stage != "predict":
            self._close()
            self._host = LightningHost(trainer, ours)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._close()
        if state := vars(self).pop("_set_aside", None):
            self.load_state_dict(state)

    def _close(self) -> None:
        if self._host:
            host, self._host = self._host, None
            host.undo.close()

    def on_exception(self, *_: Any) -> None:
        if self._host:
            self._host.run.crash()
            self._host.run.prepare_checkpoint(all_ranks_are_here=False)  # one may be saved next
        self.teardown()

    def _tell(self, event: Callable[[LightningHost], None]) -> None:
        if self._host:
            with self._host.run.guard:
                event(self._host)

    def on_sanity_check_end(self, *_: Any) -> None:
        if self._host:
            self._host.run.end_sanity_check()

    def on_train_start(self, *_: Any) -> None:
        self._tell(LightningHost.start_training)

    def on_before_optimizer_step(self, *_: Any) -> None:
        if self._host:
            self._host.run.before_update()

    def on_train_batch_end(self, _: Any, __: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._host:
            with self._host.run.guard:
                self._host.end_step(batch, batch_idx)

    def on_train_end(self, *_: Any) -> None:
        self._tell(LightningHost.end_training)

    def on_validation_batch_start(
        self, _: Any, __: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._host:
            self._host.indices = (batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, *_: Any) -> None:
        self._tell(LightningHost.pool_evaluation)

    def on_validation_end(self, *_: Any) -> None:
        self._tell(LightningHost.write_evaluation)

    on_test_batch_start: Any = on_validation_batch_start
    on_test_epoch_end: Any = on_validation_epoch_end
    on_test_end: Any = on_validation_end

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if self._host:
            # SLURM's requeue saves from a signal handler, wherever each rank happens to be.
            alone = trainer.interrupted or (trainer.world_size > 1 and in_signal_handler())
            self._host.run.prepare_checkpoint(all_ranks_are_here=not alone)
            ours = (c for c in trainer.callbacks if isinstance(c, LightningCallback))
            states = {callback.state_key: callback.state_dict() for callback in ours}
            checkpoint["callbacks"].update({key: state for key, state in states.items() if state})
