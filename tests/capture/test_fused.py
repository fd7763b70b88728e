"""Losses inside an `autograd.Function`: stand-ins for each form, and the real packages."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fused_losses import head_and_loss
from kit import (
    DEVICE,
    ROOT,
    Module,
    Net,
    alarms,
    assert_exact,
    exact_and_untouched,
    fit,
    padded,
    pairs,
    says,
)

from ppl_callbacks import PerplexityMonitor
from ppl_callbacks.capture import fused


def fused_module(batches=None, sharp=1.0, **options):
    def step(module, batch):
        hidden, labels = module.net.hidden(batch["input_ids"]) * sharp, batch["labels"]
        logits, cap = F.linear(hidden.detach(), module.net.head.weight.detach()), options.get("cap")
        module.truth((cap * (logits / cap).tanh() if cap else logits)[:, :-1], labels[:, 1:])
        if not options.get("shift"):
            hidden, labels = hidden[:, :-1], labels[:, 1:]
        counted = {"divisor": (labels >= 0).sum() + 7} if options.get("divisor") else {}
        return head_and_loss(hidden, module.net.head.weight, labels, **options | counted)

    net = Net()
    net.head.bias = None
    return Module(net, step, batches or padded(12))


@pytest.mark.parametrize(
    "options",
    [{}, {"shift": True}, {"cap": 1.5}, {"z_loss": 0.01}, {"reduction": "sum"}, {"divisor": True}],
    ids=str,
)
def test_each_form_is_exact(options):
    report = exact_and_untouched(lambda: fused_module(**options))
    assert alarms(report) == ["loss-scale"] * ("reduction" in options)
    assert {"answer-visible", "labels-misaligned"} <= {*report.checked}
    assert "spread" in report.figures


def test_once_proved_its_own_result_is_used():
    with mock.patch.object(fused, "references", wraps=fused.references) as computed:
        logged = fit(module := fused_module(padded(40)), PerplexityMonitor()).last
    assert_exact(logged, module)
    assert computed.call_count <= 3


@pytest.mark.parametrize("zero_head", [False, True])
def test_a_smoothed_one_is_refused_even_if_it_starts_alike(zero_head):
    module = fused_module(padded(20), smoothing=0.1)
    module.lr = 0.1
    if zero_head:  # then smoothing changes nothing on the first batch
        module.net.head.weight.data.zero_()
    with says("not the plain cross-entropy.*record_loss"):
        logger = fit(module, PerplexityMonitor(), log_every_n_steps=1)
    first = [module.expected("train", slice(1))[0]] * zero_head
    assert logger.curve("train/nll") == pytest.approx(first, abs=2e-5)
    assert "val/nll" not in logger.last


def test_a_mean_over_all_positions_is_not_taken_for_one_over_tokens():
    whole = [{"input_ids": x, "labels": x} for x, _ in pairs(4)]
    module = fused_module(whole + padded(4) + whole + whole, reduction="positions")
    with says("leaves out"):
        logger = fit(module, PerplexityMonitor(), log_every_n_steps=1, limit_val_batches=0)
    expected = [module.expected("train", slice(i, i + 1))[0] for i in range(4)]
    assert logger.curve("train/nll") == pytest.approx(expected, abs=2e-5)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13")
@pytest.mark.parametrize("chunked", [False, True])
def test_linear_cross_entropy_in_half_precision_applies_its_head_once(chunked):
    def step(module, batch):
        hidden, head = module.net.hidden(batch[0]).flatten(0, 1), module.net.head
        options = torch.nn.LinearCrossEntropyOptions() if chunked else None
        return F.linear_cross_entropy(hidden, head.weight, batch[1].flatten(), options=options)

    flops, logged = [], {}
    for callbacks in ([], [PerplexityMonitor()]):
        with torch.profiler.profile(with_flops=True) as profiled:
            logged = fit(
                Module(step=step, batches=pairs(10)), *callbacks, precision="bf16-true"
            ).last
        flops.append(sum(event.flops for event in profiled.events() if "mm" in event.name))
    assert flops[0] == flops[1] > 0
    assert logged["train/tokens"] == logged["val/tokens"] == 480


@pytest.mark.skipif(sys.platform != "linux", reason="they need Triton")
def test_the_real_packages():
    env = os.environ | ({} if DEVICE.type == "cuda" else {"TRITON_INTERPRET": "1"})
    script = ROOT / "tests/capture/real_kernels.py"
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-1500:]
