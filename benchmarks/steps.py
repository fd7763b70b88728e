"""What each callback adds to a step of a real Trainer.

A difference of 0.5% drowns between separate runs. So each set-up has its own Trainer, paused in a
greenlet, and they take turns a step at a time on one network and batch. Each step is compared with
the bare step of its round. The cost of a logging point every 50 steps is counted in.
"""

import contextlib
import io
import itertools
import os
import random
import statistics
import subprocess
import sys

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
import transformers as hf
from common import DEVICE, QUIET, hardware, now
from greenlet import getcurrent, greenlet

from ppl_callbacks import (
    PerplexityAlarms,
    PerplexityMonitor,
    StepZeroCheck,
    record_logits,
    record_loss,
)

SCALE = 8 if DEVICE == "cuda" else 1
MODELS = {  # GPT-2's settings, the batch, and the rounds to run
    "launch-bound": ({"n_layer": 12, "n_embd": 64, "vocab_size": 512}, (2, 17), 500),
    "compute-bound": ({"n_layer": 4, "n_embd": 256, "vocab_size": 16_384}, (4 * SCALE, 129), 100),
}
BOTH = (StepZeroCheck, PerplexityMonitor)
SET_UPS = {  # the callbacks, and how the step is written
    "bare": ((), "plain"),
    "bare again (the noise)": ((), "plain"),
    "two empty callbacks (the floor)": ((pl.Callback, pl.Callback), "plain"),
    "StepZeroCheck": ((StepZeroCheck,), "plain"),
    "PerplexityMonitor": ((PerplexityMonitor,), "plain"),
    "both": (BOTH, "plain"),
    "all three": ((*BOTH, PerplexityAlarms), "plain"),
    "both, record_loss": (BOTH, "record_loss"),
    "both, record_logits": (BOTH, "record_logits"),
    "bare smoothing": ((), "smoothing"),
    "both, label smoothing": (BOTH, "smoothing"),
    "bare labels": ((), "labels"),
    "both, labels= and self.log": (BOTH, "labels"),
    "torchmetrics in the step": ((), "torchmetrics"),
}


class Module(pl.LightningModule):
    def __init__(self, net, optimizer, style):
        super().__init__()
        self.net, self.shared_optimizer, self.style = net, optimizer, style
        self.stock = torchmetrics.text.Perplexity()

    def training_step(self, ids, batch_idx):
        if self.style == "labels":
            loss = self.net(ids[:, :-1], labels=ids[:, :-1], use_cache=False).loss
            self.log("loss", loss)
            return loss
        logits, targets = self.net(ids[:, :-1], use_cache=False).logits, ids[:, 1:]
        smoothing = 0.1 * (self.style == "smoothing")
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=smoothing)
        if self.style == "torchmetrics":
            self.stock.update(logits.detach(), targets)
        elif self.style == "record_logits":
            record_logits(logits, targets)
        elif self.style == "record_loss":
            record_loss(loss, targets, logits.shape[-1])
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return self.shared_optimizer


class Turns:
    """A dataloader that gives way to the other Trainers before each batch."""

    def __init__(self, batch, count):
        self.batch, self.count, self.seconds = batch, count, []

    def __len__(self):
        return self.count + 1

    def __iter__(self):
        for _ in range(self.count):
            getcurrent().parent.switch()
            start = now()
            yield self.batch
            self.seconds.append(now() - start)
        getcurrent().parent.switch()  # for good: the Trainers' contexts would not unwind in order


def run(model, stage):
    config, shape, rounds = MODELS[model]
    net = hf.GPT2LMHeadModel(hf.GPT2Config(n_head=4, bos_token_id=0, eos_token_id=0, **config))
    optimizer = torch.optim.AdamW(net.to(DEVICE).parameters(), 0.0)
    batch = torch.randint(config["vocab_size"], shape, device=DEVICE)
    turns = {name: Turns(batch, rounds + 1) for name in SET_UPS}

    def start(name):
        kinds, style = SET_UPS[name]
        callbacks = [kind() for kind in kinds]
        trainer = pl.Trainer(
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            limit_val_batches=int(stage != "fit") * 1.0,
            **QUIET,
        )
        getattr(trainer, stage)(Module(net, optimizer, style), turns[name])

    runners = [greenlet(lambda name=name: start(name)) for name in SET_UPS]
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(rounds + 2):
            for runner in random.sample(runners, len(runners)):
                runner.switch()
    return {name: turn.seconds for name, turn in turns.items()}


def added(ours, bare):
    """The median added share of a step with its standard error, plus the steps that cost more."""
    extra = [a - b for a, b in zip(ours[1:], bare[1:], strict=True)]
    usual, step = statistics.median(extra), statistics.median(bare)
    # Logging points come every 50 steps, and a backlog is folded every 256.
    rare = [extra[period - 2 :: period] for period in (50, 256)]
    usual += sum((statistics.median(x) - usual) * len(x) for x in rare if x) / len(extra)
    low, _, high = statistics.quantiles(extra, n=4)
    return f"{usual / step:+.1%} ± {0.93 * (high - low) / len(extra) ** 0.5 / step:.1%}"


def main(model, stage):
    times = run(model, stage)
    step = statistics.median(times["bare"])
    print(f"{model}, {stage}: {step * 1e3:.1f} ms a step")
    for name, (_, style) in SET_UPS.items():
        if name != (bare := f"bare {style}" if f"bare {style}" in SET_UPS else "bare"):
            print(f"  {name}: {added(times[name], times[bare])}")
    if stage == "fit":
        print(f"  step zero, once: {times['StepZeroCheck'][0] / step - 1:.1f} steps")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
        sys.stdout.flush()
        os._exit(0)  # past the paused Trainers
    print(hardware(), flush=True)
    # Left to itself glibc hands large blocks back, and page faults then swamp the differences.
    os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 33)}
    for arguments in itertools.product(MODELS, ("fit", "validate")):
        subprocess.run([sys.executable, __file__, *arguments], check=True)
