"""What the callbacks add to a step, in each host and for each way of writing the loss.

A difference of 0.5% drowns between separate runs. So each set-up has its own trainer, paused in a
greenlet, and they take turns a step at a time on one network and the same batches. Each step is
compared with a bare one that ran beside it. The sums that are taken every 50 steps are counted in.
"""

import argparse
import contextlib
import io
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import pytorch_lightning as pl
import styles
import torch
import torchmetrics
import transformers as hf
from common import DEVICE, QUIET, hardware, now
from greenlet import getcurrent, greenlet

from ppl_callbacks import Loop, PerplexityAlarms, PerplexityMonitor, StepZeroCheck, attach
from ppl_callbacks.tally import rows

PERIOD, SETTLED = 50, 10  # steps between logging points, and those left out at the start
rows.MAX_PENDING_STEPS = PERIOD  # evaluation sums every 256 batches, which a short run would miss


class SetUp(NamedTuple):
    style: str = "plain"
    callbacks: object = list  # makes them
    torchmetrics: bool = False


def ours(**options):
    return [StepZeroCheck(), PerplexityMonitor(**options), PerplexityAlarms()]


def set_ups(host):
    if host != "Lightning":
        return {host: SetUp("labels=", ours)}
    every = ["labels=", *styles.ON_LOGITS, *styles.ON_HIDDEN_STATES]
    return {
        "the bare step again (the noise)": SetUp(),
        "three empty callbacks": SetUp("plain", lambda: [pl.Callback() for _ in range(3)]),
        "torchmetrics in the step": SetUp(torchmetrics=True),
        "group_by": SetUp("plain", lambda: ours(group_by="domain")),
        **{style: SetUp(style, ours) for style in every},
    }


class Turns:
    """A dataloader that gives way to the other trainers before each batch."""

    def __init__(self, batches):
        self.batches, self.seconds = batches, []

    def __len__(self):
        return len(self.batches) + 1

    def __iter__(self):
        for batch in self.batches:
            getcurrent().parent.switch()
            start = now()
            yield dict(batch)
            self.seconds.append(now() - start)
        getcurrent().parent.switch()  # for good: the trainers' contexts would not unwind in order


class Module(pl.LightningModule):
    def __init__(self, net, optimizer, set_up):
        super().__init__()
        self.net, self.optimizer, self.style = net, optimizer, set_up.style
        self.also = (
            torchmetrics.text.Perplexity().to(DEVICE).update if set_up.torchmetrics else None
        )

    def training_step(self, batch, batch_idx):
        return styles.loss_of(self.net, batch, self.style, self.also)

    validation_step = training_step

    def configure_optimizers(self):
        return self.optimizer


def in_lightning(net, optimizer, set_up, turns, stage):
    options = {"max_epochs": 1, "logger": False, "limit_val_batches": float(stage != "fit")}
    trainer = pl.Trainer(callbacks=set_up.callbacks(), **options, **QUIET)
    getattr(trainer, stage)(Module(net, optimizer, set_up), turns)


def in_a_loop(net, optimizer, set_up, turns, stage):
    if callbacks := set_up.callbacks():
        loop = Loop(net, optimizer, *callbacks, log=lambda figures, step: None)
        turns = loop.train(turns) if stage == "fit" else loop.validate(turns)
    net.train(stage == "fit")
    torch.set_grad_enabled(stage == "fit")
    for batch in turns:
        loss = styles.loss_of(net, batch, set_up.style)
        if stage == "fit":
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def in_transformers(net, optimizer, set_up, turns, stage):
    for batch in turns.batches:
        batch.pop("domain", None)
    options = {"logging_steps": PERIOD, "num_train_epochs": 1, "prediction_loss_only": True}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = hf.TrainingArguments(tempfile.gettempdir(), **options, **quiet)
    trainer = hf.Trainer(net, arguments, optimizers=(optimizer, None), train_dataset=turns.batches)
    trainer.get_train_dataloader = trainer.get_eval_dataloader = lambda *_: turns
    if callbacks := set_up.callbacks():
        attach(trainer, *callbacks)
    trainer.train() if stage == "fit" else trainer.evaluate(turns.batches)


HOSTS = {"Lightning": in_lightning, "Loop": in_a_loop, "attach": in_transformers}


def race(model, stage, host, chosen):
    """The seconds of each step, for each set-up and for the bare step of each style."""
    net = styles.network(model)
    rounds = 2 * PERIOD if styles.MODELS[model][3] > 10_000 else 10 * PERIOD
    batches, shared_state = [styles.batch(model) for _ in range(rounds + 1)], None
    entries = chosen | {f"bare {x.style}": SetUp(x.style) for x in chosen.values()}
    turns, by_style = {name: Turns(batches) for name in entries}, defaultdict(list)
    for name, set_up in entries.items():
        optimizer = torch.optim.AdamW(net.parameters(), 1e-5)
        optimizer.state = shared_state = optimizer.state if shared_state is None else shared_state
        run = partial(HOSTS[host], net, optimizer, set_up, turns[name], stage)
        by_style[set_up.style].append(greenlet(run))
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(rounds + 2):
            for runners in by_style.values():
                for runner in random.sample(runners, len(runners)):
                    runner.switch()
    race.paused = by_style  # freeing them would unwind the trainers
    return {name: turn.seconds for name, turn in turns.items()}


def added(seconds, bare):
    """The median added share of a step with its standard error, plus the periodic work."""
    extra = [a - b for a, b in zip(seconds, bare, strict=True)]
    usual, step = statistics.median(extra[SETTLED:]), statistics.median(bare)
    periodic = statistics.median(extra[PERIOD - 1 :: PERIOD]) - usual
    low, _, high = statistics.quantiles(extra[SETTLED:], n=4)
    error = 0.93 * (high - low) / (len(extra) - SETTLED) ** 0.5
    return f"{(usual + periodic / PERIOD) / step:+.1%} ± {error / step:.1%}"


def report(model, stage, host, only):
    chosen = {k: x for k, x in set_ups(host).items() if not only or k in only}
    times = race(model, stage, host, chosen) if chosen else {}
    for name, set_up in chosen.items():
        bare = times[f"bare {set_up.style}"]
        cost = f"{added(times[name], bare)} of {statistics.median(bare) * 1e3:.1f} ms"
        print(f"{model}, {stage}, {name}: {cost}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=styles.MODELS, default=[*styles.MODELS])
    parser.add_argument("--stages", nargs="+", default=["fit", "validate"])
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=[*HOSTS])
    parser.add_argument("--only", nargs="*", default=[], help="set-ups, by name")
    args = parser.parse_args()
    runs = [*itertools.product(args.models, args.stages, args.hosts)]
    if "MALLOC_MMAP_MAX_" in os.environ:
        report(*runs[0], args.only)
        os._exit(0)  # past the paused trainers
    print(hardware(), flush=True)
    # Left to itself glibc hands large blocks back, and page faults then swamp the differences.
    os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 33)}
    for model, stage, host in runs:
        one = ["--models", model, "--stages", stage, "--hosts", host, "--only", *args.only]
        subprocess.run([sys.executable, __file__, *one], check=True)


if __name__ == "__main__":
    main()
