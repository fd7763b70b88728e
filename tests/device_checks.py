"""What must hold on a GPU. `benchmarks/gpu.py` runs these too, so they do not need pytest."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import pytorch_lightning as pl
import torch
from kit import (
    Attention,
    Module,
    Net,
    alarms,
    all_three,
    assert_exact,
    cross_entropy,
    diagnose,
    fit,
    pairs,
    reference,
)

from ppl_callbacks import Perplexity, nll

BATCHES, SETTLED = 300, 10  # enough for sums to be taken between logging points
LOSSES = {
    "plain": cross_entropy,
    "smoothed": partial(cross_entropy, label_smoothing=0.1),
    "bfloat16": lambda z, y: cross_entropy(z.bfloat16(), y),
    "masked after": lambda z, y: (cross_entropy(z, y, reduction="none") * (y > 9).flatten()).mean(),
    "by hand": lambda z, y: -z.log_softmax(-1).gather(-1, y[..., None]).mean(),
}


@contextlib.contextmanager
def host_syncs(device):
    """Gives a function that counts them so far. The CPU has none."""
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as undo:
        warnings.simplefilter("always")
        if device == "cuda":
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("warn")
        yield lambda: sum("synchronizing CUDA" in str(x.message) for x in caught)


def the_metric_is_exact_with_no_sync(dtype, triton, device):
    logits = (torch.randn(3, 65, 50_257, device=device) * 9).to(dtype)[:, :-1]
    targets = torch.randint(50_257, (3, 64), device=device)
    targets[0, :9] = -100
    with mock.patch.object(nll, "HAS_TRITON", triton):
        (metric := Perplexity().to(device)).update(logits, targets)  # compiles
        with host_syncs(device) as count:
            metric(logits, targets)
        assert (count(), triton) == (0, nll.HAS_TRITON)
    nats, tokens = reference(logits, targets)
    assert abs(metric.totals().nll - nats / tokens) < 1e-5
    assert metric.totals().tokens == 2 * tokens


def figures_and_verdicts(precision, device):
    options, callbacks = {"precision": precision, "accelerator": device, "devices": 1}, all_three()
    assert_exact(fit(module := Module(), *callbacks, **options).last, module)
    assert alarms(callbacks[0].report) == []
    for frozen in (False, True):  # which decides between the two probes
        leaky = Module(Net(Attention(mask=torch.ones_like)))
        leaky.net.embed.requires_grad_(not frozen)
        assert alarms(diagnose(leaky, options)) == ["answer-visible"]


def added_syncs(loss, device):
    """Between logging points, in training and in validation."""
    counts = []
    for callbacks in ([], all_three()):
        with host_syncs(device) as count:
            marks = []

            class Marks(pl.Callback):
                def on_train_batch_start(self, *_, marks=marks, count=count):
                    marks.append(count())

                on_validation_batch_start = on_train_batch_start

            step = lambda module, batch: LOSSES[loss](module.net(batch[0]), batch[1])  # noqa: E731
            options = {"log_every_n_steps": 1000, "accelerator": device, "devices": 1}
            fit(Module(step=step, batches=pairs(2) * BATCHES), *callbacks, Marks(), **options)
            before = count()
            torch.ones(1, device=device).item()
            assert count() > before or device == "cpu", "a real sync was not counted"
        stages = marks[-2 * BATCHES : -BATCHES], marks[-BATCHES:]
        counts.append([stage[-1] - stage[SETTLED] for stage in stages])
    return [ours - bare for bare, ours in zip(*counts, strict=True)]


def no_sync_is_added(loss, device):
    assert (added := added_syncs(loss, device)) == [0, 0], added


def a_bad_id_never_reaches_the_device(device):
    options = {"accelerator": device, "devices": 1}
    assert alarms(diagnose(Module(Net(vocab=50)), options)) == ["ids-out-of-range"]
    assert torch.ones(1, device=device).item() == 1  # the context survived


CHECKS = {
    **{
        f"the metric, {dtype}, Triton {triton}": partial(
            the_metric_is_exact_with_no_sync, dtype, triton
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for triton in (True, False)
    },
    **{
        f"figures and verdicts, {precision}": partial(figures_and_verdicts, precision)
        for precision in ("32-true", "bf16-mixed", "16-mixed")
    },
    "a bad id": a_bad_id_never_reaches_the_device,
}
SYNC_CHECKS = {f"no added sync, {loss}": partial(no_sync_is_added, loss) for loss in LOSSES}
