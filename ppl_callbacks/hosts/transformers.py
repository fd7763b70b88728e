"""`attach`: the callbacks in a transformers `Trainer`, or in a subclass such as TRL's.

A `TrainerCallback` is never shown the batch or the loss, so this wraps a few methods of the one
trainer object instead. Its class is not changed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ppl_callbacks.distributed import Ranks
from ppl_callbacks.feature import Feature, Scaling, Setting
from ppl_callbacks.findings import Finding
from ppl_callbacks.hosts import common
from ppl_callbacks.hosts.repeats import source_of
from ppl_callbacks.output import files
from ppl_callbacks.output.results import Output
from ppl_callbacks.output.wandb import WandbSink
from ppl_callbacks.run import Run, Source
from ppl_callbacks.tally.training import Place
from ppl_callbacks.upstream.frames import own_code

STATE_FILE = "ppl_callbacks.pt"  # in each checkpoint's folder
LOWER_IS_BETTER = ("ppl", "nll", "bits_per_token", "bits_per_byte", "bits_per_char", "vocab_share")


def attach(trainer: Any, *callbacks: Feature) -> list[Feature]:
    """Add the callbacks, by default all three, to a transformers or TRL `Trainer`. Returns them.

    They use the trainer's tokenizer unless given one. Training logs gain `ppl` and `tokens_seen`,
    and evaluation gains `eval_ppl`.

    >>> attach(trainer)  # doctest: +SKIP
    >>> trainer.train()  # doctest: +SKIP
    """
    if not all(hasattr(trainer, name) for name in ("accelerator", "evaluation_loop", "args")):
        raise TypeError(
            f"attach takes a transformers Trainer, but got a {type(trainer).__name__}. In "
            "Lightning pass callbacks=[...] to the Trainer, and in a loop of your own use Loop."
        )
    if hasattr(trainer, "_ppl_callbacks"):
        raise ValueError("This trainer has the callbacks already. Pass all of them in one call.")
    features = common.distinct(callbacks or common.all_three())
    trainer._ppl_callbacks = TransformersHost(trainer, features)
    return features


class TransformersHost:
    def __init__(self, trainer: Any, features: Sequence[Feature]) -> None:
        self._trainer, self._features = trainer, features
        self._run: Run | None = None
        self._is_fitting = self._has_started = self._resumed = False
        self._epoch, self._index, self._scaling = -1, 0, Scaling()
        self._evaluated: tuple[Any, str] | None = None  # the loader, and the stage
        self._source: Source | None = None
        self._prefix, self._batches = "eval", 0  # of that pass
        never_undone = ExitStack()
        wrappers: dict[str, Callable] = {
            "train": self._train,
            "training_step": self._training_step,
            "log": self._log,
            "evaluation_loop": self._evaluation_loop,
            "prediction_step": self._prediction_step,
            "_save_checkpoint": self._save_checkpoint,
            "_load_optimizer_and_scheduler": self._load_checkpoint,
        }
        for name, wrapper in wrappers.items():
            common.wrap(never_undone, trainer, name, wrapper)
        if (trainer.args.metric_for_best_model or "").endswith(LOWER_IS_BETTER):
            trainer.args.greater_is_better = False
        self._label_key = _carry_labels(trainer, features)

    @property
    def updates(self) -> int:
        return self._trainer.state.global_step

    step = updates

    def scaling(self) -> Scaling:
        return self._scaling

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True

    def _start(self) -> Run:
        """Made inside the trainer's own call, once it has placed and wrapped the model."""
        if self._run is None:
            trainer, processor = self._trainer, self._trainer.processing_class
            tokenizer = getattr(processor, "tokenizer", processor)
            has_wandb = self._reporter("_wandb") is not None
            wandb = WandbSink(self._wandb_run, "train/global_step", self._wandb_key)
            ranks = Ranks.of(trainer.model, trainer.args.device)
            setting = Setting(
                trainer.model, ranks, self._is_fitting,
                lambda: [common.inner_optimizer(trainer.optimizer)],
                lambda: trainer.args.eval_strategy != "no",
                tokenizer if hasattr(tokenizer, "convert_ids_to_tokens") else None, has_wandb,
            )  # fmt: skip
            self._run = Run(
                setting, self, self._features, Output(ranks.rank == 0, wandb, self._keep)
            )
        return self._run

    # Training

    def _train(self, train: Callable, *args: Any, **kwargs: Any) -> Any:
        self._run, self._is_fitting, self._has_started, self._resumed = None, True, False, False
        try:
            return train(*args, **kwargs)
        except BaseException:
            if self._run:
                self._run.crash()
            raise
        finally:
            self._is_fitting = False
            if self._run:
                self._run.close()

    def _training_step(
        self, step: Callable, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run, batch = self._start(), inputs
        with run.guard:
            if not self._has_started:
                self._has_started, self._epoch = True, -1
                run.start_training(self._resumed)
            if run.is_looking:
                items = args[0] if args else kwargs.get("num_items_in_batch")
                self._scaling = self._scaling_of(items)
            run.begin_step(batch, own_code())
        try:
            loss = step(model, self._without_labels(inputs), *args, **kwargs)
        finally:
            run.step_returned(None)
        with run.guard:
            if self._trainer.accelerator.sync_gradients:
                run.before_update()
            run.end_step(self._place(), batch)
        return loss

    def _place(self) -> Place:
        trainer = self._trainer
        loader = trainer.callback_handler.train_dataloader
        try:
            length = len(loader)
        except TypeError:
            length = None
        # The trainer's own epoch is a fraction, which it moves on after each optimizer step.
        epoch, share = divmod(round(trainer.state.epoch or 0.0, 9), 1)
        if epoch != self._epoch:
            done = self.updates * trainer.args.gradient_accumulation_steps * (self._epoch < 0)
            self._epoch, self._index = int(epoch), round(share * length) if length else done
        self._index += 1
        return Place(self.updates + 1, self._epoch, self._index - 1, length)

    def _scaling_of(self, items: Any) -> Scaling:
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        scale = scaler.get_scale() if scaler else 1.0
        if items is not None:  # the step may divide by the tokens of all batches and ranks
            return Scaling(scale, known=False, right_divisor=float(items))
        batches = getattr(trainer, "current_gradient_accumulation_steps", 1)
        return Scaling(scale / batches, batches)

    def _log(self, log: Callable, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        """Our figures join the trainer's own, before any reporter sees them."""
        ends = "train_runtime" in logs
        from_the_trainer = "learning_rate" in logs and "loss" in logs
        if self._run and self._is_fitting and (ends or from_the_trainer):
            figures = self._run.pool("end" if ends else "point")
            self._run.output.curves(figures, self.step, host_logs_them=True)
            logs.update({k: x for k, x in self._renamed(figures).items() if k not in logs})
        return log(logs, *args, **kwargs)

    def _save_checkpoint(self, save: Callable, model: Any, trial: Any, *args: Any) -> None:
        trainer, run = self._trainer, self._start()
        run.prepare_checkpoint(all_ranks_are_here=trainer.control.should_save)
        if trainer.args.should_save:  # first, so that it is there when the folder is pushed
            with run.output.trouble.guard("Saving our state", switch_off=False):
                folder = Path(trainer._get_output_dir(trial), f"checkpoint-{self.updates}")
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(common.states_of(self._features), folder / STATE_FILE)
        save(model, trial, *args)

    def _load_checkpoint(self, load: Callable, checkpoint: str | None) -> None:
        load(checkpoint)
        self._resumed = checkpoint is not None
        if checkpoint is not None and (path := Path(checkpoint, STATE_FILE)).exists():
            common.load_states(self._features, torch.load(path, "cpu", weights_only=True))

    # Evaluation

    def _evaluation_loop(self, loop: Callable, loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._prefix = prefix = kwargs.get("metric_key_prefix", "eval")
        stage, name = _stage_and_name(prefix)
        self._evaluated, self._batches = (loader, stage), 0
        try:
            output = loop(loader, *args, **kwargs)
        except BaseException:
            self._start().abandon_pass(stage)
            raise
        finally:
            self._evaluated = self._source = None
        run = self._start()
        figures = run.end_pass(stage, [name], name)
        figures = {key: x for key, x in figures.items() if not key.endswith("train/tokens_seen")}
        run.output.curves(figures, self.step, host_logs_them=True)
        output.metrics.update(self._renamed(figures) | output.metrics)
        return output

    def _prediction_step(
        self, step: Callable, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluated is None:
            return step(model, inputs, *args, **kwargs)
        run, index, self._batches = self._start(), self._batches, self._batches + 1
        source = self._source = self._source or self._source_of(*self._evaluated)
        run.begin_batch(source, inputs, index, own_code())
        output = step(model, self._without_labels(inputs), *args, **kwargs)
        run.end_batch()
        return output

    def _source_of(self, loader: Any, stage: str) -> Source:
        with self._start().guard:
            return replace(source_of(loader, stage), rows_hint=self._trainer.args.eval_batch_size)
        return Source(stage)

    # Output

    def _renamed(self, figures: dict[str, float]) -> dict[str, float]:
        return {self._key(key): value for key, value in figures.items()}

    def _key(self, key: str) -> str:
        """`train/ppl` is `ppl` here, and `val/ppl` is `eval_ppl`."""
        prefix = self._run.output.prefix if self._run else ""
        stage, _, rest = key.removeprefix(prefix).partition("/")
        if stage in ("val", "test"):
            return f"{self._prefix}_{prefix}{rest}"
        return prefix + rest if stage == "train" else key

    def _wandb_key(self, key: str) -> str:
        """The name that transformers' W&B reporter gives a key."""
        if (name := self._key(key)) == key:
            return key
        head, _, rest = name.partition("_")
        return f"{head}/{rest}" if head in ("eval", "test") else f"train/{name}"

    def _reporter(self, attribute: str) -> Any:
        callbacks = self._trainer.callback_handler.callbacks
        return next((x for c in callbacks if (x := getattr(c, attribute, None)) is not None), None)

    def _wandb_run(self) -> Any:
        return getattr(self._reporter("_wandb"), "run", None)

    def _keep(self, figures: dict[str, float], findings: Sequence[Finding], step: int) -> None:
        if findings:
            files.append_findings(self._trainer.args.output_dir, findings)
        if writer := self._reporter("tb_writer"):
            for key, value in figures.items():
                writer.add_scalar(key, value, step)
            files.add_to_tensorboard(writer, findings)
            writer.flush()

    def _without_labels(self, inputs: Any) -> Any:
        """A shallow copy, since a loss may pop `labels`, without the column that we carried in."""
        if not isinstance(inputs, Mapping):
            return inputs
        inputs = inputs.copy()  # type: ignore[attr-defined]
        inputs.pop(self._label_key, None)
        return inputs


def _stage_and_name(prefix: str) -> tuple[str, str]:
    """`eval_code` is the validation set "code"."""
    head, _, name = prefix.partition("_")
    if head in ("eval", "test", "predict"):
        return "val" if head == "eval" else "test", name
    return "test", prefix


def _carry_labels(trainer: Any, features: Sequence[Feature]) -> str | None:
    """Keep the `group_by` column, which the trainer would drop and the model would refuse."""
    key = next((f.group_by for f in features if hasattr(f, "group_by")), None)
    forward = getattr(trainer.model, "get_base_model", lambda: trainer.model)().forward
    if not isinstance(key, str) or key in inspect.signature(forward).parameters:
        return None
    trainer._set_signature_columns_if_needed()
    trainer._signature_columns = [*trainer._signature_columns, key]
    trainer.data_collator = CollatorWithLabels(trainer.data_collator, key)
    return key


class CollatorWithLabels:
    """Passes one column around a collator, which would drop its strings or fail on them."""

    def __init__(self, collator: Callable, key: str) -> None:
        self.collator, self.key = collator, key

    def __call__(self, samples: list[Any]) -> Any:
        if not all(isinstance(sample, Mapping) and self.key in sample for sample in samples):
            return self.collator(samples)
        batch = self.collator([{k: x for k, x in s.items() if k != self.key} for s in samples])
        batch[self.key] = [sample[self.key] for sample in samples]
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("collator"), name)
