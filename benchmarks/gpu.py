"""Everything that needs a GPU, in one command. It needs only torch, triton and Lightning.

It starts no new part after seven minutes. With `--device cpu` it runs small, to stay in order.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import time
import traceback
from collections import defaultdict
from functools import partial

import common
import pytorch_lightning as pl
import torch
import torchmetrics
from common import now, quartiles, race, speedup
from device_checks import CHECKS, SYNC_CHECKS, added_syncs
from faulty_runs import FAULTY
from healthy_runs import HEALTHY
from kit import Attention, Module, Net, alarms, all_three, cross_entropy, diagnose, fit
from torch import nn

from ppl_callbacks import Perplexity
from ppl_callbacks.nll import token_nll

LIMIT_S = 420
PERIOD = 50  # steps between logging points
ECHOES = {"loss-too-low", "loss-too-high"}
MODELS = {  # layers, width, V, and the batch's rows and length
    "launch-bound": (12, 64, 512, 2, 16),
    "compute-bound": (12, 1024, 50_257, 8, 1024),
}


def verdicts(precision, device):
    """The faulty and the healthy runs of the tests, with no false alarm and each cause named."""
    options = {"precision": precision, "accelerator": device, "devices": 1}
    every, wrong = 1 if device == "cuda" else 16, []
    cases = [(True, *case) for case in FAULTY[::every]] + [(False, *c) for c in HEALTHY[::every]]
    if precision == "16-mixed":  # a gradient scaler cannot step weights that it did not scale
        cases = [case for case in cases if case[2] != "master weights"]
    for is_faulty, code, name, build, *given in cases:
        torch.manual_seed(0)
        (module := build()).sums = None
        try:
            found = {*alarms(diagnose(module, options, **dict(*given)))}
        except Exception as error:
            found = {repr(error)}
        if not (code in found and found <= {code, *ECHOES} if is_faulty else not found):
            wrong.append(f"{code}, {name}: {sorted(found)}")
    assert not wrong, "\n".join([f"{len(wrong)} of {len(cases)} are wrong", *wrong])
    return f"{len(cases)} of {len(cases)} right"


def kernel(dtype, classes, device):
    rows, classes = (8192, classes) if device == "cuda" else (64, classes // 16)
    logits = torch.randn(1, rows, classes, device=device, dtype=dtype)
    targets = torch.randint(classes, (1, rows), device=device)
    backend = "inductor" if device == "cuda" else "eager"
    compiled = torch.compile(
        lambda z, y: cross_entropy(z.float(), y), backend=backend, dynamic=False
    )
    ours, stock = Perplexity().to(device), torchmetrics.text.Perplexity(-100).to(device)
    racers = {
        "kernel": partial(token_nll, logits, targets),
        "copy": logits.clone,
        "torch.compile": partial(compiled, logits, targets),
        "metric": partial(ours.update, logits, targets),
        "torchmetrics": partial(stock.update, logits, targets),
    }
    times = race(racers, 7, 5)
    share = quartiles(times["copy"], times["kernel"])[1] / 2  # a copy moves each byte twice
    return (
        f"{share:.0%} of copy bandwidth, "
        f"{speedup(times['torch.compile'], times['kernel'])} torch.compile; "
        f"the metric is {speedup(times['torchmetrics'], times['metric'])} torchmetrics"
    )


class Clock(pl.Callback):
    """Times whole logging periods after the first, and waits for the device only between them."""

    def __init__(self):
        self.marks = {"training": [], "validation": []}

    def on_train_batch_start(self, trainer, module, batch, index):
        if index and index % PERIOD == 0:
            self.marks["training" if trainer.training else "validation"].append(now())

    on_validation_batch_start = on_train_batch_start


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(self.norm(x))


def step_overhead(model, device):
    layers, width, classes, rows, length = MODELS[model] if device == "cuda" else (1, 8, 99, 2, 8)
    net = Net(nn.Sequential(*(Block(width) for _ in range(layers))), classes, width)
    ids = torch.randint(classes, (4 * PERIOD + 2, rows, length + 1))
    batches = [(x[:, :-1], x[:, 1:]) for x in ids]  # `Module` validates on the second half
    options = {"precision": "bf16-mixed", "accelerator": device, "num_sanity_val_steps": 0}
    seconds = defaultdict(list)
    for ours in (False, True, True, False) * (2 if device == "cuda" else 1):
        module, clock = Module(net, batches=batches, lr=1e-5), Clock()
        module.step = lambda module, batch: cross_entropy(module.net(batch[0]), batch[1])
        fit(module, clock, *all_three() * ours, devices=1, **options)
        for stage, (start, end) in clock.marks.items():
            seconds[stage, ours].append((end - start) / PERIOD)
    return "; ".join(f"{x} {added(seconds[x, True], seconds[x, False])}" for x in clock.marks)


def added(seconds, bare):
    low, middle, high = (x - 1 for x in quartiles(seconds, bare))
    return f"{middle:+.1%} ({low:+.1%} to {high:+.1%}) of {statistics.median(bare) * 1e3:.1f} ms"


def uncounted_syncs(device):
    added_syncs("plain", device)
    return "not checked: the CPU has none. The tests count them on an emulated device"


def parts(device):
    return {
        **CHECKS,
        **(SYNC_CHECKS if device == "cuda" else {"added syncs": uncounted_syncs}),
        **{
            f"the kernel, {dtype}, V = {classes:,}": partial(kernel, dtype, classes)
            for dtype in (torch.float32, torch.bfloat16)
            for classes in (50_257, 128_256)
        },
        **{f"a {model} step": partial(step_overhead, model) for model in MODELS},
        **{f"verdicts, {x}": partial(verdicts, x) for x in ("bf16-mixed", "16-mixed")},
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", default=[""], help="how the parts' names start")
    args = parser.parse_args(arguments)
    device = common.DEVICE = args.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Pass --device cpu for a small run.")
    if not any(name.startswith(tuple(args.only)) for name in parts(device)):
        parser.error(f"--only matches none of: {'; '.join(parts(device))}")
    os.environ["PPL_CALLBACKS_STRICT"] = "1"
    print(common.hardware())
    deadline, failed = time.monotonic() + LIMIT_S, []
    for name, part in parts(device).items():
        if not name.startswith(tuple(args.only)):
            continue
        torch.manual_seed(0)
        try:
            assert time.monotonic() < deadline, "not run: out of time"
            with contextlib.redirect_stdout(io.StringIO()):
                outcome = part(device) or "passed"
        except Exception:
            outcome = f"FAILED\n{traceback.format_exc()}"
            failed.append(name)
        print(f"{name}: {outcome}", flush=True)
    print(f"Failed: {'; '.join(failed)}" if failed else "Nothing failed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
