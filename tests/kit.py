"""Text, small networks and a user's module, for tests. The module knows nothing of us."""

import contextlib
import logging
import math
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck, StepZeroError

ROOT = Path(__file__).parent.parent
V, PAD, EOS, MASK = 500, 0, 1, 2
TEXT = "\n".join(topics[name] for name in sorted(topics))
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


# Where the tests train, and a Trainer's options for it. conftest.py swaps in another device's.
DEVICE, DEVICE_OPTIONS = torch.device("cpu"), dict


@cache
def words():
    """The text as ids from 3 up: words in order of first use, folded into the vocabulary."""
    index = {}
    return torch.tensor([3 + index.setdefault(w, len(index)) % (V - 3) for w in TEXT.split()])


def blocks(count=4, rows=4, length=25, start=0):
    return list(words()[start : start + count * rows * length].view(count, rows, length))


def pairs(count=4, rows=4, length=24):
    return [
        (b[:, :-1].contiguous(), b[:, 1:].contiguous()) for b in blocks(count, rows, length + 1)
    ]


def documents(count, start=0):
    """Rows of unequal length, each ending in EOS."""
    lengths = [6 + 7 * i % 17 for i in range(count)]
    rows = words()[start : start + sum(lengths)].split(lengths)
    return [F.pad(row, (0, 1), value=EOS) for row in rows]


def collate(rows, pad=PAD, left=False):
    width = max(map(len, rows))
    sides = [(width - len(row), 0) if left else (0, width - len(row)) for row in rows]
    ids = torch.stack([F.pad(row, side, value=pad) for row, side in zip(rows, sides, strict=True)])
    mask = torch.stack([F.pad(row * 0 + 1, side) for row, side in zip(rows, sides, strict=True)])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def padded(count=4, rows=5, **options):
    rows_ = documents(count * rows)
    return [collate(rows_[i * rows : (i + 1) * rows], **options) for i in range(count)]


class Net(nn.Module):
    """An embedding, something that mixes positions, and a head."""

    def __init__(self, mixer=None, vocab=V, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.mixer = Attention(width) if mixer is None else mixer
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab)

    def hidden(self, ids):
        x = self.embed(ids)
        return self.norm(x + self.mixer(x))

    def forward(self, ids):
        return self.head(self.hidden(ids))


class Attention(nn.Module):
    def __init__(self, width=16, mask=torch.tril, dropout=0.1):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mask, self.dropout = mask, nn.Dropout(dropout)

    def forward(self, x):
        allowed = self.mask(torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device))
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return self.dropout(self.out(F.scaled_dot_product_attention(q, k, v, allowed)[:, 0]))


class Recurrent(nn.Module):
    def __init__(self, width=16, batch_first=True, both_ways=False):
        super().__init__()
        size = width // 2 if both_ways else width
        self.gru = nn.GRU(width, size, batch_first=batch_first, bidirectional=both_ways)

    def forward(self, x):
        return self.gru(x)[0]


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=_same)


def _same(batch):
    return batch


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), **options)


def on_pairs(loss=cross_entropy):
    def step(module, batch):
        logits = module.net(batch[0])
        module.truth(logits, batch[1])
        return loss(logits, batch[1])

    return step


def on_labels(module, batch):
    logits, targets = module.net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
    module.truth(logits, targets)
    return cross_entropy(logits, targets)


class Module(pl.LightningModule):
    """Trains on the first half of the batches, and evaluates on the rest."""

    def __init__(self, net=None, step=None, batches=None, lr=0.01):
        super().__init__()
        self.net, self.step = Net() if net is None else net, step or on_pairs()
        self.batches, self.lr = batches or pairs(), lr
        self.sums = {}

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)

    def train_dataloader(self):
        return loader(self.batches[: len(self.batches) // 2])

    def val_dataloader(self):
        return loader(self.batches[len(self.batches) // 2 :])

    test_dataloader = val_dataloader

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.lr)

    def truth(self, logits, targets):
        """The float64 reference, by a route that no capture watches."""
        if self.sums is not None and not self.trainer.sanity_checking:
            stage = "train" if self.trainer.training else "test" if self.trainer.testing else "val"
            self.sums.setdefault(stage, []).append(reference(logits, targets))

    def expected(self, stage, steps=slice(None)):
        nats, tokens = map(sum, zip(*self.sums[stage][steps], strict=True))
        return nats / tokens, tokens


def reference(logits, targets):
    """Summed nats and the token count, in float64."""
    with torch._C.DisableTorchFunction():  # else it would be seen as a loss written by hand
        logits, targets = logits.detach().cpu().double(), targets.cpu()
        chosen = logits.gather(-1, targets.clamp(0, logits.shape[-1] - 1)[..., None])[..., 0]
        scored = targets != -100
        return float((logits.logsumexp(-1) - chosen)[scored].sum()), int(scored.sum())


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, *args, **kwargs):
        pass

    def curve(self, key):
        return [row[key] for row in self.rows if key in row]

    @property
    def last(self):
        return {key: value for row in self.rows for key, value in row.items()}


def trainer(*callbacks, **options):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": Recorder(), **QUIET}
    defaults |= DEVICE_OPTIONS()
    return pl.Trainer(callbacks=list(callbacks), **(defaults | options))


def fit(module, *callbacks, **options):
    fitted = trainer(*callbacks, **options)
    fitted.fit(module)
    return fitted.logger


def all_three(**options):
    return [StepZeroCheck(**options), PerplexityMonitor(), PerplexityAlarms()]


def diagnose(module, trainer_options=None, **options):
    check = StepZeroCheck(**options)
    try:
        fit(module, check, **{"max_steps": 1, "limit_val_batches": 0, **(trainer_options or {})})
    except StepZeroError:
        assert module.trainer.global_step == 0
    return check.report


@contextlib.contextmanager
def says(pattern=""):
    """Collects our notices, and checks that one matches."""
    said, logger = [], logging.getLogger("ppl_callbacks")

    def keep(record):
        said.append(logging.Formatter().format(record))
        return True

    logger.addFilter(keep)
    try:
        yield said
    finally:
        logger.removeFilter(keep)
    assert re.search(pattern, "\n".join(said), re.DOTALL), said


def alarms(report):
    return [found.code for found in report.findings]


def assert_exact(logged, module, stages=("train", "val")):
    for stage in stages:
        nll, tokens = module.expected(stage)
        assert logged[f"{stage}/tokens"] == tokens
        assert abs(logged[f"{stage}/nll"] - nll) < 2e-5
        assert math.isclose(logged[f"{stage}/ppl"], math.exp(nll), rel_tol=3e-5)


def assert_same_weights(a, b):
    theirs, ours = a.state_dict(), b.state_dict()
    assert theirs.keys() == ours.keys()
    assert [key for key in ours if not torch.equal(theirs[key], ours[key])] == []


def exact_and_untouched(build, **options):
    """Fit with and without the callbacks. Returns the step-zero report."""
    torch.manual_seed(0)
    fit(bare := build(), **options)
    state = torch.get_rng_state()
    torch.manual_seed(0)
    callbacks = all_three()
    logged = fit(module := build(), *callbacks, **options).last
    assert_exact(logged, module)
    assert_same_weights(bare, module)
    assert torch.equal(state, torch.get_rng_state())
    assert {"non-finite", "loss-too-low"} <= set(callbacks[0].report.checked)  # it did run
    return callbacks[0].report
