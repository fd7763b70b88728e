"""Thirty healthy runs of 600 steps: false alarms, ours beside Lightning's SpikeDetection.

python benchmarks/alarms.py PROSE.txt OTHER_PROSE.txt [--seed N]

The source code is Python's standard library, with a licence header put on each file.
"""

import argparse
import contextlib
import io
import math
import random
import sysconfig
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import transformers as hf
from common import QUIET
from pytorch_lightning.callbacks import SpikeDetection
from tokenizers import ByteLevelBPETokenizer
from torch.utils.data import DataLoader

from ppl_callbacks import PerplexityAlarms

STEPS = 600
HEADER = "".join(
    f"# Clause {n}: this file may be used only under the terms of its licence.\n" for n in range(12)
)
SCHEDULES = {
    "constant": lambda step: 1.0,
    "warm-up": lambda step: min(1.0, (step + 1) / 200),
    "restarts": lambda step: 0.5 + 0.5 * math.cos(math.pi * (step % 150) / 150),
}
DATA = ["prose", "mixed rows", "mixed batches", "code", "fine-tuning"]


class Module(pl.LightningModule):
    def __init__(self, net, lr, schedule):
        super().__init__()
        self.net, self.lr, self.schedule = net, lr, schedule

    def training_step(self, ids, batch_idx):
        return F.cross_entropy(self.net(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, SCHEDULES[self.schedule])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Counted(SpikeDetection):
    """With its default settings, but counting where it would stop the run."""

    spikes = 0

    def _handle_spike(self, fabric, batch_idx):
        self.spikes += 1


def windows(ids, count, length):
    return ids[torch.randint(len(ids) - length, (count, 1)) + torch.arange(length + 1)]


def batches(data, texts, count, rows, length):
    prose, other, code = texts
    if data == "mixed batches":  # a whole batch from one domain, and one domain rare
        chosen = random.choices([prose, other, code], [0.6, 0.35, 0.05], k=count)
        return [windows(ids, rows, length) for ids in chosen]
    source = {"prose": prose, "mixed rows": torch.cat(texts), "code": code, "fine-tuning": other}
    return [windows(source[data], rows, length) for _ in range(count)]


def fit(module, train, val, *callbacks):
    trainer = pl.Trainer(
        max_epochs=1, val_check_interval=100, callbacks=list(callbacks), logger=False, **QUIET
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(module, DataLoader(train, batch_size=None), DataLoader(val, batch_size=None))
    return trainer.callback_metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, nargs=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(0).shuffle(files)
    texts = [path.read_text(encoding="utf-8") for path in args.prose]
    texts.append("".join(HEADER + path.read_text(encoding="utf-8") for path in files)[:1_500_000])
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 1024, show_progress=False)
    encoded = {
        256: [torch.tensor(list(text.encode())) for text in texts],
        1024: [torch.tensor(bpe.encode(text).ids) for text in texts],
    }
    ours = theirs = 0
    for number in range(30):
        pl.seed_everything(args.seed * 100 + number, verbose=False)
        data, schedule = DATA[number % 5], list(SCHEDULES)[number % 3]
        rows, length = [1, 2, 8, 1, 4, 16, 4][number % 7], random.choice([32, 64, 128])
        vocab, width = random.choice([256, 1024]), random.choice([16, 32, 64])
        config = hf.GPT2Config(
            vocab_size=vocab, n_embd=width, n_layer=random.choice([1, 2]), n_head=2,
            n_positions=128, bos_token_id=0, eos_token_id=0, attn_pdrop=0.0,
        )  # fmt: skip
        net, lr = hf.GPT2LMHeadModel(config), random.choice([1e-3, 3e-3, 6e-3][: 1 + rows])
        train = [ids[: len(ids) * 9 // 10] for ids in encoded[vocab]]
        held_out = [ids[len(ids) * 9 // 10 :] for ids in encoded[vocab]]
        val = batches(data, held_out, 12, 16, length)
        if data == "fine-tuning":
            fit(Module(net, 3e-3, "constant"), batches("prose", train, 300, 8, length), val[:1])
            lr /= 3
        watch, stock = PerplexityAlarms(), Counted()
        module = Module(net, lr, schedule)
        logged = fit(module, batches(data, train, STEPS, rows, length), val, watch, stock)
        ours, theirs = ours + bool(watch.findings), theirs + bool(stock.spikes)
        print(
            f"{data}, {schedule}, {rows} x {length}, V {vocab}, width {width}: "
            f"ours {len(watch.findings)}, SpikeDetection {stock.spikes}, "
            f"seen in training {logged['val/seen_in_train']:.1%}",
            *(found.message.splitlines()[0] for found in watch.findings),
            flush=True,
        )
    print(f"Runs with a false alarm, of 30: ours {ours}, SpikeDetection {theirs}")


if __name__ == "__main__":
    main()
