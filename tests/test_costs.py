"""What the callbacks add between logging points, counted op by op. Timings are in benchmarks/."""

from collections import Counter

import pytest
import pytorch_lightning as pl
import torch
from kit import Module, Net, all_three, cross_entropy, fit, pairs
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ppl_callbacks import Perplexity
from ppl_callbacks.nll import blocks
from ppl_callbacks.tally import rows

VOCAB, LOGITS = 3000, 4 * 24 * 3000
BATCHES = 40
# On a GPU each of these waits for the device: they read a value, or their shape depends on one.
SYNCS = (
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "equal",
    "unique",
    "bincount",
)


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name, inputs = (
            func.overloadpacket.__name__,
            [t for t in tree_leaves(args) if torch.is_tensor(t)],
        )
        by_mask = name == "index" and any(t.dtype == torch.bool for t in inputs)
        self.seen["syncs"] += name in SYNCS or "unique" in name or by_mask
        if torch.is_tensor(result) and result.numel() >= LOGITS // 2 and result.is_floating_point():
            self.seen["logits"] += all(result.data_ptr() != t.data_ptr() for t in inputs)
        return result


class Between(pl.Callback):
    """Counts from the third batch of a loop to the start of its last, past one backlog's fold."""

    def __init__(self):
        self.counts = Counts()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            self.counts.__enter__()
        elif batch_idx == BATCHES - 1:
            self.counts.__exit__(None, None, None)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        self.on_train_batch_start(trainer, module, batch, batch_idx)


def masked(z, y):
    return cross_entropy(z, y, reduction="none")[y.flatten() > 9].mean()


@pytest.mark.parametrize("loss", [cross_entropy, masked])
def test_no_sync_and_no_logits_sized_tensor_is_added(loss, monkeypatch):
    monkeypatch.setattr(rows, "MAX_PENDING_STEPS", BATCHES // 2)
    seen, batches = [], pairs(2) * BATCHES
    for callbacks in ([], all_three()):
        module = Module(Net(vocab=VOCAB), lambda m, b: loss(m.net(b[0]), b[1]), batches)
        fit(
            module, between := Between(), *callbacks, log_every_n_steps=1000, num_sanity_val_steps=0
        )
        seen.append(between.counts.seen)
    assert seen[0]["logits"] > 3 * BATCHES
    assert seen[0] == seen[1]


def test_no_logits_are_kept_past_the_step():
    alive = []

    class Looks(Module):
        def on_before_backward(self, loss):
            alive.append(not self.storage.expired())

    def step(module, batch):
        logits = module.net(batch[0])
        module.storage = torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage())
        return cross_entropy(logits, batch[1], label_smoothing=0.1)

    fit(Looks(step=step, batches=pairs(8)), *all_three())
    assert alive == [False] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_metric_needs_under_16_mb_on_a_sliced_view(dtype, scale):
    logits = (torch.randn(4, 65, 100_000) * scale).to(dtype)[:, :-1]
    metric, targets = Perplexity(), torch.randint(100_000, (4, 64))
    vars(blocks._kept).clear()  # so that the memory kept between calls is counted
    with profile(profile_memory=True) as profiled:
        metric.update(logits, targets)
    changes = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0)
    assert 1 << 20 < held.max() < 16 << 20
